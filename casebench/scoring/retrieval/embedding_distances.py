"""Distances between embeddings, at the cost of one float32 matrix product.

For a query q, the gallery is ordered by |g|^2 / 2 - q.g, which is half the squared distance minus a
constant. The cosine metric uses the same expression on unit vectors. Each block has a rounding error bound,
and the ranking core recomputes in float64 the comparisons that fall within it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from threadpoolctl import ThreadpoolController

from casebench.core.arrays import split_into_slices
from casebench.core.thread_pool import get_usable_cpu_count, parallel_map
from casebench.scoring.retrieval.distances import CHUNK_ELEMENT_COUNT, DistanceBlock, Distances, ErrorBound
from casebench.scoring.retrieval.features import Features

_BLAS_LIMIT_LOCK = threading.Lock()  # overlapping limits would restore each other's thread count
_get_threadpool_controller = cache(ThreadpoolController)

MAX_BLOCK_BYTES = 768 << 20  # each block reads the whole gallery, so fewer blocks are faster
MAX_TILE_ELEMENTS = 1 << 24  # preprocessed gallery elements in memory, summed over all threads
CACHE_ELEMENT_COUNT = 1 << 17  # temporaries of this size stay in the CPU cache
MAX_FLOAT64_MULTIPLICATIONS = 1 << 28  # up to this size, the extra cost of float64 is negligible

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on the calling thread only. Its own threads spin-wait after a product, which slows ranking."""
    with _BLAS_LIMIT_LOCK, _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


@dataclass(frozen=True, eq=False)
class EmbeddingDistances(Distances):
    """Euclidean or cosine distances between the rows of `queries` and of `gallery`."""

    queries: Features
    gallery: Features
    metric: str
    force_float64: bool = False

    def argsort_gallery(self, gallery: np.ndarray) -> np.ndarray:
        # A product's rounding depends on the column index. Sorting by content removes the input order.
        return np.argsort(self.gallery.content_ids[gallery])

    def to_high_precision(self) -> EmbeddingDistances:
        return replace(self, force_float64=True)

    def iter_blocks(self, queries: np.ndarray, gallery: np.ndarray) -> Iterator[DistanceBlock]:
        feature_dim = self._feature_dim
        is_quantized = self._quantization_step is not None
        is_large = len(queries) * len(gallery) * feature_dim > MAX_FLOAT64_MULTIPLICATIONS
        is_approximate = is_large and not is_quantized and not self.force_float64
        dtype = FLOAT32 if is_approximate or is_quantized else FLOAT64
        centre = None if is_quantized else self._estimate_centre(gallery, dtype)
        # With a small feature_dim, larger blocks are no faster.
        max_elements = min(MAX_BLOCK_BYTES // dtype.itemsize, CHUNK_ELEMENT_COUNT * max(feature_dim // 4, 8))
        block_slices = split_into_slices(len(queries), max_elements // (len(gallery) + feature_dim))
        tiles_per_thread = -(-len(gallery) * feature_dim // MAX_TILE_ELEMENTS)
        tile_slices = split_into_slices(
            len(gallery), -(-len(gallery) // (tiles_per_thread * get_usable_cpu_count()))
        )
        buffer = np.empty((-(-len(queries) // len(block_slices)), len(gallery)), dtype)
        duplicates, originals = self.gallery.find_duplicates(gallery if is_approximate else gallery[:0])

        def multiply_tile(query_matrix: np.ndarray, columns: slice) -> float:
            """Fill `buffer[:, columns]`, and return the maximum gallery norm in that tile."""
            gallery_matrix = self._build_augmented_matrix(self.gallery, gallery[columns], centre, dtype)
            np.matmul(query_matrix, gallery_matrix.T, out=buffer[: len(query_matrix), columns])
            return float(np.sqrt(2 * gallery_matrix[:, -1].max()))

        def read_rows(rows: slice) -> np.ndarray:
            if len(duplicates):  # equal embeddings must tie exactly
                for row in buffer[rows]:
                    row[duplicates] = row[originals]
            return buffer[rows]

        for rows in block_slices:
            query_matrix = self._build_augmented_matrix(self.queries, queries[rows], centre, dtype)
            offsets = query_matrix[:, -1].astype(float)
            np.negative(query_matrix, out=query_matrix)
            query_matrix[:, -1] = 1  # adds |g|^2 / 2 within the product, which saves a pass over the block
            with limit_blas_threads():
                max_gallery_norm = max(parallel_map(partial(multiply_tile, query_matrix), tile_slices))
            error_bound = None
            if not is_quantized:
                error_bound = self._make_error_bound(np.sqrt(2 * offsets), max_gallery_norm, dtype)
            yield DistanceBlock(len(query_matrix), read_rows, error_bound, is_approximate, offsets)

    def convert_to_metric_units(self, values: np.ndarray) -> np.ndarray:
        if self._is_normalized:
            return values  # for unit vectors, half the squared distance is the cosine distance
        unit = self._quantization_step or 1 / self._scale
        if self.metric == "cosine":  # quantized codes of one norm
            return values * (unit / (self.gallery.norms[0] or 1)) ** 2
        return np.sqrt(2 * np.maximum(values, 0)) * unit

    def compare_pairs(self, queries: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left_distances = self.compute_squared_distances(queries, left, FLOAT64)
        right_distances = self.compute_squared_distances(queries, right, FLOAT64)
        sums = left_distances + right_distances
        differences = left_distances - right_distances
        tolerance = self._compute_relative_error(FLOAT64) * (sums + self._is_normalized * np.sqrt(sums))
        return np.sign(differences) * (np.abs(differences) > tolerance)

    def compute_squared_distances(
        self, queries: np.ndarray, gallery: np.ndarray, dtype: np.dtype
    ) -> np.ndarray:
        """Return the squared distance of each pair `(queries[i], gallery[i])`.

        Vectors are subtracted first, so a common offset causes no cancellation error.
        """
        distances = np.empty(len(queries))
        for pairs in split_into_slices(len(queries), CACHE_ELEMENT_COUNT // self._feature_dim):
            differences = self._scale_rows(self.gallery, gallery[pairs], dtype)
            differences = differences - self._scale_rows(self.queries, queries[pairs], dtype)
            distances[pairs] = np.vecdot(differences, differences)
        return (
            distances
            + self._compute_zero_vector_term(self.queries, queries)
            + self._compute_zero_vector_term(self.gallery, gallery)
        )

    @property
    def _feature_dim(self) -> int:
        return self.gallery.values.shape[1]

    @cached_property
    def _quantization_step(self) -> float | None:
        """The unit in which the product is exact, or None. Quantized codes have too many ties to refine."""
        step = self.gallery.quantization_step
        if not step or step != self.queries.quantization_step:
            return None
        norms = np.concatenate([self.queries.norms, self.gallery.norms])
        return step if self.metric == "euclidean" or not np.ptp(norms) else None

    @property
    def _is_normalized(self) -> bool:
        return self.metric == "cosine" and not self._quantization_step

    @cached_property
    def _scale(self) -> float:
        """A power of two that keeps squared norms within float32's range without changing any order."""
        max_norm = max(self.queries.norms.max(), self.gallery.norms.max())
        return 1.0 if 1e-6 < max_norm < 1e12 else 2.0 ** -int(np.frexp(max_norm)[1])

    def _scale_rows(self, features: Features, rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return a copy of `rows` scaled for the metric, in the wider of `dtype` and `features.dtype`."""
        vectors = features.values[rows].astype(np.result_type(features.dtype, dtype), "C", copy=False)
        if self._is_normalized:
            norms = features.norms[rows, None]
            factors = 1 / np.where(norms > 0, norms, 1)
            is_in_range = factors.min() > 1e-30 and factors.max() < 1e30
            vectors *= factors.astype(vectors.dtype) if is_in_range else factors
            if vectors.dtype != features.dtype:  # `norms` has only float32 precision
                vectors /= np.sqrt(np.vecdot(vectors, vectors))[:, None] + (norms == 0)
        elif self._quantization_step:
            vectors /= self._quantization_step
        elif self._scale != 1:
            vectors *= np.float64(self._scale)
        return vectors

    def _compute_zero_vector_term(self, features: Features, rows: np.ndarray) -> np.ndarray:
        """Return the term to add to each squared norm: 1 for a zero vector under cosine, otherwise 0.

        A zero vector then acts as a unit vector on an extra axis, with cosine 0 to every other vector.
        """
        return (features.norms[rows] == 0) & self._is_normalized

    def _estimate_centre(self, gallery: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
        """Return the features' common offset if it is large enough to cost precision, otherwise None."""
        sample = self._scale_rows(self.gallery, gallery[:: -(-len(gallery) // 31)], dtype)
        median = np.sort(sample, axis=0)[len(sample) // 2]  # robust to outliers, unlike the mean
        return median if 2 * np.vecdot(median, median) > np.median(np.vecdot(sample, sample)) else None

    def _build_augmented_matrix(
        self, features: Features, rows: np.ndarray, centre: np.ndarray | None, dtype: np.dtype
    ) -> np.ndarray:
        """Return `rows` scaled and centred, with half of each squared norm as an extra last column."""
        matrix = np.empty((len(rows), self._feature_dim + 1), dtype)
        for chunk in split_into_slices(len(rows), CACHE_ELEMENT_COUNT // self._feature_dim):
            scaled_vectors = self._scale_rows(features, rows[chunk], dtype)
            vectors = matrix[chunk, :-1]
            vectors[:] = scaled_vectors if centre is None else scaled_vectors - centre
            matrix[chunk, -1] = np.vecdot(vectors, vectors)
        matrix[:, -1] = (matrix[:, -1] + self._compute_zero_vector_term(features, rows)) / 2
        return matrix

    def _compute_relative_error(self, dtype: np.dtype) -> float:
        """Return a conservative bound on a dot product's error, relative to the product of the norms."""
        return float(np.finfo(dtype).eps) * (4 + self._feature_dim**0.5 / 8)

    def _make_error_bound(
        self, query_norms: np.ndarray, max_gallery_norm: float, dtype: np.dtype
    ) -> ErrorBound:
        relative_error = self._compute_relative_error(dtype)
        underflow_error = float(np.finfo(dtype).tiny) * self._feature_dim
        normalization_error = float(np.finfo(dtype).eps) * self._is_normalized
        query_norms = query_norms.astype(dtype)

        def compute_error_bound(rows: slice, values: np.ndarray) -> np.ndarray:
            query_norm = query_norms[rows, None]
            # The triangle inequality bounds the gallery norm at this distance, regardless of outliers.
            distance = np.sqrt(np.abs(2 * values + query_norm**2))
            gallery_norm = np.minimum(query_norm + distance, max_gallery_norm)
            return (
                relative_error * gallery_norm * (query_norm + gallery_norm / 2)
                + normalization_error * (query_norm + gallery_norm)
                + underflow_error
            )

        return compute_error_bound
