"""CASE-Net, from "Learning Shape Representations for Clothing Variations in Person Re-Identification"."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, l1_loss
from torch.optim import Optimizer

from casebench.methods.base import Method, StepOutput, sum_weighted_losses
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.discriminators import build_feature_discriminator, build_image_discriminator
from casebench.methods.nn.encoder import Encoder
from casebench.methods.nn.generators import Generator
from casebench.methods.nn.losses import batch_all_triplet_loss, gan_bce_loss
from casebench.methods.nn.transforms import grey, resize_batch, to_tanh_range
from casebench.methods.optimizers import DISCRIMINATOR_LR, add_generator_groups, build_gan_optimizer


@dataclass
class CaseNetHyperparameters(IdentityHyperparameters):
    margin: float = 2.0
    triplet_weight: float = 1.0
    reconstruction_weight: float = 1.0
    feature_adversary_weight: float = 1.0
    image_adversary_weight: float = 0.1


class CaseNet(Method):
    """The matcher's encoder is the shape encoder. An unused generator or discriminator is not built."""

    Hyperparameters = CaseNetHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(infrared_branch=True, same_outfit_pairs=True)

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        feature_dim = self.matcher.encoder.feature_dim
        self.has_generator = settings.uses("reconstruction") or settings.uses("image-adversary")
        self.feature_judge = (
            build_feature_discriminator(feature_dim) if settings.uses("feature-adversary") else None
        )
        self.image_judge = build_image_discriminator() if settings.uses("image-adversary") else None
        if self.has_generator:
            self.colour_encoder = Encoder.from_config(settings, settings.generator_size)
            self.generator = Generator(
                shape_dim=feature_dim,
                colour_dim=feature_dim,
                base_channels=settings.generator_width,
                height=settings.generator_size[1],
                from_map=settings.generator_input == "map",
            )

    def configure_optimizers(self) -> dict[str, Optimizer]:
        optimizers = {"model": self.build_optimizer(self.matcher, self.classifier)}
        if self.has_generator:
            add_generator_groups(optimizers["model"], self.settings, self.colour_encoder, self.generator)
        if self.feature_judge or self.image_judge:
            optimizers["judges"] = build_gan_optimizer(DISCRIMINATOR_LR, self.feature_judge, self.image_judge)
        return optimizers

    def forward(self, batch: Batch) -> StepOutput:
        identities = batch.identities
        grey_images = grey(batch.images)
        grey_images[batch.infrared_rows] = batch.infrared
        feature_maps, features = self._encode_shapes(torch.cat([batch.images, grey_images]))
        losses = {}
        discriminator_losses = {}
        if self.settings.uses("identity"):
            losses["identity"] = 2 * cross_entropy(
                self.logits(features), identities.repeat(2), label_smoothing=self.hparams.label_smoothing
            )
        if self.settings.uses("triplet"):
            colour_features, grey_features = features.chunk(2)
            colour_loss = batch_all_triplet_loss(colour_features, identities, self.hparams.margin)
            losses["triplet"] = colour_loss + batch_all_triplet_loss(
                grey_features, identities, self.hparams.margin
            )
        if self.feature_judge is not None:
            colour_logits, grey_logits = self.feature_judge(features).chunk(2)
            losses["feature adversary"] = gan_bce_loss(colour_logits, False) + gan_bce_loss(grey_logits, True)
            discriminator_losses["feature discriminator"] = gan_bce_loss(colour_logits, True) + gan_bce_loss(
                grey_logits, False
            )
        if self.has_generator:
            targets, _, generated = self._generate_images(batch, feature_maps[len(identities) :])
            if self.settings.uses("reconstruction"):
                losses["reconstruction"] = l1_loss(generated, targets)
            if self.image_judge is not None:
                fake_logits = self.image_judge(_clip_gradient(generated, self.hparams.image_adversary_weight))
                losses["image adversary"] = gan_bce_loss(fake_logits, True)
                real_logits = self.image_judge(targets)
                discriminator_losses["image discriminator"] = gan_bce_loss(real_logits, True) + gan_bce_loss(
                    fake_logits, False
                )
        objectives = {"model": sum_weighted_losses(losses, self.hparams.get_loss_weights())}
        if discriminator_losses:
            objectives["judges"] = sum_weighted_losses(discriminator_losses)
        return StepOutput(objectives, losses | discriminator_losses)

    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor] | None:
        if not self.has_generator:
            return None
        return self._generate_images(batch, self._encode_shapes(grey(batch.images))[0])

    def _encode_shapes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the generator's shape input, as a feature map, and the features that the matcher embeds."""
        feature_maps, features = self.matcher.encoder.compute_map_and_features(images)
        return feature_maps if self.settings.generator_input == "map" else features[..., None, None], features

    def _generate_images(self, batch: Batch, grey_maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return targets, colour sources, and images generated from `grey_maps` and a positive's colours."""
        images = resize_batch(batch.images, self.settings.generator_size)
        rows = batch.colour_rows  # an infrared image has another pose than its row's target
        colour_sources = images[batch.positive_indices[rows]]
        generated = self.generator(grey_maps[rows], self.colour_encoder(colour_sources))
        return to_tanh_range(images[rows]), to_tanh_range(colour_sources), generated


def _clip_gradient(generated: Tensor, max_ratio: float) -> Tensor:
    """Return a view of `generated` whose gradient norm per image is at most `max_ratio` times the L1 loss's.

    Unclipped, the image discriminator's gradient dominates the reconstruction loss's.
    """
    view = generated.view_as(generated)
    if view.requires_grad:
        l1_gradient_norm = generated[0].numel() ** 0.5 / generated.numel()
        view.register_hook(lambda gradient: gradient.renorm(2, 0, max_ratio * l1_gradient_norm))
    return view
