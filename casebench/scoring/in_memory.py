"""Score arrays or tensors that are already in memory, as in a training loop."""

from collections.abc import Sequence
from dataclasses import replace

from casebench.core.arrays import Array, validate_matrix
from casebench.scoring.config import Reranking, ScoringConfig
from casebench.scoring.ground_truth import (
    build_ground_truth_from_arrays,
)
from casebench.scoring.protocols import find_protocol
from casebench.scoring.results import Result
from casebench.scoring.retrieval.distances import DenseDistances
from casebench.scoring.scorer import score_submission
from casebench.scoring.submissions.base import (
    _align_by_order,
    align_embeddings,
)


def score_embeddings(
    queries: Array,
    gallery: Array,
    query_ids: Array,
    gallery_ids: Array,
    query_cameras: Array = None,
    gallery_cameras: Array = None,
    *,
    query_outfits: Array = None,
    gallery_outfits: Array = None,
    protocol: str = "market",
    metric: str = "euclidean",
    ap: str = "step",
    unmatched: str = "skip",
    rerank: Reranking | bool = False,
    subtract_camera_mean: bool = False,
    method: str = "embeddings",
    seed: int = 0,
    verification: Sequence[float] | bool = False,
) -> Result:
    """Score `queries` against `gallery`, both shaped (image_count, feature_dim).

    Identity -1 is junk. Without `query_cameras` and `gallery_cameras` there is no camera rule.
    """
    config = ScoringConfig(
        metric=metric,
        ap=ap,
        unmatched=unmatched,
        rerank=rerank,
        seed=seed,
        subtract_camera_mean=subtract_camera_mean,
        verification=verification,
    )
    ground_truth = build_ground_truth_from_arrays(
        "arrays", (query_ids, gallery_ids), (query_cameras, gallery_cameras), (query_outfits, gallery_outfits)
    )
    submission = align_embeddings(method, queries, gallery, ground_truth)
    return score_submission(submission, ground_truth, find_protocol(protocol, ground_truth), config)


def score_distances(
    distances: Array,
    query_ids: Array,
    gallery_ids: Array,
    query_cameras: Array = None,
    gallery_cameras: Array = None,
    *,
    query_outfits: Array = None,
    gallery_outfits: Array = None,
    protocol: str = "market",
    ap: str = "step",
    unmatched: str = "skip",
    method: str = "distances",
    seed: int = 0,
    matrix_type: str | None = None,
    verification: Sequence[float] | bool = False,
) -> Result:
    """Score `distances`, shaped (query_count, gallery_count). The labels are as in `score_embeddings`.

    `matrix_type` is "distance" or "similarity". By default the values are distances, and a matrix in which
    true matches have clearly higher values than other pairs is rejected.
    """
    config = ScoringConfig(
        ap=ap, unmatched=unmatched, seed=seed, matrix_type=matrix_type, verification=verification
    )
    ground_truth = build_ground_truth_from_arrays(
        "arrays", (query_ids, gallery_ids), (query_cameras, gallery_cameras), (query_outfits, gallery_outfits)
    )
    values = validate_matrix(distances, "distances", len(ground_truth.queries), ground_truth.gallery_count)
    matrix = DenseDistances(values, "distances[{}, {}]".format, matrix_type == "similarity")
    submission = replace(_align_by_order(method, matrix, ground_truth), has_direction=matrix_type is not None)
    return score_submission(submission, ground_truth, find_protocol(protocol, ground_truth), config)
