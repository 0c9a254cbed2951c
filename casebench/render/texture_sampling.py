"""Texture filtering for numba kernels. A packed pixel is a uint32 with red in its lowest byte."""

import numpy as np

from casebench.geometry.jit import jit_inline, jit_kernel
from casebench.geometry.simd import Vector, convert_dtype, gather_vectors, multiply_add

f32 = np.float32
i32 = np.int32
u32 = np.uint32
u64 = np.uint64  # for indices: numba omits the negative-index check on unsigned types

type Packed = u32 | Vector


def pack_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return a view of `pixels`, shaped (height, width, 4) uint8, as packed pixels."""
    return pixels.view(np.uint32)[..., 0]


@jit_inline
def saturate(x: f32 | Vector) -> f32 | Vector:
    return min(max(x, f32(0)), f32(1))


@jit_inline
def _to_u32(value: int | Vector) -> u32 | Vector:
    return convert_dtype(value, u32)


@jit_inline
def lerp_packed(a: Packed, b: Packed, weight: u32 | Vector) -> Packed:
    """Interpolate from packed pixel `a` to `b` by `weight` / 256. The casts prevent promotion to 64 bits."""
    complement = _to_u32(256 - weight)
    red_blue = _to_u32(_to_u32(a & 0xFF00FF) * complement + _to_u32(b & 0xFF00FF) * weight + 0x800080)
    green = _to_u32(_to_u32(a & 0xFF00) * complement + _to_u32(b & 0xFF00) * weight + 0x8000)
    return _to_u32(_to_u32(red_blue & 0xFF00FF00 | green & 0xFF0000) >> 8)


@jit_inline
def bilerp_packed(texels: tuple, y_weight: u32 | Vector, x_weight: u32 | Vector) -> Packed:
    """Return the bilinear interpolation of 2x2 packed `texels`, which are in row-major order."""
    top_left, top_right, bottom_left, bottom_right = texels
    top = lerp_packed(top_left, top_right, x_weight)
    bottom = lerp_packed(bottom_left, bottom_right, x_weight)
    return lerp_packed(top, bottom, y_weight)


@jit_inline
def gather_cells(grid: np.ndarray, row: Vector, column: Vector) -> tuple:
    """Return the 2x2 values of `grid` from (`row`, `column`), in row-major order."""
    start = row * grid.shape[1] + column
    return gather_vectors(grid, start, 2) + gather_vectors(grid[1:], start, 2)


@jit_inline
def locate_cell(grid: np.ndarray, x: f32 | Vector, y: f32 | Vector) -> tuple:
    """Return `(row, column, y_weight, x_weight)` of the 2x2 texels around (`x`, `y`), clamped to `grid`."""
    x = min(max(x, f32(0)), f32(grid.shape[1]) - f32(1.01))
    y = min(max(y, f32(0)), f32(grid.shape[0]) - f32(1.01))
    column, row = convert_dtype(x, i32), convert_dtype(y, i32)
    return row, column, y - convert_dtype(row, f32), x - convert_dtype(column, f32)


@jit_inline
def bilerp_floats(
    cells: tuple, y_weight: f32 | Vector, x_weight: f32 | Vector, bias: f32 | Vector
) -> f32 | Vector:
    """Return `bias` plus the bilinear interpolation of 2x2 `cells`, which are in row-major order."""
    top_left, top_right, bottom_left, bottom_right = cells
    top = multiply_add(top_right - top_left, x_weight, top_left)
    y_slope = multiply_add(bottom_right - bottom_left, x_weight, bottom_left - top)
    return multiply_add(y_slope, y_weight, top + bias)


@jit_inline
def sample_bilinear(grid: np.ndarray, x: f32, y: f32) -> f32:
    row, column, y_weight, x_weight = locate_cell(grid, x, y)
    top, left = u64(row), u64(column)
    bottom, right = top + u64(1), left + u64(1)
    cells = grid[top, left], grid[top, right], grid[bottom, left], grid[bottom, right]
    return bilerp_floats(cells, y_weight, x_weight, f32(0))


@jit_kernel
def apply_box_filter(grid: np.ndarray, radius: int) -> np.ndarray:
    """Return the unnormalized sum over a square window of `radius` at each cell, with zero padding."""
    row_count, column_count = grid.shape
    sums = np.zeros(grid.shape, f32)
    column_sums = np.zeros(column_count + 2 * radius, f32)
    for row in range(row_count):
        for column in range(len(column_sums)):
            column_sums[column] = 0
        for source_row in range(max(row - radius, 0), min(row + radius + 1, row_count)):
            for column in range(column_count):
                column_sums[u64(column + radius)] += grid[u64(source_row), column]
        for offset in range(2 * radius + 1):
            for column in range(column_count):
                sums[row, column] += column_sums[u64(column + offset)]
    return sums
