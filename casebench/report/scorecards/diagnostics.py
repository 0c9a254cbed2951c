"""A scorecard's diagnostics: mAP by camera pair, the best and worst queries, and garment colours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from casebench.core.sampling import Row
from casebench.scoring.evaluation import EvaluationJob
from casebench.scoring.results import Outcomes
from casebench.scoring.retrieval.labels import GalleryIndex
from casebench.scoring.retrieval.metrics import compute_query_metrics
from casebench.scoring.retrieval.ranking import RetrievalTask

EXAMPLE_COUNT = 3  # of the best queries, and of the worst
TOP_K = 10

# SMPL-reID's column names, then Div-Market's.
_COLOUR_COLUMNS = (("top_colour", "bottom_colour"), ("upper_colour", "lower_colour"))


@dataclass(frozen=True, eq=False)
class CameraPairs:
    """mAP when only one gallery camera's matches count. All negatives stay, as in Market-1501's tables."""

    query_cameras: list[str]
    gallery_cameras: list[str]
    mAP: np.ndarray  # (query cameras, gallery cameras); NaN where no query has a match
    queries: np.ndarray  # the query count of each cell


@dataclass(frozen=True)
class RankedGallery:
    """One query and its nearest gallery images in the first trial, without junk."""

    query: str
    best: bool  # True for one of the best queries, False for one of the worst
    ap: float
    images: list[str]
    right: list[bool]  # whether each image is a true match


def compute_camera_pair_aps(task: RetrievalTask, ap_formula: str) -> np.ndarray:
    """Return (query camera, gallery camera, AP) rows, one for each query and camera that has its match."""
    matches = np.concatenate(task.matches)
    matches = matches[np.lexsort([matches["preceding_negative_count"], matches["camera"], matches["query"]])]
    if not len(matches):
        return np.empty((0, 3))
    is_pair_start = np.r_[True, (np.diff(matches["query"]) != 0) | (np.diff(matches["camera"]) != 0)]
    pair_starts = np.flatnonzero(is_pair_start)
    pair_indices = is_pair_start.cumsum() - 1
    match_counts = np.bincount(pair_indices)
    preceding_negative_counts = np.full((len(pair_starts), match_counts.max()), np.inf)
    match_indices = np.arange(len(pair_indices)) - pair_starts[pair_indices]
    preceding_negative_counts[pair_indices, match_indices] = matches["preceding_negative_count"]
    retrieved_counts = np.isfinite(preceding_negative_counts).sum(axis=1)
    metrics = compute_query_metrics(preceding_negative_counts, retrieved_counts, match_counts)
    return np.column_stack(
        [matches["query_camera"][pair_starts], matches["camera"][pair_starts], metrics[ap_formula]]
    )


def average_camera_pair_aps(pair_aps: np.ndarray, job: EvaluationJob, trial_count: int) -> CameraPairs:
    """Average `pair_aps`, the rows of `compute_camera_pair_aps`, by camera pair."""
    query_cameras, row_indices = np.unique_inverse(pair_aps[:, 0])
    gallery_cameras, column_indices = np.unique_inverse(pair_aps[:, 1])
    ap_sums, counts = np.zeros((2, len(query_cameras), len(gallery_cameras)))
    np.add.at(ap_sums, (row_indices, column_indices), pair_aps[:, 2])
    np.add.at(counts, (row_indices, column_indices), 1)
    camera_names: dict[int, object] = {}
    if dataset := job.dataset:
        for labels, images in (
            (job.ground_truth.queries, dataset.query_items),
            (job.ground_truth.gallery, dataset.gallery_items),
        ):
            codes, first_indices = np.unique(labels.camera, return_index=True)
            names = images["camera"].gather(labels.rows[first_indices])
            camera_names |= dict(zip(codes.tolist(), names, strict=True))
    return CameraPairs(
        query_cameras=[str(camera_names.get(code, int(code))) for code in query_cameras.tolist()],
        gallery_cameras=[str(camera_names.get(code, int(code))) for code in gallery_cameras.tolist()],
        mAP=ap_sums / np.where(counts > 0, counts, np.nan),
        queries=np.rint(counts / trial_count).astype(int),
    )


def rank_example_galleries(
    tasks: Sequence[RetrievalTask], outcomes: Outcomes, job: EvaluationJob, display_names: Mapping[str, str]
) -> list[RankedGallery]:
    """Return the top of the ranking for the best and the worst queries of `tasks`, the first trial."""
    ground_truth = job.ground_truth
    assert ground_truth.query_names is not None
    assert ground_truth.gallery_names is not None
    rows_by_query = dict(zip(ground_truth.query_names, job.submission.query_rows.tolist(), strict=True))
    gallery_names_by_row = dict(
        zip(job.submission.gallery_rows.tolist(), ground_truth.gallery_names, strict=True)
    )
    examples = _select_example_queries(outcomes)
    query_rows = [rows_by_query[outcomes.names[index]] for index, _ in examples]
    top_k_by_query: dict[int, tuple[list[int], list[bool]]] = {}
    for task in tasks:
        top_k_by_query |= _retrieve_top_k(task, query_rows, job)
    galleries = []
    for (index, is_best), query_row in zip(examples, query_rows, strict=True):
        gallery_rows, is_match = top_k_by_query[query_row]
        gallery = RankedGallery(
            query=display_names[outcomes.names[index]],
            best=is_best,
            ap=float(outcomes.ap[0, index]),
            images=[display_names[gallery_names_by_row[row]] for row in gallery_rows],
            right=is_match,
        )
        galleries.append(gallery)
    return galleries


def _select_example_queries(outcomes: Outcomes) -> list[tuple[int, bool]]:
    """Return (query index, is_best) for the best queries, then the worst, each of distinct identities."""
    matched_indices = np.flatnonzero(outcomes.matches[0] > 0)
    order = matched_indices[np.argsort(-outcomes.ap[0, matched_indices], kind="stable")]
    upper_half, lower_half = np.array_split(order, 2)
    examples = []
    for is_best, candidates in ((True, upper_half), (False, lower_half[::-1])):
        first_indices = np.sort(np.unique(outcomes.identities[candidates], return_index=True)[1])
        examples += [(index, is_best) for index in candidates[first_indices[:EXAMPLE_COUNT]].tolist()]
    return examples


def _retrieve_top_k(
    task: RetrievalTask, query_rows: list[int], job: EvaluationJob
) -> dict[int, tuple[list[int], list[bool]]]:
    """Return the nearest gallery rows and their match flags for each of `query_rows` that `task` has."""
    queries = task.queries[np.isin(task.queries.rows, query_rows)]
    if not len(queries):
        return {}
    gallery = GalleryIndex(
        task.gallery[task.distances.argsort_gallery(task.gallery.rows)], job.protocol.outfit_rule
    )
    distances = []
    error_bounds = []
    for block in task.distances.to_high_precision().iter_blocks(queries.rows, gallery.labels.rows):
        all_rows = slice(block.query_count)
        values = block.read_rows(all_rows).astype(float)
        distances += list(values)
        error_bounds += list(
            block.error_bound(all_rows, values) if block.error_bound else np.zeros_like(values)
        )
    top_k_by_query = {}
    for index, (columns, is_same_identity, is_match) in enumerate(
        zip(*gallery.find_same_identity_images(queries), strict=True)
    ):
        match_mask = np.zeros(len(gallery.labels), bool)
        match_mask[columns[is_match]] = True
        query_distances = distances[index] + match_mask * error_bounds[index]
        query_distances[columns[is_same_identity & ~is_match]] = np.inf
        top_k = np.lexsort([match_mask, query_distances])[:TOP_K]  # negatives win ties, as in the scores
        top_k = top_k[np.isfinite(query_distances[top_k])]
        top_k_by_query[int(queries.rows[index])] = (
            gallery.labels.rows[top_k].tolist(),
            match_mask[top_k].tolist(),
        )
    return top_k_by_query


def get_garment_colours(row: Row) -> tuple[str, str] | None:
    """Return the upper and lower garment colours in the manifest row `row` as #rrggbb, if it has them."""
    for upper_column, lower_column in _COLOUR_COLUMNS:
        if all(re.fullmatch("#[0-9a-f]{6}", str(row.get(name))) for name in (upper_column, lower_column)):
            return row[upper_column], row[lower_column]
    return None
