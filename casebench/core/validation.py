"""Checks of parameter values and optional dependencies."""

from collections.abc import Collection, Iterable
from importlib.util import find_spec
from numbers import Integral

from casebench.core.errors import CasebenchError

MAX_SEED = 2**63 - 1

MODULES_BY_EXTRA = {
    "gl": ("pyrender",),
    "torch": ("torch", "timm", "safetensors", "tensorboardX", "torchvision"),
    "transformers": ("transformers",),
    "cluster": ("distributed",),
    "onnx": ("onnxruntime", "onnx", "onnxscript"),
}


def check_int_range(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value` as an int. Raise unless it is an integer from `minimum` to `maximum`, inclusive."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        option = f"The {name} in --size" if name in ("width", "height") else "--" + name.replace("_", "-")
        raise CasebenchError(
            f"{option} is {value!r}, but {name} must be an integer from {minimum:,} to {maximum:,}."
        )
    return int(value)


def check_choice(description: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise CasebenchError(f"{value!r} is not a known {description}. Choose from: {', '.join(choices)}.")


def to_portrait_size(size: Iterable[int]) -> tuple[int, int]:
    """Return `size` as (width, height), taking the longer side as the height.

    Re-identification papers write both 128x256 and 256x128 for the same portrait image.
    """
    sides = list(size) if isinstance(size, Iterable) else []
    if len(sides) != 2 or not all(isinstance(side, Integral) for side in sides):
        raise CasebenchError(f"--size is {size!r}, but size must be a width and a height, as integers.")
    return int(min(sides)), int(max(sides))


def require_extras(*extras: str) -> None:
    """Raise CasebenchError with the install command if a module of `extras` is not installed."""
    for extra in extras:
        for module in MODULES_BY_EXTRA[extra]:
            if not find_spec(module):
                raise CasebenchError(
                    f"This requires {module}. In casebench's source directory, run: "
                    f'pip install ".[{",".join(extras)}]"'
                )
