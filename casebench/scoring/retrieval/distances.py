"""The input of the ranking core: blocks of query-gallery distances, from any submission format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from casebench.core.errors import CasebenchError

CHUNK_ELEMENT_COUNT = 1 << 21  # per thread task: amortizes Python overhead and still fits the CPU cache

ErrorBound = Callable[[slice, np.ndarray], np.ndarray]
"""Maps rows of a block, and distances in them, to the margin within which rounding may change the order."""


@dataclass(frozen=True)
class DistanceBlock:
    """Distances from consecutive queries to the gallery. Lower is nearer, and infinity means unranked.

    Values are comparable only within a row.
    """

    query_count: int
    # Thread-safe. Each row is read once, and callers may overwrite the result.
    read_rows: Callable[[slice], np.ndarray]
    error_bound: ErrorBound | None = None
    is_approximate: bool = False  # if True, values within `error_bound` are ambiguous; if False, they tie
    offsets: np.ndarray | None = None  # embeddings only: value + offset is half the squared distance


class Distances(ABC):
    """A source of distances. `queries` and `gallery` arguments are indices into the submission."""

    @abstractmethod
    def iter_blocks(self, queries: np.ndarray, gallery: np.ndarray) -> Iterator[DistanceBlock]:
        """Yield blocks that cover `queries` in order. Each is valid only until the next is requested."""

    def argsort_gallery(self, gallery: np.ndarray) -> np.ndarray:
        """Return the permutation to apply to `gallery` before passing it to `iter_blocks`."""
        return np.arange(len(gallery))

    def to_high_precision(self) -> Distances:
        """Return the same distances, in blocks that are never approximate."""
        return self

    def convert_to_metric_units(self, values: np.ndarray) -> np.ndarray:
        """Return the distances that `values` of a block, with their offsets added, stand for."""
        return values

    def compare_pairs(self, queries: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return, for each query, -1 if gallery image `left` is nearer, 1 if `right` is, and 0 for a tie."""
        raise NotImplementedError("Subclasses that yield approximate blocks must implement compare_pairs.")


class DenseDistances(Distances):
    """A (query_count, gallery_size) array, which is never modified or copied in full.

    `format_location(row, column)` describes an element for error messages.
    """

    def __init__(
        self, values: np.ndarray, format_location: Callable[[int, int], str], is_similarity: bool = False
    ):
        self.values = values
        self._format_location = format_location
        self._is_similarity = is_similarity
        # Types that float32 cannot represent exactly are promoted to float64.
        self.dtype = np.result_type(values.dtype.newbyteorder("="), np.float32)

    def iter_blocks(self, queries: np.ndarray, gallery: np.ndarray) -> Iterator[DistanceBlock]:
        is_full_gallery = np.array_equal(gallery, np.arange(self.values.shape[1]))

        def read_rows(rows: slice) -> np.ndarray:
            values = self.values[queries[rows]]
            if not is_full_gallery:
                values = values.take(gallery, axis=1)
            values = values.astype(self.dtype, "C", copy=False)
            is_finite = np.isfinite(values)
            if not is_finite.all():
                row, column = np.argwhere(~is_finite)[0]
                location = self._format_location(queries[rows][row], gallery[column])
                raise CasebenchError(
                    f"{location} is {values[row, column]}. Distances must be finite; check the code that "
                    "computed this value."
                )
            return np.negative(values, out=values) if self._is_similarity else values

        yield DistanceBlock(len(queries), read_rows)


class SparseDistances(Distances):
    """Distances in coordinate format: `values[i]` is for `(queries[i], gallery[i])`. Others are unranked."""

    def __init__(self, queries: np.ndarray, gallery: np.ndarray, values: np.ndarray):
        query_order = np.argsort(queries, kind="stable")
        self._gallery_indices = gallery[query_order]
        self._values = values[query_order]
        self._row_starts = np.concatenate([[0], np.bincount(queries).cumsum()])
        self._gallery_size = int(gallery.max(initial=0)) + 1

    def iter_blocks(self, queries: np.ndarray, gallery: np.ndarray) -> Iterator[DistanceBlock]:
        gallery_to_column = np.full(max(self._gallery_size, gallery.max() + 1), -1)
        gallery_to_column[gallery] = np.arange(len(gallery))

        def read_rows(rows: slice) -> np.ndarray:
            values = np.full((len(queries[rows]), len(gallery)), np.inf, self._values.dtype)
            for row, query in zip(values, queries[rows], strict=True):
                entries = slice(self._row_starts[query], self._row_starts[query + 1])
                columns = gallery_to_column[self._gallery_indices[entries]]
                row[columns[columns >= 0]] = self._values[entries][columns >= 0]
            return values

        yield DistanceBlock(len(queries), read_rows)
