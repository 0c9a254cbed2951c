"""AlignGAN (Wang et al., 2019): joint pixel and feature alignment."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, l1_loss
from torch.optim import Optimizer

from casebench.methods.base import Matcher, Method, StepOutput, sum_weighted_losses
from casebench.methods.batch import Batch, BatchSpec, split_modalities
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.discriminators import build_patch_discriminator
from casebench.methods.nn.generators import ChannelMixingGenerator
from casebench.methods.nn.losses import (
    cross_modality_hard_triplet_loss,
    cross_modality_triplet_loss,
    lsgan_loss,
)
from casebench.methods.nn.transforms import from_tanh_range, is_grey, to_tanh_range
from casebench.methods.optimizers import DISCRIMINATOR_LR, build_gan_optimizer

PROJECTION_DIM = 8  # of the features that the joint discriminator receives


@dataclass
class AlignGanHyperparameters(IdentityHyperparameters):
    triplets: Literal["batch-hard-cosine", "batch-all-euclidean"] = "batch-hard-cosine"
    margin: float = 1.0
    wrong_identity_pairs: bool = True  # whether the joint discriminator learns to reject them
    joint_adversary_weight: float = 0.1  # for the encoder; it is 1 for the generators
    cycle_weight: float = 10.0
    identity_mapping_weight: float = 5.0
    generator_reid_weight: float = 0.1  # of the identity and triplet losses, for the generators


class TranslatingMatcher(Matcher):
    """Translate colour images to infrared before encoding them."""

    def __init__(self, settings: TrainConfig) -> None:
        super().__init__(settings)
        self.to_infrared = ChannelMixingGenerator(settings.generator_width, out_channels=1)

    def features(self, images: Tensor) -> Tensor:
        translated = from_tanh_range(self.to_infrared(to_tanh_range(images)))
        return super().features(images.where(is_grey(images), translated))


class AlignGan(Method):
    """In stage 0 the generators and the encoder train separately. Then the encoder gets only infrared."""

    Hyperparameters = AlignGanHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(infrared_branch=True)
    matcher_class = TranslatingMatcher
    stages = (0.3,)

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        base_channels = settings.generator_width
        self.to_colour = ChannelMixingGenerator(base_channels, out_channels=3)
        self.colour_judge = build_patch_discriminator(3, base_channels)
        self.joint_judge = build_patch_discriminator(1 + PROJECTION_DIM, base_channels)
        self.feature_view = nn.Sequential(
            nn.LayerNorm(self.matcher.width), nn.Linear(self.matcher.width, PROJECTION_DIM)
        )

    def configure_optimizers(self) -> dict[str, Optimizer]:
        return {
            "model": self.build_optimizer(self.matcher.encoder, self.matcher.neck, self.classifier),
            "painter": build_gan_optimizer(
                self.settings.generator_lr, self.matcher.to_infrared, self.to_colour
            ),
            "judges": build_gan_optimizer(
                DISCRIMINATOR_LR, self.colour_judge, self.joint_judge, self.feature_view
            ),
        }

    def forward(self, batch: Batch) -> StepOutput:
        colour_images, infrared_images, identities = split_modalities(batch)
        real_colour = to_tanh_range(colour_images)
        real_infrared = to_tanh_range(infrared_images)
        to_infrared = self.matcher.to_infrared
        fake_infrared = to_infrared(real_colour)
        fake_colour = self.to_colour(real_infrared)

        encoder_input = from_tanh_range(fake_infrared) if self.stage else colour_images
        features = self.matcher.encoder(torch.cat([encoder_input, infrared_images]))
        encoder_losses = self._compute_reid_losses(features, identities)
        if self.stage:
            fake_projections, real_projections = self.feature_view(features).chunk(2)
        else:
            fake_projections, real_projections = features.new_zeros(2, len(identities), PROJECTION_DIM)
        # A pair is real only if both its image and its feature are.
        fake_pair_scores = self._discriminate_pairs(
            [fake_infrared, fake_infrared, real_infrared],
            [fake_projections, real_projections, fake_projections],
        )
        fake_colour_scores = self.colour_judge(fake_colour)
        encoder_losses["joint adversary"] = lsgan_loss(fake_pair_scores, True)
        generator_losses = {
            "colour adversary": lsgan_loss(fake_colour_scores, True),
            "cycle": l1_loss(self.to_colour(fake_infrared), real_colour)
            + l1_loss(to_infrared(fake_colour), real_infrared),
            "identity mapping": l1_loss(to_infrared(real_infrared), real_infrared)
            + l1_loss(self.to_colour(real_colour), real_colour),
        }
        real_pair_scores = self._discriminate_pairs([real_infrared], [real_projections])
        if self.stage and self.hparams.wrong_identity_pairs:
            # A real image with the real feature of the previous identity is a fourth kind of fake pair.
            wrong_projections = real_projections.roll(self.settings.instances_per_identity // 2, 0)
            wrong_pair_scores = self._discriminate_pairs([real_infrared], [wrong_projections])
            fake_pair_scores = torch.cat([fake_pair_scores, wrong_pair_scores])
        discriminator_losses = {
            "joint discriminator": lsgan_loss(real_pair_scores, True) + lsgan_loss(fake_pair_scores, False),
            "colour discriminator": lsgan_loss(self.colour_judge(real_colour), True)
            + lsgan_loss(fake_colour_scores, False),
        }
        weights = self.hparams.get_loss_weights()
        generator_weights = weights | {"joint adversary": 1.0}
        generator_weights |= dict.fromkeys(["identity", "cross triplet"], self.hparams.generator_reid_weight)
        objectives = {
            "model": sum_weighted_losses(encoder_losses, weights),
            "painter": sum_weighted_losses(encoder_losses | generator_losses, generator_weights),
            "judges": sum_weighted_losses(discriminator_losses),
        }
        return StepOutput(objectives, encoder_losses | generator_losses | discriminator_losses)

    def _compute_reid_losses(self, features: Tensor, identities: Tensor) -> dict[str, Tensor]:
        """Return the identity and triplet losses. `identities` labels each half of `features`."""
        neck_features = self.matcher.neck(features)
        if self.hparams.triplets == "batch-hard-cosine":
            triplet_loss, triplet_features = cross_modality_hard_triplet_loss, neck_features
        else:
            triplet_loss, triplet_features = cross_modality_triplet_loss, features
        fake_features, real_features = triplet_features.chunk(2)
        logits = self.classifier(neck_features).float()
        return {
            "identity": cross_entropy(
                logits, identities.repeat(2), label_smoothing=self.hparams.label_smoothing
            ),
            "cross triplet": triplet_loss(fake_features, real_features, identities, self.hparams.margin),
        }

    def _discriminate_pairs(self, image_batches: list[Tensor], projections: list[Tensor]) -> Tensor:
        """Return the joint discriminator's scores for pairs of an infrared image and a projection."""
        intensities = torch.cat([images[:, :1] for images in image_batches])
        tiled = torch.cat(projections).float()[..., None, None].expand(-1, -1, *intensities.shape[2:])
        scores: Tensor = self.joint_judge(torch.cat([intensities, tiled], 1))
        return scores
