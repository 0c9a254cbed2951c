"""From "Part-Aligned Bilinear Representations for Person Re-identification" (Suh et al., 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from casebench.methods.base import Matcher, Method, StepOutput
from casebench.methods.batch import Batch
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import LossHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.encoder import Encoder, global_average_pool
from casebench.methods.nn.losses import nonzero_triplet_loss

APPEARANCE_DIM = 512
PART_DIM = 128
SKETCH_DIM = 512


@dataclass
class PartAlignedHyperparameters(LossHyperparameters):
    margin: float = 0.2


class CompactBilinearPooling(nn.Module):
    """Approximate the mean outer product of two feature maps by a random Maclaurin projection."""

    def __init__(self, first_dim: int, second_dim: int, output_dim: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(first_dim, output_dim, 1, bias=False)
        self.second = nn.Conv2d(second_dim, output_dim, 1, bias=False)
        for projection in (self.first, self.second):
            projection.weight = nn.Parameter(torch.randn_like(projection.weight).sign(), requires_grad=False)

    def forward(self, first_maps: Tensor, second_maps: Tensor) -> Tensor:
        return global_average_pool(self.first(first_maps) * self.second(second_maps))


class BilinearMatcher(Matcher):
    has_neck = False

    def __init__(self, settings: TrainConfig) -> None:
        super().__init__(settings)
        self.part_encoder = Encoder.from_config(settings)
        self.appearance = self._build_projection(APPEARANCE_DIM)
        self.parts = self._build_projection(PART_DIM)
        self.sketch = CompactBilinearPooling(APPEARANCE_DIM, PART_DIM, SKETCH_DIM)

    def forward(self, images: Tensor) -> Tensor:
        appearance_maps = self.encoder.forward_features(images)
        part_maps = self.part_encoder.forward_features(images)
        return normalize(self.sketch(self.appearance(appearance_maps), self.parts(part_maps)))

    def _build_projection(self, out_channels: int) -> nn.Sequential:
        convolution = nn.Conv2d(self.encoder.feature_dim, out_channels, 1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class PartAligned(Method):
    Hyperparameters = PartAlignedHyperparameters  # type: ignore[assignment]
    matcher_class = BilinearMatcher

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        self.remove_classifier()

    def forward(self, batch: Batch) -> StepOutput:
        loss = nonzero_triplet_loss(self.matcher(batch.images), batch.identities, self.hparams.margin)
        return StepOutput({"model": loss}, {"triplet": loss})
