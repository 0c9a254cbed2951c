"""The probe's metrics: each factor's effect on a model's embeddings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.scoring.retrieval.embedding_distances import FLOAT64, EmbeddingDistances
from casebench.scoring.retrieval.labels import Labels
from casebench.scoring.retrieval.ranking import rank_queries
from casebench.scoring.statistics import compute_bootstrap_intervals

MAX_NEGATIVE_COUNT = 32  # other identities that each original is compared with, to normalize distances


@dataclass(frozen=True)
class Estimate:
    """A mean over identities, as a fraction, with its 95% confidence interval."""

    value: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Effect:
    shift: Estimate  # 0 if the factor is ignored; 1 if it moves an embedding as far as another identity's
    rank1_cost: Estimate


@dataclass(frozen=True)
class ModelProbe:
    model: str
    metric: str
    chooses_person: Estimate
    ties: float  # the fraction of comparisons that were ties; each counts as half in `chooses_person`
    factors: dict[str, Effect]


class ProbeRows(NamedTuple):
    """For each identity, the embedding row of its original image and of each factor's variant."""

    originals: np.ndarray
    variants: dict[str, np.ndarray]


def score_probe(model_name: str, embeddings: EmbeddingDistances, rows: ProbeRows) -> ModelProbe:
    originals = rows.originals
    identities = np.arange(len(originals))
    zeros = np.zeros_like(identities)

    def compute_distances(other_rows: np.ndarray) -> np.ndarray:
        # For the cosine metric this is the Euclidean distance between unit vectors.
        return np.sqrt(embeddings.compute_squared_distances(originals, other_rows, FLOAT64))

    def compute_rank1_hits(query_rows: np.ndarray) -> np.ndarray:
        # Different cameras, so that no pair is junk.
        queries = Labels(query_rows, identities, zeros, zeros)
        gallery = Labels(originals, identities, zeros + 1, zeros)
        return (rank_queries(embeddings, queries, gallery)["pessimistic"]["first_match_rank"] == 1).astype(
            np.float64
        )

    offsets = identities[1 : MAX_NEGATIVE_COUNT + 1]
    mean_negative_distance = np.mean([compute_distances(np.roll(originals, offset)) for offset in offsets])
    if mean_negative_distance == 0:
        raise CasebenchError(
            f"{model_name} returns the same embedding for every identity, so there is nothing to probe. "
            "Check its weights and its input."
        )
    original_hits = compute_rank1_hits(originals)  # 0 only where two identities have the same embedding
    order = embeddings.compare_pairs(originals, rows.variants["person"], rows.variants["clothes"])
    return ModelProbe(
        model=model_name,
        metric=embeddings.metric,
        chooses_person=_estimate_rate((order + 1) / 2),
        ties=float(np.mean(order == 0)),
        factors={
            factor: Effect(
                shift=_estimate_mean(compute_distances(variant_rows) / mean_negative_distance),
                rank1_cost=_estimate_rate(original_hits - compute_rank1_hits(variant_rows)),
            )
            for factor, variant_rows in rows.variants.items()
        },
    )


def _estimate_mean(values: np.ndarray) -> Estimate:
    low, high = compute_bootstrap_intervals(values[:, None], np.arange(len(values)), seed=0)[0].tolist()
    return Estimate(float(values.mean()), (low, high))


def _estimate_rate(outcomes: np.ndarray) -> Estimate:
    """Return the mean of `outcomes`, with an interval that is not empty even if they are all equal.

    The bootstrap interval is widened by the Clopper-Pearson bound for an event that was never observed.
    """
    estimate = _estimate_mean(outcomes)
    max_unobserved_rate = 1 - 0.025 ** (1 / len(outcomes))
    rate = estimate.value
    low = min(estimate.interval[0], rate * (1 - max_unobserved_rate))
    high = max(estimate.interval[1], rate + (1 - rate) * max_unobserved_rate)
    return Estimate(rate, (low, high))
