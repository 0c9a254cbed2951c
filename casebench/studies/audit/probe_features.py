"""Describe each region of an image for the learned probes. No feature reads a pixel outside its region."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from casebench.recolour.filters import apply_gaussian_blur, dilate_mask
from casebench.recolour.regions import GARMENTS, HEIGHT, WIDTH, Region

# The names of the probed regions, which are keys of `audit --learned --json`.
INTERIOR = "garment interior"
BORDER = "garment border"
FAR_BACKGROUND = "background"
PROBE_REGIONS = (INTERIOR, BORDER, FAR_BACKGROUND)
OUTLINE = "outline"  # the features of the regions' masks: all that remains when their pixels are blanked

FAIR_REGIONS = (Region.SKIN, Region.HAIR, Region.SHOES, Region.BAG)  # legitimate cues, which no probe sees
MAX_EXCLUDED_PROBABILITY = 0.25  # of an excluded region, at a pixel that is included

# In pixels at HEIGHT.
BORDER_RADIUS = 3  # on each side of a garment's outline
FAIR_REGION_MARGIN = 3
BACKGROUND_MARGIN = 6  # beyond most of the garments' colour bleed
DETAIL_SIGMAS = (1.0, 3.0)

GRIDS = {INTERIOR: (3, 6), BORDER: (2, 3), FAR_BACKGROUND: (2, 4)}  # (columns, rows) over each zone
SIGNED_MAP_COUNT = 4  # the other maps are magnitudes
MAP_COUNT = 10
MAGNITUDE_FLOOR = 0.1  # in 8-bit levels
PRIOR_PIXEL_COUNT = 2  # shrinks a nearly empty cell towards its zone's mean


def compute_probe_features(crop: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Return the features of `crop` for OUTLINE and each of PROBE_REGIONS. An empty zone's are NaN.

    `probabilities` has one map for each Region.
    """
    lab = to_lab_planes(crop)
    features = {}
    outlines: list[np.ndarray] = []
    for region, zones in build_zone_masks(probabilities).items():
        maps = compute_pixel_maps(lab, np.bitwise_or.reduce(zones))
        pooled_zones = [pool_zone(maps, mask, *GRIDS[region]) for mask in zones]
        features[region] = np.concatenate([pixel_features for pixel_features, _ in pooled_zones])
        outlines += [outline for _, outline in pooled_zones]
    return features | {OUTLINE: np.concatenate(outlines)}


def build_zone_masks(probabilities: np.ndarray) -> dict[str, list[np.ndarray]]:
    """Return the disjoint uint8 masks, shaped (HEIGHT, WIDTH), that make up each of PROBE_REGIONS.

    The interior has one zone for each garment. The border has an inner and an outer zone for each.
    """

    def threshold_regions(regions: Sequence[Region], min_probability: float) -> np.ndarray:
        probability = cv2.resize(probabilities[list(regions)].sum(0), (WIDTH, HEIGHT))
        return (probability > min_probability).view(np.uint8)

    garments = [threshold_regions([garment], 0.5) for garment in GARMENTS]
    interiors = [dilate_mask(mask, -BORDER_RADIUS) for mask in garments]
    borders = [mask - interior for mask, interior in zip(garments, interiors, strict=True)]
    covered = np.bitwise_or.reduce(garments)
    for mask in garments:
        borders.append(dilate_mask(mask, BORDER_RADIUS) & (1 - covered))
        covered |= borders[-1]
    allowed = 1 - dilate_mask(threshold_regions(FAIR_REGIONS, MAX_EXCLUDED_PROBABILITY), FAIR_REGION_MARGIN)
    person = threshold_regions((*GARMENTS, *FAIR_REGIONS), MAX_EXCLUDED_PROBABILITY)
    return {
        INTERIOR: [mask & allowed for mask in interiors],
        BORDER: [mask & allowed for mask in borders],
        FAR_BACKGROUND: [1 - dilate_mask(person, BACKGROUND_MARGIN)],
    }


def to_lab_planes(crop: np.ndarray) -> np.ndarray:
    return np.array(cv2.split(cv2.cvtColor(crop, cv2.COLOR_RGB2LAB)), np.float32)


def compute_pixel_maps(lab: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return (MAP_COUNT, HEIGHT, WIDTH) colour and texture maps. In `mask` they depend on its pixels only."""
    weights = mask.astype(np.float32)
    weighted = cv2.merge([*(lab * weights), weights])
    blurs = (np.array(cv2.split(apply_gaussian_blur(weighted, sigma))) for sigma in DETAIL_SIGMAS)
    fine, coarse = (blur[:3] / np.maximum(blur[3], 1e-6) for blur in blurs)
    maps = np.zeros((MAP_COUNT, HEIGHT, WIDTH), np.float32)
    maps[:3] = lab
    maps[3] = fine[0] - coarse[0]
    for index, band in ((4, np.abs(lab - fine)), (6, np.abs(fine - coarse))):
        maps[index] = band[0]
        maps[index + 1] = band[1] + band[2]
    maps[8, 1:] = np.abs(np.diff(lab[0], axis=0)) * weights[:-1]
    maps[9, :, 1:] = np.abs(np.diff(lab[0], axis=1)) * weights[:, :-1]
    return maps


def pool_zone(
    maps: np.ndarray, mask: np.ndarray, column_count: int, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel features and the outline features of `mask`, on a grid over its bounding box.

    The former are each map's mean, then each cell's difference from it. The latter are the bounding box and
    each cell's coverage.
    """
    left, top, width, height = cv2.boundingRect(mask)
    if not width:
        cell_count = column_count * row_count
        return np.full(MAP_COUNT * (1 + cell_count), np.nan), np.full(4 + cell_count, np.nan)
    roi = np.s_[..., top : top + height, left : left + width]
    weights = mask[roi].astype(np.float32)
    rows = _build_pooling_matrix(row_count, height)
    columns = _build_pooling_matrix(column_count, width).T
    counts = (rows @ weights @ columns).ravel()
    sums = (rows @ (maps[roi] * weights) @ columns).reshape(MAP_COUNT, -1)
    means = sums.sum(1, keepdims=True) / counts.sum()
    pooled = np.hstack([means, (sums + PRIOR_PIXEL_COUNT * means) / (counts + PRIOR_PIXEL_COUNT)])
    pooled[SIGNED_MAP_COUNT:] = np.log(pooled[SIGNED_MAP_COUNT:] + MAGNITUDE_FLOOR)
    pooled[:, 1:] -= pooled[:, :1]
    return pooled.ravel(), np.concatenate([(left, top, width, height), counts / (width * height)])


@cache
def _build_pooling_matrix(cell_count: int, length: int) -> np.ndarray:
    """Return the (cell_count, length) indicator matrix of equal cells along one axis."""
    return (np.arange(length) * cell_count // length == np.arange(cell_count)[:, None]).astype(np.float32)
