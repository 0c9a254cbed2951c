"""CAL, from "Clothes-Changing Person Re-identification with RGB Modality Only" (Gu et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, normalize, one_hot, softplus
from torch.optim import Optimizer

from casebench.methods.base import (
    LastStrideOneMatcher,
    Method,
    StepOutput,
    sum_weighted_losses,
)
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.encoder import global_average_pool


@dataclass
class CalHyperparameters(IdentityHyperparameters):
    label_smoothing: float = 0.1
    clothes_adversary_weight: float = 1.0
    logit_scale: float = 16.0  # the inverse of the clothes classifier's softmax temperature
    epsilon: float = 0.1  # the target weight that is divided among all outfits of an identity


class MaxAvgPoolMatcher(LastStrideOneMatcher):
    @property
    def width(self) -> int:
        return 2 * self.encoder.feature_dim

    def features(self, images: Tensor) -> Tensor:
        feature_maps = self.encoder.forward_features(images)
        return torch.cat([feature_maps.amax((2, 3)).float(), global_average_pool(feature_maps)], 1)


class Cal(Method):
    """`outfit_judge` is the paper's clothes classifier. It and the adversarial loss start in stage 1."""

    Hyperparameters = CalHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(random_erasing=True, two_per_identity=True)
    matcher_class = MaxAvgPoolMatcher
    stages = (25 / 60,)
    outfit_to_identity: Tensor

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        self.outfit_judge = nn.Linear(self.matcher.width, len(label_info.clothes_to_identity), bias=False)
        self.register_buffer(
            "outfit_to_identity", torch.tensor(label_info.clothes_to_identity), persistent=False
        )

    def configure_optimizers(self) -> dict[str, Optimizer]:
        return {
            "model": self.build_optimizer(self.matcher, self.classifier),
            "judges": self.build_optimizer(self.outfit_judge),
        }

    def forward(self, batch: Batch) -> StepOutput:
        features = self.matcher.neck(self.matcher.features(batch.images))
        identity_logits = self.classifier(features).float()
        losses = {
            "identity": cross_entropy(
                identity_logits, batch.identities, label_smoothing=self.hparams.label_smoothing
            )
        }
        if self.stage == 0:
            return StepOutput({"model": sum_weighted_losses(losses)}, losses)
        similarities = linear(normalize(features), normalize(self.outfit_judge.weight)).float()
        logits = self.hparams.logit_scale * similarities
        is_positive = batch.identities[:, None] == self.outfit_to_identity
        losses["clothes adversary"] = clothes_adversarial_loss(
            logits, batch.clothes_ids, is_positive, self.hparams.epsilon
        )
        classifier_losses = {"outfit": cross_entropy(logits, batch.clothes_ids)}
        objectives = {
            "model": sum_weighted_losses(losses, self.hparams.get_loss_weights()),
            "judges": sum_weighted_losses(classifier_losses),
        }
        return StepOutput(objectives, losses | classifier_losses)


def clothes_adversarial_loss(logits: Tensor, outfits: Tensor, is_positive: Tensor, epsilon: float) -> Tensor:
    """Return a softmax loss in which each positive outfit competes with the negative outfits only.

    `is_positive` is (N, outfit_count), and marks the outfits of each row's identity.
    """
    negative_logit = logits.masked_fill(is_positive, -torch.inf).logsumexp(1, keepdim=True)
    smoothing = epsilon * is_positive / is_positive.sum(1, keepdim=True)
    weights = (1 - epsilon) * one_hot(outfits, logits.shape[1]) + smoothing
    return (weights * softplus(negative_logit - logits)).sum(1).mean()
