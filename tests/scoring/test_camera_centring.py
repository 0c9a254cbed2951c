"""Subtracting each camera's mean embedding."""

import numpy as np
import pytest
from helpers.reference_scorer import sample_features, sample_labels
from helpers.scoring import create_empty_files, get_features, get_image_names, invoke_cli, load_golden_case

import casebench
from casebench import CasebenchError, score_embeddings, write_embeddings
from casebench.report.scorecards import read_scorecards, scorecards, write_scorecards


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    labels = sample_labels(rng, query_count=30, gallery_size=200, identity_count=12)
    queries, gallery = sample_features(rng, labels, feature_dim=16)
    return queries, gallery, labels


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("rerank", [False, True])
def test_subtract_camera_mean_matches_direct_subtraction(problem, metric, rerank):
    queries, gallery, labels = problem
    features = np.concatenate([queries, gallery]).astype(float)
    if metric == "cosine":
        features /= np.linalg.norm(features, axis=1, keepdims=True)
    cameras = np.r_[labels["query_cameras"], labels["gallery_cameras"]]
    is_junk = np.r_[np.zeros(len(queries), bool), labels["gallery_ids"] == -1]
    assert is_junk.any()
    for camera in np.unique(cameras):
        features[cameras == camera] -= features[(cameras == camera) & ~is_junk].mean(axis=0)
    options = {"metric": metric, "rerank": rerank, **labels}
    expected = score_embeddings(*np.split(features, [len(queries)]), **options)
    original_gallery = gallery.copy()
    actual = score_embeddings(queries, gallery, subtract_camera_mean=True, **options)
    assert actual.scores == pytest.approx(expected.scores)
    assert actual.describe_distance() == f"{metric}+camera-centred" + ("+rerank" if rerank else "")
    assert np.array_equal(gallery, original_gallery)


def test_subtract_camera_mean_rejects_missing_cameras(problem):
    queries, gallery, labels = problem
    with pytest.raises(CasebenchError, match="needs camera labels"):
        score_embeddings(
            queries, gallery, labels["query_ids"], labels["gallery_ids"], subtract_camera_mean=True
        )


def test_subtract_camera_mean_rejects_camera_with_one_image(problem):
    queries, gallery, labels = problem
    labels["query_cameras"][3] = 99
    with pytest.raises(CasebenchError, match="Query 3 is the only image of its camera"):
        score_embeddings(queries, gallery, **labels, subtract_camera_mean=True)


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = load_golden_case("metric")
    create_empty_files(tmp_path / "data/market", get_image_names(case))
    write_embeddings("a.npz", get_image_names(case), get_features(case))
    return case


def test_evaluate_labels_camera_centred_scores_in_every_output(case, tmp_path):
    output = invoke_cli("evaluate", "a.npz", "--subtract-camera-mean", "--table", "a.md").stdout
    assert "euclidean+camera-centred" in output
    assert "euclidean+camera-centred" in (tmp_path / "a.md").read_text()
    write_scorecards("cards.npz", scorecards("a.npz", subtract_camera_mean=True))
    [scorecard] = read_scorecards("cards.npz")
    [plain_result] = casebench.evaluate("a.npz")
    assert scorecard.result.to_dict()["camera_centred"]
    assert not plain_result.to_dict()["camera_centred"]
    assert scorecard.result.mAP != plain_result.mAP


def test_evaluate_rejects_camera_centring_without_embeddings_or_cameras(case):
    invoke_cli("evaluate", "--template", "ranking.csv", "--dataset", "data/market")
    with pytest.raises(CasebenchError, match=r"needs embeddings, and ranking\.csv"):
        casebench.evaluate("ranking.csv", subtract_camera_mean=True)
    with pytest.raises(CasebenchError, match="--no-cameras"):
        casebench.evaluate("a.npz", subtract_camera_mean=True, ignore_cameras=True)
