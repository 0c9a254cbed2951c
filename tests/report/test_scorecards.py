"""A scorecard's diagnostics, against a reference implementation, and its file format."""

import zipfile
from collections import defaultdict

import numpy as np
import pytest
from helpers.paths import FIXTURE_DIRECTORY
from helpers.report import make_features, write_random_submission
from helpers.scoring import (
    build_label_rows,
    build_ranking_rows,
    build_submission_rows,
    load_golden_case,
    write_csv_rows,
)
from scipy.io import savemat
from scipy.spatial.distance import pdist

import casebench
from casebench.report.boards import Board, Standing
from casebench.report.page import write_report
from casebench.report.scorecards import read_scorecards, scorecards, write_scorecards
from casebench.scoring.retrieval import embedding_distances

STORED_DIRECTORY = FIXTURE_DIRECTORY / "scorecards"


def rank_with_reference(dataset, features):
    """Yield each query's row and its gallery rows, nearest first, without junk. Negatives win ties."""
    rows = dataset.images.with_row_index().to_dicts()
    for query in (row for row in rows if row["split"] == "query"):
        identity = query["identity"]
        gallery = [
            row
            for row in rows
            if row["split"] == "gallery" and (row["identity"], row["camera"]) != (identity, query["camera"])
        ]
        distances = np.linalg.norm(features - features[query["index"]], axis=1)
        yield query, sorted(gallery, key=lambda row: (distances[row["index"]], row["identity"] == identity))


@pytest.mark.parametrize("mode", ["float64", "float32", "tied"])
@pytest.mark.parametrize("seed", range(3))
def test_diagnostics_match_reference(dataset, tmp_path, monkeypatch, seed, mode):
    features = make_features(dataset, seed=seed)
    if mode == "float32":
        monkeypatch.setattr(embedding_distances, "MAX_FLOAT64_MULTIPLICATIONS", 0)
    if mode == "tied":
        features = np.sign(features)
    casebench.write_embeddings(tmp_path / "a.npz", dataset.images["path"], features, "euclidean")
    [scorecard] = scorecards(tmp_path / "a.npz", dataset)
    assert scorecard.result.to_dict() == casebench.evaluate(tmp_path / "a.npz", dataset)[0].to_dict()

    aps_by_camera_pair = defaultdict(list)
    top_k_by_query = {}
    for query, ranking in rank_with_reference(dataset, features):
        identity = query["identity"]
        top_k_by_query[query["path"]] = [(row["path"], row["identity"] == identity) for row in ranking[:10]]
        for camera in {1, 2, 3} - {query["camera"]}:
            valid_rows = [row for row in ranking if row["identity"] != identity or row["camera"] == camera]
            ranks = [rank for rank, row in enumerate(valid_rows, 1) if row["identity"] == identity]
            aps_by_camera_pair[query["camera"] - 1, camera - 1].append(np.mean([1 / ranks[0], 2 / ranks[1]]))
    for camera_pair, aps in aps_by_camera_pair.items():
        assert scorecard.cameras.mAP[camera_pair] == pytest.approx(np.mean(aps))
        assert scorecard.cameras.queries[camera_pair] == 6
    assert np.isnan(scorecard.cameras.mAP.diagonal()).all()

    for gallery in scorecard.galleries:
        expected_paths, expected_matches = map(list, zip(*top_k_by_query[gallery.query], strict=True))
        assert gallery.right == expected_matches
        if mode != "tied":
            assert gallery.images == expected_paths
    query_aps = scorecard.result.per_query()["AP"]
    assert next(gallery.ap for gallery in scorecard.galleries if gallery.best) == query_aps.max()
    assert next(gallery.ap for gallery in scorecard.galleries if not gallery.best) == query_aps.min()


def test_sample_preserves_distances_and_is_same_for_every_method(dataset, tmp_path):
    submissions = [write_random_submission(tmp_path / f"{seed}.npz", dataset, seed=seed) for seed in (0, 1)]
    sample, other_sample = (scorecard.sample for scorecard in scorecards(submissions, dataset))
    assert np.array_equal(sample.people, other_sample.people)
    features = make_features(dataset)
    splits = dataset.images["split"].to_numpy()
    expected = pdist(np.r_[features[splits == "query"], features[splits == "gallery"]])
    actual = pdist(sample.points)
    assert actual / actual.mean() == pytest.approx(expected / expected.mean(), abs=0.005)
    assert len(sample.colours) == sample.outfits.max() + 1 == 4


def test_each_submission_format_gives_available_diagnostics(tmp_path):
    case = load_golden_case("metric")
    labels_path = write_csv_rows(tmp_path / "labels.csv", build_label_rows(case))
    submissions = [
        write_csv_rows(tmp_path / f"{format_name}.csv", build_submission_rows(case, format_name))
        for format_name in ("embeddings", "matrix", "ranking", "score")
    ]
    embedding_scorecard, *other_scorecards = scorecards(submissions, labels_path, metric="euclidean")
    assert not embedding_scorecard.left_out
    for scorecard in other_scorecards:
        assert scorecard.galleries == embedding_scorecard.galleries
        np.testing.assert_allclose(scorecard.cameras.mAP, embedding_scorecard.cameras.mAP)
        assert scorecard.left_out == {"sample": "the submission contains no embeddings"}

    top_3_rows = build_ranking_rows(case["q_name"], [case["g_name"][-3:]] * len(case["q_name"]))
    [top_3_scorecard] = scorecards(write_csv_rows(tmp_path / "top.csv", top_3_rows), labels_path)
    assert top_3_scorecard.result.lower_bound
    assert max(len(gallery.images) for gallery in top_3_scorecard.galleries) == 3

    [reranked_scorecard] = scorecards(submissions[0], labels_path, rerank=True)
    first_match_ranks = dict(reranked_scorecard.result.per_query().select("query", "first_match").rows())
    for gallery in reranked_scorecard.galleries:
        if gallery.best:
            assert gallery.right.index(True) + 1 == first_match_ranks[gallery.query]

    mat_arrays = {
        f"{split}_{mat_name}": case[f"{split[0]}_{case_name}"]
        for split in ("query", "gallery")
        for mat_name, case_name in (("f", "feat"), ("label", "id"), ("cam", "cam"))
    }
    savemat(tmp_path / "a.mat", mat_arrays)
    [mat_scorecard] = scorecards(tmp_path / "a.mat")
    np.testing.assert_allclose(mat_scorecard.cameras.mAP, embedding_scorecard.cameras.mAP)
    assert list(mat_scorecard.left_out) == ["galleries"]

    write_scorecards(
        tmp_path / "cards.npz", [other_scorecards[0], top_3_scorecard, reranked_scorecard, mat_scorecard]
    )
    standings = [
        Standing(scorecard.result.method, [scorecard])
        for scorecard in read_scorecards(tmp_path / "cards.npz")
    ]
    boards = [Board("a", casebench.load_dataset(labels_path), standings[:3]), Board("b", None, standings[3:])]
    write_report(tmp_path / "a.html", boards, photos=True)
    page = (tmp_path / "a.html").read_text()
    assert "contains no embeddings" in page
    assert "has no image names" in page
    assert "images could not be read" in page
    assert "marks a lower bound" in page


def test_scorecard_file_round_trips_without_absolute_paths(dataset, tmp_path):
    rows = [
        [dataset.root / path, split, f"p{identity}"] for path, split, identity in dataset.images[:, :3].rows()
    ]
    labels_path = write_csv_rows(tmp_path / "labels.csv", [["path", "split", "identity"], *rows])
    submissions = [tmp_path / "a/x.npz", tmp_path / "b/x.npz"]
    for path in submissions:
        path.parent.mkdir()
        casebench.write_embeddings(path, dataset.images["path"], make_features(dataset))
    cards = scorecards(submissions, labels_path)
    write_scorecards(tmp_path / "cards.npz", cards)
    with zipfile.ZipFile(tmp_path / "cards.npz") as archive:
        content = b"".join(archive.read(name) for name in archive.namelist()).replace(b"\0", b"")
    assert b"a/x.npz" in content
    assert tmp_path.parent.name.encode() not in content

    expected = cards[0]
    actual = read_scorecards(tmp_path / "cards.npz")[0]
    assert actual.result.cosine
    assert actual.result.to_dict() == expected.result.to_dict()
    assert actual.result.per_query().equals(expected.result.per_query())
    assert actual.galleries == expected.galleries
    assert actual.left_out == {"cameras": "the dataset has no camera labels"}
    assert np.array_equal(actual.sample.points, expected.sample.points)

    board = Board("a", casebench.load_dataset(labels_path), [Standing("a", [actual])])
    write_report(tmp_path / "a.html", [board], photos=True)
    page = (tmp_path / "a.html").read_text()
    assert "image/jpeg" in page
    assert tmp_path.parent.name not in page


@pytest.mark.parametrize("version", [1, 2])
def test_read_scorecards_opens_stored_format(version):
    [scorecard] = read_scorecards(STORED_DIRECTORY / f"format-{version}.npz")
    assert scorecard.result.scores == scorecard.result.outcomes.compute_scores()
    assert (scorecard.result.queries, scorecard.cameras.mAP.shape, len(scorecard.galleries)) == (
        18,
        (3, 3),
        6,
    )
    assert scorecard.result.changes_clothes == (version == 2)


def test_read_scorecards_rejects_other_files(dataset, tmp_path):
    np.savez(tmp_path / "newer.npz", format_version=3)
    np.savez(tmp_path / "pickle.npz", format_version=1, cards=np.array([{}]))
    (tmp_path / "truncated.npz").write_bytes((STORED_DIRECTORY / "format-1.npz").read_bytes()[:-100])
    write_random_submission(tmp_path / "submission.npz", dataset)
    expected_messages = {
        "newer": "Upgrade",
        "pickle": "could run code",
        "truncated": "cannot read",
        "submission": "Pass a scorecard file",
    }
    for name, expected_message in expected_messages.items():
        with pytest.raises(casebench.CasebenchError, match=expected_message):
            read_scorecards(tmp_path / f"{name}.npz")


def test_write_scorecards_replaces_scorecards_but_not_a_submission(dataset, tmp_path):
    submission = write_random_submission(tmp_path / "a.npz", dataset)
    cards = scorecards(submission, dataset)
    with pytest.raises(casebench.CasebenchError, match="not a scorecard file"):
        write_scorecards(submission, cards)
    write_scorecards(tmp_path / "cards.npz", cards)
    write_scorecards(tmp_path / "cards.npz", cards * 2)
    assert len(read_scorecards(tmp_path / "cards.npz")) == 2
