"""The label files, read without casebench's own code."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_erosion

import casebench
from casebench.people.limb_labels import LIMB_NAMES

SKIN, HAIR, UPPER, LOWER, SHOES = range(1, 6)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Manifest rows, each with its decoded image and labels."""
    directory = tmp_path_factory.mktemp("labelled")
    casebench.render_smpl(directory, identities=6, poses=4, seed=5, labels="keypoints, Depth,parts")
    rows = casebench.load_dataset(directory).images.to_dicts()
    for row in rows:
        for kind in ("parts", "limbs", "depth"):
            row[kind] = np.asarray(Image.open(directory / row[f"{kind}_path"]))
        keypoints = json.loads((directory / row["keypoints_path"]).read_text())
        row |= {key: np.array(value) for key, value in keypoints.items()}
        row["image"] = np.asarray(Image.open(directory / row["path"]))
    return rows


def get_label_at_joint(sample, joint, kind):
    x, y = sample["joints_2d"][list(sample["names"]).index(joint)].round().astype(int)
    return sample[kind][y, x]


def is_joint_visible(sample, joint):
    return sample["visible"][list(sample["names"]).index(joint)]


def test_label_maps_share_one_foreground_that_fills_the_image(samples):
    for sample in samples:
        foreground = sample["parts"] > 0
        assert np.array_equal(foreground, sample["depth"] > 0)
        assert np.array_equal(foreground, sample["limbs"] > 0)
        assert not foreground[[0, -1]].any()
        assert not foreground[:, [0, -1]].any()
        assert max(foreground.any(1).mean(), foreground.any(0).mean()) > 0.84
        assert np.abs(sample["depth"][foreground] / 1000 - sample["distance"]).max() < 0.9


def test_part_map_aligns_with_image(samples):
    denim_samples = [sample for sample in samples if sample["bottom_pattern"] == "denim"]
    for sample in denim_samples:
        red, _, blue = sample["image"][sample["parts"] == LOWER].T.astype(int)
        assert np.mean(blue > red) > 0.9
        red, _, blue = sample["image"][binary_erosion(sample["parts"] == SKIN)].T.astype(int)
        assert np.mean(blue < red) > 0.9


def test_camera_matrices_project_3d_joints_to_2d_joints(samples):
    for sample in samples:
        x, y, z = sample["intrinsics"] @ sample["extrinsics"] @ np.c_[sample["joints_3d"], np.ones(22)].T
        assert np.allclose(np.c_[x / z, y / z], sample["joints_2d"], atol=0.01)


@pytest.mark.parametrize(
    ("joint", "expected_parts", "expected_limbs"),
    [
        ("head", {SKIN, HAIR, UPPER}, {"head"}),
        ("spine2", {UPPER}, {"torso"}),
        ("left_shoulder", {UPPER, HAIR}, {"left_upper_arm", "torso"}),
        ("left_elbow", {UPPER, SKIN}, {"left_upper_arm", "left_forearm"}),
        ("right_wrist", {UPPER, SKIN}, {"right_forearm", "right_hand"}),
        ("right_knee", {LOWER, SKIN, UPPER}, {"right_thigh", "right_shin"}),
        ("left_foot", {SHOES}, {"left_foot"}),
    ],
)
def test_keypoints_lie_on_expected_body_parts(samples, joint, expected_parts, expected_limbs):
    parts = np.array([get_label_at_joint(sample, joint, "parts") for sample in samples])
    limbs = [LIMB_NAMES[get_label_at_joint(sample, joint, "limbs")] for sample in samples]
    is_visible = np.array([is_joint_visible(sample, joint) for sample in samples])
    assert np.mean(parts > 0) > 0.97
    assert np.mean([limb in expected_limbs for limb in limbs]) > 0.55
    assert np.mean([part in expected_parts for part in parts[is_visible]]) > 0.97


def test_joint_sides_and_visibility_follow_camera_position(samples):
    front_views = [sample for sample in samples if sample["camera"] == 1]
    assert all(sample["joints_2d"][16, 0] > sample["joints_2d"][17, 0] for sample in front_views)
    assert np.mean([sample["visible"].mean() for sample in front_views]) > 0.85
    left_views = [sample for sample in samples if sample["camera"] in (2, 3)]
    assert np.mean([is_joint_visible(sample, "left_elbow") for sample in left_views]) > 0.97
    assert np.mean([is_joint_visible(sample, "right_elbow") for sample in left_views]) < 0.35
