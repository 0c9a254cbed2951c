"""Local maximal occurrence (Liao et al., 2015)."""

from functools import cache

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from casebench.datasets.images import resize_image

WIDTH = 48
HEIGHT = 128
SCALE_COUNT = 3
WINDOW_SIZE = 10
WINDOW_STRIDE = 5
COLOUR_BIN_COUNT = 8**3
# SILTP is the scale-invariant local ternary pattern.
SILTP_BIN_COUNT = 3**4
SILTP_RADII = (3, 5)
SILTP_TOLERANCE = 0.3
RETINEX_SIGMAS = (5, 20)  # in pixels
RETINEX_CLIP = 2.0  # in standard deviations


def compute_lomo(image: np.ndarray) -> np.ndarray:
    """Return 26,960 values: for each of 40 rows of windows, 512 colour bins and 2 x 81 texture bins."""
    image = resize_image(image, (WIDTH, HEIGHT))
    colour_image = apply_retinex(image)
    grey_image: np.ndarray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    colour_histograms = []
    texture_histograms: dict[int, list[np.ndarray]] = {radius: [] for radius in SILTP_RADII}
    for scale_index in range(SCALE_COUNT):
        if scale_index > 0:
            colour_image = _downsample(colour_image)
            grey_image = _downsample(grey_image)
        hsv: np.ndarray = cv2.cvtColor(colour_image, cv2.COLOR_RGB2HSV_FULL)
        hue, saturation, value = cv2.split(hsv >> 5)
        colour_codes = hue * np.uint16(64) + (saturation * 8 + value)
        colour_histograms.append(compute_row_maxima(colour_codes, COLOUR_BIN_COUNT))
        for radius, histograms in texture_histograms.items():
            histograms.append(compute_row_maxima(compute_siltp(grey_image, radius), SILTP_BIN_COUNT))
    features = [
        np.log1p(np.concatenate(histograms, axis=None, dtype=np.float32))
        for histograms in (colour_histograms, *texture_histograms.values())
    ]
    return np.concatenate([feature / np.linalg.norm(feature) for feature in features])


def apply_retinex(image: np.ndarray) -> np.ndarray:
    """Return `image` with each channel divided by its local illumination, and rescaled to uint8."""
    channels = image.transpose(2, 0, 1).astype(np.float32, order="C") + 1
    fine_illumination, coarse_illumination = (
        _build_blur_matrix(HEIGHT, sigma) @ channels @ _build_blur_matrix(WIDTH, sigma).T
        for sigma in RETINEX_SIGMAS
    )
    log_ratios = np.log(channels * channels / (fine_illumination * coarse_illumination))
    normalized = (log_ratios - log_ratios.mean()) / (RETINEX_CLIP * log_ratios.std() + 1e-3)
    return cv2.merge(list((127.5 * normalized.clip(-1, 1) + 128).astype(np.uint8)))


def compute_siltp(grey_image: np.ndarray, radius: int) -> np.ndarray:
    """Return each pixel's base-3 code of whether its four neighbours are similar, darker or lighter."""
    height, width = grey_image.shape
    padded = cv2.copyMakeBorder(grey_image, radius, radius, radius, radius, cv2.BORDER_REPLICATE)
    upper_bound = grey_image * (1 + SILTP_TOLERANCE)
    lower_bound = grey_image * (1 - SILTP_TOLERANCE)
    codes = np.zeros(grey_image.shape, np.uint8)
    for top, left in ((0, radius), (radius, 0), (2 * radius, radius), (radius, 2 * radius)):
        neighbour = padded[top : top + height, left : left + width]
        codes = 3 * codes + (neighbour < lower_bound) + np.uint8(2) * (neighbour > upper_bound)
    return codes


def compute_row_maxima(codes: np.ndarray, bin_count: int) -> np.ndarray:
    """Return, for each row of windows, the maximum over its windows of the histograms of `codes`."""
    pixel_indices, bin_offsets = _build_window_indices(codes.shape, bin_count)
    bins = codes.take(pixel_indices) + bin_offsets
    counts = np.bincount(bins.ravel(), minlength=bin_offsets.size * bin_count)
    return counts.astype(np.uint8).reshape(len(pixel_indices), -1, bin_count).max(0)


def _downsample(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


@cache
def _build_window_indices(shape: tuple[int, ...], bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's flat pixel indices and the offset of its histogram, indexed by (column, row)."""
    windows = sliding_window_view(np.arange(np.prod(shape)).reshape(shape), (WINDOW_SIZE, WINDOW_SIZE))
    pixel_indices = windows[::WINDOW_STRIDE, ::WINDOW_STRIDE].swapaxes(0, 1)
    column_count, row_count = pixel_indices.shape[:2]
    bin_offsets = bin_count * np.arange(column_count * row_count).reshape(column_count, row_count, 1)
    return pixel_indices.reshape(column_count, row_count, -1), bin_offsets


@cache
def _build_blur_matrix(length: int, sigma: float) -> np.ndarray:
    """Return a 1-D Gaussian blur as a matrix, which is faster than a filter at these values of `sigma`."""
    weights = np.exp(-(((np.arange(length)[:, None] - np.arange(length)) / sigma) ** 2) / 2).clip(1e-12)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
