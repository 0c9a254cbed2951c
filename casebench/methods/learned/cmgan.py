"""cmGAN, from "Cross-Modality Person Re-Identification with Generative Adversarial Training" (Dai et al.)."""

from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from casebench.methods.base import Method, StepOutput, sum_weighted_losses
from casebench.methods.batch import Batch, BatchSpec, split_modalities
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.discriminators import build_feature_discriminator
from casebench.methods.nn.losses import cross_modality_triplet_loss, gan_bce_loss
from casebench.methods.optimizers import DISCRIMINATOR_LR, build_gan_optimizer


@dataclass
class CmGanHyperparameters(IdentityHyperparameters):
    margin: float = 1.4
    cross_triplet_weight: float = 1.0
    modality_adversary_weight: float = 0.05


class CmGan(Method):
    Hyperparameters = CmGanHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(infrared_branch=True)

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        self.modality_judge = build_feature_discriminator(self.matcher.width, layer_dims=(512, 128, 1))

    def configure_optimizers(self) -> dict[str, Optimizer]:
        return {
            "model": self.build_optimizer(self.matcher, self.classifier),
            "judges": build_gan_optimizer(DISCRIMINATOR_LR, self.modality_judge),
        }

    def forward(self, batch: Batch) -> StepOutput:
        colour_images, infrared_images, identities = split_modalities(batch)
        features = self.matcher.features(torch.cat([colour_images, infrared_images]))
        colour_features, infrared_features = features.chunk(2)
        colour_logits, infrared_logits = self.modality_judge(features).chunk(2)
        losses = {
            "identity": cross_entropy(
                self.logits(features), identities.repeat(2), label_smoothing=self.hparams.label_smoothing
            ),
            "cross triplet": cross_modality_triplet_loss(
                colour_features, infrared_features, identities, self.hparams.margin
            ),
            "modality adversary": gan_bce_loss(colour_logits, False) + gan_bce_loss(infrared_logits, True),
        }
        discriminator_losses = {
            "modality discriminator": gan_bce_loss(colour_logits, True) + gan_bce_loss(infrared_logits, False)
        }
        objectives = {
            "model": sum_weighted_losses(losses, self.hparams.get_loss_weights()),
            "judges": sum_weighted_losses(discriminator_losses),
        }
        return StepOutput(objectives, losses | discriminator_losses)
