"""Shapley values of an image's regions and segments, for any score of which pixels are visible."""

from collections.abc import Callable, Iterator
from math import comb

import numpy as np

SEGMENT_COUNT = 48  # per image and sample, before rounding

type MaskScorer = Callable[[np.ndarray], np.ndarray]
"""From boolean masks of the visible pixels, shaped (N, height, width), to N scores."""


def compute_region_values(score_masks: MaskScorer, region_map: np.ndarray, region_count: int) -> np.ndarray:
    """Return the exact Shapley value of each label below `region_count`. A label without pixels has 0."""
    labels, player_map = np.unique_inverse(region_map)
    player_count = len(labels)
    coalitions = np.arange(1 << player_count)  # bit i is set if player i is visible
    is_member = (coalitions[:, None] >> np.arange(player_count) & 1).astype(bool)
    scores = score_masks(is_member[:, player_map])
    weight_by_size = 1 / np.array(
        [player_count * comb(player_count - 1, size) for size in range(player_count)]
    )
    values = np.zeros(region_count)
    for player, label in enumerate(labels):
        contexts = coalitions[~is_member[:, player]]
        gains = scores[contexts | 1 << player] - scores[contexts]
        values[label] = weight_by_size[np.bitwise_count(contexts)] @ gains
    return values


def sample_heat_map(score_masks: MaskScorer, region_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one sample of each pixel's value. The sum is the whole image's score minus the empty image's.

    Segments are revealed in a random order and in its reverse, which cancels the sampling error of pairwise
    interactions. Each region's segments are consecutive, so this samples Owen values: the expected sum over a
    region is its result in `compute_region_values`.
    """
    position_map = _sample_segment_order(region_map, rng)
    areas = np.bincount(position_map.ravel())
    is_prefix = position_map < np.arange(len(areas) + 1)[:, None, None]
    # The complements of the empty and the full prefix are the full and the empty one.
    prefix_scores, inner_suffix_scores = np.split(
        score_masks(np.concatenate([is_prefix, ~is_prefix[1:-1]])), [len(is_prefix)]
    )
    suffix_scores = np.concatenate([prefix_scores[-1:], inner_suffix_scores, prefix_scores[:1]])
    segment_values = (np.diff(prefix_scores) - np.diff(suffix_scores)) / 2
    return (segment_values / areas)[position_map]


def _sample_segment_order(region_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Split the regions into random segments, and return the position of each pixel's in a random order."""
    labels, areas = np.unique_counts(region_map)
    # With the square root, a small region such as the face gets smaller segments than the background.
    segment_counts = np.rint(SEGMENT_COUNT * np.sqrt(areas) / np.sqrt(areas).sum()).astype(int).clip(1, areas)
    segments = []
    for index in rng.permutation(len(labels)):
        pixels = np.argwhere(region_map == labels[index])
        region_segments = list(_split_pixels(pixels, segment_counts[index], rng))
        rng.shuffle(region_segments)
        segments += region_segments
    position_map = np.empty(region_map.shape, np.int16)
    for position, pixels in enumerate(segments):
        position_map[*pixels.T] = position
    return position_map


def _split_pixels(pixels: np.ndarray, segment_count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield `segment_count` compact subsets of equal size of `pixels`, which is shaped (N, 2)."""
    if segment_count == 1:
        yield pixels
        return
    # Random cuts give each sample other boundaries, so that the samples' mean is finer than one segment.
    direction = np.eye(2)[pixels.std(0).argmax()] + rng.uniform(-0.4, 0.4, 2)
    first_count = min(max(round(segment_count * rng.uniform(0.3, 0.7)), 1), segment_count - 1)
    sorted_pixels = pixels[np.argsort(pixels @ direction, kind="stable")]
    first_pixels, second_pixels = np.split(sorted_pixels, [len(pixels) * first_count // segment_count])
    yield from _split_pixels(first_pixels, first_count, rng)
    yield from _split_pixels(second_pixels, segment_count - first_count, rng)
