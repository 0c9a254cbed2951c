"""The base classes of a method: its networks, its losses and its embedding."""

from bisect import bisect
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.encoder import Encoder
from casebench.methods.nn.heads import build_identity_classifier, build_neck
from casebench.methods.optimizers import build_optimizer
from casebench.methods.registry import METHODS


class StepOutput(NamedTuple):
    """The output of one forward pass."""

    losses: dict[str, Tensor]  # by optimizer name; each loss updates only that optimizer's parameters
    metrics: dict[str, Tensor]  # the metrics to log


class Matcher(nn.Module):
    """The inference network: it maps RGB images in [0, 255] to embeddings."""

    last_stride: ClassVar[int] = 2  # of a ResNet's last stage: 1 or 2
    has_neck: ClassVar[bool] = True

    def __init__(self, settings: TrainConfig) -> None:
        super().__init__()
        self.uses_cosine = settings.metric == "cosine"
        self.encoder = Encoder.from_config(settings)
        if self.last_stride == 1:
            self.encoder.set_last_stride_to_one()
        if self.has_neck:
            self.neck = build_neck(self.width)
        else:
            ignore_stored_submodule(self, "neck")

    @property
    def width(self) -> int:
        """The dimension of `features`."""
        return self.encoder.feature_dim

    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.encoder(images)
        return features

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        return self.neck(features) if self.uses_cosine else features


class LastStrideOneMatcher(Matcher):
    last_stride = 1


class Method(nn.Module):
    """All that a method trains: a matcher, an identity classifier, and whatever a subclass adds."""

    @dataclass
    class Hyperparameters:
        """A subclass declares its own, with types and defaults. Their values are in `self.hparams`."""

    defaults: ClassVar[dict[str, Any]] = {}  # the method's defaults for shared config keys
    needs = BatchSpec()
    stages: ClassVar[tuple[float, ...]] = ()  # the fractions of the run at which stages 1, 2, ... begin
    matcher_class: ClassVar[type[Matcher]] = Matcher

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__()
        self.settings = settings
        self.hparams: Any = self.Hyperparameters(**settings.hyperparameters)
        self.stage = 0
        self.matcher: Any = self.matcher_class(settings)
        self.classifier = build_identity_classifier(self.matcher.width, label_info.identity_count)

    @classmethod
    def choose_defaults(
        cls, defaults: dict[str, Any], user_values: dict[str, Any], image_height: int
    ) -> dict[str, Any]:
        """Return the method's config defaults. Override it if they depend on the backbone or the data.

        `defaults` come from the preset and the backbone. `image_height` is typical of the training images.
        """
        return cls.defaults

    def configure_optimizers(self) -> dict[str, Optimizer]:
        """Return the optimizers by name. The trainer schedules their learning rates."""
        return {"model": self.build_optimizer(self)}

    def build_optimizer(self, *networks: nn.Module) -> Optimizer:
        """Return the optimizer that the config describes, over the trainable parameters of `networks`."""
        return build_optimizer(self.settings, *networks)

    def remove_classifier(self) -> None:
        """Delete the identity classifier, for a method that has no use for it.

        It is built first all the same: that advances the RNG, and so fixes a seed's other initial weights.
        """
        del self.classifier
        ignore_stored_submodule(self, "classifier")

    def update_stage(self, step: int) -> None:
        """Set `stage` for the zero-based `step`, and call `begin_stage` if `step` is that stage's first."""
        step_count = self.settings.steps or 1
        previous_stage = bisect(self.stages, (step - 1) / step_count)
        self.stage = bisect(self.stages, step / step_count)
        if self.stage != previous_stage:
            with torch.no_grad():
                self.begin_stage(previous_stage)

    def begin_stage(self, before: int) -> None:
        """Override this to act once on the transition from stage `before` to `self.stage`."""

    def forward(self, batch: Batch) -> StepOutput:
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """Return the identity logits of `features`, in fp32."""
        logits: Tensor = self.classifier(self.matcher.neck(features))
        return logits.float()

    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return the generator's targets, colour sources and outputs in [-1, 1], or None if there is none."""
        return None


def load_method_class(settings: TrainConfig) -> type[Method]:
    """Import and return the class of `settings.method`."""
    cls: type[Method] = METHODS[settings.method].load()
    return cls


def sum_weighted_losses(losses: dict[str, Tensor], weights: dict[str, float] | None = None) -> Tensor:
    """Return the weighted sum of `losses`. A loss that is not in `weights` has weight 1."""
    return torch.stack([(weights or {}).get(name, 1) * loss for name, loss in losses.items()]).sum()


def ignore_stored_submodule(module: nn.Module, name: str) -> None:
    """Let `module` load weights that have a submodule `name`. Formats 1 and 2 store some that are unused."""

    def drop_keys(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        for key in [key for key in state_dict if key.startswith(f"{prefix}{name}.")]:
            del state_dict[key]

    module.register_load_state_dict_pre_hook(drop_keys)
