"""A tiled triangle rasterizer with a depth buffer.

Vertices snap to 1/16 pixel and edge functions are integers, so rasterization is watertight. A tile has 2x2
pixels and 16 samples. A sample's key is `depth_level << 16 | face_index`, where the depth level is a
quantized inverse depth, so the maximum key belongs to the nearest face. One SIMD vector holds the samples of
one pixel row of a tile.
"""

from typing import NamedTuple

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.geometry.jit import jit_inline, jit_kernel
from casebench.geometry.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    convert_dtype,
    enumerate_lanes,
    gather_vectors,
    load_vector,
    multiply_add,
    select_lanes,
    store_vector,
)
from casebench.render.camera import compute_bounds
from casebench.render.texture_sampling import f32, i32, u32

PIXEL_BITS = 4
SUBPIXELS_PER_PIXEL = 2**PIXEL_BITS
TILE_BITS = 5  # a tile is 32 subpixels wide
TILE_SIZE = 2**TILE_BITS
SAMPLES_PER_TILE = 16
FACE_BITS = 16
MAX_FACES = 2**FACE_BITS
FACE_MASK = MAX_FACES - 1
MAX_DEPTH_LEVEL = 2**16 - 1  # a level is a quantized inverse depth, so higher is nearer
CACHE_LINE_BYTES = 64  # the size of a tile's keys

CHUNK_SIZE = 504  # faces that are set up together; not a power of 2, whose rows would share cache sets
BIN_COLUMN_COUNT, BIN_ROW_COUNT = 5, 10  # larger bounding boxes share a bin
# Rows of a chunk's integer table. Each edge function has three: its value and its x and y derivatives.
EDGE_AB, EDGE_BC, EDGE_CA = 0, 3, 6
# The bounding box, in tile columns and pixel rows; the y of vertex a; and the bin's index, or 0 to cull.
LEFT, TOP, COLUMN_COUNT, ROW_COUNT, VERTEX_Y, BIN = range(9, 15)
# Rows of its float table: the depth level at vertex a, its derivatives, and the box's x offset from a.
LEVEL, SLOPE_X, SLOPE_Y, OFFSET_X = range(4)


def _build_tile_offsets(pixel_offsets: list[tuple[int, int]]) -> np.ndarray:
    """Repeat four `pixel_offsets` in each pixel of a tile. Return 16 x offsets followed by 16 y offsets."""
    origins = (0, SUBPIXELS_PER_PIXEL)
    offsets = [(x + dx, y + dy) for y in origins for x in origins for dx, dy in pixel_offsets]
    return np.array(offsets, np.int32).T.flatten()


ROTATED_GRID = _build_tile_offsets([(6, 2), (14, 6), (2, 10), (10, 14)])
PIXEL_CENTRES = _build_tile_offsets([(8, 8)] * 4)
SQUARE_GRID = np.array([(x, y) for y in range(4, 32, 8) for x in range(4, 32, 8)], np.int32).T.flatten()


class Raster(NamedTuple):
    keys: np.ndarray  # (tile_row_count, tile_column_count, 16) uint32; 0 where no face covers the sample
    depth_offset: float  # inverse depth is depth_offset + depth_step * (key >> FACE_BITS)
    depth_step: float


def rasterize_triangles(
    points: np.ndarray,
    faces: np.ndarray,
    double_sided: np.ndarray,
    width: int,
    height: int,
    sample_offsets: np.ndarray,
) -> Raster:
    """Rasterize `faces`, given `points` from `project_vertices`. Cull back faces unless `double_sided`."""
    if len(faces) > MAX_FACES:
        raise CasebenchError(f"The mesh has {len(faces):,} triangles; the renderer's limit is {MAX_FACES:,}.")
    min_inverse_depth, max_inverse_depth = compute_bounds(points)[:, 2].tolist()
    depth_step = max(max_inverse_depth - min_inverse_depth, 1e-6) / (MAX_DEPTH_LEVEL - 2)
    depth_offset = min_inverse_depth - depth_step
    fixed_points = _snap_points(points, depth_offset, depth_step)
    grid_shape = (height + 1) // 2, (width + 1) // 2
    keys = _compute_keys(grid_shape, fixed_points, faces, double_sided.view(np.uint8), sample_offsets, 0)
    return Raster(keys, depth_offset, depth_step)


@jit_inline
def _allocate_keys(row_count: int, column_count: int) -> np.ndarray:
    """Return zeroed keys in which each tile is one cache line."""
    key_count = row_count * column_count * SAMPLES_PER_TILE
    buffer = np.zeros(key_count + SAMPLES_PER_TILE, u32)
    offset = -np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + key_count].reshape(row_count, column_count, SAMPLES_PER_TILE)


@jit_kernel
def _snap_points(points: np.ndarray, depth_offset: float, depth_step: float) -> np.ndarray:
    """Return int32 rows of x and y in subpixels, the depth level, and padding."""
    fixed_points = np.empty((points.shape[1], 4), np.int32)
    flat = fixed_points.reshape(-1)
    for vertex in range(points.shape[1]):
        flat[4 * vertex] = np.floor((points[0, vertex] + 0.5) * SUBPIXELS_PER_PIXEL + 0.5)
        flat[4 * vertex + 1] = np.floor((points[1, vertex] + 0.5) * SUBPIXELS_PER_PIXEL + 0.5)
        flat[4 * vertex + 2] = (points[2, vertex] - depth_offset) / depth_step + 0.5
        flat[4 * vertex + 3] = 0
    return fixed_points


@jit_inline
def _compute_cross_product(ax: Vector, ay: Vector, bx: Vector, by: Vector) -> Vector:
    """Return `ax * by - ay * bx` as float32, rounded once. It can exceed the range of int32."""
    left = convert_dtype(ax, np.float64) * convert_dtype(by, np.float64)
    return convert_dtype(left - convert_dtype(ay, np.float64) * convert_dtype(bx, np.float64), f32)


@jit_inline
def _set_up_edges(
    integers: np.ndarray, slot: int, corners: tuple, x: Vector, y: Vector, winding: Vector
) -> None:
    """Store the edge functions at (`x`, `y`). Given the `winding`, 1 or -1, they are non-negative inside."""
    a, b, c = corners
    for edge, start, end in ((EDGE_AB, a, b), (EDGE_BC, b, c), (EDGE_CA, c, a)):
        slope_x, slope_y = winding * (end[1] - start[1]), winding * (start[0] - end[0])
        store_vector(integers, edge * CHUNK_SIZE + slot, slope_x * (x - start[0]) + slope_y * (y - start[1]))
        store_vector(integers, (edge + 1) * CHUNK_SIZE + slot, slope_x)
        store_vector(integers, (edge + 2) * CHUNK_SIZE + slot, slope_y)


@jit_inline
def _set_up_faces(
    integers: np.ndarray,
    floats: np.ndarray,
    slot: int,
    corners: tuple,
    is_double_sided: Vector,
    grid_shape: tuple[int, int],
    margin: int,
) -> None:
    """Fill LANE_COUNT columns of a chunk's tables, from `slot`. `corners` holds rows of `_snap_points`.

    No sample is nearer than `margin` subpixels to the border of its pixel.
    """
    (ax, ay, level_a, _), (bx, by, level_b, _), (cx, cy, level_c, _) = corners
    left = max((min(ax, min(bx, cx)) + (margin - 1)) >> TILE_BITS, 0)
    right = min((max(ax, max(bx, cx)) - margin) >> TILE_BITS, grid_shape[1] - 1)
    top = max((min(ay, min(by, cy)) + (margin - 1)) >> PIXEL_BITS, 0)
    bottom = min((max(ay, max(by, cy)) - margin) >> PIXEL_BITS, 2 * grid_shape[0] - 1)
    column_count, row_count = right - left + 1, bottom - top + 1
    area = (by - ay) * (cx - ax) + (ax - bx) * (cy - ay)
    winding = area >> 31 | 1
    visible_area = select_lanes(is_double_sided, winding * area, area)
    bin_index = (min(row_count, BIN_ROW_COUNT) - 1) * BIN_COLUMN_COUNT + min(column_count, BIN_COLUMN_COUNT)
    bin_index = select_lanes(min(visible_area, min(column_count, row_count)) > 0, bin_index, 0)
    for row, integer_values in enumerate((left, top, column_count, row_count, ay, bin_index)):
        store_vector(integers, (LEFT + row) * CHUNK_SIZE + slot, integer_values)
    _set_up_edges(integers, slot, corners, left << TILE_BITS, top << PIXEL_BITS, winding)

    delta_b, delta_c = level_b - level_a, level_c - level_a
    inverse_area = 1 / convert_dtype(area, f32)
    slope_x = _compute_cross_product(delta_c, delta_b, cy - ay, by - ay) * inverse_area
    slope_y = _compute_cross_product(delta_b, delta_c, bx - ax, cx - ax) * inverse_area
    offset_x = convert_dtype((left << TILE_BITS) - ax, f32)
    for row, float_values in enumerate((convert_dtype(level_a, f32), slope_x, slope_y, offset_x)):
        store_vector(floats, row * CHUNK_SIZE + slot, float_values)


@jit_inline
def _evaluate_edge(integers: np.ndarray, edge: int, slot: int, x: Vector, y: Vector) -> tuple:
    """Return an edge function at the box's first samples (`x`, `y`), and its steps per column and row."""
    slope_x, slope_y = broadcast_scalar(integers[edge + 1, slot]), broadcast_scalar(integers[edge + 2, slot])
    return integers[edge, slot] + slope_x * x + slope_y * y, slope_x << TILE_BITS, slope_y << PIXEL_BITS


@jit_inline
def _rasterize_face(
    keys: np.ndarray,
    integers: np.ndarray,
    floats: np.ndarray,
    slot: int,
    face: int,
    samples: tuple[Vector, Vector],
    empty_key: int,
) -> None:
    """Set each sample that `face` covers to `max(key, depth_level << 16 | face)`."""
    x, y = samples
    row_ab, ab_step_x, ab_step_y = _evaluate_edge(integers, EDGE_AB, slot, x, y)
    row_bc, bc_step_x, bc_step_y = _evaluate_edge(integers, EDGE_BC, slot, x, y)
    row_ca, ca_step_x, ca_step_y = _evaluate_edge(integers, EDGE_CA, slot, x, y)
    vertex_level, first_offset_x = floats[LEVEL, slot], broadcast_scalar(floats[OFFSET_X, slot])
    slope_x, slope_y = floats[SLOPE_X, slot], floats[SLOPE_Y, slot]
    left, top, vertex_y = integers[LEFT, slot], integers[TOP, slot], integers[VERTEX_Y, slot]
    # A stride that is not a constant keeps LLVM from unrolling a loop that has about two iterations.
    _, tiles_per_row, tile_stride = keys.shape
    row_length = integers[COLUMN_COUNT, slot] * tile_stride
    for row in range(top, top + integers[ROW_COUNT, slot]):
        tile_row, is_lower_row = row >> 1, row & 1
        # A sample's level is the sum of its tile's level and of its own relative to the tile.
        offset_y = convert_dtype(broadcast_scalar(i32((tile_row << TILE_BITS) - vertex_y)), f32)
        row_level = multiply_add(slope_y, offset_y, vertex_level)
        sample_y = convert_dtype(y + (is_lower_row << PIXEL_BITS), f32)
        sample_levels = multiply_add(slope_x, convert_dtype(x, f32), slope_y * sample_y)
        ab, bc, ca, offset_x = row_ab, row_bc, row_ca, first_offset_x
        start = (tile_row * tiles_per_row + left) * SAMPLES_PER_TILE + is_lower_row * LANE_COUNT
        stop = start + row_length
        while start < stop:
            levels = multiply_add(slope_x, offset_x, row_level) + sample_levels
            levels = convert_dtype(max(min(levels, MAX_DEPTH_LEVEL), 1), i32)
            new_keys = select_lanes((ab | bc | ca) < 0, empty_key, levels << FACE_BITS | face)
            store_vector(keys, start, max(load_vector(keys, start), convert_dtype(new_keys, u32)))
            ab, bc, ca, offset_x = ab + ab_step_x, bc + bc_step_x, ca + ca_step_x, offset_x + TILE_SIZE
            start += tile_stride
        row_ab, row_bc, row_ca = row_ab + ab_step_y, row_bc + bc_step_y, row_ca + ca_step_y


@jit_kernel
def _compute_keys(
    grid_shape: tuple[int, int],
    fixed_points: np.ndarray,
    faces: np.ndarray,
    double_sided: np.ndarray,
    sample_offsets: np.ndarray,
    empty_key: int,
) -> np.ndarray:
    """Return the keys of `faces` on `grid_shape` tiles.

    `empty_key` is 0. Given a constant, LLVM would emit masked stores, which are slow on AMD processors.
    """
    keys = _allocate_keys(*grid_shape)
    samples = load_vector(sample_offsets, 0), load_vector(sample_offsets, SAMPLES_PER_TILE)
    margin = SUBPIXELS_PER_PIXEL
    for offset in sample_offsets:
        margin = min(margin, offset)
    integers = np.empty((BIN + 1, CHUNK_SIZE), i32)
    floats = np.empty((OFFSET_X + 1, CHUNK_SIZE), f32)
    # Faces are binned by the shape of their bounding box, so that the loops over it are predictable.
    bins = np.empty((BIN_ROW_COUNT * BIN_COLUMN_COUNT + 1, CHUNK_SIZE), np.uint16)
    bin_sizes = np.empty(len(bins), u32)
    for first_face in range(0, len(faces), CHUNK_SIZE):
        face_count = min(len(faces) - first_face, CHUNK_SIZE)
        for slot in range(0, face_count, LANE_COUNT):
            face_indices = min(enumerate_lanes() + (first_face + slot), len(faces) - 1)
            a, b, c = gather_vectors(faces, 3 * face_indices, 3)
            corners = (
                gather_vectors(fixed_points, 4 * a, 4),
                gather_vectors(fixed_points, 4 * b, 4),
                gather_vectors(fixed_points, 4 * c, 4),
            )
            is_double_sided = gather_vectors(double_sided, face_indices, 1)[0] > 0
            _set_up_faces(integers, floats, slot, corners, is_double_sided, grid_shape, margin)

        for index in range(len(bins)):
            bin_sizes[index] = 0
        for slot in range(face_count):
            bin_index = u32(integers[BIN, slot])
            bin_size = bin_sizes[bin_index]
            bins[bin_index, bin_size] = slot
            bin_sizes[bin_index] = bin_size + 1

        for index in range(1, len(bins)):
            for position in range(bin_sizes[index]):
                face_slot = bins[index, position]
                _rasterize_face(keys, integers, floats, face_slot, first_face + face_slot, samples, empty_key)
    return keys
