"""The ranking core: count the negatives that are nearer than each match, without sorting the gallery.

A negative is a gallery image of another identity. Ties are scored twice: the pessimistic metrics rank
negatives first, and the optimistic metrics rank matches first.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from casebench.core.arrays import split_into_slices
from casebench.core.thread_pool import parallel_map
from casebench.scoring.retrieval.distances import CHUNK_ELEMENT_COUNT, DistanceBlock, Distances
from casebench.scoring.retrieval.labels import GalleryIndex, Labels, OutfitRule
from casebench.scoring.retrieval.metrics import METRICS_DTYPE, compute_query_metrics

MAX_EXACT_RANK = 200  # rounding changes a rank r by less than r / MAX_EXACT_RANK, so ranks up to it are exact
PAIR_REFINEMENT_COST = 128  # the cost of refining one pair, in elements of a high-precision row

RANKING_DTYPE = np.dtype(
    [
        ("match_count", int),
        ("ranked_negative_count", int),  # set only for a query that has matches, none of which is ranked
        ("pessimistic", METRICS_DTYPE),
        ("optimistic", METRICS_DTYPE),
        ("is_resolved", bool),  # False if the query must be ranked again in high precision
    ]
)
"""One record per query."""

MATCH_DTYPE = np.dtype(
    [("query", int), ("query_camera", int), ("camera", int), ("preceding_negative_count", float)]
)
"""One record per match. `query` is from `Labels.rows`. The count is infinite if the match is unranked."""


@dataclass(frozen=True, eq=False)
class RetrievalTask:
    """A group of queries against one gallery. The `rows` of both index `distances`."""

    trial: int
    distances: Distances
    queries: Labels
    gallery: Labels
    matches: list[np.ndarray] = field(default_factory=list)  # the ranks of true matches, if requested


def rank_queries(
    distances: Distances,
    queries: Labels,
    gallery: Labels,
    outfits: OutfitRule = "any",
    rank_by_identity: bool = False,
    match_log: list[np.ndarray] | None = None,
) -> np.ndarray:
    """Return one RANKING_DTYPE record per query.

    If `rank_by_identity` is True, the rank of the first match counts identities instead of images.
    MATCH_DTYPE arrays are appended to `match_log`, in unspecified order.
    """
    rankings = np.zeros(len(queries), RANKING_DTYPE)
    if not len(queries) or not len(gallery):
        return rankings
    gallery_index = GalleryIndex(gallery[distances.argsort_gallery(gallery.rows)], outfits)

    def rank_subset(source: Distances, query_indices: np.ndarray) -> None:
        start = 0
        for block in source.iter_blocks(queries.rows[query_indices], gallery_index.labels.rows):
            block_indices = query_indices[start : start + block.query_count]
            start += block.query_count
            task = partial(
                _rank_chunk, source, block, queries[block_indices], gallery_index, rank_by_identity, match_log
            )
            chunks = split_into_slices(block.query_count, CHUNK_ELEMENT_COUNT // len(gallery))
            rankings[block_indices] = np.concatenate(list(parallel_map(task, chunks)))

    if not rank_by_identity:
        rank_subset(distances, np.arange(len(queries)))
    unresolved_indices = np.flatnonzero(~rankings["is_resolved"])
    if len(unresolved_indices):
        rank_subset(distances.to_high_precision(), unresolved_indices)
    return rankings


@dataclass(frozen=True)
class _Chunk:
    """The distances of consecutive queries, split into negatives and matches."""

    negative_distances: np.ndarray  # (query_count, gallery_size); infinite at the query's identity
    match_distances: np.ndarray  # (query_count, max_image_count); infinite except at ranked matches
    match_columns: np.ndarray  # the gallery index of each element of `match_distances`
    lower_bounds: np.ndarray  # per match, nearest first: distances up to this are certainly nearer
    upper_bounds: np.ndarray  # per match, nearest first: distances above this are certainly farther


def _rank_chunk(
    source: Distances,
    block: DistanceBlock,
    block_queries: Labels,
    gallery: GalleryIndex,
    rank_by_identity: bool,
    match_log: list[np.ndarray] | None,
    rows: slice,
) -> np.ndarray:
    queries = block_queries[rows]
    negative_distances = block.read_rows(rows)
    query_count, gallery_size = negative_distances.shape
    match_columns, is_same_identity, is_match = gallery.find_same_identity_images(queries)
    flat_indices = match_columns + np.arange(query_count)[:, None] * gallery_size
    match_distances = np.where(is_match, negative_distances.take(flat_indices), np.inf)
    negative_distances.put(flat_indices[is_same_identity], np.inf)

    match_counts = is_match.sum(axis=1)
    sorted_distances = np.sort(match_distances, axis=1)[:, : max(match_counts.max(), 1)]
    is_retrieved = sorted_distances < np.inf
    retrieved_counts = is_retrieved.sum(axis=1)
    error_bounds = block.error_bound(rows, sorted_distances) if block.error_bound else 0
    with np.errstate(over="ignore"):
        lower_bounds = np.nextafter(sorted_distances - error_bounds, -np.inf)
        upper_bounds = sorted_distances + error_bounds
    chunk = _Chunk(negative_distances, match_distances, match_columns, lower_bounds, upper_bounds)

    thresholds = [lower_bounds, upper_bounds]
    if block.is_approximate:
        thresholds.append(sorted_distances)
    max_thresholds = upper_bounds[np.arange(query_count), retrieved_counts - 1]
    negative_counts = _count_less_equal(
        negative_distances, np.stack(thresholds, axis=1), np.where(retrieved_counts, max_thresholds, -np.inf)
    )
    optimistic_counts = negative_counts[:, 0]
    pessimistic_counts = negative_counts[:, 1]
    is_resolved = np.ones(query_count, bool)
    if block.is_approximate:
        candidate_counts = pessimistic_counts - optimistic_counts
        zero_based_ranks = optimistic_counts + np.arange(optimistic_counts.shape[1])
        is_ambiguous = is_retrieved & (candidate_counts * MAX_EXACT_RANK > zero_based_ranks)
        costs = ((candidate_counts + 2) * is_ambiguous).sum(axis=1) * PAIR_REFINEMENT_COST
        is_resolved = costs <= max(gallery_size, 8 * PAIR_REFINEMENT_COST)
        optimistic_counts, pessimistic_counts = _refine_counts(
            source,
            chunk,
            queries,
            gallery,
            is_ambiguous=is_ambiguous & is_resolved[:, None],
            certain_counts=optimistic_counts,
            approximate_counts=negative_counts[:, 2],
        )

    rankings = np.zeros(query_count, RANKING_DTYPE)
    rankings["match_count"] = match_counts
    rankings["is_resolved"] = is_resolved
    rankings["pessimistic"] = compute_query_metrics(pessimistic_counts, retrieved_counts, match_counts)
    if np.array_equal(optimistic_counts, pessimistic_counts):
        rankings["optimistic"] = rankings["pessimistic"]
    else:
        rankings["optimistic"] = compute_query_metrics(optimistic_counts, retrieved_counts, match_counts)
    if rank_by_identity:
        for tie_policy, bounds in (("optimistic", lower_bounds), ("pessimistic", upper_bounds)):
            identity_counts = _count_identities(negative_distances <= bounds[:, :1], gallery)
            rankings[tie_policy]["first_match_rank"] = np.where(retrieved_counts, 1 + identity_counts, np.nan)
    is_missed = (retrieved_counts == 0) & (match_counts > 0)
    if is_missed.any():
        is_ranked = negative_distances[is_missed] < np.inf
        ranked_counts = _count_identities(is_ranked, gallery) if rank_by_identity else is_ranked.sum(axis=1)
        rankings["ranked_negative_count"][is_missed] = ranked_counts
    if match_log is not None:
        is_logged = is_match & is_resolved[:, None]
        logged_counts = np.where(is_retrieved, pessimistic_counts, np.inf)
        match_log.append(_build_match_records(chunk, queries, gallery, is_logged, logged_counts))
    return rankings


def _build_match_records(
    chunk: _Chunk, queries: Labels, gallery: GalleryIndex, is_match: np.ndarray, negative_counts: np.ndarray
) -> np.ndarray:
    """Return a MATCH_DTYPE record where `is_match` is True. `negative_counts` is ordered nearest first."""
    order = np.where(is_match, chunk.match_distances, np.nan).argsort(axis=1)[:, : negative_counts.shape[1]]
    rows, match_indices = np.nonzero(np.take_along_axis(is_match, order, axis=1))
    cameras = gallery.labels.camera[chunk.match_columns[rows, order[rows, match_indices]]]
    return np.rec.fromarrays(
        [queries.rows[rows], queries.camera[rows], cameras, negative_counts[rows, match_indices]], MATCH_DTYPE
    )


def _count_less_equal(values: np.ndarray, thresholds: np.ndarray, max_thresholds: np.ndarray) -> np.ndarray:
    """Return, for each row and each of its `thresholds`, the number of `values` at or below the threshold.

    Counts are valid only for thresholds up to the row's entry in `max_thresholds`.
    """
    row_count, column_count = values.shape
    is_candidate = np.zeros(-(-values.size // 4) * 4, bool)
    np.less_equal(values, max_thresholds[:, None], out=is_candidate[: values.size].reshape(values.shape))
    if np.count_nonzero(is_candidate) > is_candidate.size // 3:
        sorted_rows = list(np.sort(values, axis=1))
    else:
        flat_indices = _find_nonzero_indices(is_candidate)
        candidates = values.take(flat_indices)
        row_starts = flat_indices.searchsorted(np.arange(row_count + 1) * column_count)
        sorted_rows = [candidates[start:stop] for start, stop in pairwise(row_starts.tolist())]
        for row in sorted_rows:
            row.sort()
    return np.array(
        [
            row.searchsorted(row_thresholds, "right")
            for row, row_thresholds in zip(sorted_rows, thresholds, strict=True)
        ]
    )


def _find_nonzero_indices(mask: np.ndarray) -> np.ndarray:
    """Return `np.flatnonzero(mask)`, faster for a sparse `mask` whose size is a multiple of 4."""
    words = mask.view(np.uint32)
    word_indices = np.flatnonzero(words != 0)
    byte_indices = np.flatnonzero(words.take(word_indices).view(bool))
    return (4 * (word_indices - np.arange(len(word_indices)))).take(byte_indices >> 2) + byte_indices


def _count_identities(mask: np.ndarray, gallery: GalleryIndex) -> np.ndarray:
    """Return the number of distinct identities among the gallery images that each row of `mask` selects."""
    identities, identity_indices = np.unique(gallery.labels.identity, return_inverse=True)
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    is_present = np.zeros((len(mask), len(identities)), bool)
    is_present[rows, identity_indices[columns]] = True
    return is_present.sum(axis=1)


def _refine_counts(
    source: Distances,
    chunk: _Chunk,
    queries: Labels,
    gallery: GalleryIndex,
    is_ambiguous: np.ndarray,
    certain_counts: np.ndarray,
    approximate_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the optimistic and the pessimistic number of negatives before each match.

    Each ambiguous match is compared in high precision with the negatives within its bounds.
    """
    rows, match_indices = np.nonzero(is_ambiguous)
    if not len(rows):
        return approximate_counts, approximate_counts
    bounds = zip(rows, chunk.lower_bounds[is_ambiguous], chunk.upper_bounds[is_ambiguous], strict=True)
    candidate_columns = [
        np.flatnonzero((chunk.negative_distances[row] > lower) & (chunk.negative_distances[row] <= upper))
        for row, lower, upper in bounds
    ]
    match_order = chunk.match_distances[rows].argsort(axis=1)
    match_columns = chunk.match_columns[rows, match_order[np.arange(len(rows)), match_indices]]
    candidate_to_match = np.repeat(np.arange(len(rows)), [len(columns) for columns in candidate_columns])
    signs = source.compare_pairs(
        queries.rows[rows[candidate_to_match]],
        gallery.labels.rows[np.concatenate(candidate_columns)],
        gallery.labels.rows[match_columns[candidate_to_match]],
    )

    def count_negatives(is_preceding: np.ndarray) -> np.ndarray:
        counts = approximate_counts.copy()
        preceding_counts = np.bincount(candidate_to_match[is_preceding], minlength=len(rows))
        counts[is_ambiguous] = certain_counts[is_ambiguous] + preceding_counts
        counts[chunk.upper_bounds == np.inf] = chunk.negative_distances.shape[1]
        counts.sort(axis=1)  # refinement can reorder matches
        return counts

    return count_negatives(signs < 0), count_negatives(signs <= 0)
