"""Confidence intervals and p-values. Queries of one identity are correlated, so identities are resampled."""

from collections.abc import Iterator

import numpy as np

from casebench.core.arrays import split_into_slices
from casebench.scoring.retrieval.distances import CHUNK_ELEMENT_COUNT

RESAMPLE_COUNT = 2000
SIGN_FLIP_COUNT = 9999

Interval = tuple[float, float]


def compute_bootstrap_intervals(
    values: np.ndarray, identities: np.ndarray, seed: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return 95% percentile intervals, shaped (metric_count, 2), for the column means of `values`.

    `values` is shaped (query_count, metric_count). The result is NaN if all `identities` are equal.
    """
    identity_sums = _sum_by_identity(np.column_stack([values, np.ones(len(values))]), identities, weights)
    if len(identity_sums) < 2:
        return np.full((values.shape[1], 2), np.nan)
    resample_sums = np.vstack(list(iter_resampled_sums(identity_sums, seed)))
    return np.quantile(resample_sums[:, :-1] / resample_sums[:, -1:], [0.025, 0.975], axis=0).T


def iter_resampled_sums(identity_sums: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Yield the column sums of RESAMPLE_COUNT bootstrap samples of the rows of `identity_sums`, in chunks."""
    identity_count = len(identity_sums)
    rng = np.random.default_rng(seed)
    for rows in split_into_slices(RESAMPLE_COUNT, CHUNK_ELEMENT_COUNT // identity_count):
        indices = rng.integers(identity_count, size=(rows.stop - rows.start, identity_count))
        indices += np.arange(len(indices))[:, None] * identity_count
        multiplicities = np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape)
        yield multiplicities.astype(float) @ identity_sums


def compute_sign_flip_p_values(
    differences: np.ndarray, identities: np.ndarray, seed: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return a two-sided permutation p-value per column of `differences`, flipping signs by identity."""
    identity_sums = _sum_by_identity(differences, identities, weights)
    tolerance = 1e-12 * np.abs(identity_sums).sum(axis=0)  # rounding must not break a tie
    thresholds = np.abs(identity_sums.sum(axis=0)) - tolerance
    rng = np.random.default_rng(seed)
    extreme_counts = np.zeros(identity_sums.shape[1])
    for rows in split_into_slices(SIGN_FLIP_COUNT, CHUNK_ELEMENT_COUNT // len(identity_sums)):
        signs = rng.integers(2, size=(rows.stop - rows.start, len(identity_sums)), dtype=bool) * 2.0 - 1
        extreme_counts += (np.abs(signs @ identity_sums) >= thresholds).sum(axis=0)
    return (extreme_counts + 1) / (SIGN_FLIP_COUNT + 1)


def _sum_by_identity(values: np.ndarray, identities: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if weights is not None:
        values = values * weights[:, None]
    identity_indices = np.unique_inverse(identities)[1]
    return np.column_stack([np.bincount(identity_indices, column) for column in values.T])
