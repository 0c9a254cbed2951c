"""Image filters. Images are float32; masks are uint8 with values 0 and 1."""

import cv2
import numpy as np

CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
GLOBAL_MEAN_WEIGHT = 1e-5  # in each local mean


def build_gaussian_kernel(sigma: float) -> np.ndarray:
    return cv2.getGaussianKernel(2 * round(2.5 * sigma) + 1, sigma, cv2.CV_32F)


def apply_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    kernel = build_gaussian_kernel(sigma)
    return cv2.sepFilter2D(image, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Dilate `mask` by `radius` pixels, at least one. A negative `radius` erodes it."""
    operation = cv2.dilate if radius > 0 else cv2.erode
    return operation(mask, CROSS_KERNEL, iterations=max(round(abs(radius)), 1))


def compute_masked_mean(image: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Return the Gaussian-weighted local mean of `image` with float32 `weights` (normalized convolution).

    With no weight in range, the result falls back to a wider window, and then to the global mean.
    """

    def convolve_channel(channel: np.ndarray) -> np.ndarray:
        blurred = apply_gaussian_blur(channel, sigma)
        wide_mean = cv2.blur(blurred, (2 * round(3 * sigma) + 1,) * 2)
        return cv2.addWeighted(blurred, 1, wide_mean, 0.02, GLOBAL_MEAN_WEIGHT * cv2.mean(channel)[0])

    weight_sums = convolve_channel(weights) + 1e-12
    return cv2.merge([convolve_channel(channel * weights) / weight_sums for channel in cv2.split(image)])
