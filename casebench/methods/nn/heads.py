"""Necks, classifiers and the verification head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout


def build_identity_classifier(feature_dim: int, identity_count: int) -> nn.Linear:
    """Return a linear classifier without a bias, to follow a batch norm."""
    classifier = nn.Linear(feature_dim, identity_count, bias=False)
    nn.init.normal_(classifier.weight, std=0.001)
    return classifier


def build_neck(feature_dim: int) -> nn.BatchNorm1d:
    """Return a BNNeck: a batch norm with its bias frozen at 0, which centres features for cosine distance."""
    neck = nn.BatchNorm1d(feature_dim)
    neck.bias.requires_grad_(False)
    return neck


class VerificationHead(nn.Module):
    """Classify the squared difference of two features as different identities (0) or the same (1)."""

    def __init__(self, feature_dim: int, dropout_rate: float = 0.0) -> None:
        super().__init__()
        self.dropout_rate = dropout_rate
        self.norm = nn.BatchNorm1d(feature_dim)
        self.decide = nn.Linear(feature_dim, 2)
        nn.init.normal_(self.decide.weight, std=0.001)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        differences = self.norm((left - right).square())
        logits: Tensor = self.decide(dropout(differences, self.dropout_rate, self.training))
        return logits.float()

    def all_pairs_loss(self, features: Tensor, identities: Tensor) -> Tensor:
        """Return the cross-entropy over all pairs. Positive and negative pairs each have half the weight."""
        left, right = torch.triu_indices(len(identities), len(identities), 1, device=identities.device)
        targets = (identities[left] == identities[right]).long()
        losses = cross_entropy(self(features[left], features[right]), targets, reduction="none")
        weights = targets / targets.sum() + (1 - targets) / (1 - targets).sum()
        return (losses * weights).sum() / 2
