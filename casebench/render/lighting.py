"""Sun and sky lighting, and the shadow maps of a mesh."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from casebench.core.sampling import Columns, KeyedRng
from casebench.geometry.jit import jit_kernel
from casebench.geometry.mesh import Mesh
from casebench.render.camera import compute_bounds, compute_look_at, project_vertices
from casebench.render.rasterizer import FACE_BITS, SAMPLES_PER_TILE, SQUARE_GRID, rasterize_triangles
from casebench.render.texture_sampling import apply_box_filter, f32

SUN_COLOUR = (f32(1.05), f32(0.98), f32(0.88))
SKY_COLOUR = (f32(0.95), f32(0.98), f32(1.06))
SHADOW_TEXEL_SIZE = 0.01  # metres
SHADOW_PADDING = 8  # texels on each side of the shadow map
CONTACT_CELL_SIZE = 0.03  # metres
CONTACT_GRID_SIZE = 56  # cells per side of the contact shadow map


@dataclass(frozen=True)
class Light:
    """The lighting of one image. The fields are manifest columns."""

    sun_azimuth: float  # degrees, in the convention of `CameraParameters.azimuth`
    sun_elevation: float
    sunshine: float  # 0 is overcast
    exposure: float = 1.0

    @property
    def sun_intensity(self) -> float:
        return self.exposure * self.sunshine

    @property
    def sky_intensity(self) -> float:
        return self.exposure * (1.42 - 0.55 * self.sunshine)


def sample_lights(rng: KeyedRng, camera_azimuth: np.ndarray) -> Columns:
    """Return the columns of one `Light` per `camera_azimuth`, excluding backlighting."""
    return {
        "sun_azimuth": (camera_azimuth + rng.uniform("azimuth", -100, 100)) % 360,
        "sun_elevation": rng.uniform("elevation", 35, 65),
        "sunshine": rng.uniform("sunshine", 0.25, 0.95),
        "exposure": rng.uniform("exposure", 0.88, 1.1),
    }


class ShadowMaps(NamedTuple):
    world_to_map: np.ndarray  # (3, 4): world space to column, row and value of `height_map`
    height_map: np.ndarray  # the mesh's maximum coordinate along the direction to the sun, in metres
    coverage_map: np.ndarray  # the covered fraction of each 4x4 block of `height_map`
    contact_map: np.ndarray  # contact shadow strength on the ground, indexed by (z, x)


def render_shadow_maps(mesh: Mesh, light: Light) -> ShadowMaps:
    sun_extrinsics = compute_look_at(light.sun_azimuth, light.sun_elevation, 0)
    pixels_per_metre = 0.5 / SHADOW_TEXEL_SIZE  # a raster pixel contains 2x2 texels
    axis_scales = [[pixels_per_metre], [pixels_per_metre], [-1]]
    projection = np.array([*(sun_extrinsics * axis_scales), [0, 0, 0, 1]], np.float32)
    (left, top, _), (right, bottom, _) = compute_bounds(project_vertices(mesh.vertices, projection)).tolist()
    projection[:2, 3] += SHADOW_PADDING / 2 - left, SHADOW_PADDING / 2 - top
    raster = rasterize_triangles(
        project_vertices(mesh.vertices, projection),
        mesh.faces,
        double_sided=np.zeros(len(mesh.faces), bool),  # the front faces cast the whole shadow
        width=ceil(right - left) + SHADOW_PADDING,
        height=ceil(bottom - top) + SHADOW_PADDING,
        sample_offsets=SQUARE_GRID,
    )
    world_to_map = projection[:3].copy()
    world_to_map[:2] *= 2
    world_to_map[:2, 3] += 0.5
    height_map, coverage_map = _unpack_shadow_raster(*raster)
    contact_map = apply_box_filter(apply_box_filter(_splat_ground_contacts(mesh.vertices), 1), 1)
    return ShadowMaps(world_to_map, height_map, coverage_map, contact_map)


@jit_kernel
def _unpack_shadow_raster(
    keys: np.ndarray, depth_offset: float, depth_step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the height map and the coverage map of a `Raster` that was sampled on SQUARE_GRID."""
    row_count, column_count = keys.shape[:2]
    height_map = np.empty((4 * row_count, 4 * column_count), np.float32)
    coverage_map = np.empty((row_count, column_count), np.float32)
    for row in range(row_count):
        for column in range(column_count):
            covered_count = 0
            for lane in range(SAMPLES_PER_TILE):
                key = keys[row, column, lane]
                height = np.float32(depth_offset) + np.float32(depth_step) * np.float32(key >> FACE_BITS)
                height_map[4 * row + (lane >> 2), 4 * column + (lane & 3)] = height
                covered_count += key > 0
            coverage_map[row, column] = covered_count / SAMPLES_PER_TILE
    return height_map, coverage_map


@jit_kernel
def _splat_ground_contacts(vertices: np.ndarray) -> np.ndarray:
    """Return a grid of the `vertices` within 10 cm of the ground, scaled by 1/81 for two 3x3 box filters."""
    grid = np.zeros((CONTACT_GRID_SIZE, CONTACT_GRID_SIZE), np.float32)
    for vertex in range(len(vertices)):
        if vertices[vertex, 1] < 0.1:
            column = int(vertices[vertex, 0] / CONTACT_CELL_SIZE + CONTACT_GRID_SIZE / 2 + 0.5)
            row = int(vertices[vertex, 2] / CONTACT_CELL_SIZE + CONTACT_GRID_SIZE / 2 + 0.5)
            if min(row, column) >= 3 and max(row, column) < CONTACT_GRID_SIZE - 3:
                grid[row, column] = max(grid[row, column], (1 - vertices[vertex, 1] / 0.1) ** 2 / 81)
    return grid
