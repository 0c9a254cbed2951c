"""Repaint the garments in a person image, by mapping a synthetic texture onto their masks.

Lengths are in pixels at an image height of 128. `scale` converts them to the pixels of the actual image.
"""

from math import ceil

import cv2
import numpy as np

from casebench.core.sampling import KeyedRng
from casebench.recolour.colour_bleed import remove_garments
from casebench.recolour.fabric import TILE_SIZE, build_texture_atlas
from casebench.recolour.filters import apply_gaussian_blur, build_gaussian_kernel, dilate_mask
from casebench.recolour.palette import Outfit
from casebench.recolour.regions import GARMENTS, HEIGHT
from casebench.recolour.scene import estimate_light_slope, estimate_scene

SCENE_MARGIN = 6  # nearer pixels are affected by the garments, so they do not count as scene
MIN_EDGE_SIGMA = 0.75  # feathering of the garment masks
# The texture's offset in x and y, and the sigma that blurs the clothes mask into the body's depth.
SURFACE_MEANS = np.array([TILE_SIZE / 2, TILE_SIZE / 2, 3.5])
SURFACE_JITTER = np.array([20.0, 3.0, 1.2])
MAX_LIGHT_JITTER = 0.025  # of each channel; an exact colour cast would tell when a person was filmed
FORESHORTENING = 40.0  # texture compression towards the silhouette
SAG = 6.0  # of a horizontal line at full depth, as the camera looks down
EDGE_DARKENING = 0.5  # at zero depth
SIDE_LIGHT = 3.0  # shading by the horizontal depth gradient, at a light slope of 1
TOP_LIGHT = 1.8  # shading by the vertical depth gradient
HEM_SHADOW = 0.3  # of the upper garment on the lower
GAIN_ONE = 128  # the fixed-point value of a gain of 1
RGB_TO_YCRCB = np.array([[0.299, 0.587, 0.114], [0.5, -0.4187, -0.0813], [-0.1687, -0.3313, 0.5]])  # JPEG
YCRCB_TO_RGB = np.linalg.inv(RGB_TO_YCRCB)


class Recolourer:
    """Decomposes `image`, an RGB crop of one person, once, and then applies any number of outfits.

    `regions` is the `Region` of each pixel. `seed` determines the jitter of the texture, light and tint.
    """

    def __init__(self, image: np.ndarray, regions: np.ndarray, seed: int = 0) -> None:
        scale = len(image) / HEIGHT
        upper_mask, lower_mask = ((regions == garment.value).view(np.uint8) for garment in GARMENTS)
        clothes_mask = upper_mask | lower_mask
        distance = np.minimum(cv2.distanceTransform(1 - clothes_mask, cv2.DIST_L2, 3), len(image)) / scale
        tint_jitter, light_jitter, texture_jitter = KeyedRng(seed, np.arange(9).reshape(3, 3)).uniform(
            "repaint", -1, 1
        )
        ycrcb = cv2.transform(image.astype(np.float32), RGB_TO_YCRCB)
        luma = cv2.extractChannel(ycrcb, 0)
        scene = estimate_scene(image, luma, (distance > SCENE_MARGIN).view(np.uint8), scale)
        light_slope = estimate_light_slope(luma, dilate_mask(upper_mask, -2 * scale))
        self._blur_kernel = build_gaussian_kernel(scene.blur_sigma * scale)

        left, top, width, height = cv2.boundingRect(clothes_mask)
        margin = ceil(3 * scale)
        self._roi = roi = np.s_[
            max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin
        ]
        edge_sigma = max(scene.blur_sigma, MIN_EDGE_SIGMA) * scale
        upper_alpha = apply_gaussian_blur(upper_mask[roi].astype(np.float32), edge_sigma)
        lower_alpha = apply_gaussian_blur(lower_mask[roi].astype(np.float32), edge_sigma)
        alpha = upper_alpha + lower_alpha
        u, v, shading = _inflate_garments(upper_alpha, lower_alpha, scale, texture_jitter, light_slope)
        self._texture_maps = cv2.convertMaps(u, v, cv2.CV_16SC2)  # fixed point, which is twice as fast
        self._gain = cv2.merge(
            [
                cv2.multiply(alpha, shading, scale=GAIN_ONE * gain, dtype=cv2.CV_8U)
                for gain in scene.illuminant * (1 + MAX_LIGHT_JITTER * light_jitter)
            ]
        )

        background = cv2.transform(remove_garments(ycrcb, regions, distance, tint_jitter), YCRCB_TO_RGB)
        background[roi] *= cv2.merge([1 - alpha] * 3)
        self._background = cv2.convertScaleAbs(np.maximum(background, 0))

    def apply_outfit(self, outfit: Outfit) -> np.ndarray:
        """Return the image with its upper and lower garments repainted as `outfit`."""
        atlas = build_texture_atlas(outfit)
        texture = cv2.remap(atlas, *self._texture_maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        texture = cv2.sepFilter2D(texture, -1, self._blur_kernel, self._blur_kernel)
        image = self._background.copy()
        image[self._roi] = cv2.add(image[self._roi], cv2.multiply(texture, self._gain, scale=1 / GAIN_ONE))
        return image


def _inflate_garments(
    upper_alpha: np.ndarray,
    lower_alpha: np.ndarray,
    scale: float,
    jitter: np.ndarray,
    light_slope: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the atlas coordinates u and v, and the shading, of a rounded surface within the mattes."""
    offset_x, offset_y, inflation_sigma = (SURFACE_MEANS + SURFACE_JITTER * jitter).tolist()
    y = np.arange(len(upper_alpha), dtype=np.float32) / scale
    x = np.arange(upper_alpha.shape[1], dtype=np.float32) / scale
    depth = apply_gaussian_blur(upper_alpha + lower_alpha, inflation_sigma * scale)
    slope_x = cv2.Sobel(depth, -1, 1, 0, ksize=1, scale=scale / 2, borderType=cv2.BORDER_REPLICATE)
    slope_y = cv2.Sobel(depth, -1, 0, 1, ksize=1, scale=scale / 2, borderType=cv2.BORDER_REPLICATE)
    axis_x = _compute_centroid(depth, x)  # of each row, so that vertical lines follow the body's lean
    u = x - (axis_x - offset_x)[:, None] - FORESHORTENING * slope_x
    upper_v, lower_v = (
        (y + (offset_y + SAG - _compute_centroid(alpha.sum(1), y))).clip(SAG, TILE_SIZE - 1)[:, None]
        for alpha in (upper_alpha, lower_alpha)
    )
    is_lower = lower_alpha > upper_alpha
    v = np.where(is_lower, lower_v + TILE_SIZE, upper_v) - SAG * depth

    shading: np.ndarray = cv2.addWeighted(depth, EDGE_DARKENING, slope_y, TOP_LIGHT, 1 - EDGE_DARKENING)
    shading -= SIDE_LIGHT * light_slope * slope_x
    shading -= HEM_SHADOW * lower_alpha * cv2.blur(upper_alpha, (1, 2 * round(4 * scale) + 1))
    return u, v, shading


def _compute_centroid(weights: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the mean of `coordinates` along the last axis of `weights`."""
    return weights @ coordinates / (weights.sum(-1) + 1e-6)
