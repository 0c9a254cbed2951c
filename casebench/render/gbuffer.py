"""The face index and depth at each pixel centre, from which all per-pixel labels are derived."""

from typing import NamedTuple

import numpy as np

from casebench.geometry.mesh import Mesh
from casebench.render.camera import Camera, project_vertices
from casebench.render.rasterizer import FACE_BITS, FACE_MASK, PIXEL_CENTRES, rasterize_triangles


class GBuffer(NamedTuple):
    face_indices: np.ndarray  # (height, width); -1 for the background
    depth: np.ndarray  # (height, width), in metres along the camera's z axis; 0 for the background

    def gather_face_values(self, face_values: np.ndarray) -> np.ndarray:
        """Return a uint8 image of `face_values` at each pixel's face, with 0 for the background."""
        return np.append(face_values, 0).astype(np.uint8)[self.face_indices]


def render_gbuffer(mesh: Mesh, camera: Camera) -> GBuffer:
    points = project_vertices(mesh.vertices, camera.projection_matrix)
    raster = rasterize_triangles(
        points, mesh.faces, mesh.double_sided, camera.width, camera.height, PIXEL_CENTRES
    )
    tile_row_count, tile_column_count, _ = raster.keys.shape
    tiles = raster.keys[..., ::4].reshape(tile_row_count, tile_column_count, 2, 2)
    keys = tiles.swapaxes(1, 2).reshape(2 * tile_row_count, -1)[: camera.height, : camera.width]
    is_covered = keys > 0
    levels = (keys >> FACE_BITS).astype(np.float32)
    inverse_depth = np.float32(raster.depth_offset) + np.float32(raster.depth_step) * levels
    return GBuffer((keys & FACE_MASK).astype(np.int32) - ~is_covered, is_covered / inverse_depth)
