"""Smoothstep and value noise, for procedural textures and geometry."""

from typing import Any

import cv2
import numpy as np

from casebench.core.sampling import KeyedRng
from casebench.geometry.jit import jit_strict_kernel


def smoothstep(x: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Return the cubic Hermite step of `x`: 0 at `low` and 1 at `high`. `low` may exceed `high`."""
    values = np.asarray((x - low) / (high - low))
    _apply_hermite_step(values.ravel("K"))
    return values


@jit_strict_kernel
def _apply_hermite_step(values: np.ndarray) -> None:
    cast = values.dtype.type
    for index in range(len(values)):
        t = min(max(values[index], cast(0)), cast(1))
        values[index] = t * t * (cast(3) - cast(2) * t)


def generate_value_noise(shape: tuple[int, int], grid_shape: tuple[int, int], *keys: Any) -> np.ndarray:
    """Return tileable bicubic value noise in about [-1, 1], seeded by `keys`.

    `shape` is the output's (rows, columns), and `grid_shape` that of the random lattice.
    """
    lattice_indices = np.arange(grid_shape[0] * grid_shape[1]).reshape(grid_shape)
    lattice = KeyedRng(*keys, lattice_indices).uniform("noise", -1, 1).astype(np.float32)
    output_to_lattice = np.array([[grid_shape[1] / shape[1], 0, 0], [0, grid_shape[0] / shape[0], 0]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(lattice, output_to_lattice, shape[::-1], flags=flags, borderMode=cv2.BORDER_WRAP)
