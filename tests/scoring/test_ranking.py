"""The ranking core against the reference implementations."""

import tracemalloc

import numpy as np
import pytest
from helpers import reference_scorer
from helpers.reference_scorer import permute_gallery_labels, sample_features, sample_labels

from casebench import Reranking, score_distances, score_embeddings
from casebench.scoring.retrieval import embedding_distances, ranking
from casebench.scoring.retrieval.labels import Labels, compute_junk_mask

PROTOCOLS = ("market", "same-clothes", "clothes-changing")


@pytest.fixture(params=["small", "large"])
def problem_size(request, monkeypatch):
    """For "large", force the code path of large inputs: float32, with many blocks, tiles and chunks."""
    if request.param == "large":
        monkeypatch.setattr(embedding_distances, "MAX_FLOAT64_MULTIPLICATIONS", 0)
        monkeypatch.setattr(embedding_distances, "MAX_BLOCK_BYTES", 20_000)
        monkeypatch.setattr(embedding_distances, "MAX_TILE_ELEMENTS", 3000)
        monkeypatch.setattr(ranking, "CHUNK_ELEMENT_COUNT", 700)


def assert_matches_reference(result, distances, labels, protocol="market"):
    pessimistic = reference_scorer.compute_metrics(distances, labels, protocol)
    optimistic = reference_scorer.compute_metrics(distances, labels, protocol, optimistic=True)
    ap_column = 1 if result.ap == "step" else 2
    actual = result.per_query().select("first_match", "AP", "INP").to_numpy()
    np.testing.assert_allclose(actual, pessimistic[:, [0, ap_column, 3]], rtol=1e-12)
    expected_cmc = [(pessimistic[:, 0] <= k + 1).mean() for k in range(len(result.cmc))]
    np.testing.assert_allclose(result.cmc, expected_cmc)
    optimistic_map = (result.best_case or result.scores)["mAP"]
    assert optimistic_map == pytest.approx(optimistic[:, ap_column].mean(), rel=1e-12)
    assert result.skipped == len(distances) - len(pessimistic)


@pytest.mark.parametrize(
    ("outfits", "expected_indices"), [("any", [0, 1]), ("same", [0, 1, 3]), ("other", [0, 1, 2])]
)
def test_compute_junk_mask_excludes_only_same_identity_pairs(outfits, expected_indices):
    identity, camera, outfit = np.indices((2, 2, 2)).reshape(3, -1)
    gallery = Labels(np.arange(8), identity, camera, outfit)
    assert np.flatnonzero(compute_junk_mask(gallery[:1], gallery, outfits)).tolist() == expected_indices


@pytest.mark.parametrize("seed", range(40))
def test_score_distances_matches_reference_with_ties_and_junk(problem_size, seed):
    rng = np.random.default_rng(seed)
    labels = sample_labels(rng, rng.integers(1, 30), rng.integers(2, 300), rng.integers(1, 20))
    shape = len(labels["query_ids"]), len(labels["gallery_ids"])
    dtype = [np.float16, np.float32, np.float64, np.uint8, np.int64][seed % 5]
    distances = rng.integers(0, rng.choice([1, 3, 50, 250]), shape).astype(dtype, "CF"[seed % 2])
    distances.flags.writeable = False
    protocol = PROTOCOLS[seed % 3]
    ap = ["step", "trapezoid"][seed // 2 % 2]
    result = score_distances(distances, **labels, protocol=protocol, ap=ap)
    assert_matches_reference(result, distances, labels, protocol)

    order = rng.permutation(shape[1])
    permuted_result = score_distances(
        distances[:, order], **permute_gallery_labels(labels, order), protocol=protocol, ap=ap
    )
    assert permuted_result.to_dict() == result.to_dict()


def resample_with_duplicates(rng, features):
    return features[rng.integers(len(features) // 3, size=len(features))]


DISTORTIONS = {
    "none": lambda rng, x: x,
    "duplicates": resample_with_duplicates,
    "near duplicates": lambda rng, x: (
        resample_with_duplicates(rng, x) + 1e-6 * rng.standard_normal(x.shape, np.float32)
    ),
    "collapsed": lambda rng, x: np.full_like(x, 0.1),
    "zero rows": lambda rng, x: x * (rng.random((len(x), 1)) > 0.2),
    "signs": lambda rng, x: np.sign(x).astype(np.int8),
    "scaled signs": lambda rng, x: np.sign(x) * np.float32(0.3),
    "small integers": lambda rng, x: np.abs(x).round(),
    "float16": lambda rng, x: (x * 3000).astype(np.float16),
    "offset": lambda rng, x: x + 1000,
    "float64 offset": lambda rng, x: x.astype(float) + 1e4,
    "far clusters": lambda rng, x: x + np.float32(300) * rng.choice(np.float32([-1, 1]), (len(x), 1)),
    "huge": lambda rng, x: x * np.float32(1e30),
    "tiny": lambda rng, x: x * np.float32(1e-30),
    "huge float64": lambda rng, x: x.astype(float) * 1e200,
    "one outlier": lambda rng, x: np.concatenate([x[:-1], x[-1:] * np.float32(1e25)]) if len(x) > 50 else x,
}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("distortion", DISTORTIONS)
@pytest.mark.parametrize("seed", range(2))
def test_score_embeddings_matches_extended_precision_reference(problem_size, metric, distortion, seed):
    rng = np.random.default_rng(seed)
    labels = sample_labels(rng, query_count=25, gallery_size=190, identity_count=12)
    queries, gallery = (
        DISTORTIONS[distortion](rng, features)
        for features in sample_features(rng, labels, feature_dim=[37, 256][seed], centre_std=0.3)
    )
    queries.flags.writeable = gallery.flags.writeable = False
    result = score_embeddings(queries, gallery, **labels, metric=metric)
    assert_matches_reference(result, reference_scorer.compute_distances(queries, gallery, metric), labels)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_score_embeddings_is_order_invariant_on_large_gallery_near_chance_level(metric):
    """High ranks are computed in float32, but must not depend on gallery order, and duplicates must tie."""
    rng = np.random.default_rng(0)
    labels = sample_labels(rng, query_count=150, gallery_size=6001, identity_count=300)
    queries, gallery = sample_features(rng, labels, feature_dim=333, centre_std=0.05)
    gallery[3001:] = gallery[:3000]
    assert queries.size * len(gallery) > embedding_distances.MAX_FLOAT64_MULTIPLICATIONS
    result = score_embeddings(queries, gallery, **labels, metric=metric)

    order = rng.permutation(len(gallery))
    permuted_result = score_embeddings(
        queries, gallery[order], **permute_gallery_labels(labels, order), metric=metric
    )
    assert permuted_result.to_dict() == result.to_dict()

    unique_gallery = gallery[:3001].astype(float)
    norms = np.linalg.norm(unique_gallery, axis=1)
    products = queries @ unique_gallery.T
    distances = norms**2 / 2 - products if metric == "euclidean" else -products / norms
    distances = np.hstack([distances, distances[:, :3000]])
    pessimistic_map = reference_scorer.compute_metrics(distances, labels)[:, 1].mean()
    optimistic_map = reference_scorer.compute_metrics(distances, labels, optimistic=True)[:, 1].mean()
    assert result.mAP == pytest.approx(pessimistic_map, rel=1e-6)
    assert result.best_case["mAP"] == pytest.approx(optimistic_map, rel=1 / ranking.MAX_EXACT_RANK)


def test_score_embeddings_allocates_one_block_at_a_time(monkeypatch):
    monkeypatch.setattr(embedding_distances, "MAX_BLOCK_BYTES", 8 << 20)
    monkeypatch.setattr(embedding_distances, "MAX_TILE_ELEMENTS", 1 << 18)
    monkeypatch.setattr("casebench.core.thread_pool.get_usable_cpu_count", lambda: 2)
    monkeypatch.setattr(ranking, "CHUNK_ELEMENT_COUNT", 1 << 18)
    rng = np.random.default_rng(0)
    labels = sample_labels(rng, query_count=600, gallery_size=50_000, identity_count=2000)
    queries, gallery = sample_features(rng, labels, feature_dim=256)
    tracemalloc.start()
    try:
        score_embeddings(queries, gallery, **labels)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30e6  # the gallery takes 51 MB, and all distances would take 120 MB


@pytest.mark.parametrize(("k1", "k2", "blend"), [(20, 6, 0.3), (5, 1, 0.5), (7, 12, 0.1), (200, 6, 0.3)])
def test_reranking_matches_reference(problem_size, k1, k2, blend):
    rng = np.random.default_rng(k1)
    labels = sample_labels(rng, query_count=20, gallery_size=130, identity_count=10)
    labels["gallery_ids"] = abs(labels["gallery_ids"])
    queries, gallery = sample_features(rng, labels, feature_dim=16, centre_std=0.7)
    result = score_embeddings(queries, gallery, **labels, rerank=Reranking(k1, k2, blend))
    assert_matches_reference(
        result, reference_scorer.compute_reranked_distances(queries, gallery, k1, k2, blend), labels
    )


def test_reranking_ties_duplicates_in_any_gallery_order(problem_size):
    rng = np.random.default_rng(0)
    labels = sample_labels(rng, query_count=20, gallery_size=150, identity_count=10)
    queries, gallery = sample_features(rng, labels, feature_dim=16)
    gallery = resample_with_duplicates(rng, gallery)
    order = rng.permutation(150)
    result = score_embeddings(queries, gallery, **labels, rerank=True)
    permuted_result = score_embeddings(
        queries, gallery[order], **permute_gallery_labels(labels, order), rerank=True
    )
    assert permuted_result.to_dict() == result.to_dict()
    assert result.best_case["mAP"] > result.mAP
