"""The training config and its presets. The command line imports this module, so it imports nothing heavy."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from casebench.core.errors import CasebenchError
from casebench.core.validation import MAX_SEED, check_choice, check_int_range, to_portrait_size
from casebench.methods.registry import find_method
from casebench.scoring.config import METRICS

Size = tuple[int, int]  # width, height

PRECISIONS = ("auto", "fp32", "bf16")
INPUT_RANGES = ("0-255", "0-1", "imagenet")
RESIZE_FILTERS = ("bilinear", "bicubic")
GENERATOR_INPUTS = ("vector", "map")
# Any other value of `weights` is the path of a file or of a run directory.
PRETRAINED = "pretrained"
RANDOM = "random"
DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
IMAGE_SIDE_RANGE = (32, 1024)
MAX_STEPS = 10_000_000

CHOICES = {
    "metric": METRICS,
    "generator_input": GENERATOR_INPUTS,
    "optimizer": ("adam", "adamw", "sgd"),
    "scheduler": ("cosine", "linear", "step", "constant"),
    "pooling": ("average", "token"),
}
# Inclusive. None is always allowed where the field's type has it.
INTEGER_RANGES = {
    "steps": (1, MAX_STEPS),
    "epochs": (1, 100_000),
    "identities_per_batch": (2, 128),
    "instances_per_identity": (2, 32),
    "lora_rank": (0, 256),
    "frozen_blocks": (0, 1000),
    "generator_width": (1, 256),
    "eval_every": (1, MAX_STEPS),
    "hold_out": (0, 1_000_000),
    "seed": (0, MAX_SEED),
}
FRACTIONS = (
    "momentum",
    "weight_decay",
    "warmup",
    "flip_probability",
    "shift",
    "zoom",
    "erasing_probability",
    "grey_probability",
    "camera_jitter",
)
POSITIVE_NUMBERS = ("lr", "head_lr", "generator_lr", "layer_decay", "max_grad_norm")
# The keys under which run.json and benchmark.json store these fields.
STORED_KEYS = {
    "identities_per_batch": "people",
    "instances_per_identity": "images_each",
    "lr": "rate",
    "generator_lr": "generator_rate",
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A run's resolved config. docs/training.md describes each key.

    A stored run that lacks a key was trained with the default below, so these defaults never change. Those of
    new runs come from `training.config_resolution`.
    """

    method: str = "casenet"
    preset: str = "standard"
    seed: int = 0
    hold_out: int = 0
    eval_every: int | None = None
    preload: bool = False

    backbone: str = "resnet18.a1_in1k"
    weights: str = PRETRAINED
    size: Size = (64, 128)
    pooling: str = "average"
    lora_rank: int = 0
    frozen_blocks: int = 0
    metric: str = "euclidean"
    without: tuple[str, ...] = ()

    steps: int | None = 4000  # None until `epochs` has been converted to steps
    epochs: int | None = None
    identities_per_batch: int = 8
    instances_per_identity: int = 4

    optimizer: str = "adam"
    lr: float = 4e-3
    head_lr: float | None = None
    layer_decay: float = 1.0
    weight_decay: float = 5e-4
    momentum: float = 0.9
    max_grad_norm: float | None = None
    scheduler: str = "cosine"
    warmup: float = 0.1

    flip_probability: float = 0.5
    shift: float = 10 / 256
    zoom: float = 0.0
    erasing_probability: float | None = None
    grey_probability: float = 0.0
    camera_jitter: float = 0.0

    generator_size: Size = (32, 64)
    generator_width: int = 8  # base channel count
    generator_input: str = "vector"
    generator_lr: float = 2e-3

    hyperparameters: dict[str, Any] = field(default_factory=dict)  # the method's own

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            check_choice(key, getattr(self, key), choices)
        self._check_numbers()
        normalized_fields = {
            "size": normalize_input_size(self.size),
            "generator_size": normalize_input_size(self.generator_size),
            "without": normalize_components(self.method, self.without),
        }
        for name, value in normalized_fields.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_stored(cls, stored_fields: dict[str, Any]) -> TrainConfig:
        names = {stored_key: name for name, stored_key in STORED_KEYS.items()}
        return cls(**{names.get(key, key): value for key, value in dict(stored_fields).items()})

    @property
    def encoder_size(self) -> Size:
        """The size that the matcher's encoder is built for. casenet-plus may scale its input down to it."""
        view_size = self.hyperparameters.get("view_size") if self.method == "casenet-plus" else None
        return normalize_input_size(view_size or self.size)

    def to_stored(self) -> dict[str, Any]:
        return {STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the values by the keys that `--set` takes, the method's hyperparameters included."""
        values = asdict(self)
        return values | values.pop("hyperparameters")

    def to_inference_config(self) -> TrainConfig:
        """Return the config that builds a matcher for a finished run's weights, where LoRA is merged."""
        return replace(self, weights=RANDOM, lora_rank=0)

    def uses(self, component: str) -> bool:
        return component not in self.without

    def _check_numbers(self) -> None:
        for key, (minimum, maximum) in INTEGER_RANGES.items():
            value = getattr(self, key)
            if value is not None and not (isinstance(value, int) and minimum <= value <= maximum):
                raise CasebenchError(f"{key} is {value!r}. Use an integer from {minimum:,} to {maximum:,}.")
        for key in FRACTIONS:
            value = getattr(self, key)
            if value is not None and not 0 <= value <= 1:
                raise CasebenchError(f"{key} is {value!r}. Use a number from 0 to 1.")
        for key in POSITIVE_NUMBERS:
            value = getattr(self, key)
            if value is not None and not 0 < value < math.inf:
                raise CasebenchError(f"{key} is {value!r}. Use a positive number.")
        if self.layer_decay > 1:
            raise CasebenchError(f"layer_decay is {self.layer_decay!r}. Use at most 1, which disables it.")
        if self.momentum == 1:
            raise CasebenchError("momentum is 1. Use a number below 1.")
        if self.instances_per_identity % 2:
            raise CasebenchError(
                f"instances_per_identity is {self.instances_per_identity}. Use an even number, because "
                "images are sampled in pairs."
            )


def normalize_components(method: str, without: Iterable[str]) -> tuple[str, ...]:
    """Return the disabled components `without` in the order of `method`. Raise if one cannot be disabled."""
    components = find_method(method).components
    if without and not components:
        raise CasebenchError(f"{method} has no part to switch off. Omit `without` (--without).")
    for component in without:
        check_choice(f"part of {method}", component, components)
    if "identity" in components and set(components) == set(without):
        raise CasebenchError("`without` (--without) disables every loss. Keep at least one.")
    return tuple(component for component in components if component in without)


def normalize_input_size(size: Iterable[int]) -> Size:
    """Return a network's input `size` as portrait (width, height). Raise if a side is out of range."""
    width, height = to_portrait_size(size)
    width = check_int_range("width", width, *IMAGE_SIDE_RANGE)
    height = check_int_range("height", height, *IMAGE_SIDE_RANGE)
    return width, height


# A preset sets the budget. The optimizer's defaults follow the backbone.
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"backbone": DEFAULT_BACKBONE, "size": (64, 128), "steps": 600},
    "standard": {"backbone": DEFAULT_BACKBONE, "size": (64, 128), "steps": 4000},
    "paper": {
        "backbone": "resnet50.tv_in1k",
        "size": (128, 256),
        "epochs": 120,
        "identities_per_batch": 16,
        "instances_per_identity": 4,
        "generator_size": (128, 256),
        "generator_width": 32,
        "generator_lr": 2e-4,
    },
}
