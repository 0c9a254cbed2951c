"""Seeded property tests of clipping, draping, smoothing and skinning."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from casebench.people.cloth.drape import SPOKE_COSINES, SPOKE_SINES, fit_rings
from casebench.people.cloth.smoothing import LaplacianSmoother
from casebench.people.cloth.submesh import loft_rings
from casebench.people.skeleton import (
    JOINT_COUNT,
    ONE_HOT_WEIGHTS,
    PARENTS,
    align_vectors,
    compute_skinning_matrices,
    make_rotation,
)
from casebench.people.skinning import bind_vertices

parametrize_seed = pytest.mark.parametrize("seed", range(8))


def make_cylinder(ring_count=12, spoke_count=20, radius=0.15):
    angles = np.arange(spoke_count) * 2 * np.pi / spoke_count
    y, angle = np.meshgrid(np.linspace(0.6, 0, ring_count), angles, indexing="ij")
    return loft_rings(np.stack([radius * np.sin(angle), y, radius * np.cos(angle)], -1), ONE_HOT_WEIGHTS[0])


def compute_area(submesh):
    a, b, c = submesh.vertices[submesh.faces].transpose(1, 0, 2)
    normals = np.cross(b - a, c - a)
    assert ((normals * (a + b + c))[:, [0, 2]].sum(1) >= -1e-9).all(), "a face points inwards"
    return np.linalg.norm(normals, axis=1).sum() / 2


@parametrize_seed
def test_cut_hem_preserves_area_and_shares_new_vertices(seed):
    cylinder = make_cylinder()
    distance = np.random.default_rng(seed).normal(size=len(cylinder.vertices))
    inside = cylinder.cut_hem(distance)
    outside = cylinder.cut_hem(-distance)
    assert compute_area(inside) + compute_area(outside) == pytest.approx(compute_area(cylinder), rel=1e-4)
    assert len(np.unique(inside.vertices, axis=0)) == len(inside.vertices)
    assert np.allclose(inside.weights.sum(1), 1)


def test_cut_hem_by_plane_gives_planar_boundary():
    cylinder = make_cylinder()
    submesh = cylinder.cut_hem(cylinder.vertices[:, 1] - 0.123)
    assert np.allclose(submesh.vertices[submesh.hem_distance < 1e-6, 1], 0.123, atol=1e-6)
    assert submesh.vertices[:, 1].min() == pytest.approx(0.123, abs=1e-6)


@parametrize_seed
def test_fit_rings_encloses_points_without_concavities_when_taut(seed):
    rng = np.random.default_rng(seed)
    y = rng.uniform(-0.5, 0.5, 4000)
    angle = rng.uniform(0, 2 * np.pi, 4000)
    radius = 0.12 + 0.04 * np.sin(rng.uniform(9, 15) * y + seed)
    points = np.float32([1.3 * radius * np.sin(angle) + 0.1 * y, y, radius * np.cos(angle)]).T.copy()
    heights = np.linspace(0.5, -0.5, 41)
    grid = fit_rings(points, heights, taper=0.1, slab_half_height=0.04, first_taut_ring=0).to_grid()
    extents = (grid[..., :1] * SPOKE_SINES + grid[..., 2:] * SPOKE_COSINES).max(1)
    nearest_extents = extents[np.abs(points[:, 1:2] - heights).argmin(1)]
    assert (points[:, :1] * SPOKE_SINES + points[:, 2:] * SPOKE_COSINES - nearest_extents).max() < 0.004
    assert np.diff(extents, 2, axis=0)[1:-1].max() < 0.001


@pytest.mark.parametrize(("ring_count", "spoke_count"), [(21, 30), (41, 60)])
def test_smooth_values_has_requested_sigma_at_any_resolution(ring_count, spoke_count):
    cylinder = make_cylinder(ring_count, spoke_count)
    y = cylinder.vertices[:, 1] - 0.3
    impulse = (np.abs(y) < 1e-4).astype(np.float32)
    response = LaplacianSmoother(cylinder.vertices, cylinder.faces).smooth_values(impulse, sigma=0.03)
    assert np.sqrt((response * y**2).sum() / response.sum()) == pytest.approx(0.03, rel=0.1)


@parametrize_seed
def test_apply_skinning_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    joints = rng.normal(size=(JOINT_COUNT, 3))
    rotations = Rotation.random(JOINT_COUNT, random_state=seed).as_matrix()
    vertices = rng.normal(size=(60, 3)).astype(np.float32)
    weights = np.float32(
        [rng.dirichlet([1] * 4) @ ONE_HOT_WEIGHTS[rng.choice(JOINT_COUNT, 4)] for _ in vertices]
    )
    posed_joints = joints.copy()
    for joint, parent in enumerate(PARENTS[1:], 1):
        posed_joints[joint] = posed_joints[parent] + rotations[parent] @ (joints[joint] - joints[parent])
    expected = sum(
        weights[:, [joint]] * ((vertices - joints[joint]) @ rotations[joint].T + posed_joints[joint])
        for joint in range(JOINT_COUNT)
    )
    actual = bind_vertices(vertices, weights).apply_skinning(compute_skinning_matrices(joints, rotations))
    assert np.allclose(actual, expected, atol=1e-4)


@parametrize_seed
def test_rotation_functions_match_scipy(seed):
    source, target = np.random.default_rng(seed).normal(size=(2, 3))
    assert np.allclose(
        align_vectors(source, target), Rotation.align_vectors([target], [source])[0].as_matrix()
    )
    degrees = 40 * source[0]
    for axis in "xyz":
        expected = Rotation.from_euler(axis, degrees, degrees=True).as_matrix()
        assert np.allclose(make_rotation(axis, degrees), expected)
