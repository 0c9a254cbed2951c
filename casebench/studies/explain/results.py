"""The result of `explain`, and its statistics."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from casebench.scoring.statistics import compute_bootstrap_intervals
from casebench.studies.explain.regions import REGIONS
from casebench.studies.probe.metrics import Estimate

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RegionSummary:
    area: Estimate  # fraction of the pixels
    support: Estimate | None  # fraction of all positive Shapley values; None if there are none
    contribution: Estimate  # mean signed Shapley value, in the margin's unit


@dataclass(frozen=True, eq=False)
class Example:
    query: str  # paths, relative to the dataset's root
    match: str
    margin: float
    heat_map: np.ndarray = field(repr=False)  # (height, width): each pixel's contribution to the margin

    @property
    def baseline(self) -> float:
        """The margin with every pixel hidden."""
        return self.margin - float(self.heat_map.sum())


@dataclass(frozen=True, eq=False)
class Explanation:
    model: str
    metric: str
    dataset: str
    edition: str | None
    fingerprint: str
    pair_count: int
    identity_count: int
    changed_labels: list[str]  # in which every match differs from its query, such as "outfit" and "camera"
    margin: Estimate
    regions: dict[str, RegionSummary]  # empty unless the dataset is rendered
    examples: list[Example]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable values that `explain --json` prints, which exclude the heat maps."""
        values = asdict(self)
        values["examples"] = [
            {name: getattr(example, name) for name in ("query", "match", "margin", "baseline")}
            for example in self.examples
        ]
        return {"format_version": FORMAT_VERSION, **values}

    def describe_pairs(self) -> str:
        change = f" with another {' and '.join(self.changed_labels)}" if self.changed_labels else ""
        return (
            f"{self.pair_count:,} queries of {self.identity_count:,} identities, each against a match{change}"
        )


def summarize_regions(
    values: np.ndarray, areas: np.ndarray, identities: np.ndarray
) -> dict[str, RegionSummary]:
    """Pool the Shapley `values` and the fractional `areas`, both shaped (pair_count, len(REGIONS))."""
    support = values.clip(min=0)
    totals = support.sum(1)
    has_support = totals > 0
    support_estimates: list[Estimate | None] = [None] * len(REGIONS)
    if has_support.any():
        fractions = support[has_support] / totals[has_support, None]
        support_estimates = [*estimate_means(fractions, identities[has_support], totals[has_support])]
    summaries = map(
        RegionSummary,
        estimate_means(areas, identities),
        support_estimates,
        estimate_means(values, identities),
        strict=True,
    )
    return dict(zip(REGIONS, summaries, strict=True))


def estimate_means(
    values: np.ndarray, identities: np.ndarray, weights: np.ndarray | None = None
) -> list[Estimate]:
    """Return the mean of each column of `values`, with an interval from resampling `identities`."""
    intervals = compute_bootstrap_intervals(values, identities, seed=0, weights=weights)
    # NaN arises only for the support, if one identity has all of it. The fractions are then unconstrained.
    intervals = np.where(np.isnan(intervals), [0.0, 1.0], intervals)
    means = np.average(values, axis=0, weights=weights)
    return [
        Estimate(mean, tuple(interval))
        for mean, interval in zip(means.tolist(), intervals.tolist(), strict=True)
    ]
