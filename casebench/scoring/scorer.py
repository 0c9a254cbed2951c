"""Compute a result from distances and ground truth, under one protocol."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.scoring.config import ScoringConfig
from casebench.scoring.ground_truth import GroundTruth
from casebench.scoring.protocols import NO_CAMERAS_SUFFIX, Protocol
from casebench.scoring.results import Outcomes, Result
from casebench.scoring.retrieval.camera_centring import subtract_camera_means
from casebench.scoring.retrieval.distances import Distances
from casebench.scoring.retrieval.embedding_distances import EmbeddingDistances
from casebench.scoring.retrieval.labels import Labels
from casebench.scoring.retrieval.ranking import RANKING_DTYPE, RetrievalTask, rank_queries
from casebench.scoring.submissions.base import AlignedSubmission
from casebench.scoring.trials import SplitFile, sample_trials
from casebench.scoring.verification import compute_verification

# The test for a reversed matrix samples one query per identity, and a strided subset of the negatives.
MAX_DIRECTION_QUERIES = 200
MAX_DIRECTION_NEGATIVES = 500
DIRECTION_Z_SCORE = 3


class NoMatchError(CasebenchError):
    """No query has a true match under a protocol."""


RetrievalCallback = Callable[[RetrievalTask], None]


def score_submission(
    submission: AlignedSubmission,
    ground_truth: GroundTruth,
    protocol: Protocol,
    config: ScoringConfig,
    split_file: SplitFile | None = None,
    on_ranked: RetrievalCallback | None = None,
) -> Result:
    """Score by `config.metric`, else `submission.metric`, else Euclidean with the cosine result attached.

    `on_ranked` is called with each retrieval task of the main result, after it is ranked.
    """
    if config.subtract_camera_mean:
        _check_camera_centring_inputs(submission, ground_truth)
    if config.false_accept_rates and submission.has_only_ranks:
        raise CasebenchError(
            f"--verification (verification=) needs distances, and {submission.source} has only ranks. Submit "
            "embeddings, a matrix, or pairs with distances or scores."
        )
    trials = sample_trials(protocol, ground_truth, split_file)
    queries = trials[0][0]
    aligned_trials = _align_trials(submission, ground_truth, trials)
    galleries = [gallery for _, gallery in aligned_trials]

    def compute_result(distances: Distances, on_ranked: RetrievalCallback | None = None) -> Result:
        tasks = (RetrievalTask(trial, distances, *labels) for trial, labels in enumerate(aligned_trials))
        ranks = np.stack([_rank_trial(task, protocol, config, on_ranked) for task in tasks])
        has_match = (ranks["match_count"] > 0).all(axis=0)
        if not has_match.any():
            reason = _explain_no_match(*protocol.select_images(ground_truth), protocol)
            raise NoMatchError(
                f"No query of {ground_truth.name} has a match under the {protocol.name} protocol: {reason}."
            )
        is_counted = has_match | (config.unmatched == "zero")
        pessimistic, optimistic = (
            _collect_metrics(ranks[:, is_counted], tie_order, ground_truth, queries[is_counted], config.ap)
            for tie_order in ("pessimistic", "optimistic")
        )
        scores = pessimistic.compute_scores()
        optimistic_scores = optimistic.compute_scores()
        return Result(
            method=submission.method,
            dataset=ground_truth.name,
            edition=ground_truth.edition,
            fingerprint=ground_truth.fingerprint,
            protocol=protocol.name + (NO_CAMERAS_SUFFIX if ground_truth.ignores_cameras else ""),
            distance=distances.metric if isinstance(distances, EmbeddingDistances) else "submitted",
            reranking=config.reranking,
            ap=config.ap,
            queries=int(is_counted.sum()),
            skipped=int((~is_counted).sum()),
            unmatched=int((~has_match).sum()),
            gallery=len(galleries[0]),
            trials=len(galleries),
            **scores,
            lower_bound=scores["mINP"] is None,
            best_case=None if optimistic_scores == scores else optimistic_scores,
            seed=config.seed,
            outcomes=pessimistic,
            camera_rule=ground_truth.has_camera_rule,
            changes_clothes=ground_truth.changes_clothes and protocol.outfit_rule != "same",
            camera_centred=config.subtract_camera_mean,
            ranks_tracklets=ground_truth.ranks_tracklets,
        )

    def compute_main_result(distances: Distances) -> Result:
        result = compute_result(distances, on_ranked)
        if not config.false_accept_rates:
            return result
        tasks = [
            task
            for trial, labels in enumerate(aligned_trials)
            for _, task in _split_trial(RetrievalTask(trial, distances, *labels), protocol, config)
        ]
        verification = compute_verification(
            tasks, protocol.outfit_rule, config.false_accept_rates, config.seed
        )
        return replace(result, verification=verification)

    distances = submission.distances
    if not isinstance(distances, EmbeddingDistances):
        return compute_main_result(distances)
    metric = config.metric or submission.metric
    result = compute_main_result(replace(distances, metric=metric or "euclidean"))
    if metric:
        return result
    has_equal_norms = all(distances.gallery.has_equal_norms(gallery.rows) for gallery in galleries)
    if has_equal_norms and not config.subtract_camera_mean:  # subtraction makes the norms differ
        return result
    cosine_result = compute_result(replace(distances, metric="cosine"))
    return result if cosine_result.scores == result.scores else replace(result, cosine=cosine_result)


def _align_trials(
    submission: AlignedSubmission, ground_truth: GroundTruth, trials: list[tuple[Labels, Labels]]
) -> list[tuple[Labels, Labels]]:
    """Return `trials` with `rows` that index the submission's distances, which must cover them."""
    _check_submission_complete(submission, ground_truth, trials)
    aligned_trials = [
        (
            replace(queries, rows=submission.query_rows[queries.rows]),
            replace(gallery, rows=submission.gallery_rows[gallery.rows]),
        )
        for queries, gallery in trials
    ]
    if not submission.has_direction:
        _check_matrix_direction(submission, *aligned_trials[0])
    return aligned_trials


def _rank_trial(
    trial_task: RetrievalTask, protocol: Protocol, config: ScoringConfig, on_ranked: RetrievalCallback | None
) -> np.ndarray:
    ranks = np.zeros(len(trial_task.queries), RANKING_DTYPE)
    for query_indices, task in _split_trial(trial_task, protocol, config):
        match_log = task.matches if on_ranked else None
        ranks[query_indices] = rank_queries(
            task.distances,
            task.queries,
            task.gallery,
            protocol.outfit_rule,
            protocol.ranks_identities,
            match_log,
        )
        if on_ranked and match_log:
            on_ranked(task)
    return ranks


def _split_trial(
    trial_task: RetrievalTask, protocol: Protocol, config: ScoringConfig
) -> Iterator[tuple[np.ndarray, RetrievalTask]]:
    """Yield each group of queries' indices in the trial, and its task with post-processed distances."""
    distances = trial_task.distances
    queries = trial_task.queries
    if not len(queries) or not len(trial_task.gallery):
        return
    if config.subtract_camera_mean:
        assert isinstance(distances, EmbeddingDistances)
        distances = subtract_camera_means(distances, queries, trial_task.gallery)
    if config.reranking:
        from casebench.scoring.retrieval.reranking import RerankedDistances  # imports SciPy

        if not isinstance(distances, EmbeddingDistances):
            raise CasebenchError(
                "Re-ranking needs the distances between gallery images, which only embeddings provide. "
                "Submit embeddings, or omit --rerank (rerank=)."
            )
        distances = RerankedDistances(distances, queries.rows, trial_task.gallery.rows, config.reranking)
    for query_indices, gallery in protocol.group_queries(queries, trial_task.gallery):
        yield query_indices, RetrievalTask(trial_task.trial, distances, queries[query_indices], gallery)


def _collect_metrics(
    ranks: np.ndarray, tie_order: str, ground_truth: GroundTruth, queries: Labels, ap: str
) -> Outcomes:
    has_match = ranks["match_count"] > 0
    metrics = ranks[tie_order]
    names = ground_truth.query_names or range(len(ground_truth.queries))
    return Outcomes(
        names=[str(names[row]) for row in queries.rows.tolist()],
        identities=ground_truth.query_identities[queries.rows],
        matches=ranks["match_count"],
        first=np.where(has_match, metrics["first_match_rank"], np.inf),
        missed=ranks["ranked_negative_count"],
        ap=np.where(has_match, metrics[ap], 0),
        inp=np.where(has_match, metrics["inp"], 0),
        weights=None if queries.subset is None else _compute_subset_weights(queries.subset),
    )


def _compute_subset_weights(subsets: np.ndarray) -> np.ndarray:
    """Return a weight for each query, with mean 1, that makes every subset count equally."""
    _, subset_indices, query_counts = np.unique(subsets, return_inverse=True, return_counts=True)
    return (query_counts.mean() / query_counts)[subset_indices]


def _check_camera_centring_inputs(submission: AlignedSubmission, ground_truth: GroundTruth) -> None:
    option = "--subtract-camera-mean (subtract_camera_mean=)"
    if not isinstance(submission.distances, EmbeddingDistances):
        raise CasebenchError(
            f"{option} needs embeddings, and {submission.source} has none. Submit embeddings, or omit it."
        )
    if "camera" not in ground_truth.label_names:
        raise CasebenchError(
            f"{option} needs camera labels, and there are none for {ground_truth.name}. Add them, or omit it."
        )


def _check_submission_complete(
    submission: AlignedSubmission, ground_truth: GroundTruth, trials: list[tuple[Labels, Labels]]
) -> None:
    query_rows = np.concatenate([queries.rows for queries, _ in trials])
    gallery_rows = np.concatenate([gallery.rows for _, gallery in trials])
    items = "tracklets" if ground_truth.ranks_tracklets else "images"
    for split, required_rows, submitted_rows, names in (
        ("query", query_rows, submission.query_rows, ground_truth.query_names),
        ("gallery", gallery_rows, submission.gallery_rows, ground_truth.gallery_names),
    ):
        if names and len(missing_rows := np.unique(required_rows[submitted_rows[required_rows] < 0])):
            raise CasebenchError(
                f"{submission.source} lacks {len(missing_rows):,} of the {len(np.unique(required_rows)):,} "
                f"{split} {items} of {ground_truth.name}, starting with {names[missing_rows[0]]!r}. Add "
                "them. To score a subset, pass a CSV of that subset as the dataset."
            )


def _check_matrix_direction(submission: AlignedSubmission, queries: Labels, gallery: Labels) -> None:
    """Reject a matrix in which true matches have significantly higher values than negatives.

    The statistic is each sampled query's AUC minus 0.5. Its variance under a random ranking is at most that
    of one match's rank, however the matches of one identity are correlated.
    """
    if not len(queries) or not len(gallery):
        return
    _, query_indices = np.unique(queries.identity, return_index=True)
    queries = queries[query_indices[:: math.ceil(len(query_indices) / MAX_DIRECTION_QUERIES)]]
    block = next(submission.distances.iter_blocks(queries.rows, gallery.rows))
    stride = math.ceil(len(gallery) / MAX_DIRECTION_NEGATIVES)
    deviation = 0.0
    variance = 0.0
    for index in range(len(queries)):
        values = block.read_rows(slice(index, index + 1))[0]
        is_same_identity = gallery.identity == queries.identity[index]
        positives = values[is_same_identity & (gallery.junk_key != queries.junk_key[index])]
        negatives = values[::stride][~is_same_identity[::stride]]
        if len(positives) and len(negatives):
            higher_fraction = (positives[:, None] > negatives).mean()
            lower_fraction = (positives[:, None] < negatives).mean()
            deviation += (higher_fraction - lower_fraction) / 2
            variance += (len(negatives) + 2) / (12 * len(negatives))
            if deviation < -DIRECTION_Z_SCORE * math.sqrt(variance):  # clearly distances
                return
    if deviation > DIRECTION_Z_SCORE * math.sqrt(variance):
        raise CasebenchError(
            f"{submission.source}: true matches have higher values than other pairs, so the matrix looks "
            "like similarities. Set --matrix-type (matrix_type=) to 'similarity', or to 'distance' to score "
            "it as it is."
        )


def _explain_no_match(queries: Labels, gallery: Labels, protocol: Protocol) -> str:
    if not len(queries) or not len(gallery):
        return f"it leaves no {'gallery' if len(queries) else 'query'} images"
    shared_identities = np.intersect1d(queries.identity, gallery.identity)
    if not len(shared_identities):
        return "no query's identity is in the gallery. Check that both splits use the same labels"
    identity_cameras = {
        pair for labels in (queries, gallery) for pair in zip(labels.identity, labels.camera, strict=True)
    }
    pair_count = np.isin([identity for identity, _ in identity_cameras], shared_identities).sum()
    if pair_count == len(shared_identities):
        return (
            "each identity appears in one camera only, and images from the query's camera are junk. To score "
            "without that rule, set --no-cameras (ignore_cameras=True), or omit the camera arrays"
        )
    outfit_clause = {"any": "", "same": " in the same outfit", "other": " in another outfit"}[
        protocol.outfit_rule
    ]
    return f"no identity appears in another camera{outfit_clause}. Choose another protocol"
