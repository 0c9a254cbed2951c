"""Verification and open-set scores, against their definitions on the whole distance matrix."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from helpers.reference_scorer import compute_distances, sample_features, sample_labels
from helpers.scoring import (
    build_label_rows,
    build_submission_rows,
    invoke_cli,
    load_golden_case,
    run_evaluate,
    run_evaluate_expecting_error,
    write_csv_rows,
)

from casebench import CasebenchError, score_distances, score_embeddings
from casebench.scoring import verification

RATES = [0.29, 0.1, 0.01, 0.001]


def split_pairs(distances, labels, protocol):
    """Return the genuine and the impostor distances, as matrices that are infinite elsewhere."""
    same_identity, same_camera, same_outfit = (
        labels[f"query_{name}"][:, None] == labels[f"gallery_{name}"]
        for name in ("ids", "cameras", "outfits")
    )
    is_valid = labels["gallery_ids"] != -1
    is_match = same_identity & ~same_camera & ~(same_outfit & (protocol == "cc")) & is_valid
    return np.where(is_match, distances, np.inf), np.where(~same_identity & is_valid, distances, np.inf)


def compute_expected_points(distances, labels, protocol="market"):
    """Return the true accept rate and the threshold, by task and false accept rate."""
    genuine, impostor = split_pairs(distances, labels, protocol)
    nearest_match = genuine.min(axis=1)
    nearest_impostor = impostor.min(axis=1)
    identified = np.where(nearest_match < nearest_impostor, nearest_match, np.inf)[nearest_match < np.inf]
    is_unknown = ~np.isin(labels["query_ids"], labels["gallery_ids"]) | (labels["query_ids"] == -1)
    points = {}
    for task, positives, negatives in (
        ("verification", genuine[genuine < np.inf], impostor[impostor < np.inf]),
        ("open-set", identified, nearest_impostor),
        ("open-set-unknown", identified, nearest_impostor[is_unknown]),
    ):
        for rate in RATES:
            if allowed_count := round(rate * 1000) * len(negatives) // 1000:
                threshold = np.sort(negatives)[allowed_count]
                points[task, rate] = ((positives < threshold).mean(), threshold)
    return points


def assert_points_equal(result, expected):
    actual = {
        (point.task, point.false_accept_rate): (point.true_accept_rate, point.threshold)
        for point in result.verification.points
    }
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[key] for key in expected], list(expected.values()), rtol=1e-6)


def sample_case(seed, query_count=100, gallery_size=150):
    rng = np.random.default_rng(seed)
    labels = sample_labels(rng, query_count, gallery_size, identity_count=20)
    labels["query_ids"][-15:] = rng.integers(20, 25, 15)  # not in the gallery
    return labels, *sample_features(rng, labels, feature_dim=8)


@pytest.mark.parametrize("protocol", ["market", "cc"])
@pytest.mark.parametrize("decimals", [-3, 0, 12])
def test_operating_points_and_roc_equal_definition_with_ties(monkeypatch, protocol, decimals):
    monkeypatch.setattr(verification, "CHUNK_ELEMENT_COUNT", 2000)
    monkeypatch.setattr(verification, "SAMPLED_QUERY_COUNT", 7)
    labels, queries, gallery = sample_case(seed=decimals + 3)
    distances = compute_distances(queries, gallery).astype(float).round(decimals)
    result = score_distances(distances, **labels, protocol=protocol, verification=RATES)
    assert_points_equal(result, compute_expected_points(distances, labels, protocol))
    thresholds, *actual_rates = result.verification.roc.T
    for rates, pairs in zip(actual_rates, split_pairs(distances, labels, protocol)[::-1], strict=True):
        np.testing.assert_allclose(rates, (pairs[pairs < np.inf] <= thresholds[:, None]).mean(axis=1))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("transform", [np.asarray, lambda x: x * 1e15, lambda x: np.sign(x) / 4])
def test_thresholds_of_embeddings_are_in_units_of_metric(metric, transform):
    labels, *features = sample_case(seed=0)
    queries, gallery = map(transform, features)
    distances = compute_distances(queries, gallery, metric).astype(float)
    distances = np.sqrt(distances) if metric == "euclidean" else distances.round(12)
    result = score_embeddings(queries, gallery, **labels, metric=metric, verification=RATES)
    assert_points_equal(result, compute_expected_points(distances, labels))


def test_interval_widens_when_identities_differ():
    rng = np.random.default_rng(0)
    identities = np.arange(300) // 10
    is_genuine = identities[:, None] == identities
    margins = rng.uniform(0, 5, 30)
    widths = []
    for query_margins in (rng.permutation(margins[identities]), margins[identities]):
        distances = rng.normal(size=(300, 300)) - is_genuine * query_margins[:, None]
        point = score_distances(distances, identities, identities, verification=[0.01]).verification.points[0]
        assert point.interval[0] < point.true_accept_rate < point.interval[1]
        widths.append(point.interval[1] - point.interval[0])
    assert widths[1] > 2 * widths[0]


def test_memory_is_far_below_that_of_the_pairs(monkeypatch):
    monkeypatch.setattr(verification, "CHUNK_ELEMENT_COUNT", 1 << 18)
    monkeypatch.setattr("casebench.scoring.retrieval.ranking.CHUNK_ELEMENT_COUNT", 1 << 16)
    row = np.random.default_rng(0).random(20_000)
    distances = np.broadcast_to(row, (1500, len(row)))
    tracemalloc.start()
    try:
        score_distances(distances, np.arange(1500) % 20, np.arange(len(row)) % 20, verification=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < distances.nbytes / 3


@pytest.mark.parametrize("rates", [0.01, [0], [1.0], [float("nan")], "0.1"])
def test_invalid_rates_are_rejected(rates):
    with pytest.raises(CasebenchError, match="false accept rates"):
        score_distances(np.eye(2), [1, 2], [1, 2], verification=rates)


@pytest.fixture
def case_args(tmp_path):
    """A golden case, and a function that returns the arguments that score rows of a submission on it."""
    case = load_golden_case("ties")
    dataset_path = write_csv_rows(tmp_path / "labels.csv", build_label_rows(case))
    return case, lambda rows: [write_csv_rows(tmp_path / "a.csv", rows), "--dataset", dataset_path]


def test_evaluate_prints_scores_and_writes_roc(case_args, tmp_path):
    case, build_args = case_args
    args = build_args(build_submission_rows(case, "distance"))
    [result] = run_evaluate(*args, "--far", 0.2, "--roc", tmp_path / "roc.csv")
    rate = result["verification"]["points"][0]["true_accept_rate"]
    assert f"TAR at FAR 20% {100 * rate:.2f}" in " ".join(
        invoke_cli("evaluate", *args, "--far", 0.2).stdout.split()
    )
    assert pl.read_csv(tmp_path / "roc.csv").select("FAR", "TAR").row(-1) == (1, 1)


@pytest.mark.parametrize(
    ("csv_format", "row_count", "expected_message"),
    [
        ("ranking", None, "has only ranks"),
        ("rank", None, "has only ranks"),
        ("distance", -3, "lists only some"),
    ],
)
def test_evaluate_rejects_submission_without_all_distances(
    case_args, csv_format, row_count, expected_message
):
    case, build_args = case_args
    args = build_args(build_submission_rows(case, csv_format)[:row_count])
    assert expected_message in run_evaluate_expecting_error(*args, "--verification")
