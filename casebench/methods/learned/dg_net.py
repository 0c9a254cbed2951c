"""DG-Net, from "Joint Discriminative and Generative Learning for Person Re-identification" (Zheng et al.)."""

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy, kl_div, l1_loss, normalize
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
from casebench.methods.nn.discriminators import build_patch_discriminator
from casebench.methods.nn.encoder import freeze_batch_norm_statistics, pool_stripes
from casebench.methods.nn.generators import AdainGenerator
from casebench.methods.nn.heads import build_identity_classifier, build_neck
from casebench.methods.nn.losses import lsgan_loss
from casebench.methods.nn.transforms import compute_luma, from_tanh_range, resize_batch, to_tanh_range
from casebench.methods.optimizers import DISCRIMINATOR_LR, build_gan_optimizer

HEAD_DIM = 512
CODE_STRIPE_COUNT = 4  # of the appearance code
DISCRIMINATOR_SCALES = (1, 2)  # downsampling factors
SWAP_OFFSET = 2  # a row takes the appearance of the previous pair, which has another identity


@dataclass
class DgNetHyperparameters(IdentityHyperparameters):
    fine_identity_weight: float = 0.2
    teacher_weight: float = 1.0
    donor_weight: float = 0.2  # of the fine head's loss on the identity that gave a swap its structure
    reconstruction_weight: float = 5.0
    cross_reconstruction_weight: float = 5.0
    image_adversary_weight: float = 1.0
    # The generator's losses on swapped images. One whose weight is 0 is not computed.
    swap_identity_weight: float = 0.5
    cycle_weight: float = 2.0
    code_reconstruction_weight: float = 1.0


class TwoHeadMatcher(LastStrideOneMatcher):
    """Concatenate the normalized outputs of the primary head and the fine-grained head."""

    has_neck = False  # each head has its own

    def __init__(self, settings: TrainConfig) -> None:
        super().__init__(settings)
        self.primary = self._build_head()
        self.fine = self._build_head()

    @property
    def width(self) -> int:
        return HEAD_DIM

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        return torch.cat([normalize(self.primary(features)), normalize(self.fine(features))], 1)

    def _build_head(self) -> nn.Sequential:
        return nn.Sequential(nn.Linear(self.encoder.feature_dim, HEAD_DIM, bias=False), build_neck(HEAD_DIM))


class DgNet(Method):
    """In stage 1 the encoder also trains on images of one identity's structure in another's appearance."""

    Hyperparameters = DgNetHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(same_outfit_pairs=True, two_per_identity=True)
    matcher_class = TwoHeadMatcher
    stages = (0.3,)

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        self.fine_classifier = build_identity_classifier(HEAD_DIM, label_info.identity_count)
        self.teacher = deepcopy(self._get_student()).requires_grad_(False)
        self.restyler = AdainGenerator(
            CODE_STRIPE_COUNT * self.matcher.encoder.feature_dim, settings.generator_width
        )
        self.image_judges = nn.ModuleList(
            build_patch_discriminator(3, settings.generator_width) for _ in DISCRIMINATOR_SCALES
        )

    def configure_optimizers(self) -> dict[str, Optimizer]:
        return {
            "model": self.build_optimizer(self.matcher, self.classifier, self.fine_classifier),
            "painter": build_gan_optimizer(self.settings.generator_lr, self.restyler),
            "judges": build_gan_optimizer(DISCRIMINATOR_LR, self.image_judges),
        }

    def begin_stage(self, before: int) -> None:
        self.teacher.load_state_dict(self._get_student().state_dict())

    def forward(self, batch: Batch) -> StepOutput:
        feature_maps, features = self.matcher.encoder.compute_map_and_features(batch.images)
        primary_logits, fine_logits = self._compute_logits(features)
        losses = {
            "identity": cross_entropy(
                primary_logits, batch.identities, label_smoothing=self.hparams.label_smoothing
            ),
            "fine identity": cross_entropy(
                fine_logits, batch.identities, label_smoothing=self.hparams.label_smoothing
            ),
        }
        targets, grey_images, codes = self._prepare_generator_inputs(batch, feature_maps)
        negative_codes = codes.roll(SWAP_OFFSET, 0)
        reconstructed, cross_reconstructed, swapped = self.restyler(
            grey_images.repeat(3, 1, 1, 1), torch.cat([codes, codes[batch.positive_indices], negative_codes])
        ).chunk(3)
        real_scores = self._discriminate_images(targets)
        fake_scores = self._discriminate_images(swapped)
        generator_losses = {
            "reconstruction": l1_loss(reconstructed, targets),
            "cross reconstruction": l1_loss(cross_reconstructed, targets),
            "image adversary": lsgan_loss(fake_scores, True),
        }
        discriminator_losses = {
            "image discriminator": lsgan_loss(real_scores, True) + lsgan_loss(fake_scores, False)
        }
        if self.stage or self.hparams.swap_identity_weight:
            # One pass serves both optimizers, because each loss updates only its own optimizer's parameters.
            images = resize_batch(from_tanh_range(swapped), self.settings.size)
            with freeze_batch_norm_statistics(self.matcher):
                swapped_maps, swapped_features = self.matcher.encoder.compute_map_and_features(images)
                swapped_logits = self._compute_logits(swapped_features)
            if self.hparams.swap_identity_weight:
                appearance_identities = batch.identities.roll(SWAP_OFFSET)
                generator_losses["swap identity"] = cross_entropy(swapped_logits[0], appearance_identities)
            if self.stage:
                losses |= self._compute_student_losses(images.detach(), *swapped_logits, batch.identities)
                generator_losses |= self._compute_cycle_losses(targets, codes, swapped, swapped_maps)
        objectives = {
            "model": sum_weighted_losses(losses, self.hparams.get_loss_weights()),
            "painter": sum_weighted_losses(generator_losses, self.hparams.get_loss_weights()),
            "judges": sum_weighted_losses(discriminator_losses),
        }
        return StepOutput(objectives, losses | generator_losses | discriminator_losses)

    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        feature_maps = self.matcher.encoder.forward_features(batch.images)
        targets, grey_images, codes = self._prepare_generator_inputs(batch, feature_maps)
        return (
            targets,
            targets[batch.positive_indices],
            self.restyler(grey_images, codes[batch.positive_indices]),
        )

    def _prepare_generator_inputs(self, batch: Batch, feature_maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images at the generator's size, their luma and their appearance codes."""
        targets = to_tanh_range(resize_batch(batch.images, self.settings.generator_size))
        return targets, compute_luma(targets), _pool_appearance_codes(feature_maps.detach())

    def _compute_cycle_losses(
        self, targets: Tensor, codes: Tensor, swapped: Tensor, swapped_maps: Tensor
    ) -> dict[str, Tensor]:
        """Return the losses for recovering each target, and its two codes, from the swaps that took them."""
        swapped_luma = compute_luma(swapped)
        recovered_codes = _pool_appearance_codes(swapped_maps).roll(-SWAP_OFFSET, 0)
        losses = {}
        if self.hparams.cycle_weight:
            losses["cycle"] = l1_loss(self.restyler(swapped_luma, recovered_codes), targets)
        if self.hparams.code_reconstruction_weight:
            structures = self.restyler.structure(compute_luma(targets)).detach()
            structure_loss = l1_loss(self.restyler.structure(swapped_luma), structures).float()
            losses["code reconstruction"] = l1_loss(recovered_codes, codes) + structure_loss
        return losses

    def _compute_student_losses(
        self, images: Tensor, primary_logits: Tensor, fine_logits: Tensor, structure_identities: Tensor
    ) -> dict[str, Tensor]:
        """Return the primary head's distillation loss and the fine head's identity loss on swapped images."""
        soft_labels = self.teacher.eval()(images).float().log_softmax(1)
        return {
            "teacher": kl_div(
                primary_logits.log_softmax(1), soft_labels, reduction="batchmean", log_target=True
            ),
            "donor": cross_entropy(fine_logits, structure_identities),
        }

    def _compute_logits(self, features: Tensor) -> tuple[Tensor, Tensor]:
        primary_features = self.matcher.primary(features)
        fine_features = self.matcher.fine(features)
        return self.classifier(primary_features).float(), self.fine_classifier(fine_features).float()

    def _discriminate_images(self, images: Tensor) -> Tensor:
        scores = [
            discriminator(avg_pool2d(images, scale)).flatten(1)
            for discriminator, scale in zip(self.image_judges, DISCRIMINATOR_SCALES, strict=True)
        ]
        return torch.cat(scores, 1)

    def _get_student(self) -> nn.Sequential:
        return nn.Sequential(self.matcher.encoder, self.matcher.primary, self.classifier)


def _pool_appearance_codes(feature_maps: Tensor) -> Tensor:
    return pool_stripes(feature_maps, CODE_STRIPE_COUNT).flatten(1)
