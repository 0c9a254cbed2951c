"""Align the parser's low-resolution region boundaries with the colour edges of the image."""

import cv2
import numpy as np

from casebench.recolour.filters import apply_gaussian_blur
from casebench.recolour.regions import HEIGHT, Region

BINS_PER_LEVEL = np.array([1 / 12, 1 / 8, 1 / 8])  # of the YCrCb histogram
BINS_PER_CHANNEL = 33
MIN_LIKELIHOOD = 2e-3  # so that no colour excludes a region
PRIOR_FRACTION = 0.006  # of the image area; reduces the weight of a small region's histogram
_REGION_VALUES = np.array(list(Region), np.uint8)[:, None, None]


def refine_edges(image: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return a label map, after weighting `probabilities` by each region's colour histogram in `image`."""
    bin_indices, bin_count = _quantize_colours(image)
    # The histograms count one pixel for each cell of `probabilities`.
    coarse_size = probabilities.shape[:0:-1]
    coarse_indices: np.ndarray = cv2.resize(bin_indices, coarse_size, interpolation=cv2.INTER_NEAREST_EXACT)
    coarse_indices = coarse_indices.ravel()
    histograms = np.stack([np.bincount(coarse_indices, plane.ravel(), bin_count) for plane in probabilities])
    likelihoods = histograms / (histograms.sum(1, keepdims=True) + PRIOR_FRACTION * len(coarse_indices))
    scores = np.sqrt(likelihoods + MIN_LIKELIHOOD, dtype=np.float32).take(bin_indices, 1)
    for plane, probability in zip(scores, probabilities, strict=True):
        plane *= cv2.resize(probability, image.shape[1::-1])
    scores *= 1 / scores.sum(0)
    for plane in scores:
        plane[:] = apply_gaussian_blur(plane, 0.7 * len(image) / HEIGHT)
    return ((scores == scores.max(0)) * _REGION_VALUES).max(0)  # an argmax, but several times faster


def _quantize_colours(image: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each pixel's index among the occupied colour bins of `image`, and the number of those bins."""
    ycrcb = cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)
    channel_bins = cv2.transform(ycrcb, np.diag(BINS_PER_LEVEL)).astype(np.uint16)
    bins = cv2.transform(channel_bins, BINS_PER_CHANNEL ** np.array([[2.0, 1, 0]])).astype(np.intp)
    is_occupied = np.zeros(BINS_PER_CHANNEL**3, bool)
    is_occupied[bins] = True
    occupied_bins = np.flatnonzero(is_occupied)
    bin_to_index = np.empty(len(is_occupied), np.uint16)
    bin_to_index[occupied_bins] = np.arange(len(occupied_bins))
    return bin_to_index.take(bins), len(occupied_bins)
