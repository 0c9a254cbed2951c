"""Decide whether an image's garment segmentation is reliable enough for recolouring.

The measure was designed on Market-1501's training identities. Areas are fractions of the image.
"""

import cv2
import numpy as np

from casebench.recolour.edge_refinement import refine_edges
from casebench.recolour.holes import fill_garment_holes
from casebench.recolour.parser import predict_region_probabilities
from casebench.recolour.regions import GARMENTS

MAX_ERROR_AREA = 0.034  # passes 58% of the images, the fewest that give Div-Market 4,000 source images
MAX_RELATIVE_ERROR = 0.16  # as a fraction of the garments' area
MAX_HOLE_AREA = 0.006  # a larger hole is as often a real arm or bag as a print
MIN_GARMENT_FRACTION = 0.02
MISSED_AREA_WEIGHT = 0.3
OUTLIER_AREA_WEIGHT = 0.3
OUTLIER_DISTANCE = 45.0  # from a garment's median colour, in YCrCb scaled by CHANNEL_WEIGHTS
CHANNEL_WEIGHTS = np.array([1, 3, 3], np.float32)


def estimate_error_area(image: np.ndarray) -> float:
    """Return the expected area of `image` that recolouring gets wrong, or infinity if it is unusable.

    That is a weighted sum of the garment mask's improbable parts, the probable garment outside the mask, and
    the patches within it of another colour, which are often a bag.
    """
    probabilities = predict_region_probabilities(image)
    if probabilities[GARMENTS, ...].mean((1, 2)).min() < MIN_GARMENT_FRACTION:
        return np.inf
    parsed_regions = refine_edges(image, probabilities)
    regions = fill_garment_holes(parsed_regions)
    if (regions != parsed_regions).mean() > MAX_HOLE_AREA:
        return np.inf

    flipped_probabilities = predict_region_probabilities(image[:, ::-1])[..., ::-1]
    clothes_probability = (probabilities + flipped_probabilities)[GARMENTS, ...].sum(0) / 2
    size = clothes_probability.shape[::-1]
    garment_masks = [
        cv2.resize((regions == garment).astype(np.float32), size, interpolation=cv2.INTER_AREA)
        for garment in GARMENTS
    ]
    clothes_mask = garment_masks[0] + garment_masks[1]
    ycrcb = cv2.cvtColor(cv2.resize(image, size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2YCrCb)
    outlier_area = sum(_measure_outlier_area(ycrcb, mask > 0.5) for mask in garment_masks)
    error_area = (
        _measure_thick_area(clothes_mask * (1 - clothes_probability))
        + MISSED_AREA_WEIGHT * _measure_thick_area((1 - clothes_mask) * clothes_probability)
        + OUTLIER_AREA_WEIGHT * outlier_area
    )
    return error_area if error_area < MAX_RELATIVE_ERROR * clothes_mask.mean() else np.inf


def is_confident(image: np.ndarray) -> bool:
    return estimate_error_area(image) <= MAX_ERROR_AREA


def has_garments(regions: np.ndarray) -> bool:
    """Return True if garments cover at least MIN_GARMENT_FRACTION of the label map `regions`."""
    return bool(np.isin(regions, GARMENTS).mean() >= MIN_GARMENT_FRACTION)


def _measure_outlier_area(ycrcb: np.ndarray, is_garment: np.ndarray) -> float:
    colours = ycrcb[is_garment] * CHANNEL_WEIGHTS
    is_outlier = np.zeros(is_garment.shape, np.uint8)
    if len(colours):
        is_outlier[is_garment] = np.linalg.norm(colours - np.median(colours, 0), axis=1) > OUTLIER_DISTANCE
    return _measure_thick_area(is_outlier)


def _measure_thick_area(weights: np.ndarray) -> float:
    """Return the mean of `weights`, without lines under three cells wide, such as outlines and straps."""
    return float(cv2.morphologyEx(weights, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)).mean())
