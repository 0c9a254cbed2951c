"""Fragments: the surfaces that are visible in each pixel of a raster, each of which is shaded once."""

from typing import NamedTuple

import numpy as np

from casebench.geometry.jit import jit_inline, jit_kernel
from casebench.geometry.simd import (
    LANE_COUNT,
    Vector,
    convert_dtype,
    enumerate_lanes,
    gather_vectors,
    has_any_lane,
    select_lanes,
    store_vector,
)
from casebench.render.rasterizer import FACE_BITS, FACE_MASK, MAX_DEPTH_LEVEL, SAMPLES_PER_TILE
from casebench.render.texture_sampling import lerp_packed, u32, u64

DEPTH_TOLERANCE = 0.02  # metres; a pixel's samples of one layer within it are one fragment
SAMPLES_PER_PIXEL = 4
COUNT_BITS = 4
COLUMN_BITS = 12  # four times the maximum image width


class Fragments(NamedTuple):
    """Up to two fragments per pixel, in pixel order. Both arrays repeat their last entry as padding."""

    keys: np.ndarray  # uint32: the key of the nearest sample
    footprints: np.ndarray  # uint32: the packed row, column and sample count
    fragment_count: int


@jit_inline
def unpack_footprint(footprint: u32 | Vector) -> tuple:
    """Return `(row, column, sample_count)`."""
    pixel = footprint >> COUNT_BITS
    return pixel >> COLUMN_BITS, pixel & 2**COLUMN_BITS - 1, footprint & 2**COUNT_BITS - 1


@jit_inline
def _split_samples(sample_keys: tuple, layers: np.ndarray, key_tolerance: int) -> tuple:
    """Return the key and the sample count of each pixel's front fragment, then those of all other samples."""
    front_key = max(max(sample_keys[0], sample_keys[1]), max(sample_keys[2], sample_keys[3]))
    front_layer = convert_dtype(gather_vectors(layers, front_key & FACE_MASK, 1)[0], u32)
    back_key = front_count = back_count = front_key & 0
    for key in sample_keys:
        layer = convert_dtype(gather_vectors(layers, key & FACE_MASK, 1)[0], u32)
        is_front = (key > 0) & (front_key - key < key_tolerance) & (layer == front_layer)
        other_key = select_lanes(is_front, 0, key)
        front_count = front_count + convert_dtype(is_front, u32)
        back_count = back_count + min(other_key, 1)
        back_key = max(back_key, other_key)
    return front_key, front_count, back_key, back_count


@jit_kernel
def collect_fragments(
    keys: np.ndarray, layers: np.ndarray, width: int, height: int, levels_per_metre: float
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the fields of the `Fragments` in a raster's `keys`."""
    fragment_keys = np.empty(2 * height * width + LANE_COUNT, u32)
    footprints = np.empty(len(fragment_keys), u32)
    count = u64(0)
    key_tolerance = min(int(DEPTH_TOLERANCE * levels_per_metre), MAX_DEPTH_LEVEL) << FACE_BITS
    candidates = np.empty((4, LANE_COUNT), u32)  # the front key and footprint, then the back ones
    for row in range(height):
        row_start = (row >> 1) * keys.shape[1] * SAMPLES_PER_TILE + (row & 1) * 2 * SAMPLES_PER_PIXEL
        for first_column in range(0, width, LANE_COUNT):
            columns = min(enumerate_lanes() + first_column, width - 1)
            starts = row_start + (columns >> 1) * SAMPLES_PER_TILE + (columns & 1) * SAMPLES_PER_PIXEL
            sample_keys = gather_vectors(keys, starts, SAMPLES_PER_PIXEL)
            if not has_any_lane((sample_keys[0] | sample_keys[1] | sample_keys[2] | sample_keys[3]) > 0):
                continue
            front_key, front_count, back_key, back_count = _split_samples(sample_keys, layers, key_tolerance)
            pixels = convert_dtype((columns | row << COLUMN_BITS) << COUNT_BITS, u32)
            for index, vector in enumerate((front_key, pixels | front_count, back_key, pixels | back_count)):
                store_vector(candidates, index * LANE_COUNT, vector)
            for lane in range(min(width - first_column, LANE_COUNT)):
                for index in (0, 2):
                    key = candidates[index, lane]
                    fragment_keys[count], footprints[count] = key, candidates[index + 1, lane]
                    count += u64(key > 0)
    fragment_count = int(np.int64(count))
    for index in range(fragment_count, fragment_count + -fragment_count % LANE_COUNT):
        fragment_keys[index], footprints[index] = fragment_keys[index - 1], footprints[index - 1]
    return fragment_keys, footprints, fragment_count


@jit_kernel
def composite_fragments(image: np.ndarray, footprints: np.ndarray, colours: np.ndarray) -> None:
    """Blend the fragments' `colours` into the packed `image` in place, weighted by their sample counts."""
    covered_count = 0
    colour = u32(0)
    for i in range(len(colours)):
        row, column, sample_count = unpack_footprint(footprints[i])
        if sample_count == SAMPLES_PER_PIXEL:
            image[u64(row), u64(column)] = colours[i]
            continue
        colour = lerp_packed(colour, colours[i], u32(256 * sample_count // (covered_count + sample_count)))
        covered_count += sample_count
        # The fragments of one pixel are consecutive.
        if i + 1 == len(colours) or footprints[i + 1] >> COUNT_BITS != footprints[i] >> COUNT_BITS:
            image[row, column] = lerp_packed(image[row, column], colour, u32(64 * covered_count))
            covered_count = 0
