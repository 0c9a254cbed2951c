"""The colour histogram: a handcrafted descriptor that mostly encodes clothes."""

from itertools import pairwise

import cv2
import numpy as np

STRIPE_COUNT = 6
BIN_COUNTS = (8, 3, 3)  # hue, saturation, value
HSV_RANGES = (0, 180, 0, 256, 0, 256)


def compute_colour_histogram(image: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Return the square root of each horizontal stripe's normalized HSV histogram.

    Euclidean distance between these is the Hellinger distance. A boolean `mask` selects the pixels to count.
    """
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    edges = np.arange(STRIPE_COUNT + 1) * len(image) // STRIPE_COUNT
    histograms = np.zeros((STRIPE_COUNT, *BIN_COUNTS), np.float32)
    for stripe_index, (top, bottom) in enumerate(pairwise(edges)):
        if bottom > top:
            stripe_mask = None if mask is None else mask[top:bottom].astype(np.uint8)
            counts = cv2.calcHist([hsv[top:bottom]], [0, 1, 2], stripe_mask, BIN_COUNTS, HSV_RANGES)
            histograms[stripe_index] = counts / max(counts.sum(), 1)
    return np.sqrt(histograms.ravel() / STRIPE_COUNT)
