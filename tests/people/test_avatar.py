"""Clothed avatars across the range of body shapes, checked on their meshes and labels."""

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import polars as pl
import pytest
from helpers.rendering import build_plan_table, build_table_scenes, get_built_in_sources

from casebench.core.colours import from_hex
from casebench.geometry.mesh import Part
from casebench.people.appearance import SKIN_TONES
from casebench.people.body import compute_volume
from casebench.people.limb_labels import LIMB_NAMES
from casebench.people.skeleton import ANKLE, HIP, NECK, PELVIS
from casebench.render.gbuffer import render_gbuffer
from casebench.synthesis.smpl_reid.config import SmplReidConfig

CONFIG_OPTIONS = {"train_identities": 0, "test_identities": 400, "seed": 11}


@pytest.fixture(scope="module")
def manifest():
    return build_plan_table(**CONFIG_OPTIONS)


@pytest.fixture(scope="module")
def sample_scenes(manifest):
    """Scenes of the identities with extreme BMI or stature, and of six others, in six outfits each."""
    identity_rows = manifest.unique("identity", maintain_order=True)
    extremes = [
        identity_rows.sort(column, descending=descending)["identity"][:2]
        for column in ("bmi", "stature")
        for descending in (False, True)
    ]
    rows = manifest.filter(pl.col("identity").is_in([*pl.concat(extremes), *range(1, 7)]))
    return list(
        build_table_scenes(
            rows.filter((pl.col("pose") + pl.col("camera")) % 3 == 0), SmplReidConfig(**CONFIG_OPTIONS)
        )
    )


def find_limb_labels(suffix):
    return [label for label, name in enumerate(LIMB_NAMES) if name.endswith(suffix)]


def to_lab(colours):
    return cv2.cvtColor(np.float32(colours)[None], cv2.COLOR_RGB2Lab)[0]


def test_sample_scenes_include_every_garment(sample_scenes):
    assert {scene.row["top"] for scene in sample_scenes} == {"tee", "long sleeve", "jacket", "coat", "dress"}
    assert {scene.row["bottom"] for scene in sample_scenes} == {"trousers", "shorts", "skirt"}


def test_body_matches_stature_and_bmi_of_its_row(manifest):
    identity_rows = manifest.unique("identity", maintain_order=True)
    assert 24 < identity_rows["bmi"].median() < 26
    for row in identity_rows[:40].to_dicts():
        body = get_built_in_sources().bodies.build_body(row)
        mass = 1000 * compute_volume(body.vertices, body.faces)
        assert body.vertices[:, 1].max() == pytest.approx(row["stature"], abs=1e-3)
        assert mass / row["stature"] ** 2 == pytest.approx(row["bmi"], abs=1)


def test_avatar_shows_no_skin_in_covered_regions(sample_scenes):
    for scene in sample_scenes:
        mesh = scene.posed_avatar.posed_mesh.mesh
        limb_labels = scene.posed_avatar.avatar.limb_labels
        rest_mesh, joints = scene.posed_avatar.avatar.rest_pose
        face_y = rest_mesh.vertices[mesh.faces, 1].mean(1)
        hem_y = joints[HIP[0], 1] + scene.row["leg"] * (joints[ANKLE[0], 1] - joints[HIP[0], 1])
        is_covered = np.isin(limb_labels, find_limb_labels("torso")) & (face_y < joints[NECK, 1] - 0.14)
        if scene.row["camera"] not in (3, 4, 5):  # the rear cameras see under a raised hem
            is_leg = np.isin(limb_labels, find_limb_labels(("thigh", "shin")))
            is_covered |= is_leg & (face_y > hem_y + 0.03)
        visible_skin = render_gbuffer(mesh, scene.camera).gather_face_values(
            (mesh.parts == Part.SKIN) & is_covered
        )
        assert visible_skin.sum() <= 2, scene.row["path"]


def test_avatar_covers_eroded_silhouette_of_unclothed_body(sample_scenes):
    for scene in sample_scenes[::3]:
        body = scene.posed_avatar.body
        homogeneous = np.c_[body.vertices, np.ones(len(body.vertices))]
        matrices = scene.posed_avatar.pose.matrices
        vertices = np.einsum("vj,jab,vb->va", body.weights, matrices, homogeneous, optimize=True)
        vertices[:, 1] += scene.posed_avatar.posed_mesh.joints[PELVIS, 1] - body.joints[PELVIS, 1]
        body_mesh = replace(
            scene.posed_avatar.avatar.rest_pose.mesh,
            vertices=np.ascontiguousarray(vertices, np.float32),
            faces=body.faces,
            double_sided=np.zeros(len(body.faces), bool),
        )
        silhouette = render_gbuffer(body_mesh, scene.camera).face_indices >= 0
        interior = cv2.erode(silhouette.astype(np.uint8), np.ones((5, 5))) > 0
        is_hole = render_gbuffer(scene.posed_avatar.posed_mesh.mesh, scene.camera).face_indices[interior] < 0
        assert interior.sum() > 3000
        assert is_hole.sum() <= 2, scene.row["path"]


def test_feet_touch_ground_in_stance_and_clear_it_in_swing(sample_scenes):
    for scene in sample_scenes:
        mesh = scene.posed_avatar.posed_mesh.mesh
        for side, label in enumerate(find_limb_labels("foot")):
            min_y = mesh.vertices[mesh.faces[scene.posed_avatar.avatar.limb_labels == label], 1].min()
            phase_index = (scene.row["pose"] + 5 * side) % 10
            assert 0 <= min_y < (0.018 if phase_index <= 6 else 0.2), scene.row["path"]
            if phase_index == 7:
                assert min_y > 0.02


def test_pelvis_oscillates_by_two_to_six_centimetres(manifest):
    for identity in (1, 2, 3):
        rows = manifest.filter(identity=identity, camera=1)
        heights = [
            scene.posed_avatar.posed_mesh.joints[PELVIS, 1]
            for scene in build_table_scenes(rows, SmplReidConfig(**CONFIG_OPTIONS))
        ]
        assert 0.02 < np.ptp(heights) < 0.06


def test_garment_colours_differ_from_every_skin_tone(manifest):
    skin_colours = to_lab(
        [start + t * (end - start) for start, end in pairwise(SKIN_TONES) for t in np.linspace(0, 1, 9)]
    )
    columns = ("top_colour", "top_accent", "bottom_colour", "shirt_colour")
    hex_colours = {colour for column in columns for colour in manifest[column]}
    garment_colours = to_lab([from_hex(colour) for colour in hex_colours])
    assert np.linalg.norm(garment_colours[:, None] - skin_colours, axis=2).min() > 14
