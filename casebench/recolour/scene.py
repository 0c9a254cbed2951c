"""Estimate the light and blur that a new garment takes from its source image."""

from typing import NamedTuple

import cv2
import numpy as np

from casebench.recolour.filters import apply_gaussian_blur

MIN_PIXEL_COUNT = 20  # with fewer, an estimate falls back to its neutral value
REFERENCE_LUMA = 145  # of a well-exposed scene: the mean of its median and its 90th percentile
EXPOSURE_RANGE = (0.25, 1.1)
EXPOSURE_EXPONENT = 0.55  # below 1, since a dark background may be dark paint
CAST_STRENGTH = 0.4  # likewise for a coloured background
MAX_CAST = 0.03
BLUR_SIGMA_RANGE = (0.5, 1.3)  # pixels at an image height of 128
BLUR_COEFFICIENT = 0.55
LUMA_NOISE_FLOOR = 1.0  # in 8-bit levels


class Scene(NamedTuple):
    illuminant: np.ndarray  # RGB gains
    blur_sigma: float  # pixels at an image height of 128


def estimate_scene(image: np.ndarray, luma: np.ndarray, mask: np.ndarray, scale: float) -> Scene:
    """Return the light and blur of `image`, from the pixels of `mask`, which must exclude the garments."""
    pixels = image.reshape(-1, 3)[np.flatnonzero(mask)[::4]]
    if len(pixels) < MIN_PIXEL_COUNT:
        return Scene(np.ones(3), BLUR_SIGMA_RANGE[0])
    median, highlight = np.sort(pixels, 0, kind="stable")[[len(pixels) // 2, len(pixels) * 9 // 10]] + 1.0
    exposure = (median + highlight).sum() / (6 * REFERENCE_LUMA)
    cast = (CAST_STRENGTH * (3 * median / median.sum() - 1)).clip(-MAX_CAST, MAX_CAST)
    illuminant = np.clip(exposure, *EXPOSURE_RANGE) ** EXPOSURE_EXPONENT * (1 + cast)

    # Blur attenuates the finest band more than the next, whatever the scene's contrast.
    smoothed = apply_gaussian_blur(luma, 0.8 * scale)
    fine_energy = cv2.norm(luma, smoothed, cv2.NORM_L1, mask)
    coarse_energy = cv2.norm(smoothed, apply_gaussian_blur(smoothed, 1.6 * scale), cv2.NORM_L1, mask)
    blur_sigma = BLUR_COEFFICIENT * coarse_energy / (fine_energy + LUMA_NOISE_FLOOR)
    return Scene(illuminant, float(np.clip(blur_sigma, *BLUR_SIGMA_RANGE)))


def estimate_light_slope(luma: np.ndarray, mask: np.ndarray) -> float:
    """Return from -1 (lit from the left) to 1 (from the right) the correlation of `luma` with x in `mask`.

    This number is all that a new garment takes from the old one's pixels. It does not depend on the old
    brightness or contrast, and outliers such as a print have no weight in it.
    """
    indices = np.flatnonzero(mask)
    if len(indices) < MIN_PIXEL_COUNT:
        return 0.0
    values = luma.take(indices)
    middle = len(values) // 2
    residuals = values - np.sort(values)[middle]
    residuals /= 3 * np.sort(np.abs(residuals))[middle] + LUMA_NOISE_FLOOR
    influence = residuals * np.exp(-residuals * residuals)  # Welsch's redescending estimator
    x = (indices % luma.shape[1]).astype(np.float32)
    x -= x.mean()
    return float(influence @ x / np.sqrt((influence @ influence) * (x @ x) + 1))
