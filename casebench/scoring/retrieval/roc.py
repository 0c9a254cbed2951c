"""ROC curves and exact operating points of more pairs than fit in memory.

One pass counts the pairs under a grid of thresholds, by query identity, for the curve and the bootstrap. A
second pass keeps only the distances between the two thresholds that enclose each operating point.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from casebench.scoring.statistics import Interval, iter_resampled_sums

MAX_CLUSTER_COUNT = 2048  # more identities are resampled in groups, which bounds the table of counts
MAX_SAMPLE_COLUMNS = 8192  # of each sampled row
GENUINE_QUANTILES = np.linspace(0, 1, 257)
IMPOSTOR_QUANTILES = np.logspace(-6, 0, 6 * 64 + 1)


@dataclass(frozen=True)
class PairChunk:
    """The distances of some queries, one to a row. NaN is padding, and infinity is never accepted."""

    identities: np.ndarray  # each row's identity, coded from 0
    genuine: np.ndarray  # the pairs that should be accepted
    impostor: np.ndarray  # the pairs that should be rejected


@dataclass(frozen=True)
class OperatingPoint:
    """The true accept rate when at most `false_accept_rate` of the impostors are accepted."""

    task: str
    false_accept_rate: float
    true_accept_rate: float
    interval: Interval | None
    threshold: float  # distances strictly below it are accepted


def choose_thresholds(sample: Iterable[PairChunk]) -> np.ndarray:
    """Return ascending thresholds, from -inf to inf, that are dense wherever the ROC of `sample` changes."""
    genuine_parts: list[np.ndarray] = []
    impostor_parts: list[np.ndarray] = []
    for chunk in sample:
        for parts, values in ((genuine_parts, chunk.genuine), (impostor_parts, chunk.impostor)):
            values = values[:, :: math.ceil(values.shape[1] / MAX_SAMPLE_COLUMNS)]
            parts.append(values[np.isfinite(values)])
    thresholds = [np.array([-np.inf, np.inf])]
    for parts, quantiles in ((genuine_parts, GENUINE_QUANTILES), (impostor_parts, IMPOSTOR_QUANTILES)):
        if len(values := np.sort(np.concatenate(parts))):
            thresholds.append(values[(quantiles * (len(values) - 1)).astype(int)])
    return np.unique(np.concatenate(thresholds))


class RocCurve:
    """The pairs that `iter_chunks()` yields, which must be the same on every call."""

    def __init__(
        self, iter_chunks: Callable[[], Iterable[PairChunk]], thresholds: np.ndarray, identity_count: int
    ) -> None:
        self._iter_chunks = iter_chunks
        self.thresholds = thresholds
        # The number of genuine and impostor pairs at or below each threshold, by cluster of identities.
        self._counts = np.zeros((min(identity_count, MAX_CLUSTER_COUNT), 2, len(thresholds)))
        for chunk in iter_chunks():
            for index, values in enumerate((chunk.genuine, chunk.impostor)):
                for identity, row in zip(chunk.identities, np.sort(values, axis=1), strict=True):
                    counts = row.astype(float, copy=False).searchsorted(thresholds, "right")
                    self._counts[identity % MAX_CLUSTER_COUNT, index] += counts
        self.genuine_counts, self.impostor_counts = self._counts.sum(axis=0)

    def compute_operating_points(self, task: str, rates: Sequence[float], seed: int) -> list[OperatingPoint]:
        """Return a point for each of `rates` that allows one false accept or more."""
        rates = [rate for rate in rates if _count_allowed(rate, self.impostor_counts[-1]) >= 1]
        if not rates or not self.genuine_counts[-1]:
            return []
        allowed_counts = _count_allowed(np.array(rates), self.impostor_counts[-1])
        lower_indices = self.impostor_counts.searchsorted(allowed_counts, "right") - 1
        histograms = self._collect_distances(lower_indices)
        deviations = self._compute_bootstrap_deviations(rates, seed)
        points = []
        for index, lower_index in enumerate(lower_indices):
            (genuine, genuine_counts), (impostor, impostor_counts) = histograms[index]
            remaining_count = allowed_counts[index] - self.impostor_counts[lower_index]
            threshold = impostor[impostor_counts.cumsum().searchsorted(remaining_count, "right")]
            accepted_count = self.genuine_counts[lower_index] + genuine_counts[genuine < threshold].sum()
            rate = float(accepted_count / self.genuine_counts[-1])
            low, high = np.clip(rate + deviations[index], 0, 1).tolist()
            interval = None if math.isnan(low) else (low, high)
            points.append(OperatingPoint(task, rates[index], rate, interval, float(threshold)))
        return points

    def _collect_distances(self, lower_indices: np.ndarray) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """Return the genuine and the impostor distances from each indexed threshold up to the next.

        Each is a pair of ascending values and their counts, so that ties take no memory.
        """
        bounds = [self.thresholds[index : index + 2] for index in lower_indices]
        max_distance = self.thresholds[lower_indices.max() + 1]
        parts: list[list[list[np.ndarray]]] = [[[], []] for _ in bounds]
        for chunk in self._iter_chunks():
            for index, values in enumerate((chunk.genuine, chunk.impostor)):
                values = values[values <= max_distance]
                for (lower, upper), bracket_parts in zip(bounds, parts, strict=True):
                    bracket = values[(values > lower) & (values <= upper)]
                    bracket_parts[index].append(np.array(np.unique_counts(bracket), float))

        def merge_parts(histograms: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            values, counts = np.hstack(histograms)
            order = values.argsort()
            return values[order], counts[order]

        return [list(map(merge_parts, bracket_parts)) for bracket_parts in parts]

    def _compute_bootstrap_deviations(self, rates: Sequence[float], seed: int) -> np.ndarray:
        """Return 95% bounds, (len(rates), 2), relative to the estimate. Each resample sets its threshold."""
        counts = self._counts[self._counts[:, :, -1].any(axis=1)]
        if np.count_nonzero(counts[:, :, -1], axis=0).min() < 2:
            return np.full((len(rates), 2), np.nan)

        def estimate_rates(sums: np.ndarray) -> np.ndarray:
            genuine, impostor = sums.reshape(len(sums), 2, -1).swapaxes(0, 1)
            allowed_counts = _count_allowed(np.array(rates), impostor[:, -1:])
            indices = (impostor[:, None] <= allowed_counts[:, :, None]).sum(axis=2) - 1
            estimates = np.take_along_axis(genuine, indices, axis=1) / np.maximum(genuine[:, -1:], 1)
            return estimates[(genuine[:, -1] > 0) & (impostor[:, -1] > 0)]

        cluster_sums = counts.reshape(len(counts), -1)
        estimates = np.vstack(list(map(estimate_rates, iter_resampled_sums(cluster_sums, seed))))
        # Relative bounds cancel the error of the grid.
        deviations = estimates - estimate_rates(cluster_sums.sum(axis=0, keepdims=True))
        return np.quantile(deviations, [0.025, 0.975], axis=0).T


def _count_allowed(rates: np.ndarray | float, impostor_count: np.ndarray) -> np.ndarray:
    """Return the number of false accepts that `rates` allow. In floating point, 0.29 * 100 is below 29."""
    return np.floor(rates * impostor_count * (1 + 1e-14))
