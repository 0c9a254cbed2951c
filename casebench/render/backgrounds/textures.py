"""Procedural wall and ground textures: square, tileable sRGB images with row 0 at the bottom."""

from collections.abc import Callable
from functools import cache, partial

import cv2
import numpy as np
from numpy.typing import ArrayLike

from casebench.core.colours import from_hsv
from casebench.core.sampling import KeyedRng
from casebench.geometry.noise import generate_value_noise, smoothstep

TEXTURE_SIZE = 256  # texels
TEXEL_SIZE = 0.01  # metres
MORTAR_COLOUR = (0.62, 0.59, 0.54)
_SHAPE = (TEXTURE_SIZE, TEXTURE_SIZE)
_Y, _X = np.indices(_SHAPE, np.float32, sparse=True)


@cache
def _generate_fractal_noise(*octaves: tuple[int, float]) -> np.ndarray:
    """Return a brightness map around 1. Each of `octaves` is (cells per side, amplitude)."""
    layers = [
        amplitude * generate_value_noise(_SHAPE, (size, size), "mottle", size) for size, amplitude in octaves
    ]
    return 1 + np.sum(layers, axis=0)


def _apply_colour(colour: ArrayLike, brightness: np.ndarray) -> np.ndarray:
    return cv2.merge([np.broadcast_to(brightness, _SHAPE) * float(value) for value in np.asarray(colour)])


def _fill_rectangle(
    image: np.ndarray, left: int, bottom: int, right: int, top: int, colour: ArrayLike
) -> None:
    image[bottom:top, left:right] = colour


def _generate_masonry(
    colour: ArrayLike,
    joint_colour: ArrayLike,
    grid: tuple[int, int],
    brightness_jitter: float,
    row_offset: float = 0.5,
) -> np.ndarray:
    """Return a `grid` of (columns, rows) blocks. Each row is shifted by `row_offset` block widths."""
    column_count, row_count = grid
    v = _Y * (row_count / TEXTURE_SIZE)
    u = _X * (column_count / TEXTURE_SIZE) + np.floor(v) * row_offset
    rng = KeyedRng("laid", np.arange(row_count * column_count))
    block_brightness = rng.uniform("tone", 1 - brightness_jitter, 1 + brightness_jitter).astype(np.float32)
    brightness = block_brightness[v.astype(int) * column_count + u.astype(int) % column_count]
    joint_distance = np.minimum(np.abs(u - np.round(u)) / column_count, np.abs(v - np.round(v)) / row_count)
    joint_mask = smoothstep(joint_distance * TEXTURE_SIZE, 1.3, 0.1)
    weathering = _generate_fractal_noise((5, 0.05), (90, 0.05))
    blocks = _apply_colour(colour, brightness * weathering * (1 - joint_mask))
    return blocks + _apply_colour(joint_colour, joint_mask * weathering)


def _generate_hedge(colour: ArrayLike) -> np.ndarray:
    image = _apply_colour(colour, _generate_fractal_noise((10, 0.2), (40, 0.28), (100, 0.36)))
    _fill_rectangle(image, 0, 0, TEXTURE_SIZE, 12, (0.58, 0.57, 0.54))
    return image


def _generate_planks(colour: ArrayLike, plank_count: int, is_vertical: bool) -> np.ndarray:
    image = _generate_masonry(
        colour, np.multiply(colour, 0.5), grid=(1, plank_count), brightness_jitter=0.09, row_offset=0.375
    )
    image *= 1 + 0.07 * generate_value_noise(_SHAPE, (120, 8), "grain")[..., None]
    return image.swapaxes(0, 1).copy() if is_vertical else image


def _generate_shopfront(variant: int) -> np.ndarray:
    """Return framed windows with posters and reflections, above a panelled base."""
    rng = KeyedRng("shopfront", variant, np.arange(4))
    saturations = np.array([0.25, 0.55, 0.45, 0.6])
    frame_colour, *poster_colours = from_hsv(
        rng.uniform("hue"), saturations, rng.uniform("value", 0.35, 0.75)
    )
    poster_bottoms = rng.integer("poster", 70) + 65
    reflections = generate_value_noise(_SHAPE, (2, 9), "glass", variant) * 0.16
    image = _apply_colour((0.27, 0.33, 0.37), _generate_fractal_noise((7, 0.14)) + reflections + _Y / 900)
    text_mask = (generate_value_noise(_SHAPE, (36, 60), "text", variant) > -0.4) & (_Y % 7 < 3)
    _fill_rectangle(image, 0, 0, TEXTURE_SIZE, 44, frame_colour)
    _fill_rectangle(image, 0, 225, TEXTURE_SIZE, TEXTURE_SIZE, frame_colour)
    for left, poster_colour, bottom in zip((0, 85, 170), poster_colours, poster_bottoms, strict=False):
        _fill_rectangle(image, left, 44, left + 10, 225, frame_colour * 0.6)
        _fill_rectangle(image, left + 1, 0, left + 9, TEXTURE_SIZE, frame_colour)
        _fill_rectangle(image, left + 16, 10, left + 79, 35, frame_colour * 0.72)
        _fill_rectangle(image, left + 18, 12, left + 77, 33, frame_colour * 0.95)
        _fill_rectangle(image, left + 28, bottom, left + 66, bottom + 52, poster_colour)
        text_region = np.s_[bottom + 5 : bottom + 47, left + 32 : left + 62]
        image[text_region][text_mask[text_region]] = (0.85, 0.84, 0.8)
    return image


def _generate_house(colour: ArrayLike, door_colour: ArrayLike) -> np.ndarray:
    """Return a plaster wall with a plinth, a door and a window."""
    frame_colour = (0.8, 0.8, 0.77)
    plaster = _generate_fractal_noise((4, 0.05), (20, 0.025), (110, 0.03))
    image = _apply_colour(colour, plaster * (0.72 + 0.28 * smoothstep(_Y, 30, 33)))
    door = (20, 0, 110, 205, door_colour)
    window = (150, 92, 230, 200, (0.22, 0.28, 0.33))
    for left, bottom, right, top, fill_colour in (door, window):
        _fill_rectangle(image, left - 6, max(bottom - 6, 0), right + 6, top + 6, frame_colour)
        _fill_rectangle(image, left, bottom, right, top, fill_colour)
    for bottom, top in ((18, 88), (108, 190)):
        _fill_rectangle(image, 33, bottom, 97, top, np.multiply(door_colour, 0.7))
        _fill_rectangle(image, 36, bottom + 3, 94, top - 3, np.multiply(door_colour, 1.08))
    _fill_rectangle(image, 188, 92, 192, 200, frame_colour)
    _fill_rectangle(image, 150, 158, 230, 162, frame_colour)
    return image


def _generate_asphalt(has_marking: bool) -> np.ndarray:
    image = _apply_colour((0.4, 0.4, 0.41), _generate_fractal_noise((4, 0.07), (25, 0.04), (128, 0.09)))
    if has_marking:
        image[:, 40:52] += 0.33
    return image


def _generate_rough_ground(colour: ArrayLike) -> np.ndarray:
    return _apply_colour(colour, _generate_fractal_noise((6, 0.1), (36, 0.09), (128, 0.17)))


# The keys are manifest values, and their order determines which texture a seed selects.
WALL_TEXTURES: dict[str, Callable[[], np.ndarray]] = {
    "red brick": partial(_generate_masonry, (0.56, 0.31, 0.24), MORTAR_COLOUR, (11, 34), 0.16),
    "buff brick": partial(_generate_masonry, (0.68, 0.57, 0.43), MORTAR_COLOUR, (11, 34), 0.14),
    "grey brick": partial(_generate_masonry, (0.43, 0.4, 0.4), MORTAR_COLOUR, (11, 34), 0.16),
    "stone": partial(_generate_masonry, (0.62, 0.6, 0.55), (0.42, 0.41, 0.38), (4, 8), 0.1),
    "concrete": partial(_generate_masonry, (0.6, 0.61, 0.62), (0.36, 0.37, 0.38), (2, 3), 0.05, row_offset=0),
    "hedge": partial(_generate_hedge, (0.23, 0.36, 0.2)),
    "dry hedge": partial(_generate_hedge, (0.34, 0.38, 0.19)),
    "fence": partial(_generate_planks, (0.46, 0.39, 0.31), plank_count=18, is_vertical=True),
    "shutter": partial(_generate_planks, (0.44, 0.51, 0.56), plank_count=32, is_vertical=False),
    "cream house": partial(_generate_house, (0.76, 0.73, 0.62), door_colour=(0.2, 0.33, 0.29)),
    "blue house": partial(_generate_house, (0.56, 0.64, 0.7), door_colour=(0.42, 0.19, 0.17)),
    **{f"shop {variant}": partial(_generate_shopfront, variant) for variant in (1, 2, 3, 4)},
}
GROUND_TEXTURES: dict[str, Callable[[], np.ndarray]] = {
    "slabs": partial(_generate_masonry, (0.6, 0.59, 0.57), (0.4, 0.4, 0.38), (4, 6), 0.07),
    "flags": partial(_generate_masonry, (0.62, 0.57, 0.5), (0.42, 0.39, 0.34), (6, 8), 0.08),
    "setts": partial(_generate_masonry, (0.5, 0.5, 0.51), (0.33, 0.33, 0.33), (12, 18), 0.1),
    "clay pavers": partial(_generate_masonry, (0.55, 0.43, 0.38), (0.38, 0.34, 0.31), (12, 24), 0.1),
    "tiles": partial(_generate_masonry, (0.68, 0.68, 0.66), (0.48, 0.48, 0.47), (6, 6), 0.05, row_offset=0),
    "asphalt": partial(_generate_asphalt, has_marking=False),
    "car park": partial(_generate_asphalt, has_marking=True),
    "gravel": partial(_generate_rough_ground, (0.57, 0.54, 0.48)),
    "grass": partial(_generate_rough_ground, (0.35, 0.45, 0.25)),
}
