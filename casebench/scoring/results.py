"""Scores, with the metadata and per-query values needed to interpret and compare them."""

import math
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from casebench.scoring.config import Reranking
from casebench.scoring.statistics import Interval, compute_bootstrap_intervals
from casebench.scoring.verification import Verification

CMC_RANKS = (1, 5, 10, 20)
SCORE_NAMES = (*(f"rank{k}" for k in CMC_RANKS), "mAP", "mINP")
SCORE_LABELS = {name: name.replace("rank", "rank-") for name in SCORE_NAMES}
MAX_JSON_CMC_RANK = 50


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The metrics of each counted query. Arrays are (trial_count, query_count), with NaN for unknown.

    The class and field names are keys in stored scorecards.
    """

    names: list[str]
    identities: np.ndarray  # (query_count,)
    matches: np.ndarray  # the number of true matches
    first: np.ndarray  # the rank of the first true match; infinite if there is none
    missed: np.ndarray  # where `first` is unknown: the number of leading ranks known to hold no match
    ap: np.ndarray
    inp: np.ndarray
    weights: np.ndarray | None = None  # (query_count,), with mean 1, where scores are means over subsets

    @cached_property
    def values(self) -> np.ndarray:
        """Each query's scores, averaged over the trials: (query_count, len(SCORE_NAMES))."""
        hits = [
            np.where(np.isnan(self.first) & (self.missed < k), np.nan, self.first <= k) for k in CMC_RANKS
        ]
        return np.stack([*hits, self.ap, self.inp], axis=-1).mean(axis=0)

    def compute_scores(self) -> dict[str, Any]:
        """Return each score's mean over the queries, or None if it is unknown."""
        weights = np.ones(len(self.values)) if self.weights is None else self.weights
        # An exact sum does not depend on the order of the queries.
        means = (math.fsum(column) / math.fsum(weights) for column in (self.values.T * weights).tolist())
        return {
            name: None if math.isnan(mean) else mean for name, mean in zip(SCORE_NAMES, means, strict=True)
        }

    def compute_cmc(self, max_rank: int) -> np.ndarray:
        """Return the CMC curve, at least up to `max_rank`."""
        is_ranked = np.isfinite(self.first)
        weights = np.broadcast_to(1.0 if self.weights is None else self.weights, self.first.shape)
        hits = np.bincount(self.first[is_ranked].astype(int) - 1, weights[is_ranked], max_rank)
        curve = np.minimum(hits.cumsum() / self.first.size, 1)
        curve[self.missed[np.isnan(self.first)].min(initial=max_rank) :] = np.nan
        return curve


@dataclass(frozen=True, eq=False)
class Result:
    """One method's scores under one protocol: fractions, or None where the submission leaves them unknown."""

    method: str
    dataset: str
    edition: str | None
    fingerprint: str
    protocol: str
    distance: str  # "euclidean", "cosine" or "submitted"
    reranking: Reranking | None
    ap: str
    queries: int  # the number of queries in the means
    skipped: int
    unmatched: int  # the number of queries with no match, whether skipped or counted as zero
    gallery: int
    trials: int
    rank1: float | None
    rank5: float | None
    rank10: float | None
    rank20: float | None
    mAP: float
    mINP: float | None
    lower_bound: bool  # some matches were not ranked, so the true mAP may be higher
    best_case: dict[str, float | None] | None  # the scores if matches won ties, where those differ
    seed: int
    outcomes: Outcomes = field(repr=False)
    cosine: Result | None = field(default=None, repr=False)  # if no metric was chosen and the scores differ
    camera_rule: bool = True  # images of the query's identity from the query's camera were junk
    changes_clothes: bool = False  # a generated dataset, in which every true match wears another outfit
    camera_centred: bool = False  # each camera's mean embedding was subtracted
    ranks_tracklets: bool = False  # `queries` and `gallery` count tracklets, not images
    verification: Verification | None = field(default=None, repr=False)  # only on request

    @property
    def scores(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in SCORE_NAMES}

    @cached_property
    def cmc(self) -> np.ndarray:
        """The whole curve: `cmc[k - 1]` is rank-k, or NaN past the end of a partial ranking."""
        return self.outcomes.compute_cmc(max(self.gallery, *CMC_RANKS))

    @cached_property
    def intervals(self) -> dict[str, Interval | None]:
        """Each score's 95% interval, from a bootstrap over identities."""
        outcomes = self.outcomes
        bounds = compute_bootstrap_intervals(
            outcomes.values, outcomes.identities, self.seed, outcomes.weights
        )
        return dict(zip(SCORE_NAMES, map(to_interval, bounds), strict=True))

    def describe_dataset(self) -> str:
        return format_dataset_title(self.dataset, self.edition, self.fingerprint)

    def describe_distance(self) -> str:
        """Return the distance, followed by each post-processing step in the order of application."""
        steps = {"camera-centred": self.camera_centred, "rerank": self.reranking}
        return "+".join([self.distance, *(name for name, is_applied in steps.items() if is_applied)])

    def describe_protocol(self) -> str:
        """Return the protocol's name, and whether clothes change or the camera rule is off."""
        description = f"{self.protocol} protocol"
        if self.changes_clothes and self.protocol != "clothes-changing":
            return f"clothes change, {description}"
        return description if self.camera_rule else f"{description} (no camera rule)"

    def describe_evaluation(self) -> str:
        unmatched = f"{self.skipped:,} skipped"
        if self.unmatched:
            unmatched = f"{self.unmatched:,} with no match {'skipped' if self.skipped else 'count as zero'}"
        trials = f" x {self.trials} trials" if self.trials > 1 else ""
        items = "query tracklets" if self.ranks_tracklets else "queries"
        return (
            f"{self.describe_protocol()}, {self.ap} AP, {self.queries:,} {items} ({unmatched}), "
            f"gallery of {self.gallery:,}{trials}"
        )

    def per_query(self) -> pl.DataFrame:
        """Return one row for each counted query. With several trials, the values are their means."""
        metrics = self.outcomes
        first_ranks = metrics.first.mean(axis=0)
        columns = {
            "query": metrics.names,
            "identity": metrics.identities.tolist(),
            "matches": metrics.matches.mean(axis=0),
            "first_match": np.where(np.isfinite(first_ranks), first_ranks, np.nan),
            "AP": metrics.ap.mean(axis=0),
            "INP": metrics.inp.mean(axis=0),
        }
        return pl.DataFrame(columns, nan_to_null=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable values that `evaluate --json` prints."""
        field_names = [result_field.name for result_field in fields(self) if result_field.repr]
        return {name: getattr(self, name) for name in field_names} | {
            "reranking": self.reranking and asdict(self.reranking),
            "cosine": self.cosine and self.cosine.scores,
            "intervals": self.intervals,
            "verification": self.verification and self.verification.to_dict(),
            "trial_mAP": self.outcomes.ap.mean(axis=1).tolist() if self.trials > 1 else None,
            "cmc": [None if math.isnan(value) else value for value in self.cmc[:MAX_JSON_CMC_RANK].tolist()],
        }


def format_dataset_title(name: str, edition: str | None, fingerprint: str) -> str:
    edition_prefix = f"{edition}, " if edition else ""
    return f"{name} ({edition_prefix}fingerprint {fingerprint})"


def to_interval(bounds: np.ndarray) -> Interval | None:
    return None if np.isnan(bounds).any() else (float(bounds[0]), float(bounds[1]))
