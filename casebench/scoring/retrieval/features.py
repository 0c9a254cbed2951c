"""A validated embedding matrix, with its norms, duplicate rows and quantization step."""

import hashlib
from collections.abc import Callable
from functools import cached_property

import numpy as np

from casebench.core.arrays import split_into_slices
from casebench.core.errors import CasebenchError
from casebench.core.thread_pool import parallel_map
from casebench.scoring.retrieval.distances import CHUNK_ELEMENT_COUNT

MAX_QUANTIZED_NORM = 2000  # in quantization steps; below it, a float32 dot product is exact


class Features:
    """One embedding per row of `values`, which is never modified or copied in full.

    `format_location(row)` describes a row for error messages.
    """

    def __init__(self, values: np.ndarray, format_location: Callable[[int], str]):
        self.values = values
        self.format_location = format_location
        self.dtype = np.result_type(values.dtype.newbyteorder("="), np.float32)
        self._chunks = split_into_slices(len(values), CHUNK_ELEMENT_COUNT // values.shape[1])
        direction = np.asarray(np.random.default_rng(0).uniform(-1, 1, values.shape[1]), self.dtype)

        @np.errstate(all="ignore")
        def compute_row_statistics(rows: slice) -> np.ndarray:
            chunk = np.ascontiguousarray(values[rows], self.dtype)
            # Unlike BLAS, einsum rounds equal rows identically at any memory offset.
            return np.array([np.vecdot(chunk, chunk), np.einsum("ij,j->i", chunk, direction)], float)

        squared_norms, self._projections = np.hstack(list(parallel_map(compute_row_statistics, self._chunks)))
        self.norms = np.sqrt(squared_norms)
        # Recompute, with rescaling, the rows whose squares may have overflowed or underflowed.
        for row in np.flatnonzero(~((self.norms > 1e-12) & (self.norms < 1e15))).tolist():
            vector = values[row].astype(float)
            max_magnitude = np.abs(vector).max()
            if max_magnitude == 0:
                self.norms[row] = 0
                self._projections[row] = 0
            elif 1e-300 < max_magnitude < 1e300:
                self.norms[row] = max_magnitude * np.linalg.norm(vector / max_magnitude)
                self._projections[row] = np.vecdot(vector / max_magnitude, direction)
            else:
                raise CasebenchError(
                    f"{format_location(row)}: the embedding contains {vector[np.abs(vector).argmax()]}. "
                    "Embeddings must be finite; check for a diverged model or a division by zero."
                )

    @cached_property
    def content_ids(self) -> np.ndarray:
        """An integer per row that depends only on content. Two rows share an id if and only if equal."""
        _, buckets, bucket_sizes = np.unique(self._projections, return_inverse=True, return_counts=True)
        digests = np.zeros(len(buckets), np.int64)
        for row in np.flatnonzero(bucket_sizes[buckets] > 1):
            vector = self.values[row].astype(self.dtype) + 0  # converts -0.0 to 0.0
            digests[row] = int.from_bytes(hashlib.sha256(vector.data).digest()[:7])
        return buckets * len(buckets) + np.unique_inverse(digests)[1]

    @cached_property
    def quantization_step(self) -> float | None:
        """The number of which all values are small integer multiples, as in binary codes, or None."""
        magnitudes = np.abs(self.values[self.norms.argmax()].astype(self.dtype))

        def is_divisible(rows: slice, step: float) -> bool:
            quotients = np.divide(self.values[rows], step, dtype=self.dtype)
            return np.array_equal(quotients, np.rint(quotients))

        for step in (1.0, float(magnitudes[magnitudes > 0].min(initial=1))):
            if self.norms.max() < MAX_QUANTIZED_NORM * step and all(
                is_divisible(rows, step) for rows in (slice(1), *self._chunks)
            ):
                return step
        return None

    def find_duplicates(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices into `rows` of repeated embeddings, and those of their first occurrences."""
        _, first_indices, groups = np.unique(self.content_ids[rows], return_index=True, return_inverse=True)
        duplicates = np.flatnonzero(first_indices[groups] != np.arange(len(rows)))
        return duplicates, first_indices[groups[duplicates]]

    def has_equal_norms(self, rows: np.ndarray) -> bool:
        """Return True if `rows` have one norm up to float32 rounding, so both metrics rank them alike."""
        return bool(np.ptp(self.norms[rows]) <= 2e-6 * self.norms[rows].max())
