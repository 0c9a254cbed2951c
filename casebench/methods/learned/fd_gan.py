"""From "FD-GAN: Pose-guided Feature Distilling GAN for Robust Person Re-identification" (Ge et al.)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss
from torch.optim import Optimizer

from casebench.core.errors import CasebenchError
from casebench.methods.base import Method, StepOutput, sum_weighted_losses
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import Size, TrainConfig
from casebench.methods.hyperparameters import LossHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.learned.verif_identif import PooledMatcher
from casebench.methods.nn.discriminators import build_downsampling_stack, build_patch_discriminator
from casebench.methods.nn.generators import Generator
from casebench.methods.nn.heads import VerificationHead
from casebench.methods.nn.losses import gan_bce_loss
from casebench.methods.nn.transforms import resize_batch, to_tanh_range
from casebench.methods.optimizers import DISCRIMINATOR_LR, add_generator_groups, build_gan_optimizer

CODE_DIM = 128
NOISE_DIM = 256
HEATMAP_SIGMA = 5 / 256  # as a fraction of the height
INSTANCE_MULTIPLE = 4  # two pairs of an identity, each of which gives the other its target


@dataclass
class FdGanHyperparameters(LossHyperparameters):
    """The paper's weights divided by ten, so that the verification loss keeps its weight of stage 0."""

    reconstruction_weight: float = 10.0
    same_pose_weight: float = 1.0
    identity_adversary_weight: float = 0.1
    pose_adversary_weight: float = 0.1


class FdGanMatcher(PooledMatcher):
    has_neck = False


class FdGan(Method):
    """Stage 0 trains the encoder, stage 1 the generator and the discriminators, and stage 2 all of them."""

    Hyperparameters = FdGanHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(same_outfit_pairs=True)
    matcher_class = FdGanMatcher
    stages = (0.5, 0.6)

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        if settings.instances_per_identity % INSTANCE_MULTIPLE:
            raise CasebenchError(
                f"instances_per_identity is {settings.instances_per_identity}, but fd-gan needs two pairs of "
                f"each identity. Use a multiple of {INSTANCE_MULTIPLE}."
            )
        super().__init__(settings, label_info)
        self.remove_classifier()
        base_channels = settings.generator_width
        width, height = settings.generator_size
        self.verifier = VerificationHead(self.matcher.width)
        self.pose_encoder = _build_encoder(label_info.joint_count, base_channels, width * height)
        self.generator = Generator(
            shape_dim=CODE_DIM + NOISE_DIM,
            colour_dim=self.matcher.width,
            base_channels=base_channels,
            height=height,
        )
        self.identity_judge = _build_encoder(3, base_channels, width * height)
        self.pair_judge = nn.Linear(CODE_DIM, 1)
        self.pose_judge = build_patch_discriminator(3 + label_info.joint_count, base_channels)

    @classmethod
    def choose_defaults(
        cls, defaults: dict[str, Any], user_values: dict[str, Any], image_height: int
    ) -> dict[str, Any]:
        if defaults.get("instances_per_identity") != 2:
            return cls.defaults
        identity_count = defaults["identities_per_batch"] // 2  # which keeps the batch size
        return {
            "identities_per_batch": identity_count,
            "instances_per_identity": INSTANCE_MULTIPLE,
        } | cls.defaults

    def configure_optimizers(self) -> dict[str, Optimizer]:
        model_optimizer = self.build_optimizer(self.matcher, self.verifier)
        add_generator_groups(model_optimizer, self.settings, self.pose_encoder, self.generator)
        return {
            "model": model_optimizer,
            "judges": build_gan_optimizer(
                DISCRIMINATOR_LR, self.identity_judge, self.pair_judge, self.pose_judge
            ),
        }

    def forward(self, batch: Batch) -> StepOutput:
        with torch.set_grad_enabled(self.stage != 1):
            features = self.matcher.features(batch.images)
            losses = {"verification": self.verifier.all_pairs_loss(features, batch.identities)}
        if self.stage == 0:
            return StepOutput({"model": sum_weighted_losses(losses)}, losses)
        targets, sources, generated, heatmaps = self._generate_images(batch, features)
        codes = self.identity_judge(torch.cat([sources, targets, generated]))
        source_codes, real_codes, fake_codes = codes.chunk(3)
        real_pair_logits = self.pair_judge((source_codes - real_codes).square())
        fake_pair_logits = self.pair_judge((source_codes - fake_codes).square())
        real_pose_logits = self.pose_judge(torch.cat([targets, heatmaps], 1))
        fake_pose_logits = self.pose_judge(torch.cat([generated, heatmaps], 1))
        losses |= {
            "reconstruction": l1_loss(generated, targets),
            "same pose": l1_loss(generated[::2], generated[1::2]),
            "identity adversary": gan_bce_loss(fake_pair_logits, True),
            "pose adversary": gan_bce_loss(fake_pose_logits, True),
        }
        discriminator_losses = {
            "identity discriminator": gan_bce_loss(real_pair_logits, True)
            + gan_bce_loss(fake_pair_logits, False),
            "pose discriminator": gan_bce_loss(real_pose_logits, True)
            + gan_bce_loss(fake_pose_logits, False),
        }
        objectives = {
            "model": sum_weighted_losses(losses, self.hparams.get_loss_weights()),
            "judges": sum_weighted_losses(discriminator_losses),
        }
        return StepOutput(objectives, losses | discriminator_losses)

    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        return self._generate_images(batch, self.matcher.features(batch.images))[:3]

    def _generate_images(self, batch: Batch, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return targets, sources, outputs and pose heatmaps.

        Both images of a pair share one noise vector, and one target from their identity's other pair.
        """
        size = self.settings.generator_size
        target_rows = (batch.positive_indices | 1) ^ 2
        sources = to_tanh_range(resize_batch(batch.images, size))
        heatmaps = render_heatmaps(batch.keypoints[target_rows], size)
        noise = torch.randn(len(target_rows), NOISE_DIM, device=target_rows.device)[target_rows]
        codes = torch.cat([self.pose_encoder(heatmaps).float(), noise], 1)
        return sources[target_rows], sources, self.generator(codes[..., None, None], features), heatmaps


def render_heatmaps(keypoints: Tensor, size: Size) -> Tensor:
    """Return a Gaussian heatmap per joint, as (N, joint_count, height, width). A NaN joint's is zero."""
    width, height = size
    sigma = HEATMAP_SIGMA * height

    def compute_gaussians(pixel_count: int, coordinates: Tensor) -> Tensor:
        centres = torch.arange(pixel_count, device=coordinates.device) + 0.5
        offsets = centres - pixel_count * coordinates[..., None]
        return (-((offsets / sigma) ** 2) / 2).exp().nan_to_num()

    x, y = keypoints.unbind(2)
    return compute_gaussians(height, y)[..., None] * compute_gaussians(width, x)[:, :, None]


def _build_encoder(in_channels: int, base_channels: int, pixel_count: int) -> nn.Sequential:
    """Return a network that maps an image of `pixel_count` pixels to a vector of CODE_DIM."""
    layers = build_downsampling_stack(in_channels, *(factor * base_channels for factor in (2, 4, 8, 8)))
    return nn.Sequential(layers, nn.Flatten(), nn.Linear(8 * base_channels * pixel_count // 16**2, CODE_DIM))
