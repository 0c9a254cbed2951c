"""Leakage between splits: shared identities, duplicate images and unchanged outfits."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from casebench.core.arrays import split_into_slices
from casebench.core.thread_pool import get_usable_cpu_count
from casebench.datasets.dataset import TRACKLET_COLUMN, Dataset
from casebench.datasets.leakage import find_shared_values
from casebench.scoring.ground_truth import GroundTruth, build_ground_truth
from casebench.scoring.protocols import Protocol
from casebench.scoring.retrieval.labels import compute_junk_mask
from casebench.scoring.scorer import NoMatchError
from casebench.studies.audit.shortcuts import compute_chance_level

# Two thumbnails are duplicates if their RMS difference is within both limits. Without the second, any two
# dark images would be.
MAX_RMS_DIFFERENCE = 5.0  # levels of 255
MAX_CONTRAST_FRACTION = 0.25
MAX_CANDIDATES = 32
CHUNK_SIZE = 1024
POOL_SIZE = 4  # thumbnail pixels along each side of an averaged block

NON_TEST_SPLITS = ("train", "val")


def find_duplicates(anchors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return (pair_count, 2) indices into the thumbnails `anchors` and `candidates` of duplicate pairs."""
    duplicates = [np.empty((0, 2), int)]
    if not len(anchors) or not len(candidates):
        return duplicates[0]
    tree = KDTree(_average_pool(candidates))
    # Averaging never increases an RMS difference, so every duplicate lies within this radius.
    radius = MAX_RMS_DIFFERENCE * np.sqrt(tree.m)
    for chunk in split_into_slices(len(anchors), CHUNK_SIZE):
        distances, neighbours = tree.query(
            _average_pool(anchors[chunk]),
            MAX_CANDIDATES,
            distance_upper_bound=radius,
            workers=get_usable_cpu_count(),
        )
        is_in_radius = np.isfinite(distances)
        pairs = np.column_stack([is_in_radius.nonzero()[0] + chunk.start, neighbours[is_in_radius]])
        duplicates.append(
            pairs[compute_thumbnail_distance(anchors[pairs[:, 0]], candidates[pairs[:, 1]]) <= 1]
        )
    return np.concatenate(duplicates)


def compute_thumbnail_distance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the distance of each pair of thumbnails, scaled so that a duplicate's is at most 1."""
    left = left.astype(np.float32)
    rms_difference = np.square(left - right).mean((1, 2, 3)) ** 0.5
    contrast = left.var((1, 2)).mean(1) ** 0.5
    return rms_difference / np.clip(MAX_CONTRAST_FRACTION * contrast, 1e-6, MAX_RMS_DIFFERENCE)


def _average_pool(thumbnails: np.ndarray) -> np.ndarray:
    count, height, width, _ = thumbnails.shape
    blocks = thumbnails.reshape(count, height // POOL_SIZE, POOL_SIZE, width // POOL_SIZE, POOL_SIZE, 3)
    return blocks.mean((2, 4)).reshape(count, -1)


@dataclass(frozen=True)
class Check:
    """The field names are keys of `audit --json`."""

    count: int
    verdict: str  # "passes", "fault", "harmless" or "not checked"
    found: list[list[str]]  # the identities, or the pairs of image paths


class DuplicateChecks(NamedTuple):
    gallery: Check  # duplicates of queries that the protocol counts
    junk: Check  # duplicates of queries that it ignores
    training: Check  # duplicates of test images


NOT_CHECKED = Check(count=0, verdict="not checked", found=[])


def check_shared_identities(dataset: Dataset) -> Check:
    training_identities = dataset.images.filter(pl.col("split").is_in(NON_TEST_SPLITS))["identity"]
    if dataset.restarts_identities or dataset.shares_identities or not training_identities.count():
        return NOT_CHECKED
    shared_identities = find_shared_values(dataset, "identity", NON_TEST_SPLITS)
    return _build_check([[str(identity)] for identity in shared_identities])


def check_kept_outfits(ground_truth: GroundTruth, protocol: Protocol) -> Check:
    """Count the queries that, by the dataset's own labels, have a match in the same outfit."""
    if "outfit" not in ground_truth.label_names:
        return NOT_CHECKED
    query_count = 0
    if protocol.outfit_rule != "other":
        with suppress(NoMatchError):
            query_count = compute_chance_level(
                ground_truth, replace(protocol, outfit_rule="same")
            ).query_count
    return Check(count=query_count, verdict="fault" if query_count else "passes", found=[])


def check_duplicates(dataset: Dataset, thumbnails: np.ndarray, protocol: Protocol) -> DuplicateChecks:
    """Find duplicates across splits. `dataset` holds no junk identity, and `thumbnails` follow its rows."""
    paths = dataset.images["path"].to_numpy()
    splits = dataset.images["split"].to_numpy()
    query_rows = np.flatnonzero(splits == "query")
    gallery_rows = np.flatnonzero(splits == "gallery")
    test_rows = np.r_[query_rows, gallery_rows]
    training_rows = np.setdiff1d(np.arange(len(paths)), test_rows)

    item = pl.col("path").rank("dense").cast(pl.Int64)
    if dataset.ranks_tracklets:
        item = pl.coalesce(-pl.col(TRACKLET_COLUMN).rank("dense").cast(pl.Int64), item)
    item_ids = dataset.images.select(item).to_series().to_numpy()

    def list_paths(left_rows: np.ndarray, right_rows: np.ndarray, pairs: np.ndarray) -> list[list[str]]:
        """Return the paths of `pairs`. Two tracklets count once, however many of their frames are alike."""
        row_pairs = np.column_stack([left_rows[pairs[:, 0]], right_rows[pairs[:, 1]]])
        _, first_indices = np.unique(item_ids[row_pairs], return_index=True, axis=0)
        return paths[row_pairs[np.sort(first_indices)]].tolist()

    pairs = find_duplicates(thumbnails[query_rows], thumbnails[gallery_rows])
    ground_truth = build_ground_truth(replace(dataset, ranks_tracklets=False))  # one row for each frame
    is_ignored = compute_junk_mask(
        ground_truth.queries[pairs[:, 0]], ground_truth.gallery[pairs[:, 1]], protocol.outfit_rule
    )
    # Some datasets list one item in both test splits, and their rule ignores that pair.
    is_junk_copy = is_ignored & (item_ids[query_rows[pairs[:, 0]]] != item_ids[gallery_rows[pairs[:, 1]]])
    training_check = NOT_CHECKED
    if len(training_rows):
        training_pairs = find_duplicates(thumbnails[test_rows], thumbnails[training_rows])
        training_check = _build_check(list_paths(test_rows, training_rows, training_pairs))
    return DuplicateChecks(
        gallery=_build_check(list_paths(query_rows, gallery_rows, pairs[~is_ignored])),
        junk=_build_check(
            list_paths(query_rows, gallery_rows, pairs[is_junk_copy]), failure_status="harmless"
        ),
        training=training_check,
    )


def _build_check(findings: list[list[str]], failure_status: str = "fault") -> Check:
    return Check(count=len(findings), verdict=failure_status if findings else "passes", found=findings)
