"""Parsed submissions, and their alignment with a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from casebench.core.arrays import Array, to_numpy, validate_embeddings
from casebench.core.csv_table import find_first_duplicate
from casebench.core.errors import CasebenchError
from casebench.datasets.name_index import ImageNames, NameIndex
from casebench.datasets.tracklets import Tracklets
from casebench.scoring.ground_truth import (
    GroundTruth,
)
from casebench.scoring.retrieval.distances import DenseDistances, Distances, SparseDistances
from casebench.scoring.retrieval.embedding_distances import EmbeddingDistances
from casebench.scoring.retrieval.features import Features
from casebench.scoring.submissions.pooling import pool_frames

# The names that tables and array files share, in order of precedence.
EMBEDDING_ALIASES = ("embedding", "feature", "feat", "emb", "vector", "descriptor")
MATRIX_TYPE_BY_ALIAS = {
    **dict.fromkeys(("distance", "dist", "distmat", "dist_mat", "distance_matrix"), "distance"),
    **dict.fromkeys(
        ("score", "similarity", "sim", "simmat", "sim_mat", "similarity_matrix", "cosine_similarity"),
        "similarity",
    ),
}


@dataclass(frozen=True, eq=False)
class AlignedSubmission:
    """One method's distances, aligned with the ground truth."""

    method: str
    source: str  # names the submission in error messages
    distances: Distances
    query_rows: np.ndarray  # each ground-truth query's index in `distances`, or -1 if it is missing
    gallery_rows: np.ndarray  # the same for the gallery
    metric: str | None = None  # as recorded in the submission
    has_direction: bool = True  # False for a matrix that is declared as neither distance nor similarity
    has_only_ranks: bool = False  # `distances` are comparable only within one query


@dataclass(frozen=True, eq=False)
class Submission(ABC):
    """One method's part of a file."""

    path: Path
    method: str | None  # None if the file names no method

    @abstractmethod
    def align(self, name_index: NameIndex, method: str) -> AlignedSubmission:
        """Resolve the image names against the dataset of `name_index`."""

    @property
    def source(self) -> str:
        return f"{self.path} (method {self.method!r})" if self.method else str(self.path)


@dataclass(frozen=True, eq=False)
class EmbeddingSubmission(Submission):
    images: ImageNames
    features: Features
    metric: str | None

    def align(self, name_index: NameIndex, method: str) -> AlignedSubmission:
        file_ids = name_index.resolve_unique_names(self.images)
        queries, query_rows = pool_frames(name_index, file_ids, "query", self.features, self.source)
        gallery, gallery_rows = pool_frames(name_index, file_ids, "gallery", self.features, self.source)
        return AlignedSubmission(
            method=method,
            source=self.source,
            distances=EmbeddingDistances(queries, gallery, "euclidean"),
            query_rows=query_rows,
            gallery_rows=gallery_rows,
            metric=self.metric,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SplitEmbeddingSubmission(Submission):
    """Separate embeddings for the queries and the gallery."""

    queries: ImageNames
    gallery: ImageNames
    query_features: Features
    gallery_features: Features
    metric: str | None

    def align(self, name_index: NameIndex, method: str) -> AlignedSubmission:
        (queries, query_rows), (gallery, gallery_rows) = (
            pool_frames(
                name_index, name_index.resolve_unique_names(names, split), split, features, self.source
            )
            for split, names, features in (
                ("query", self.queries, self.query_features),
                ("gallery", self.gallery, self.gallery_features),
            )
        )
        return AlignedSubmission(
            method=method,
            source=self.source,
            distances=EmbeddingDistances(queries, gallery, "euclidean"),
            query_rows=query_rows,
            gallery_rows=gallery_rows,
            metric=self.metric,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixSubmission(Submission):
    queries: ImageNames
    gallery: ImageNames
    values: np.ndarray
    matrix_type: str | None  # "distance", "similarity", or None if undeclared

    def declare_type(self, matrix_type: str) -> MatrixSubmission:
        """Return a copy with `matrix_type`, which must not contradict the file."""
        if self.matrix_type not in (None, matrix_type):
            raise CasebenchError(
                f"{self.source} declares a {self.matrix_type} matrix, but --matrix-type (matrix_type=) is "
                f"{matrix_type!r}. Omit the option, or correct the name in the file."
            )
        return replace(self, matrix_type=matrix_type)

    def align(self, name_index: NameIndex, method: str) -> AlignedSubmission:
        def format_cell_location(row: int, column: int) -> str:
            return f"{self.queries.format_location(row)}: the value for {self.gallery.values[column]!r}"

        return AlignedSubmission(
            method=method,
            source=self.source,
            distances=DenseDistances(self.values, format_cell_location, self.matrix_type == "similarity"),
            query_rows=_align_split(name_index, self.queries, "query"),
            gallery_rows=_align_split(name_index, self.gallery, "gallery"),
            has_direction=self.matrix_type is not None,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PairSubmission(Submission):
    """Ranked lists or scored pairs. The arrays have one element for each pair."""

    queries: ImageNames
    gallery: ImageNames
    query_indices: np.ndarray  # into `queries`
    gallery_indices: np.ndarray  # into `gallery`
    distances: np.ndarray
    format_pair_location: Callable[[int], str]
    has_unique_queries: bool
    has_only_ranks: bool

    def align(self, name_index: NameIndex, method: str) -> AlignedSubmission:
        query_file_ids, query_rows = np.unique_inverse(
            name_index.resolve_item_names(self.queries, "query", self.has_unique_queries)
        )
        pair_rows = query_rows.astype(np.int32)[self.query_indices]
        gallery_file_ids = name_index.resolve_item_names(self.gallery, "gallery", is_unique=False)
        pair_columns = gallery_file_ids.astype(np.int32)[self.gallery_indices]
        if duplicate := find_first_duplicate(
            pair_rows.astype(np.int64) * len(name_index.paths) + pair_columns
        ):
            _, pair_index = duplicate
            query_path = name_index.paths[query_file_ids[pair_rows[pair_index]]]
            gallery_path = name_index.paths[pair_columns[pair_index]]
            raise CasebenchError(
                f"{self.format_pair_location(pair_index)}: {gallery_path!r} is ranked twice for the query "
                f"{query_path!r}. Keep one."
            )
        return AlignedSubmission(
            method=method,
            source=self.source,
            distances=SparseDistances(pair_rows, pair_columns, self.distances),
            query_rows=name_index.find_split_indices(query_file_ids, "query"),
            gallery_rows=name_index.item_ids_by_split["gallery"],
            has_only_ranks=self.has_only_ranks,
        )


def _align_split(name_index: NameIndex, names: ImageNames, split: str) -> np.ndarray:
    """Return, for each item of `split`, its index in `names`, or -1 if it is absent."""
    return name_index.find_split_indices(name_index.resolve_item_names(names, split), split)


def align_embeddings(
    method: str, queries: Array, gallery: Array, ground_truth: GroundTruth
) -> AlignedSubmission:
    """Return the aligned submission for embeddings whose rows are in the order of `ground_truth`.

    Tracklets may have a row for each frame instead, in the order of the dataset's `queries` and `gallery`.
    """
    query_values = _read_item_embeddings(
        queries, "query", len(ground_truth.queries), ground_truth.query_tracklets
    )
    gallery_values = _read_item_embeddings(
        gallery, "gallery", ground_truth.gallery_count, ground_truth.gallery_tracklets
    )
    check_feature_dims(query_values, gallery_values)
    query_features = Features(query_values, "Query {}".format)
    gallery_features = Features(gallery_values, "Gallery image {}".format)
    return _align_by_order(
        method, EmbeddingDistances(query_features, gallery_features, "euclidean"), ground_truth
    )


def _read_item_embeddings(
    array: Array, split: str, item_count: int, tracklets: Tracklets | None
) -> np.ndarray:
    description = f"The {split} embeddings"
    values = to_numpy(array, description)
    if tracklets is not None and values.shape[:1] == (tracklets.frame_count,):
        return tracklets.pool_embeddings(validate_embeddings(values, description, tracklets.frame_count))
    return validate_embeddings(values, description, item_count)


def check_feature_dims(query_values: np.ndarray, gallery_values: np.ndarray) -> None:
    if query_values.shape[1] != gallery_values.shape[1]:
        raise CasebenchError(
            f"Query embeddings have {query_values.shape[1]} values and gallery embeddings "
            f"{gallery_values.shape[1]}. Compute both with the same model."
        )


def _align_by_order(method: str, distances: Distances, ground_truth: GroundTruth) -> AlignedSubmission:
    return AlignedSubmission(
        method=method,
        source=method,
        distances=distances,
        query_rows=np.arange(len(ground_truth.queries)),
        gallery_rows=np.arange(ground_truth.gallery_count),
    )
