"""Deferred shading: per-vertex lighting, and per-fragment texture, shadow and ambient occlusion (AO)."""

import numpy as np

from casebench.geometry.jit import jit_inline, jit_kernel
from casebench.geometry.mesh import Part
from casebench.geometry.simd import (
    LANE_COUNT,
    Vector,
    compute_square_root,
    convert_dtype,
    gather_vectors,
    load_vector,
    multiply_add,
    prefetch_elements,
    store_vector,
)
from casebench.render.fragments import unpack_footprint
from casebench.render.lighting import SKY_COLOUR, SUN_COLOUR
from casebench.render.rasterizer import FACE_BITS, FACE_MASK, SAMPLES_PER_TILE
from casebench.render.texture_sampling import (
    apply_box_filter,
    bilerp_floats,
    bilerp_packed,
    f32,
    gather_cells,
    i32,
    locate_cell,
    saturate,
    u32,
)

_SPECULAR_BY_PART = {Part.SKIN: 0.05, Part.HAIR: 0.04, Part.SHOES: 0.05, Part.BAG: 0.025}
SPECULAR_COEFFICIENTS = np.array([_SPECULAR_BY_PART.get(part, 0.008) for part in Part], f32)
SHADOW_NORMAL_BIAS = f32(0.014)  # metres along the normal
SHADOW_DEPTH_BIAS = f32(0.016)  # metres towards the sun
AO_DEPTH = 0.045  # metres behind the local mean depth at which occlusion saturates

# Indices of the vertex attributes.
SKY, SUN, SPECULAR, RED, GREEN, BLUE, SHADOW_X, SHADOW_Y, SHADOW_HEIGHT = range(9)
VERTEX_ATTRIBUTE_COUNT = 9
PREFETCH_DISTANCE = 2 * LANE_COUNT  # fragments


@jit_kernel
def shade_vertices(
    vertices: np.ndarray,
    normals: np.ndarray,
    colours: np.ndarray,
    world_to_map: np.ndarray,
    view_direction: np.ndarray,
    sun_intensity: float,
    sky_intensity: float,
) -> np.ndarray:
    """Return vertex attributes, shaped (vertex_count, 9). `view_direction` points towards the camera."""
    attributes = np.empty((len(vertices), VERTEX_ATTRIBUTE_COUNT), f32)
    lx, ly, lz = world_to_map[2, 0], world_to_map[2, 1], world_to_map[2, 2]
    vx, vy, vz = view_direction[0], view_direction[1], view_direction[2]
    half_vector_scale = f32(1) / np.sqrt((lx + vx) ** 2 + (ly + vy) ** 2 + (lz + vz) ** 2)
    for vertex in range(len(vertices)):
        nx, ny, nz = normals[vertex, 0], normals[vertex, 1], normals[vertex, 2]
        n_dot_l = nx * lx + ny * ly + nz * lz
        n_dot_v = nx * vx + ny * vy + nz * vz
        attributes[vertex, SKY] = f32(sky_intensity) * (
            f32(0.4) + f32(0.17) * ny + f32(0.16) * saturate(n_dot_v)
        )
        attributes[vertex, SUN] = f32(sun_intensity) * saturate((n_dot_l + f32(0.15)) / f32(1.15))
        attributes[vertex, SPECULAR] = saturate((n_dot_l + n_dot_v) * half_vector_scale) ** 16
        x = vertices[vertex, 0] + SHADOW_NORMAL_BIAS * nx
        y = vertices[vertex, 1] + SHADOW_NORMAL_BIAS * ny
        z = vertices[vertex, 2] + SHADOW_NORMAL_BIAS * nz
        for axis in range(3):
            attributes[vertex, SHADOW_X + axis] = (
                world_to_map[axis, 0] * x
                + world_to_map[axis, 1] * y
                + world_to_map[axis, 2] * z
                + world_to_map[axis, 3]
            )
            attributes[vertex, RED + axis] = colours[vertex, axis] / f32(255)
    return attributes


@jit_kernel
def compute_mean_depth(keys: np.ndarray, radius: int) -> np.ndarray:
    """Return, for each tile, the mean depth level of the covered samples within `radius` tiles."""
    sums = np.empty(keys.shape[:2], f32)
    counts = np.empty(keys.shape[:2], f32)
    flat_keys = keys.reshape(-1)
    for tile in range(sums.size):
        level_sum = count = np.uint32(0)
        for lane in range(0, SAMPLES_PER_TILE, 4):
            key = flat_keys[tile * SAMPLES_PER_TILE + lane + (lane >> 2)]
            level_sum += key >> FACE_BITS
            count += key > 0
        sums.flat[tile] = level_sum
        counts.flat[tile] = count
    sums = apply_box_filter(sums, radius)
    counts = apply_box_filter(counts, radius)
    for tile in range(sums.size):
        sums.flat[tile] /= counts.flat[tile] + f32(1e-9)
    return sums


@jit_inline
def _sample_sun_visibility(height_map: np.ndarray, x: Vector, y: Vector, threshold: Vector) -> Vector:
    """Return the fraction of `height_map` at (`x`, `y`) below `threshold`: percentage-closer filtering."""
    row, column, y_weight, x_weight = locate_cell(height_map, x, y)
    top_left, top_right, bottom_left, bottom_right = gather_cells(height_map, row, column)
    is_lit = (
        convert_dtype(convert_dtype(top_left < threshold, i32), f32),
        convert_dtype(convert_dtype(top_right < threshold, i32), f32),
        convert_dtype(convert_dtype(bottom_left < threshold, i32), f32),
        convert_dtype(convert_dtype(bottom_right < threshold, i32), f32),
    )
    return bilerp_floats(is_lit, y_weight, x_weight, f32(0))


@jit_inline
def _gather_offsets(points: np.ndarray, vertices: Vector, x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """Return the image positions of `vertices`, relative to (`x`, `y`)."""
    return gather_vectors(points, vertices, 1)[0] - x, gather_vectors(points[1], vertices, 1)[0] - y


@jit_inline
def _compute_barycentric_weights(points: np.ndarray, corners: tuple, x: Vector, y: Vector) -> tuple:
    """Return the weights of the vertex indices `corners` at (`x`, `y`), and the winding: 1 or -1."""
    ax, ay = _gather_offsets(points, corners[0], x, y)
    bx, by = _gather_offsets(points, corners[1], x, y)
    cx, cy = _gather_offsets(points, corners[2], x, y)
    wa = multiply_add(by, cx, -1 * (bx * cy))
    wb = multiply_add(cy, ax, -1 * (cx * ay))
    wc = multiply_add(ay, bx, -1 * (ax * by))
    winding = convert_dtype(1 - 2 * convert_dtype(wb + wc + wa < 0, i32), f32)
    # The pixel centre may lie outside the triangle. Clamping the weights prevents extrapolation.
    wa, wb, wc = max(winding * wa, 1e-9), max(winding * wb, 1e-9), max(winding * wc, 1e-9)
    scale = 1 / (wa + wb + wc)
    return (wa * scale, wb * scale, wc * scale), winding


@jit_inline
def _sum_weighted(weights: tuple, a: Vector, b: Vector, c: Vector, bias: f32 | int) -> Vector:
    wa, wb, wc = weights
    return multiply_add(wc, c, multiply_add(wb, b, multiply_add(wa, a, bias)))


@jit_inline
def _interpolate_attribute(triangle: tuple, attribute: int, bias: f32 | int = 0) -> Vector:
    """Return `bias` plus `attribute` in `triangle`: (barycentric weights, each corner's attributes)."""
    weights, a, b, c = triangle
    return _sum_weighted(weights, a[attribute], b[attribute], c[attribute], bias)


@jit_inline
def _sample_texture(texture: np.ndarray, corner_uv: tuple, weights: tuple) -> Vector:
    """Return the packed texel at the barycentric `weights`. `corner_uv` has each corner's u and v."""
    au, av, bu, bv, cu, cv = corner_uv
    wa, wb, wc = weights
    u = convert_dtype(256 * _sum_weighted((wb, wa, wc), bu, au, cu, 0), i32)
    v = convert_dtype(256 * _sum_weighted((wa, wb, wc), av, bv, cv, 0), i32)
    texels = gather_cells(texture, v >> 8, u >> 8)
    # On most panels v points up, so the next row of pixels reads these texel rows.
    for row_offset in (2, 3):
        prefetch_elements(texture, ((v >> 8) - row_offset) * texture.shape[1] + (u >> 8))
    return bilerp_packed(texels, convert_dtype(v & 255, u32), convert_dtype(u & 255, u32))


@jit_inline
def _compute_sky_visibility(
    mean_depth: np.ndarray, x: Vector, y: Vector, key: Vector, occlusion_per_level: f32
) -> Vector:
    """Return the fraction of the sky light that ambient occlusion leaves at pixel (`x`, `y`)."""
    row, column, y_weight, x_weight = locate_cell(mean_depth, x * 0.5 - 0.25, y * 0.5 - 0.25)
    negative_level = convert_dtype(0 - convert_dtype(key >> FACE_BITS, i32), f32)
    relative_depth = bilerp_floats(gather_cells(mean_depth, row, column), y_weight, x_weight, negative_level)
    occlusion = saturate(relative_depth * occlusion_per_level)
    return multiply_add(occlusion * occlusion * 0.45, multiply_add(2, occlusion, -3), 1)


@jit_inline
def _shade_channel(texel: Vector, vertex_colour: Vector, irradiance: Vector, specular: Vector) -> Vector:
    """Return the lit 8-bit value of the lowest byte of `texel`, using gamma 2 and a highlight roll-off."""
    albedo = convert_dtype(convert_dtype(texel & 255, i32), f32) * vertex_colour
    value = min(compute_square_root(multiply_add(albedo * albedo, irradiance, specular)), 1.2)
    excess = max(value - 0.8, 0)
    value = multiply_add(excess * excess, -1.25, value)
    return convert_dtype(convert_dtype(multiply_add(value, 255, 0.49), i32), u32)


@jit_inline
def _compute_colour(texel: Vector, triangle: tuple, sun: Vector, sky: Vector, specular: Vector) -> Vector:
    """Return the packed colour of a surface under the `sun` and `sky` intensities."""
    specular = multiply_add(0.003, sky, specular)
    red_light = multiply_add(sky, SKY_COLOUR[0], sun * SUN_COLOUR[0])
    green_light = (sky + sun) * SUN_COLOUR[1]  # which SKY_COLOUR shares
    blue_light = multiply_add(sky, SKY_COLOUR[2], sun * SUN_COLOUR[2])
    red = _shade_channel(texel, _interpolate_attribute(triangle, RED), red_light, specular)
    green = _shade_channel(texel >> 8, _interpolate_attribute(triangle, GREEN), green_light, specular)
    blue = _shade_channel(texel >> 16, _interpolate_attribute(triangle, BLUE), blue_light, specular)
    return red | green << 8 | blue << 16


@jit_kernel
def shade_fragments(
    keys: np.ndarray,
    footprints: np.ndarray,
    fragment_count: int,
    points: np.ndarray,
    vertex_attributes: np.ndarray,
    faces: np.ndarray,
    parts: np.ndarray,
    uv: np.ndarray,
    texture: np.ndarray,
    height_map: np.ndarray,
    mean_depth: np.ndarray,
    levels_per_metre: float,
) -> np.ndarray:
    """Return the packed colour of each fragment. The first three parameters are the fields of `Fragments`.

    The order of the floating-point operations is part of the edition: any other changes some pixels.
    """
    colours = np.empty(fragment_count + LANE_COUNT, u32)
    occlusion_per_level = f32(1 / (AO_DEPTH * levels_per_metre))
    for start in range(0, fragment_count, LANE_COUNT):
        later_face = load_vector(keys, min(start + PREFETCH_DISTANCE, fragment_count - 1)) & FACE_MASK
        prefetch_elements(faces, 3 * later_face)
        prefetch_elements(uv, 6 * later_face + 3)
        key = load_vector(keys, start)
        face = key & FACE_MASK
        row, column, _ = unpack_footprint(convert_dtype(load_vector(footprints, start), i32))
        x, y = convert_dtype(column, f32), convert_dtype(row, f32)
        a, b, c = gather_vectors(faces, 3 * face, 3)
        weights, winding = _compute_barycentric_weights(points, (a, b, c), x, y)
        texel = _sample_texture(texture, gather_vectors(uv, 6 * face, 6), weights)
        triangle = (
            weights,
            gather_vectors(vertex_attributes, VERTEX_ATTRIBUTE_COUNT * a, VERTEX_ATTRIBUTE_COUNT),
            gather_vectors(vertex_attributes, VERTEX_ATTRIBUTE_COUNT * b, VERTEX_ATTRIBUTE_COUNT),
            gather_vectors(vertex_attributes, VERTEX_ATTRIBUTE_COUNT * c, VERTEX_ATTRIBUTE_COUNT),
        )
        sun = _interpolate_attribute(triangle, SUN) * _sample_sun_visibility(
            height_map,
            _interpolate_attribute(triangle, SHADOW_X),
            _interpolate_attribute(triangle, SHADOW_Y),
            _interpolate_attribute(triangle, SHADOW_HEIGHT, SHADOW_DEPTH_BIAS),
        )
        sky = _interpolate_attribute(triangle, SKY) * (0.75 + 0.25 * winding)  # half on back faces
        sky = sky * _compute_sky_visibility(mean_depth, x, y, key, occlusion_per_level)
        (part,) = gather_vectors(parts, face, 1)
        (specular_coefficient,) = gather_vectors(SPECULAR_COEFFICIENTS, part, 1)
        specular = specular_coefficient * sun * _interpolate_attribute(triangle, SPECULAR)
        store_vector(colours, start, _compute_colour(texel, triangle, sun, sky, specular))
    return colours[:fragment_count]
