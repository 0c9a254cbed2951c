"""Score a single cue against chance level, and decide whether it is a shortcut."""

from dataclasses import dataclass

import numpy as np
from scipy.special import digamma

from casebench.scoring.config import ScoringConfig
from casebench.scoring.ground_truth import GroundTruth
from casebench.scoring.protocols import Protocol
from casebench.scoring.retrieval.distances import DenseDistances
from casebench.scoring.scorer import score_submission
from casebench.scoring.statistics import Interval
from casebench.scoring.submissions.base import AlignedSubmission, align_embeddings

# Garments may legitimately reveal an identity's sex, which halves the candidates. In a large gallery, many
# times chance level may still be too little to affect a leaderboard. So a shortcut must exceed both limits.
CHANCE_FACTOR = 2
CHANCE_MARGIN = 0.05
MIN_IDENTITIES = 10  # bootstrapping fewer gives intervals that are too narrow
CUE_METRICS = ("rank1", "mAP")
FAIR_CUE = "fair cue"


@dataclass(frozen=True)
class ChanceLevel:
    query_count: int  # queries with a match
    scores: dict[str, float]

    @property
    def limits(self) -> dict[str, float]:
        """The score above which a cue is a shortcut, for each metric."""
        return {
            metric: min(max(CHANCE_FACTOR * value, value + CHANCE_MARGIN), 1)
            for metric, value in self.scores.items()
        }


@dataclass(frozen=True)
class CueScore:
    """The field names are keys of `audit --json`."""

    rank1: float
    mAP: float
    intervals: dict[str, Interval | None]
    verdict: str  # "passes", "unsure" or "fault" for a shortcut; "fair cue" otherwise


def compute_chance_level(ground_truth: GroundTruth, protocol: Protocol) -> ChanceLevel:
    """Return the exact expected scores of a random ranking, given each query's matches and junk."""
    query_count = len(ground_truth.queries)
    gallery_size = ground_truth.gallery_count
    tied_distances = DenseDistances(
        np.broadcast_to(np.float32(0), (query_count, gallery_size)), "{}, {}".format
    )
    submission = AlignedSubmission(
        "chance", "chance", tied_distances, np.arange(query_count), np.arange(gallery_size)
    )
    result = score_submission(submission, ground_truth, protocol, ScoringConfig())
    # When all distances tie, the matches rank last, so INP is their fraction of the non-junk gallery.
    match_counts = result.outcomes.matches
    match_fractions = result.outcomes.inp
    sizes = np.rint(match_counts / match_fractions)
    harmonic = digamma(sizes + 1) + np.euler_gamma
    expected_ap = (harmonic + (sizes - harmonic) * (match_counts - 1) / np.maximum(sizes - 1, 1)) / sizes
    scores = {
        metric: float(np.average(values.mean(0), weights=result.outcomes.weights))
        for metric, values in zip(CUE_METRICS, (match_fractions, expected_ap), strict=True)
    }
    return ChanceLevel(result.queries, scores)


def score_cue(
    query_features: np.ndarray,
    gallery_features: np.ndarray,
    ground_truth: GroundTruth,
    protocol: Protocol,
    limits: dict[str, float] | None,
) -> CueScore:
    """Score one cue's features. `limits` is None for a legitimate cue."""
    submission = align_embeddings("cue", query_features, gallery_features, ground_truth)
    result = score_submission(submission, ground_truth, protocol, ScoringConfig("euclidean"))
    intervals = {metric: result.intervals[metric] for metric in CUE_METRICS}
    assert result.rank1 is not None
    identity_count = len(set(result.outcomes.identities))
    status = FAIR_CUE
    if limits:
        status = compare_with_limits(
            [(intervals[name], limits[name]) for name in CUE_METRICS], identity_count
        )
    return CueScore(rank1=result.rank1, mAP=result.mAP, intervals=intervals, verdict=status)


def compare_with_limits(comparisons: list[tuple[Interval | None, float]], identity_count: int) -> str:
    """Return the verdict for pairs of an interval and its limit."""
    if identity_count < MIN_IDENTITIES:
        return "unsure"
    bounds = [(*interval, limit) for interval, limit in comparisons if interval]
    if any(low > limit for low, _, limit in bounds):
        return "fault"
    return "passes" if all(high < limit for _, high, limit in bounds) else "unsure"
