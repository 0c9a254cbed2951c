"""The CPU renderer: a lit mesh over a background."""

import numpy as np

from casebench.geometry.mesh import Mesh, compute_vertex_normals
from casebench.render.backgrounds.base import Background
from casebench.render.camera import Camera, project_vertices
from casebench.render.fragments import Fragments, collect_fragments, composite_fragments
from casebench.render.ground_shadows import apply_gains, compute_shadow_gains
from casebench.render.lighting import Light, render_shadow_maps
from casebench.render.rasterizer import ROTATED_GRID, rasterize_triangles
from casebench.render.shading import (
    compute_mean_depth,
    shade_fragments,
    shade_vertices,
)
from casebench.render.texture_sampling import pack_pixels

AO_RADIUS = 0.018  # metres


class Renderer:
    """Renders `mesh` under `light`. Normals and shadow maps are computed once, for any number of cameras."""

    def __init__(self, mesh: Mesh, light: Light) -> None:
        self.mesh = mesh
        self.light = light
        self.shadow_maps = render_shadow_maps(mesh, light)
        self.normals = compute_vertex_normals(mesh.vertices, mesh.faces)

    def render_image(self, camera: Camera, background: Background) -> np.ndarray:
        """Return a (height, width, 4) uint8 image: red, green, blue and padding."""
        mesh = self.mesh
        # The steps are ordered so that each finds its largest input in the CPU's caches.
        points = project_vertices(mesh.vertices, camera.projection_matrix)
        raster = rasterize_triangles(
            points, mesh.faces, mesh.double_sided, camera.width, camera.height, ROTATED_GRID
        )
        distance = float(camera.extrinsics[2, 3])
        levels_per_metre = 1 / (raster.depth_step * distance**2)
        ao_tile_radius = max(round(AO_RADIUS * camera.intrinsics[0, 0] / distance / 2), 1)
        view_direction = -camera.extrinsics[2, :3].astype(np.float32)
        fragments = Fragments(
            *collect_fragments(raster.keys, mesh.layers, camera.width, camera.height, levels_per_metre)
        )
        mean_depth = compute_mean_depth(raster.keys, ao_tile_radius)
        vertex_attributes = shade_vertices(
            mesh.vertices,
            self.normals,
            mesh.colours,
            self.shadow_maps.world_to_map,
            view_direction,
            self.light.sun_intensity,
            self.light.sky_intensity,
        )
        colours = shade_fragments(
            *fragments,
            points,
            vertex_attributes,
            mesh.faces,
            mesh.parts,
            mesh.uv,
            pack_pixels(mesh.texture),
            self.shadow_maps.height_map,
            mean_depth,
            levels_per_metre,
        )
        image = self._apply_ground_shadows(camera, background)
        composite_fragments(pack_pixels(image), fragments.footprints, colours)
        return image

    def _apply_ground_shadows(self, camera: Camera, background: Background) -> np.ndarray:
        """Return a copy of `background.pixels` with the mesh's shadows applied."""
        gains = compute_shadow_gains(
            (camera.height, camera.width),
            camera.position.astype(np.float32),
            camera.pixel_to_ray.astype(np.float32),
            background.wall,
            self.shadow_maps.world_to_map,
            self.shadow_maps.coverage_map,
            self.shadow_maps.contact_map,
            self.light.sunshine,
        )
        return (
            apply_gains(pack_pixels(background.pixels), gains).view(np.uint8).reshape(background.pixels.shape)
        )
