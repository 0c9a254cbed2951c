"""The three baselines of "RGB-Infrared Cross-Modality Person Re-Identification" (Wu et al., 2017)."""

from copy import deepcopy
from typing import Any, ClassVar

import torch
from timm.models import ResNet
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from casebench.core.errors import CasebenchError
from casebench.methods.base import Matcher, Method, StepOutput
from casebench.methods.batch import Batch, BatchSpec, split_modalities
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.nn.encoder import global_average_pool
from casebench.methods.nn.transforms import compute_luma, is_grey


class OneStream(Method):
    Hyperparameters = IdentityHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(infrared_branch=True, two_per_identity=True)

    def forward(self, batch: Batch) -> StepOutput:
        colour_images, infrared_images, identities = split_modalities(batch)
        features = self.matcher.features(torch.cat([colour_images, infrared_images]))
        loss = cross_entropy(
            self.logits(features), identities.repeat(2), label_smoothing=self.hparams.label_smoothing
        )
        return StepOutput({"model": loss}, {"identity": loss})


class TwoStreamMatcher(Matcher):
    """Colour images pass through the backbone's stem and first stage, and others through a copy of them."""

    def __init__(self, settings: TrainConfig) -> None:
        super().__init__(settings)
        if not isinstance(self.encoder.backbone, ResNet):
            raise CasebenchError(
                f"two-stream needs a ResNet, but backbone (--backbone) is {settings.backbone}."
            )
        self.infrared_stream = deepcopy(self._get_colour_stream())

    def features(self, images: Tensor) -> Tensor:
        resnet = self.encoder.backbone
        colour_stream = self._get_colour_stream()
        x = self.encoder.normalize_images(images)
        if self.training:  # each stream's batch norms may see only its own half of the batch
            colour_input, infrared_input = x.chunk(2)
            x = torch.cat([colour_stream(colour_input), self.infrared_stream(infrared_input)])
        else:
            x = torch.where(is_grey(images), self.infrared_stream(x), colour_stream(x))
        return global_average_pool(resnet.layer4(resnet.layer3(resnet.layer2(x))))

    def _get_colour_stream(self) -> nn.Sequential:
        resnet = self.encoder.backbone
        return nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1)


class TwoStream(OneStream):
    defaults: ClassVar[dict[str, Any]] = {"backbone": "resnet18.a1_in1k"}  # it needs a ResNet
    matcher_class = TwoStreamMatcher


class ZeroPaddingMatcher(Matcher):
    """The backbone's input is (luma, 0, 0) for a colour image, and (0, luma, 0) for any other."""

    def features(self, images: Tensor) -> Tensor:
        is_infrared = is_grey(images)
        channel_mask = torch.cat([~is_infrared, is_infrared, torch.zeros_like(is_infrared)], 1)
        # The encoder's normalization maps its mean to 0.
        return super().features(torch.where(channel_mask, compute_luma(images), self.encoder.mean))


class ZeroPadding(OneStream):
    matcher_class = ZeroPaddingMatcher
