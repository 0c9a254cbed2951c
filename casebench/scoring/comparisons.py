"""Paired tests between results on the same queries."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.scoring.results import SCORE_NAMES, Interval, Result, to_interval
from casebench.scoring.statistics import compute_bootstrap_intervals, compute_sign_flip_p_values


@dataclass(frozen=True)
class Comparison:
    """One score of `method` minus that of `baseline`, on the same queries."""

    method: str
    baseline: str
    dataset: str
    protocol: str
    score: str
    difference: float
    interval: Interval | None
    p_value: float


def compare(result: Result, baseline: Result) -> list[Comparison]:
    """Return tests of rank-1 and mAP, paired by identity. Omit a score that either result lacks exactly."""
    if _get_comparison_key(result) != _get_comparison_key(baseline):
        raise CasebenchError(
            "A paired test requires `result` and `baseline` to have the same queries, protocol and AP form."
        )
    score_names = []
    if result.rank1 is not None and baseline.rank1 is not None:
        score_names.append("rank1")
    if not result.lower_bound and not baseline.lower_bound:
        score_names.append("mAP")
    if not score_names:
        return []
    columns = [SCORE_NAMES.index(name) for name in score_names]
    differences = (result.outcomes.values - baseline.outcomes.values)[:, columns]
    weights = result.outcomes.weights
    means = np.average(differences, axis=0, weights=weights)
    intervals = compute_bootstrap_intervals(differences, result.outcomes.identities, result.seed, weights)
    p_values = compute_sign_flip_p_values(differences, result.outcomes.identities, result.seed, weights)
    return [
        Comparison(
            method=result.method,
            baseline=baseline.method,
            dataset=result.dataset,
            protocol=result.protocol,
            score=name,
            difference=float(mean),
            interval=to_interval(bounds),
            p_value=float(p_value),
        )
        for name, mean, bounds, p_value in zip(score_names, means, intervals, p_values, strict=True)
    ]


def group_comparable_results(results: Iterable[Result]) -> list[list[Result]]:
    """Group `results` by queries, protocol and AP form, in order of first appearance."""
    groups: dict[Hashable, list[Result]] = {}
    for result in results:
        groups.setdefault(_get_comparison_key(result), []).append(result)
    return list(groups.values())


def compare_with_first(results: Iterable[Result]) -> list[Comparison]:
    """Compare each of `results` with the first one that has the same queries, protocol and AP form."""
    comparisons = []
    for baseline, *other_results in group_comparable_results(results):
        for result in other_results:
            comparisons += compare(result, baseline)
    return comparisons


def _get_comparison_key(result: Result) -> Hashable:
    return result.fingerprint, result.protocol, result.ap, tuple(result.outcomes.identities.tolist())
