"""The "bag of tricks" strong baseline (Luo et al., 2019)."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from casebench.methods.base import LastStrideOneMatcher, Method, StepOutput, sum_weighted_losses
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.losses import batch_hard_triplet_loss

CENTRE_LR = 0.5


@dataclass
class BotHyperparameters(IdentityHyperparameters):
    label_smoothing: float = 0.1
    margin: float = 0.3
    triplet_weight: float = 1.0
    centre_loss_weight: float = 0.0  # the authors' variant with a centre loss has 5e-4


class BagOfTricks(Method):
    Hyperparameters = BotHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(random_erasing=True)
    matcher_class = LastStrideOneMatcher

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        if self.hparams.centre_loss_weight:
            self.centres = nn.Embedding(label_info.identity_count, self.matcher.width)

    def configure_optimizers(self) -> dict[str, Optimizer]:
        if not self.hparams.centre_loss_weight:
            return super().configure_optimizers()
        return {
            "model": self.build_optimizer(self.matcher, self.classifier),
            "centres": torch.optim.SGD(self.centres.parameters(), CENTRE_LR),
        }

    def forward(self, batch: Batch) -> StepOutput:
        features = self.matcher.encoder(batch.images)
        losses = {}
        if self.settings.uses("identity"):
            logits = self.logits(features)
            losses["identity"] = cross_entropy(
                logits, batch.identities, label_smoothing=self.hparams.label_smoothing
            )
        if self.settings.uses("triplet"):
            losses["triplet"] = batch_hard_triplet_loss(features, batch.identities, self.hparams.margin)
        objectives = {}
        if self.hparams.centre_loss_weight:
            losses["centre loss"] = (features - self.centres(batch.identities)).square().sum(1).mean()
            objectives["centres"] = losses["centre loss"]  # unweighted, so that the centres keep up
        objectives["model"] = sum_weighted_losses(losses, self.hparams.get_loss_weights())
        return StepOutput(objectives, losses)
