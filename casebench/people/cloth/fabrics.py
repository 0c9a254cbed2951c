"""Fabric textures: patterns and creases."""

from functools import cache

import cv2
import numpy as np

from casebench.geometry.noise import generate_value_noise, smoothstep
from casebench.people.cloth.texture_atlas import Panel
from casebench.people.outfit import Fabric

BASE_TEXTURE_SIZE = 2.5  # side, in metres, of the square crease texture that every panel is cropped from
HEM_BAND_WIDTH = 0.018  # metres


def paint_fabric_panel(
    fabric: Fabric, circumference: float, y_range: tuple[float, float], texel_size: float, seed: int
) -> Panel:
    """Return a cylindrical panel of `fabric`. The pattern's period divides `circumference`, so it tiles."""
    panel = Panel.from_circumference(circumference, y_range, texel_size, fabric.colour)
    x_period = circumference / max(round(circumference / fabric.period), 1)

    def make_stripe_mask(position: np.ndarray, duty_cycle: float, period: float) -> np.ndarray:
        return panel.to_mask((duty_cycle / 2 - np.abs((position / period + 0.5) % 1 - 0.5)) * period)

    creases, grain = (_crop_texture(texture, panel, seed) for texture in _make_base_textures(texel_size))
    if fabric.image is not None:
        _paint_image(panel, fabric.image)
    match fabric.pattern:
        case "stripes":
            panel.blend_colour(fabric.accent, make_stripe_mask(panel.y, 0.4, fabric.period))
        case "pinstripes":
            panel.blend_colour(fabric.accent, 0.7 * make_stripe_mask(panel.x, 0.28, x_period / 2))
        case "plaid":
            vertical = make_stripe_mask(panel.x, 0.4, x_period)
            horizontal = make_stripe_mask(panel.y, 0.4, fabric.period)
            panel.blend_colour(fabric.accent, 0.4 * vertical + 0.4 * horizontal)
        case "dots":
            row_position = panel.y / fabric.period
            dx = np.abs(panel.x / x_period % 1 - 0.5) - np.floor(row_position) % 2 / 2
            dy = row_position % 1 - 0.5
            panel.blend_colour(fabric.accent, panel.to_mask((0.2 - np.sqrt(dx * dx + dy * dy)) * x_period))
        case "denim":
            fading = np.cos(panel.x * (2 * np.pi / circumference)) ** 4
            panel.blend_colour([0.7, 0.78, 0.88], 0.14 * fading + 0.05 * grain)
    panel.scale_brightness(creases)
    return panel


def _paint_image(panel: Panel, image: np.ndarray) -> None:
    """Stretch `image` over the front half of the cylindrical `panel`, and mirror it over the back half."""
    half_width = max(round(panel.circumference / 2 / panel.texel_size), 2)
    size = half_width, len(panel.y)
    is_reduced = size[0] < image.shape[1] and size[1] < image.shape[0]
    front = cv2.resize(image[::-1], size, interpolation=cv2.INTER_AREA if is_reduced else cv2.INTER_LINEAR)
    positions = 1 - np.abs((2 * panel.x / panel.circumference + 0.5) % 2 - 1)
    columns = (positions * (half_width - 1)).round().astype(int)
    panel.rgb[:] = front[:, columns].transpose(2, 0, 1) / np.float32(255)


def paint_hem(panel: Panel, hem_y: float) -> None:
    """Darken a band of `panel` around `hem_y`."""
    panel.scale_brightness(1 - 0.16 * panel.to_mask(HEM_BAND_WIDTH - np.abs(panel.y - hem_y)))


@cache
def _make_base_textures(texel_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return two tiling textures: creases, as a brightness factor, and fine grain noise."""
    shape = (round(BASE_TEXTURE_SIZE / texel_size),) * 2
    rows, columns = np.indices(shape, sparse=True)
    zigzag = np.abs(columns * (8 / shape[1]) % 1 - 0.5) * 0.2 / texel_size
    creases = generate_value_noise(shape, (95, 26), "creases")[
        (rows + zigzag.astype(int)) % shape[0], columns
    ]
    crease_mask = smoothstep(generate_value_noise(shape, (18, 18), "patches"), -0.4, 0.6)
    grain = generate_value_noise(shape, (110, 240), "grain")
    return 1 + 0.11 * creases * crease_mask + 0.02 * grain, grain


def _crop_texture(texture: np.ndarray, panel: Panel, seed: int) -> np.ndarray:
    """Return a crop of the square `texture` with the shape of `panel`, at an offset that `seed` selects."""
    height = len(panel.y)
    width = len(panel.x)
    if max(height, width) >= len(texture):
        texture = np.tile(texture, (1 + max(height, width) // len(texture),) * 2)
    top = seed % (len(texture) - height)
    left = seed // 1000 % (len(texture) - width)
    return texture[top : top + height, left : left + width]
