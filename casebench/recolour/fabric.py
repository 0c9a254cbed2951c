"""Synthesize an outfit's texture: its colours, patterns, folds and weave. No source image is involved.

A texel is one pixel at an image height of 128.
"""

from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

from casebench.core.colours import from_hex
from casebench.core.sampling import KeyedRng
from casebench.recolour.palette import Garment, Outfit

TILE_SIZE = 96  # texels along each side of a garment's tile
# The cell size of each octave of folds, as (width, height) in texels, and its amplitude.
UPPER_FOLD_OCTAVES = {(12, 32): 0.7, (4, 16): 0.65, (3, 6): 0.3}
LOWER_FOLD_OCTAVES = {(8, 24): 0.7, (4, 12): 0.55, (6, 4): 0.35}
FOLD_GAIN = 0.06  # multiplicative shading
FOLD_OFFSET = 2.5  # additive shading in 8-bit levels, which keeps folds visible on black
FOLD_DISPLACEMENT = 0.4  # of a pattern, in texels
FOLD_MEANDER = 4.0  # lateral displacement of the folds, in texels
WEAVE_AMPLITUDE = 0.4  # relative to the folds

type Pattern = Callable[[np.ndarray, np.ndarray], np.ndarray]


@lru_cache(256)
def build_texture_atlas(outfit: Outfit) -> np.ndarray:
    """Return uint8 RGB texels: the tile of the upper garment above that of the lower garment."""
    return np.vstack(list(map(_render_tile, outfit, (UPPER_FOLD_OCTAVES, LOWER_FOLD_OCTAVES), strict=True)))


def _render_tile(garment: Garment, fold_octaves: dict[tuple[int, int], float]) -> np.ndarray:
    rng = KeyedRng("fabric", garment.colour)
    y, x = np.indices((TILE_SIZE, TILE_SIZE), np.float32)
    folds = np.sum([amplitude * _sample_noise(rng, cell) for cell, amplitude in fold_octaves.items()], 0)
    meander = FOLD_MEANDER * _sample_noise(rng, (24, 24))
    folds = cv2.remap(folds, x + meander, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    coverage = np.zeros_like(folds)
    if garment.pattern != "plain":
        offset = FOLD_DISPLACEMENT * folds - TILE_SIZE / 2
        coverage = PATTERNS[garment.pattern](x + offset, y + offset)
    colour, accent = (255 * from_hex(value) for value in (garment.colour, garment.accent))
    albedo = cv2.transform(coverage, np.column_stack([accent - colour, colour]))
    shading = cv2.merge([folds + WEAVE_AMPLITUDE * _sample_noise(rng, (1, 1))] * 3)
    return cv2.add(albedo, shading * (FOLD_GAIN * albedo + FOLD_OFFSET), dtype=cv2.CV_8U)


def _sample_noise(rng: KeyedRng, cell_size: tuple[int, int]) -> np.ndarray:
    """Return a tile of value noise with about unit variance, whose cells are `cell_size` (width, height)."""
    column_count, row_count = (TILE_SIZE // length for length in cell_size)
    values = rng.fold_in(*cell_size, np.arange(row_count * column_count)).uniform("noise", -2, 2)
    lattice = values.astype(np.float32).reshape(row_count, column_count)
    return cv2.resize(lattice, (TILE_SIZE, TILE_SIZE), interpolation=cv2.INTER_CUBIC)


def _wrap_coordinate(coordinate: np.ndarray, period: float) -> np.ndarray:
    return coordinate - period * np.rint(coordinate / period)


def _compute_coverage(distance: np.ndarray, radius: float) -> np.ndarray:
    """Return 1 within `radius` and 0 outside, with a transition of one texel against aliasing."""
    return (0.5 + radius - distance).clip(0, 1)


def _render_stripes(coordinate: np.ndarray, period: float, width: float) -> np.ndarray:
    return _compute_coverage(np.abs(_wrap_coordinate(coordinate, period)), width / 2)


def _render_dots(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    u, v = _wrap_coordinate(x + y, 9), _wrap_coordinate(x - y, 9)
    return 0.8 * _compute_coverage(np.sqrt((u * u + v * v) / 2), 1.2)


# Each maps x and y, in texels from the garment's centre, to the coverage of the accent colour.
PATTERNS: dict[str, Pattern] = {
    "stripes": lambda x, y: 0.75 * _render_stripes(y, 6, 2.2),
    "band": lambda x, y: 0.9 * _compute_coverage(np.abs(y + 5), 3.5),
    "plaid": lambda x, y: 0.22 * (_render_stripes(x, 8, 3) + _render_stripes(y, 7, 2.6)),
    "dots": _render_dots,
}
