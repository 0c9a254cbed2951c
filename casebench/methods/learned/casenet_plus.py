"""casenet-plus, casebench's own baseline: garment recolouring, a contrastive loss and a head close-up."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from casebench.methods.base import Matcher, Method, StepOutput, ignore_stored_submodule, sum_weighted_losses
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import Size, TrainConfig, normalize_input_size
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.encoder import has_fixed_size
from casebench.methods.nn.losses import batch_all_triplet_loss, supervised_contrastive_loss
from casebench.methods.nn.recolouring import recolour_garments
from casebench.methods.nn.transforms import resize_batch

MIN_CLOSE_UP_IMAGE_HEIGHT = 192  # in a smaller image, the head has too few pixels to identify anyone
# With a transformer, two small views of a large input cost less than one view at the preset's size.
CLOSE_UP_INPUT_SCALE = 1.6
CLOSE_UP_VIEW_SCALE = 0.6


@dataclass
class CaseNetPlusHyperparameters:
    contrastive_weight: float = 1.0
    temperature: float = 0.1
    triplet_weight: float = 0.0
    margin: float = 2.0
    label_smoothing: float = 0.1
    close_up_weight: float = 2.0  # in the embedding, relative to the whole image; 0 disables the close-up
    close_up_height: float = 0.22  # of the image, from its top
    close_up_width: float = 0.55  # of the image, about its centre
    view_size: Size | None = None  # at which the encoder sees the whole image; None is the input size

    def __post_init__(self) -> None:
        for name in ("contrastive_weight", "triplet_weight", "margin", "close_up_weight"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")
        for name in ("temperature", "close_up_height", "close_up_width"):
            if not 0.01 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0.01 to 1")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError("label_smoothing must be from 0 to 1")
        if self.view_size:
            self.view_size = normalize_input_size(self.view_size)


class CloseUpMatcher(Matcher):
    """Concatenate one encoder's features of the whole image and of a close-up of the head.

    `twin` encodes the close-up. It shares the encoder's parameters, and has its own batch norm statistics.
    """

    def __init__(self, settings: TrainConfig) -> None:
        self.hparams = CaseNetPlusHyperparameters(**settings.hyperparameters)
        self.view_count = 2 if settings.uses("close-up") and self.hparams.close_up_weight else 1
        self.view_size = settings.encoder_size
        super().__init__(replace(settings, size=self.view_size))
        width, height = self.view_size
        self.close_up_size = (width, height if has_fixed_size(settings.backbone) else height // 2)
        self.twin = None
        has_statistics = any(getattr(layer, "track_running_stats", False) for layer in self.encoder.modules())
        if self.view_count > 1 and settings.uses("view-statistics") and has_statistics:
            # Each view trains on its own batch statistics, so each needs its own running statistics.
            shared_parameters = {id(parameter): parameter for parameter in self.encoder.parameters()}
            self.twin = deepcopy(self.encoder, memo=shared_parameters)
        elif not has_statistics:
            ignore_stored_submodule(self, "twin")

    @property
    def width(self) -> int:
        return self.view_count * self.encoder.feature_dim

    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.encoder(
            resize_batch(images, self.view_size) if self.hparams.view_size else images
        )
        if self.view_count == 1:
            return features
        height, width = images.shape[2:]
        row_count = max(int(height * self.hparams.close_up_height), 1)
        margin = int(width * (1 - self.hparams.close_up_width) / 2)
        close_ups = resize_batch(images[:, :, :row_count, margin : width - margin], self.close_up_size)
        close_ups = close_ups.contiguous(memory_format=torch.channels_last)
        return torch.cat([features, (self.twin or self.encoder)(close_ups)], 1)

    def forward(self, images: Tensor) -> Tensor:
        embeddings = super().forward(images)
        if self.view_count == 1:
            return embeddings
        body_embeddings, head_embeddings = embeddings.chunk(2, 1)
        return torch.cat([body_embeddings, self.hparams.close_up_weight * head_embeddings], 1)


class CaseNetPlus(Method):
    Hyperparameters = CaseNetPlusHyperparameters  # type: ignore[assignment]
    matcher_class = CloseUpMatcher

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        self.needs = BatchSpec(parsing_masks=settings.uses("repaint"))

    @classmethod
    def choose_defaults(
        cls, defaults: dict[str, Any], user_values: dict[str, Any], image_height: int
    ) -> dict[str, Any]:
        values: dict[str, Any] = {"close_up_weight": 0.0} if image_height < MIN_CLOSE_UP_IMAGE_HEIGHT else {}
        has_close_up = (values | user_values).get("close_up_weight") != 0
        if "close-up" in user_values.get("without", ()) or not has_close_up:
            return values
        if defaults.get("pooling") == "token" and "size" not in user_values:
            for key, scale in (("size", CLOSE_UP_INPUT_SCALE), ("view_size", CLOSE_UP_VIEW_SCALE)):
                values[key] = tuple(round(scale * side) for side in defaults["size"])
        return values

    def forward(self, batch: Batch) -> StepOutput:
        hparams = self.hparams
        images = batch.images
        if self.settings.uses("repaint"):
            images = recolour_garments(images, batch.regions, add_patterns=self.settings.uses("prints"))
        features = self.matcher.features(images)
        # Each view has its own losses, so that each is discriminative without the other.
        view_count = self.matcher.view_count
        neck_features = self.matcher.neck(features).chunk(view_count, 1)
        view_losses = {
            "identity": [
                cross_entropy(logits.float(), batch.identities, label_smoothing=hparams.label_smoothing)
                for logits in map(
                    linear, neck_features, self.classifier.weight.chunk(view_count, 1), strict=True
                )
            ]
        }
        if hparams.contrastive_weight:
            view_losses["contrastive"] = [
                supervised_contrastive_loss(view_features, batch.identities, hparams.temperature)
                for view_features in neck_features
            ]
        if hparams.triplet_weight:
            view_losses["triplet"] = [
                batch_all_triplet_loss(view_features, batch.identities, hparams.margin)
                for view_features in features.chunk(view_count, 1)
            ]
        losses = {name: torch.stack(values).sum() for name, values in view_losses.items()}
        weights = {"contrastive": hparams.contrastive_weight, "triplet": hparams.triplet_weight}
        return StepOutput({"model": sum_weighted_losses(losses, weights)}, losses)
