"""The interface that every inference backend implements, its options, and the checks on its outputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, Self

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.user_code import format_exception
from casebench.core.validation import check_choice, check_int_range
from casebench.inference.constants import INFERENCE_PRECISIONS
from casebench.methods.config import INPUT_RANGES, RESIZE_FILTERS, Size, normalize_input_size
from casebench.methods.lineage import Lineage

MAX_BATCH_SIZE = 4096
# How far an embedding may move, as a fraction of the distance between images. At 0.09, mAP moves by 0.12.
MAX_RELATIVE_ERROR = 0.05
# Differences below this fraction of an embedding's norm are rounding errors.
ROUNDING_TOLERANCE = 1e-4

_SIZE_OPTION = "size (--size, such as 128x256)"
_RANGE_OPTIONS = f"range (--range: {', '.join(INPUT_RANGES)}; or --mean and --std)"

# From uint8 RGB images shaped (N, height, width, 3), where N >= 2, to embeddings shaped (N, feature_dim).
BatchFunction = Callable[[np.ndarray], np.ndarray]


class Normalization(NamedTuple):
    """A network's input is `(pixel - mean) / std`, for RGB pixels from 0 to 255."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_unit_range(cls, mean: Iterable[float], std: Iterable[float]) -> Self:
        """Convert the arguments of torchvision's `Normalize`, which are for pixels from 0 to 1."""
        return cls(tuple(255 * value for value in mean), tuple(255 * value for value in std))


NO_NORMALIZATION = Normalization((0.0,) * 3, (1.0,) * 3)
NORMALIZATIONS = {
    "0-255": NO_NORMALIZATION,
    "0-1": Normalization((0.0,) * 3, (255.0,) * 3),
    "imagenet": Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}


class LoadedModel(NamedTuple):
    name: str
    embed_batch: BatchFunction
    calibrate: Callable[[np.ndarray], None]  # checks the model on a batch, before the first `embed_batch`
    size: Size
    metric: str | None = None  # the distance that the model was trained for, if known
    is_on_cpu: bool = True
    lineage: Lineage | None = None


@dataclass(frozen=True)
class InferenceConfig:
    size: Size | None = None
    range: str | None = None
    resize: str = "bilinear"
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    flip: bool = False

    def __post_init__(self) -> None:
        check_choice("resize filter", self.resize, RESIZE_FILTERS)
        check_choice("precision", self.precision, INFERENCE_PRECISIONS)
        if self.size is not None:
            object.__setattr__(self, "size", normalize_input_size(self.size))
        if self.range is not None:
            check_choice("range", self.range, INPUT_RANGES)
        if self.batch_size is not None:
            check_int_range("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        if self.precision == "int8" and self.device not in ("auto", "cpu"):
            raise CasebenchError(f"precision int8 runs on the CPU, but device (--device) is {self.device!r}.")
        self.parse_normalization()

    def parse_normalization(self) -> Normalization | None:
        """Return the normalization that `range`, `mean` and `std` declare, if any."""
        if self.mean is None and self.std is None:
            return NORMALIZATIONS[self.range] if self.range else None
        if self.mean is None or self.std is None:
            raise CasebenchError("Set both mean (--mean) and std (--std), or neither.")
        if self.range == "imagenet":
            raise CasebenchError("range (--range) imagenet already sets mean and std. Omit it, or them.")
        mean = _parse_channel_values("mean", self.mean)
        std = _parse_channel_values("std", self.std)
        if min(std) <= 0:
            raise CasebenchError(f"std (--std) is {self.std}, but must be positive.")
        is_in_unit_range = max(map(abs, mean + std)) <= 1
        if is_in_unit_range == (self.range == "0-255") and (is_in_unit_range or not self.range):
            raise CasebenchError(
                f"mean (--mean) {self.mean} and std (--std) {self.std} look like values for pixels from 0 to "
                + ("1. Omit range (--range)." if is_in_unit_range else "255. Set range (--range) to 0-255.")
            )
        return Normalization(mean, std) if self.range == "0-255" else Normalization.from_unit_range(mean, std)

    def resolve_input(
        self, model_name: str, model_size: Size | None = None, model_range: str | None = None
    ) -> tuple[Size, Normalization]:
        """Return the input size and normalization. Each must come from the model or from these options."""
        if model_size and self.size and model_size != self.size:
            raise CasebenchError(
                f"{model_name} has its own input size, {model_size[0]}x{model_size[1]}. Omit size (--size)."
            )
        if model_range and self.range and model_range != self.range:
            raise CasebenchError(
                f"{model_name} has its own input range, {model_range}. Omit range (--range)."
            )
        model_normalization = NORMALIZATIONS[model_range] if model_range else None
        size = model_size or self.size
        if size is None:
            has_normalization = model_normalization or self.parse_normalization()
            raise _make_undeclared_input_error(
                model_name, _SIZE_OPTION if has_normalization else f"{_SIZE_OPTION} and {_RANGE_OPTIONS}"
            )
        return size, self.resolve_normalization(model_name, model_normalization)

    def resolve_normalization(
        self, model_name: str, model_normalization: Normalization | None
    ) -> Normalization:
        """Return the model's normalization, which these options may only repeat, or else theirs."""
        declared = self.parse_normalization()
        if declared and model_normalization and not np.allclose(declared, model_normalization, atol=1e-3):
            options = "range (--range)" if self.mean is None else "mean (--mean) and std (--std)"
            raise CasebenchError(f"{model_name} has its own normalization. Omit {options}.")
        if normalization := model_normalization or declared:
            return normalization
        raise _make_undeclared_input_error(model_name, _RANGE_OPTIONS)

    def check_unused(self, model_name: str) -> None:
        """Raise if an option is set, because `model_name` is not a network and would ignore it."""
        is_set = {
            "size": self.size is not None,
            "range": self.range is not None,
            "resize": self.resize != InferenceConfig.resize,
            "device": self.device not in ("auto", "cpu"),
            "precision": self.precision not in ("auto", "fp32"),
            "batch_size": self.batch_size is not None,
            "mean": self.mean is not None,
            "std": self.std is not None,
            "flip": self.flip,
        }
        if ignored_options := [
            f"{option} (--{option.replace('_', '-')})" for option in is_set if is_set[option]
        ]:
            raise CasebenchError(f"{model_name} would ignore {' and '.join(ignored_options)}. Omit that.")


def _parse_channel_values(name: str, values: object) -> tuple[float, ...]:
    """Return one number or three as a value for each of red, green and blue."""
    numbers = np.ravel(np.asarray(values, object)).tolist()
    if len(numbers) not in (1, 3) or not all(
        isinstance(value, Real) and math.isfinite(value) for value in numbers
    ):
        raise CasebenchError(
            f"{name} (--{name}) is {values!r}, but must be one finite number, or three for RGB."
        )
    return tuple(np.resize(np.array(numbers, float), 3).tolist())


def _make_undeclared_input_error(model_name: str, options: str) -> CasebenchError:
    return CasebenchError(
        f"Declare the input of {model_name} with {options}. A wrong value would lower its score without an "
        "error."
    )


def check_batch_independence(model_name: str, embed_batch: BatchFunction, images: np.ndarray) -> np.ndarray:
    """Return `embed_batch(images)`. Raise if an embedding depends on its index or on the other images."""
    embeddings = embed_batch(images)
    # Every second image moves by one index, and the rest are replaced by negatives.
    other_images = np.roll(images, 1, axis=0)
    other_images[::2] = 255 - other_images[::2]
    actual = embed_batch(other_images)[1::2]
    expected = embeddings[:-1:2]
    if not (np.isfinite(embeddings).all() and np.isfinite(actual).all()):
        return embeddings  # the batch loop reports non-finite values, with the image's path
    tolerance = max(
        MAX_RELATIVE_ERROR * compute_median_distance(embeddings),
        ROUNDING_TOLERANCE * np.linalg.norm(expected.astype(np.float64), axis=1).max(),
    )
    if actual.shape != expected.shape or compute_max_error(actual, expected) > tolerance:
        raise CasebenchError(
            f"{model_name} returns different embeddings for the same image in different batches, so its "
            "scores would be wrong. Call .eval() on the network before wrapping or exporting it, and make "
            "sure that the first axis of its output is the batch axis."
        )
    return embeddings


def compute_median_distance(embeddings: np.ndarray) -> float:
    """Return the median distance between consecutive rows of `embeddings`."""
    differences = np.subtract(embeddings, np.roll(embeddings, 1, axis=0), dtype=np.float64)
    return float(np.median(np.linalg.norm(differences, axis=1)))


def compute_max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest distance between corresponding rows."""
    return float(np.linalg.norm(np.subtract(actual, expected, dtype=np.float64), axis=1).max())


def make_load_error(model_name: str, error: Exception) -> CasebenchError:
    return CasebenchError(f"{model_name} failed to load: {format_exception(error)}")


def make_forward_error(model_name: str, input_shape: tuple[int, ...], error: Exception) -> CasebenchError:
    return CasebenchError(f"{model_name} failed on a batch of shape {input_shape}: {format_exception(error)}")
