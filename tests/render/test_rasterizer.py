"""The SIMD rasterizer against a reference implementation, and the renderer's geometry and shadows."""

import numpy as np
import pytest

from casebench import CasebenchError
from casebench.geometry.mesh import Mesh, Part
from casebench.render.backgrounds.base import Background
from casebench.render.camera import CameraParameters, fit_camera
from casebench.render.gbuffer import render_gbuffer
from casebench.render.lighting import Light
from casebench.render.rasterizer import FACE_BITS, FACE_MASK, ROTATED_GRID, rasterize_triangles
from casebench.render.renderer import Renderer

LEFT_HALF = np.s_[:, :64]
RIGHT_HALF = np.s_[:, 64:]


def rasterize_reference(points, faces, double_sided, width, height):
    """Return each face's inverse depth at each sample, shaped (face, tile row, tile column, 16)."""
    fixed_points = np.floor((points[:2].T.astype(float) + 0.5) * 16 + 0.5)
    rows, columns, lanes = np.indices(((height + 1) // 2, (width + 1) // 2, 16))
    x, y = 32 * columns + ROTATED_GRID[lanes], 32 * rows + ROTATED_GRID[16 + lanes]
    inverse_depth = np.full((len(faces), *x.shape), -np.inf)
    for face_index, face in enumerate(faces):
        a, b, c = fixed_points[face]
        edge_values = np.array(
            [(q[1] - p[1]) * (x - p[0]) - (q[0] - p[0]) * (y - p[1]) for p, q in ((b, c), (c, a), (a, b))]
        )
        area = edge_values[:, 0, 0, 0].sum()
        if area > 0 or (area < 0 and double_sided[face_index]):
            barycentric = edge_values / area
            is_inside = (barycentric >= 0).all(0)
            inverse_depth[face_index][is_inside] = np.tensordot(points[2, face], barycentric, 1)[is_inside]
    return inverse_depth


def build_plane_mesh():
    """Return a red, subdivided rectangle in the plane z = 0.1, facing +z."""
    y, x = np.mgrid[0:1.6:21j, -0.3:0.3:9j]
    vertices = np.stack([x, y, np.full_like(x, 0.1)], -1).reshape(-1, 3).astype(np.float32)
    quad_origins = np.arange(x.size).reshape(x.shape)[:-1, :-1].reshape(-1, 1)
    faces = np.add(quad_origins, [0, 1, 10, 0, 10, 9]).reshape(-1, 3).astype(np.uint32)
    return Mesh(
        vertices=vertices,
        colours=np.tile(np.float32([1, 0, 0]), (len(vertices), 1)),
        faces=faces,
        parts=np.full(len(faces), Part.SKIN, np.uint8),
        layers=np.ones(len(faces), np.uint8),
        double_sided=np.zeros(len(faces), bool),
        uv=np.zeros((len(faces), 3, 2), np.float32),
        texture=np.full((2, 2, 4), 255, np.uint8),
    )


def render_plane(sun_azimuth):
    """Return an image of the plane mesh over a grey background, and its background mask."""
    mesh = build_plane_mesh()
    parameters = CameraParameters(azimuth=10, pitch=25, distance=6, margin=0.8, shift_x=0, shift_y=0)
    camera = fit_camera(mesh.vertices, parameters, 128, 256)
    background = Background(np.full((256, 128, 4), 200, np.uint8))
    image = Renderer(mesh, Light(sun_azimuth, sun_elevation=45, sunshine=0.9)).render_image(
        camera, background
    )
    return image, render_gbuffer(mesh, camera).face_indices < 0


@pytest.mark.parametrize("seed", range(25))
def test_rasterizer_matches_reference(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(3, 24, 2).tolist()
    corners = rng.uniform(-4, 26, (40, 1, 3)) + rng.normal(0, rng.choice([0.3, 2, 15]), (40, 3, 3))
    points = np.ascontiguousarray(corners.reshape(-1, 3).T, np.float32)
    faces = np.arange(120, dtype=np.uint32).reshape(-1, 3)
    double_sided = rng.random(40) < 0.5

    raster = rasterize_triangles(points, faces, double_sided, width, height, ROTATED_GRID)
    expected = rasterize_reference(points, faces, double_sided, width, height)
    is_covered = raster.keys > 0
    np.testing.assert_array_equal(is_covered, np.isfinite(expected.max(0)))
    selected_faces = (raster.keys & FACE_MASK).astype(int)
    selected_depth = np.take_along_axis(expected, selected_faces[None], 0)[0][is_covered]
    decoded_depth = raster.depth_offset + raster.depth_step * (raster.keys[is_covered] >> FACE_BITS)
    tolerance = 5 * raster.depth_step
    np.testing.assert_allclose(selected_depth, expected.max(0)[is_covered], atol=tolerance, rtol=0)
    np.testing.assert_allclose(decoded_depth, selected_depth, atol=tolerance, rtol=0)


def test_rasterizer_rejects_mesh_over_face_limit():
    points = np.zeros((3, 1), np.float32)
    faces = np.zeros((65_537, 3), np.uint32)
    with pytest.raises(CasebenchError, match="65,537 triangles"):
        rasterize_triangles(points, faces, np.zeros(len(faces), bool), 4, 4, ROTATED_GRID)


@pytest.mark.parametrize("size", [(128, 256), (51, 77)])
def test_gbuffer_depth_unprojects_onto_mesh(size):
    mesh = build_plane_mesh()
    parameters = CameraParameters(azimuth=35, pitch=20, distance=6, margin=0.1, shift_x=0.3, shift_y=-0.2)
    camera = fit_camera(mesh.vertices, parameters, *size)
    depth = render_gbuffer(mesh, camera).depth
    rows, columns = np.nonzero(depth)
    camera_points = (
        np.linalg.inv(camera.intrinsics) @ [columns, rows, np.ones_like(rows)] * depth[rows, columns]
    )
    x, y, z = camera.extrinsics[:, :3].T @ (camera_points - camera.extrinsics[:, 3:])
    assert np.abs(z - 0.1).max() < 0.001
    assert (x.min(), x.max(), y.min(), y.max()) == pytest.approx((-0.3, 0.3, 0, 1.6), abs=0.02)


@pytest.mark.parametrize(
    ("sun_azimuth", "shadowed_half", "lit_half"), [(60, LEFT_HALF, RIGHT_HALF), (-40, RIGHT_HALF, LEFT_HALF)]
)
def test_renderer_casts_shadow_away_from_sun(sun_azimuth, shadowed_half, lit_half):
    image, is_background = render_plane(sun_azimuth)
    is_shadow = is_background & (image[..., 0] == image[..., 1]) & (image[..., 1] < 160)
    assert is_shadow[shadowed_half].sum() > 3 * is_shadow[lit_half].sum() + 100


def test_renderer_antialiases_edges():
    image, _ = render_plane(sun_azimuth=-40)
    green = image[:100, :, 1]
    assert ((green > 40) & (green < 170)).sum() > 50
