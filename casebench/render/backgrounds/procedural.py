"""Procedural backgrounds: a textured ground plane and wall, ray-cast from the camera."""

from collections.abc import Callable
from functools import cache
from math import cos, radians, sin, sqrt

import cv2
import numpy as np

from casebench.core.colours import from_hex, to_hex
from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.geometry.jit import jit_inline, jit_kernel
from casebench.geometry.simd import (
    LANE_COUNT,
    Vector,
    convert_dtype,
    gather_vectors,
    load_vector,
    multiply_add,
    prefetch_elements,
    store_vector,
)
from casebench.render.backgrounds.base import Background
from casebench.render.backgrounds.textures import GROUND_TEXTURES, TEXEL_SIZE, TEXTURE_SIZE, WALL_TEXTURES
from casebench.render.camera import Camera
from casebench.render.texture_sampling import (
    bilerp_packed,
    f32,
    i32,
    lerp_packed,
    pack_pixels,
    saturate,
    u32,
)

MIP_LEVEL_COUNT = 6
PREFETCH_ROWS = 3
_MIP_OFFSETS = np.cumsum([0] + [((TEXTURE_SIZE >> level) + 1) ** 2 for level in range(MIP_LEVEL_COUNT)])


class ProceduralBackgrounds:
    source = "built in: procedural walls and grounds"

    def sample_parameters(self, rng: KeyedRng) -> Columns:
        brightness = rng.uniform("level", 0.78, 0.93)
        tint = np.stack([brightness + rng.uniform(channel, -0.025, 0.025) for channel in "rgb"], 1)
        return {
            "wall": rng.choice("wall", dict.fromkeys(WALL_TEXTURES, 1)),
            "ground": rng.choice("ground", dict.fromkeys(GROUND_TEXTURES, 1)),
            "wall_distance": 1.1 + 4.5 * rng.uniform("distance") ** 3,
            "wall_angle": rng.uniform("wall angle", -30, 30),
            "ground_angle": rng.uniform("ground angle", 0, 360),
            "backdrop_shift": rng.uniform("shift"),
            "backdrop_tint": to_hex(tint),
        }

    def check_row(self, row: Row) -> None:
        """Accept every row: no factor of this source names a file."""

    def render_background(self, row: Row, camera: Camera) -> Background:
        wall_yaw = radians(row["azimuth"] + row["wall_angle"])  # a wall_angle of 0 faces the camera
        ground_yaw = radians(row["ground_angle"])
        shift = row["backdrop_shift"] * TEXTURE_SIZE * TEXEL_SIZE
        axes = np.array(
            [
                [cos(ground_yaw), 0, sin(ground_yaw), shift],  # ground u
                [-sin(ground_yaw), 0, cos(ground_yaw), 0],  # ground v
                [cos(wall_yaw), 0, -sin(wall_yaw), shift],  # wall u
                [0, 1, 0, 0],  # wall v, which is the height
                [sin(wall_yaw), 0, cos(wall_yaw), row["wall_distance"]],  # wall normal
            ]
        )
        origin = axes[:, :3] @ camera.position + axes[:, 3]
        pixel_to_ray = axes[:, :3] @ camera.pixel_to_ray
        gains = from_hex(row["backdrop_tint"]) * (1.2 * sqrt(row["exposure"]))
        pixels = np.empty((camera.height, camera.width, 4), np.uint8)
        _cast_rays(
            pack_pixels(pixels),
            origin.astype(f32),
            pixel_to_ray.astype(f32),
            _build_mipmaps(GROUND_TEXTURES[row["ground"]]),
            _build_mipmaps(WALL_TEXTURES[row["wall"]]),
            gains,
            camera.intrinsics[0, 0],
        )
        return Background(pixels, axes[4].astype(f32))


@cache
def _build_mipmaps(generate_texture: Callable[[], np.ndarray]) -> np.ndarray:
    """Return a texture's concatenated mip levels as packed pixels, each with a one-texel wrapped border."""
    texture = cv2.cvtColor(cv2.convertScaleAbs(generate_texture(), alpha=255), cv2.COLOR_RGB2RGBA)
    levels = []
    for level in range(MIP_LEVEL_COUNT):
        image = cv2.resize(texture, (TEXTURE_SIZE >> level,) * 2, interpolation=cv2.INTER_AREA)
        levels.append(pack_pixels(cv2.copyMakeBorder(image, 0, 1, 0, 1, cv2.BORDER_WRAP)).ravel())
    return np.concatenate(levels)


@jit_inline
def _sample_texture_row(
    colours: np.ndarray,
    mipmaps: np.ndarray,
    level: int,
    coordinates: tuple[np.ndarray, np.ndarray],
    offset: tuple[float, float],
    row_step: tuple[float, float],
) -> None:
    """Fill `colours` with bilinear samples of mip `level` at the (u, v) `coordinates` plus `offset`.

    `row_step` estimates the change of (u, v) to the next row, for prefetching. All are in metres.
    """
    size = TEXTURE_SIZE >> level
    scale = f32(256 / TEXEL_SIZE / (1 << level))  # metres to texels with 8 fractional bits
    u_offset, v_offset = f32(offset[0] * scale - 128), f32(offset[1] * scale - 128)
    u_lead, v_lead = i32(PREFETCH_ROWS * scale * row_step[0]), i32(PREFETCH_ROWS * scale * row_step[1])
    for start in range(0, len(colours), LANE_COUNT):
        u = convert_dtype(multiply_add(load_vector(coordinates[0], start), scale, u_offset), i32)
        v = convert_dtype(multiply_add(load_vector(coordinates[1], start), scale, v_offset), i32)
        prefetch_elements(mipmaps, _locate_texels(level, u + u_lead, v + v_lead))
        top_left = _locate_texels(level, u, v)
        texels = gather_vectors(mipmaps, top_left, 2) + gather_vectors(mipmaps, top_left + (size + 1), 2)
        x_weight, y_weight = convert_dtype(u & 255, u32), convert_dtype(v & 255, u32)
        store_vector(colours, start, bilerp_packed(texels, y_weight, x_weight))


@jit_inline
def _locate_texels(level: int, u: Vector, v: Vector) -> Vector:
    """Return the indices in the mipmaps of the wrapped (`u`, `v`), in texels with 8 fractional bits."""
    size = TEXTURE_SIZE >> level
    return _MIP_OFFSETS[level] + (v >> 8 & size - 1) * (size + 1) + (u >> 8 & size - 1)


@jit_inline
def _select_mip_level(footprint: f32) -> int:
    """Return the mip level for a pixel `footprint` in metres."""
    return min(int(np.log2(max(float(footprint) / TEXEL_SIZE, 1.0))), MIP_LEVEL_COUNT - 1)


@jit_kernel
def _cast_rays(
    image: np.ndarray,
    origin: np.ndarray,
    rays: np.ndarray,
    ground_mipmaps: np.ndarray,
    wall_mipmaps: np.ndarray,
    gains: np.ndarray,
    focal_length: float,
) -> None:
    """Fill the packed `image`. `rays` is the matrix from (column, row, 1) to a ray direction.

    `origin` and `rays` use five axes: ground u, ground v, wall u, height and wall normal.
    """
    height, width = image.shape
    camera_height = origin[3]
    wall_distance = origin[4]
    pixel_size = f32(1 / focal_length)
    # Per ray: ground (u, v), wall (u, v), the wall's blend weight, and ambient occlusion at the wall's base.
    padded_width = width + -width % LANE_COUNT
    hits = np.zeros((6, padded_width), f32)
    colours = np.zeros((3, padded_width), u32)
    ground_uv, wall_uv = (hits[0], hits[1]), (hits[2], hits[3])
    near_ground_colours = colours[0]
    far_ground_colours = colours[1]
    wall_colours = colours[2]
    red_gain, green_gain, blue_gain = gains[0], gains[1], gains[2]
    for row in range(height):
        y = f32(row)
        # The camera has no roll, so the ground's depth is constant within a row.
        vertical_slope = rays[3, 1] * y + rays[3, 2]
        downward_slope = max(-vertical_slope, f32(1e-2))
        depth = camera_height / downward_slope
        # Anisotropic filtering: two samples along the long axis of the pixel's footprint.
        footprint_width = depth * pixel_size
        footprint_length = depth * pixel_size / downward_slope
        footprint = max(footprint_width, footprint_length / 2)
        near_level = _select_mip_level(footprint)
        far_level = _select_mip_level(1.5 * footprint)
        wall_level = _select_mip_level(1.4 * wall_distance * pixel_size)
        du = (rays[0, 1] * y + rays[0, 2] + rays[0, 0] * width / 2) * footprint_length / 4
        dv = (rays[1, 1] * y + rays[1, 2] + rays[1, 0] * width / 2) * footprint_length / 4
        for column in range(width):
            x = f32(i32(column))
            normal_slope = min(rays[4, 0] * x + rays[4, 1] * y + rays[4, 2], f32(-1e-3))
            wall_depth = -wall_distance / normal_slope
            hit_height = camera_height + wall_depth * vertical_slope
            ground_to_wall = wall_distance + depth * normal_slope
            hits[0, column] = origin[0] + depth * (rays[0, 0] * x + rays[0, 1] * y + rays[0, 2])
            hits[1, column] = origin[1] + depth * (rays[1, 0] * x + rays[1, 1] * y + rays[1, 2])
            hits[2, column] = origin[2] + wall_depth * (rays[2, 0] * x + rays[2, 1] * y + rays[2, 2])
            hits[3, column] = max(hit_height, f32(0.02))
            hits[4, column] = f32(256) * saturate(hit_height / (wall_depth * pixel_size) + f32(0.5))
            hits[5, column] = (
                f32(1) - f32(0.25) * saturate(f32(1) - f32(4) * max(hit_height, ground_to_wall)) ** 2
            )
        edge_wall_weight = hits[4, 0] + hits[4, width - 1]
        if edge_wall_weight < 512:
            step = -4 * du, -4 * dv
            _sample_texture_row(near_ground_colours, ground_mipmaps, near_level, ground_uv, (-du, -dv), step)
            _sample_texture_row(far_ground_colours, ground_mipmaps, far_level, ground_uv, (du, dv), step)
        if edge_wall_weight > 0:
            step = 0.0, -np.float64(wall_distance * pixel_size)
            _sample_texture_row(wall_colours, wall_mipmaps, wall_level, wall_uv, (0.0, 0.0), step)
        for column in range(width):
            ground_colour = lerp_packed(near_ground_colours[column], far_ground_colours[column], u32(128))
            colour = lerp_packed(ground_colour, wall_colours[column], u32(i32(hits[4, column])))
            brightness = hits[5, column]
            red = i32(min(f32(i32(colour & 255)) * brightness * red_gain, f32(255)))
            green = i32(min(f32(i32(colour >> 8 & 255)) * brightness * green_gain, f32(255)))
            blue = i32(min(f32(i32(colour >> 16 & 255)) * brightness * blue_gain, f32(255)))
            image[row, column] = red | green << 8 | blue << 16
