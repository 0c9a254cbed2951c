"""Datasets that rank tracklets."""

import numpy as np
import polars as pl
import pytest
from helpers.reference_scorer import compute_distances, compute_metrics
from helpers.scoring import invoke_cli, write_csv_rows
from PIL import Image

import casebench
from casebench import CasebenchError
from casebench.datasets import tracklets
from casebench.inference import api as inference
from casebench.scoring.config import TEMPLATE_FORMATS, ScoringConfig
from casebench.scoring.ground_truth import build_ground_truth
from casebench.scoring.protocols import MARKET_PROTOCOL
from casebench.scoring.scorer import score_submission
from casebench.scoring.submissions.base import align_embeddings

TRACKLET_COUNT = 24
QUERY_COUNT = 8


def write_video_dataset(directory, seed=0):
    """Return a CSV dataset of tracklets of 1 to 5 frames, in shuffled rows, and an embedding for each row."""
    rng = np.random.default_rng(seed)
    rows = [
        (
            f"t{index}/{frame}.png",
            "query" if index < QUERY_COUNT else "gallery",
            index % 4,
            index % 3,
            7 * index,
            frame,
        )
        for index in range(TRACKLET_COUNT)
        for frame in range(8, 8 + rng.integers(1, 6))
    ]
    header = ["path", "split", "identity", "camera", "tracklet", "frame"]
    write_csv_rows(
        directory / "manifest.csv", [header, *(rows[index] for index in rng.permutation(len(rows)))]
    )
    (directory / "casebench.toml").write_text("ranks_tracklets = true")
    return casebench.load_dataset(directory), rng.normal(size=(len(rows), 6))


def pool_embeddings(dataset, embeddings):
    numbers = dataset.images["tracklet"].to_numpy()
    return np.array([embeddings[numbers == 7 * index].mean(axis=0) for index in range(TRACKLET_COUNT)])


def compute_expected_map(pooled_embeddings, metric="euclidean"):
    labels = {}
    for split, indices in zip(
        ("query", "gallery"), np.split(np.arange(TRACKLET_COUNT), [QUERY_COUNT]), strict=True
    ):
        labels |= {f"{split}_ids": indices % 4, f"{split}_cameras": indices % 3, f"{split}_outfits": indices}
    distances = compute_distances(*np.split(pooled_embeddings, [QUERY_COUNT]), metric)
    return compute_metrics(distances, labels)[:, 1].mean()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("seed", range(3))
def test_evaluate_pools_frame_embeddings_by_mean(tmp_path, monkeypatch, seed, metric):
    monkeypatch.setattr(tracklets, "MAX_POOLED_ELEMENTS", 6 * 4**seed)
    dataset, embeddings = write_video_dataset(tmp_path, seed)
    casebench.write_embeddings(
        tmp_path / "frames.npz", dataset.images["path"][::-1], embeddings[::-1], metric
    )
    [result] = casebench.evaluate(tmp_path / "frames.npz", dataset)
    assert result.mAP == pytest.approx(compute_expected_map(pool_embeddings(dataset, embeddings), metric))
    assert "8 query tracklets (0 skipped), gallery of 16" in result.describe_evaluation()


def test_align_embeddings_pools_frames_in_dataset_order(tmp_path):
    dataset, embeddings = write_video_dataset(tmp_path)
    is_query = (dataset.images["split"] == "query").to_numpy()
    ground_truth = build_ground_truth(dataset)
    submission = align_embeddings("validation", embeddings[is_query], embeddings[~is_query], ground_truth)
    result = score_submission(submission, ground_truth, MARKET_PROTOCOL, ScoringConfig())
    assert result.mAP == pytest.approx(compute_expected_map(pool_embeddings(dataset, embeddings)))


@pytest.mark.parametrize("naming", ["last frame", "directory", "number"])
def test_evaluate_accepts_one_name_per_tracklet_in_every_format(tmp_path, naming):
    dataset, embeddings = write_video_dataset(tmp_path)
    pooled = pool_embeddings(dataset, embeddings)
    names = {
        "last frame": dataset.images.sort("tracklet", "frame").unique(
            "tracklet", keep="last", maintain_order=True
        )["path"],
        "directory": [f"/videos/t{index}/" for index in range(TRACKLET_COUNT)],
        "number": [str(7 * index) for index in range(TRACKLET_COUNT)],
    }[naming]
    names = np.array(list(names))
    queries, gallery = np.split(names, [QUERY_COUNT])
    distances = compute_distances(*np.split(pooled, [QUERY_COUNT])).astype(float)
    np.savez(tmp_path / "embeddings.npz", tracklet=names, embedding=pooled)
    np.savez(tmp_path / "matrix.npz", query=queries, gallery=gallery, distance=distances)
    header = ["tracklet", *(f"f{index}" for index in range(6))]
    write_csv_rows(tmp_path / "embeddings.csv", [header, *zip(names, *pooled.T, strict=True)])
    rankings = zip(queries, map(" ".join, gallery[distances.argsort()]), strict=True)
    write_csv_rows(tmp_path / "ranking.csv", [["query", "ranking"], *rankings])
    paths = [tmp_path / name for name in ("embeddings.npz", "matrix.npz", "embeddings.csv", "ranking.csv")]
    scores = [result.mAP for result in casebench.evaluate(paths, dataset)]
    assert scores == pytest.approx([compute_expected_map(pooled)] * 4)


def test_evaluate_rejects_incomplete_tracklet(tmp_path):
    dataset, embeddings = write_video_dataset(tmp_path)
    is_kept = dataset.images["frame"] < 12
    casebench.write_embeddings(
        tmp_path / "a.npz", dataset.images["path"].filter(is_kept), embeddings[is_kept]
    )
    with pytest.raises(CasebenchError, match=r"lacks \d+ of the query frames .*/12\.png"):
        casebench.evaluate(tmp_path / "a.npz", dataset)


def test_evaluate_rejects_distances_between_frames(tmp_path):
    dataset, _ = write_video_dataset(tmp_path)
    queries = dataset.queries["path"].to_list()
    gallery = dataset.gallery["path"].to_list()
    np.savez(
        tmp_path / "a.npz", query=queries, gallery=gallery, distance=np.ones((len(queries), len(gallery)))
    )
    with pytest.raises(CasebenchError, match="are frames of one tracklet"):
        casebench.evaluate(tmp_path / "a.npz", dataset)


@pytest.mark.parametrize(
    ("column", "expected_message"),
    [(pl.col("tracklet") // 100, "differ in the column 'identity'"), (pl.col("frame") / 3, "column 'frame'")],
)
def test_template_rejects_invalid_tracklet_columns(tmp_path, column, expected_message):
    dataset, _ = write_video_dataset(tmp_path)
    dataset.images.with_columns(column).write_csv(tmp_path / "manifest.csv")
    result = invoke_cli("evaluate", "--template", tmp_path / "a.csv", "--dataset", tmp_path)
    assert expected_message in result.stderr


def test_csv_without_declaration_ranks_images_under_another_fingerprint(tmp_path):
    dataset, _ = write_video_dataset(tmp_path)
    (tmp_path / "casebench.toml").unlink()
    image_dataset = casebench.load_dataset(tmp_path)
    assert len(image_dataset.query_items) == len(dataset.queries) > len(dataset.query_items)
    assert image_dataset.fingerprint != dataset.fingerprint


@pytest.mark.parametrize("submission_format", TEMPLATE_FORMATS)
def test_template_of_video_dataset_is_valid(tmp_path, submission_format):
    write_video_dataset(tmp_path)
    invoke_cli(
        "evaluate", "--template", tmp_path / "a.csv", "--form", submission_format, "--dataset", tmp_path
    )
    assert casebench.evaluate(tmp_path / "a.csv", tmp_path)[0].queries == QUERY_COUNT


def test_embed_writes_tracklet_means_for_dataset_and_its_blind_test(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "FRAMES_PER_CHUNK", 30)
    (tmp_path / "video").mkdir()
    dataset, _ = write_video_dataset(tmp_path / "video")
    paths = [dataset.root / path for path in dataset.images["path"]]
    rng = np.random.default_rng(0)
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 8, 3), dtype=np.uint8)).save(path)
    expected = pool_embeddings(dataset, casebench.embed_images("histogram", paths))
    with np.load(casebench.embed("histogram", dataset, tmp_path / "a.npz")) as submission:
        assert submission["image"].tolist() == [f"t{index}/8.png" for index in range(TRACKLET_COUNT)]
        np.testing.assert_allclose(submission["embedding"], expected, atol=1e-6)

    blind_test = casebench.export_blind(dataset, tmp_path / "blind")
    casebench.embed("histogram", blind_test.folder, tmp_path / "b.npz")
    [blind_result] = casebench.evaluate(tmp_path / "b.npz", blind_test.key)
    assert blind_result.scores == pytest.approx(casebench.evaluate(tmp_path / "a.npz", dataset)[0].scores)
