"""Loss functions. Each returns a mean over the batch, computed in fp32."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus


def batch_all_triplet_loss(features: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Return the batch-all triplet loss: the mean of max(0, margin + |f - f_pos| - |f - f_neg|)."""
    is_positive, is_negative = _compute_pair_masks(identities)
    distances = _compute_distances(features, features)
    losses, is_valid = _compute_triplet_losses(distances, is_positive, is_negative, margin)
    return losses.sum() / is_valid.sum()


def batch_hard_triplet_loss(features: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Return the batch-hard triplet loss, over each anchor's farthest positive and nearest negative."""
    is_positive, is_negative = _compute_pair_masks(identities)
    return _compute_batch_hard_loss(_compute_distances(features, features), is_positive, is_negative, margin)


def supervised_contrastive_loss(features: Tensor, identities: Tensor, temperature: float) -> Tensor:
    """Return the supervised contrastive loss (Khosla et al., 2020) on cosine similarities."""
    is_positive, is_negative = _compute_pair_masks(identities)
    with torch.autocast(features.device.type, enabled=False):
        unit_features = normalize(features.float())
        logits = unit_features @ unit_features.T / temperature
    log_probabilities = logits.where(is_positive | is_negative, -torch.inf).log_softmax(1)
    return -(log_probabilities.where(is_positive, 0).sum(1) / is_positive.sum(1).clamp(min=1)).mean()


def nonzero_triplet_loss(features: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Return the triplet loss on squared distances, averaged over the triplets that violate `margin`."""
    is_positive, is_negative = _compute_pair_masks(identities)
    distances = _compute_distances(features, features).square()
    losses, _ = _compute_triplet_losses(distances, is_positive, is_negative, margin)
    return losses.sum() / losses.count_nonzero().clamp(min=1)


def cross_modality_triplet_loss(left: Tensor, right: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Return the batch-all triplet loss with anchors in one modality and candidates in the other.

    `identities` labels the rows of both `left` and `right`.
    """
    distances = _compute_distances(left, right)
    is_positive = (identities[:, None] == identities).repeat(2, 1)
    distances = torch.cat([distances, distances.T])
    losses, is_valid = _compute_triplet_losses(distances, is_positive, ~is_positive, margin)
    return losses.sum() / is_valid.sum()


def cross_modality_hard_triplet_loss(
    left: Tensor, right: Tensor, identities: Tensor, margin: float
) -> Tensor:
    """Return the batch-hard triplet loss on cosine distances, across modalities in both directions."""
    with torch.autocast(left.device.type, enabled=False):
        distances = 1 - normalize(left.float()) @ normalize(right.float()).T
    is_positive = (identities[:, None] == identities).repeat(2, 1)
    return _compute_batch_hard_loss(torch.cat([distances, distances.T]), is_positive, ~is_positive, margin)


def gan_bce_loss(logits: Tensor, target: bool) -> Tensor:
    """Return the binary cross-entropy of all `logits` against one `target`."""
    return softplus(-logits.float() if target else logits.float()).mean()


def lsgan_loss(scores: Tensor, target: bool) -> Tensor:
    """Return the mean squared error of all `scores` against one `target`."""
    return (scores.float() - float(target)).square().mean()


def _compute_triplet_losses(
    distances: Tensor, is_positive: Tensor, is_negative: Tensor, margin: float
) -> tuple[Tensor, Tensor]:
    """Return the hinge losses and the mask of valid triplets, both indexed [anchor, positive, negative]."""
    is_valid = is_positive[:, :, None] & is_negative[:, None, :]
    return (margin + distances[:, :, None] - distances[:, None, :]).relu() * is_valid, is_valid


def _compute_batch_hard_loss(
    distances: Tensor, is_positive: Tensor, is_negative: Tensor, margin: float
) -> Tensor:
    farthest_positive = distances.where(is_positive, 0).amax(1)
    nearest_negative = distances.where(is_negative, torch.inf).amin(1)
    return (margin + farthest_positive - nearest_negative).relu().mean()


def _compute_distances(left: Tensor, right: Tensor) -> Tensor:
    distances: Tensor = (left.float()[:, None] - right.float()).norm(dim=2)
    return distances


def _compute_pair_masks(identities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, N) masks of positive pairs, without the diagonal, and of negative pairs."""
    is_same_identity = identities[:, None] == identities
    is_diagonal = torch.eye(len(identities), dtype=torch.bool, device=identities.device)
    return is_same_identity & ~is_diagonal, ~is_same_identity
