"""Train a probe on each region, and measure what its pixels add to the blanked control."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.special import log_softmax

from casebench.core.progress import Progress
from casebench.scoring.results import to_interval
from casebench.scoring.statistics import Interval, compute_bootstrap_intervals
from casebench.studies.audit.features import standardize_per_camera
from casebench.studies.audit.probe_features import BORDER, FAR_BACKGROUND, INTERIOR, OUTLINE, PROBE_REGIONS
from casebench.studies.audit.probe_folds import ProbePlan
from casebench.studies.audit.shortcuts import FAIR_CUE, compare_with_limits

# In bits, chosen on Market-1501's training identities. There, garments that are repainted from their masks
# alone gain 0.03, and the real backgrounds 0.13.
GAIN_LIMITS = {INTERIOR: 0.1, BORDER: 0.1, FAR_BACKGROUND: 0.25}
MIN_CONTROL_LOSS = 1.0  # bits; a control that leaves less uncertainty could mask a leak
MIN_FOUND_FRACTION = 0.5  # of the images must show a region for it to pass

MAX_Z_SCORE = 3
MIN_WITHIN_VARIANCE = 0.02  # as a fraction of a feature's variance
MAX_FUSION_WEIGHT = 50.0  # the likelihood has no maximum if a probe is always right


class Learner(NamedTuple):
    shrinkage: float  # of the covariance, towards the identity matrix
    weights_features: bool  # by their Fisher ratios


# The first suits a signal that is spread over correlated features, and the second one that is in a few.
LEARNERS = (Learner(shrinkage=0.1, weights_features=False), Learner(shrinkage=0.6, weights_features=True))


@dataclass(frozen=True)
class ProbeScore:
    """The field names are keys of `audit --learned --json`."""

    rank1: float  # from the region's pixels
    combined_rank1: float  # from its pixels and the control
    gain: float  # the bits by which its pixels reduce the control's held-out cross-entropy
    interval: Interval | None  # of `gain`
    limit: float | None  # of `gain`; None for a legitimate cue
    verdict: str  # as for a cue


@dataclass(frozen=True)
class LearnedAudit:
    """The field names are keys of `audit --learned --json`."""

    identities: int
    images: int
    held_out_by: list[str]
    chance: float  # rank-1
    blanked_rank1: float
    probes: dict[str, ProbeScore]


def run_probes(
    plan: ProbePlan, features: dict[str, np.ndarray], keeps_clothes: bool, progress: Progress
) -> LearnedAudit:
    """Score each of PROBE_REGIONS. `features` follow `plan.rows`. With `keeps_clothes`, garments are fair."""
    control_scores, targets = predict_held_out(features[OUTLINE], plan)
    is_candidate = np.isfinite(control_scores[0])
    identities, identity_indices, item_counts = np.unique(targets, return_inverse=True, return_counts=True)
    weights = 1 / (item_counts[identity_indices] * len(identities))  # every identity counts equally

    def compute_rank1(scores: np.ndarray) -> float:
        is_best = scores == scores.max(1, keepdims=True)
        return float(weights @ (is_best[np.arange(len(targets)), targets] / is_best.sum(1)))

    def compute_losses(log_probabilities: np.ndarray) -> np.ndarray:
        """Return each identity's mean cross-entropy, in bits."""
        losses = -log_probabilities[np.arange(len(targets)), targets] / np.log(2)
        return np.bincount(identity_indices, losses) / item_counts

    def compute_interval(gains: np.ndarray) -> Interval | None:
        return to_interval(compute_bootstrap_intervals(gains[:, None], identities, seed=0)[0])

    def fuse(*score_blocks: np.ndarray) -> np.ndarray:
        return fuse_scores(np.concatenate(score_blocks), targets, weights)

    control = fuse(control_scores)
    control_losses = compute_losses(control)
    fair_scores = [control_scores]
    probes = {}
    for region in PROBE_REGIONS:
        scores, _ = predict_held_out(features[region], plan)
        combined = fuse(control_scores, scores)
        gains = control_losses - compute_losses(combined)
        interval = compute_interval(gains)
        limit = None
        if keeps_clothes and region != FAR_BACKGROUND:
            status = FAIR_CUE
            fair_scores.append(scores)
        else:
            limit = GAIN_LIMITS[region]
            status = compare_with_limits([(interval, limit)], len(identities))
            is_region_found = np.isfinite(features[region]).any(1).mean() >= MIN_FOUND_FRACTION
            if status == "passes" and (control_losses.mean() < MIN_CONTROL_LOSS or not is_region_found):
                status = "unsure"
            elif status == "fault" and keeps_clothes:
                # Codecs spread the garments' colour into the background, which is not the scene's fault.
                extra_gains = compute_losses(fuse(*fair_scores)) - compute_losses(fuse(*fair_scores, scores))
                if compare_with_limits([(compute_interval(extra_gains), limit)], len(identities)) != "fault":
                    status = "unsure"
        probes[region] = ProbeScore(
            rank1=compute_rank1(fuse(scores)),
            combined_rank1=compute_rank1(combined),
            gain=float(gains.mean()),
            interval=interval,
            limit=limit,
            verdict=status,
        )
        progress("Training probes", len(probes), len(PROBE_REGIONS))
    return LearnedAudit(
        identities=len(identities),
        images=len(plan.rows),
        held_out_by=plan.held_out_by,
        chance=float(weights @ (1 / is_candidate.sum(1))),
        blanked_rank1=compute_rank1(control),
        probes=probes,
    )


def predict_held_out(features: np.ndarray, plan: ProbePlan) -> tuple[np.ndarray, np.ndarray]:
    """Return the held-out items' scores and true identities.

    The scores are shaped (learner_count, item_count, identity_count). An identity with no training image in
    an item's fold scores -inf.
    """
    features = _normalize_features(features, plan.fold_ids)
    score_blocks = []
    target_blocks = []
    for training, held_out in plan.folds:
        candidates, labels = np.unique_inverse(plan.identities[training])
        _, first_frames, item_indices = np.unique(plan.items[held_out], True, True)
        items = _average_by_label(features[held_out], item_indices)
        scores = np.full((len(LEARNERS), len(items), plan.identities.max() + 1), -np.inf, np.float32)
        for learner_scores, learner in zip(scores, LEARNERS, strict=True):
            similarities = items @ fit_discriminant(features[training], labels, learner)
            similarities -= similarities.mean(1, keepdims=True)
            learner_scores[:, candidates] = similarities / max(similarities.std(), 1e-6)
        score_blocks.append(scores)
        target_blocks.append(plan.identities[held_out[first_frames]])
    return np.concatenate(score_blocks, 1), np.concatenate(target_blocks)


def fit_discriminant(features: np.ndarray, labels: np.ndarray, learner: Learner) -> np.ndarray:
    """Return the (feature_dim, label_count) weights of a regularized linear discriminant.

    It whitens the covariance within labels, scales each principal axis of the label means by the square root
    of its singular value, and normalizes the means, so that a label with few images is not favoured.
    """
    means = _average_by_label(features, labels)
    residuals = features - means[labels]
    covariance = residuals.T @ residuals / len(residuals)
    scales = np.ones(len(covariance))
    if learner.weights_features:
        between_fractions = means[labels].var(0) / (features.var(0) + 1e-6)
        fisher_ratios = between_fractions / (1 - between_fractions + MIN_WITHIN_VARIANCE)
        scales = fisher_ratios / max(fisher_ratios.mean(), 1e-12)
    scaled_covariance = (1 - learner.shrinkage) * np.outer(scales, scales) * covariance
    factor = np.linalg.cholesky(scaled_covariance + learner.shrinkage * np.eye(len(scales)))
    whitened_means = solve_triangular(factor, (means * scales).T, lower=True)
    axes, singular_values, _ = np.linalg.svd(whitened_means, full_matrices=False)
    projection = axes * np.sqrt(singular_values)
    prototypes = projection.T @ whitened_means
    prototypes /= np.maximum(np.linalg.norm(prototypes, axis=0), 1e-12)
    return (scales[:, None] * solve_triangular(factor.T, projection @ prototypes)).astype(np.float32)


def fuse_scores(score_matrices: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return log-probabilities from the likeliest non-negative combination of `score_matrices`.

    This is a conditional logit with one coefficient for each matrix. `weights` weight the rows, and sum to 1.
    """
    is_candidate = np.isfinite(score_matrices[0])
    scores = np.where(is_candidate, score_matrices, 0)
    rows = np.arange(len(targets))

    def predict(coefficients: np.ndarray) -> np.ndarray:
        return log_softmax(np.where(is_candidate, np.tensordot(coefficients, scores, 1), -np.inf), axis=1)

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = predict(coefficients)
        expected_scores = np.einsum("krc,rc->kr", scores, np.exp(log_probabilities))
        gradient = (expected_scores - scores[:, rows, targets]) @ weights
        return -log_probabilities[rows, targets] @ weights, gradient

    bounds = [(0, MAX_FUSION_WEIGHT)] * len(scores)
    return predict(minimize(compute_loss_and_gradient, np.zeros(len(scores)), jac=True, bounds=bounds).x)


def _normalize_features(features: np.ndarray, fold_ids: np.ndarray) -> np.ndarray:
    """Impute NaN with the column's mean, standardize within each fold and clip outliers. No label is used."""
    is_known = np.isfinite(features)
    means = features.sum(0, np.float64, where=is_known) / np.maximum(is_known.sum(0), 1)
    imputed = np.where(is_known, features, means.astype(np.float32))
    return standardize_per_camera(imputed, fold_ids).clip(-MAX_Z_SCORE, MAX_Z_SCORE)


def _average_by_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean row of `values` for each of `labels`, which are contiguous from 0."""
    counts = np.bincount(labels)
    sums = np.add.reduceat(values[np.argsort(labels, stable=True)], counts.cumsum() - counts)
    return sums / counts[:, None].astype(np.float32)
