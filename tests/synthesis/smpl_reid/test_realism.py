"""`--realism`: each effect is visible, changes no other factor, and keeps the labels exact."""

import json
from pathlib import Path

import cv2
import numpy as np
import polars as pl
import pytest
from helpers.rendering import (
    build_plan_table,
    build_table_scenes,
    get_built_in_sources,
    read_directory_contents,
)

import casebench
from casebench.geometry.mesh import Part
from casebench.people.skeleton import HEAD, WRIST
from casebench.render.sensor import Sensor
from casebench.synthesis.smpl_reid.config import REALISM, SmplReidConfig
from casebench.synthesis.smpl_reid.outputs import encode_label_files
from casebench.synthesis.smpl_reid.plan import SmplPlan

SMALL_CONFIG = {"train_identities": 0, "test_identities": 12, "poses": 2, "width": 64, "height": 128}
LABELS = ("parts", "depth", "keypoints")
MAP_KINDS = ("parts", "limbs", "depth")


def build_labelled_scenes(*effects):
    config_fields = SMALL_CONFIG | {"labels": LABELS, "realism": effects}
    return list(build_table_scenes(build_plan_table(**config_fields), SmplReidConfig(**config_fields)))


def decode_labels(scene):
    files = dict(encode_label_files(scene, LABELS))
    label_maps = {
        kind: cv2.imdecode(np.frombuffer(files[scene.row[f"{kind}_path"]], np.uint8), cv2.IMREAD_UNCHANGED)
        for kind in MAP_KINDS
    }
    return label_maps | json.loads(files[scene.row["keypoints_path"]])


def test_each_effect_gives_custom_edition_and_distinct_fingerprint():
    default_metadata = SmplPlan(SmplReidConfig(), get_built_in_sources()).metadata
    effect_metadata = [
        SmplPlan(SmplReidConfig(realism=(effect,)), get_built_in_sources()).metadata for effect in REALISM
    ]
    assert (
        len({metadata.fingerprint for metadata in [default_metadata, *effect_metadata]}) == len(REALISM) + 1
    )
    assert all(metadata.edition.endswith("-custom") for metadata in effect_metadata)
    assert "realism" not in default_metadata.recipe  # datasets that predate the option must still resume


def test_each_effect_adds_columns_and_changes_no_other():
    base_table = build_plan_table(**SMALL_CONFIG).drop("path")
    all_effects_table = build_plan_table(**SMALL_CONFIG, realism=("all",))
    for effect in REALISM:
        table = build_plan_table(**SMALL_CONFIG, realism=(effect,)).drop("path")
        assert table.width > base_table.width
        assert table.select(base_table.columns).equals(base_table)
        assert all_effects_table.select(table.columns).equals(table)


def test_bags_and_hats_follow_outfit_and_are_independent_of_identity():
    table = build_plan_table(realism=("bags", "hats"), train_identities=0, test_identities=1000, poses=2)
    for column in ("bag", "hat", "bag_colour", "hat_colour"):
        codes = table[column].rank("dense").to_numpy().reshape(1000, 6, 2)  # identity, view, pose
        assert (codes[..., 0] == codes[..., 1]).all()
        same_identity_rate = np.mean(codes[:, 1:, 0] == codes[:, :-1, 0])
        different_identity_rate = np.mean(codes[1:, :, 0] == codes[:-1, :, 0])
        assert abs(same_identity_rate - different_identity_rate) < 0.03


def test_occluded_pixels_are_labelled_as_background():
    occluder_types = set()
    hidden_joint_count = 0
    for scene, occluded_scene in zip(
        build_labelled_scenes(), build_labelled_scenes("occluders"), strict=True
    ):
        if occluded_scene.row["occluder"] == "none":
            continue
        labels = decode_labels(scene)
        occluded_labels = decode_labels(occluded_scene)
        alpha = occluded_scene.occluder_layer.pixels[..., 3]
        assert np.array_equal(
            scene.render_image()[alpha == 0][:, :3], occluded_scene.render_image()[alpha == 0][:, :3]
        )
        for kind in MAP_KINDS:
            assert not occluded_labels[kind][alpha == 255].any()
            assert np.array_equal(labels[kind][alpha == 0], occluded_labels[kind][alpha == 0])
        x, y = np.round(occluded_labels["joints_2d"]).astype(int).T
        assert not np.any(occluded_labels["visible"] & (alpha[y, x] == 255))
        hidden_joint_count += sum(labels["visible"]) - sum(occluded_labels["visible"])
        if (labels["parts"] != occluded_labels["parts"]).any():
            occluder_types.add(occluded_scene.row["occluder"])
    assert len(occluder_types) >= 5
    assert hidden_joint_count > 10


def test_bags_and_hats_are_labelled_and_attached_to_body():
    accessory_types = set()
    for scene in build_labelled_scenes("bags", "hats"):
        row = scene.row
        labels = decode_labels(scene)
        mesh, joints = scene.posed_avatar.posed_mesh
        bag_vertices = mesh.vertices[mesh.faces[mesh.parts == Part.BAG]].reshape(-1, 3)
        hat_vertices = mesh.vertices[mesh.faces[mesh.parts == Part.HAT]].reshape(-1, 3)
        assert (len(bag_vertices) > 0) == (row["bag"] != "none")
        assert (len(hat_vertices) > 0) == (row["hat"] != "none")
        assert (labels["parts"] == Part.HAT).any() == (row["hat"] != "none")
        assert (labels["limbs"][labels["parts"] == Part.HAT] == 1).all()
        assert not labels["limbs"][labels["parts"] == Part.BAG].any()
        assert np.array_equal(labels["depth"] > 0, labels["parts"] > 0)
        if len(hat_vertices):
            assert hat_vertices[:, 1].max() == mesh.vertices[:, 1].max() or row["hair_style"] == "bun"
            assert np.linalg.norm(hat_vertices - joints[HEAD], axis=1).max() < 0.3
        if row["bag"] == "handbag":
            assert np.linalg.norm(bag_vertices[:, None] - joints[list(WRIST)], axis=2).min() < 0.13
        accessory_types |= {row["bag"], row["hat"]}
    assert len(accessory_types) == 7


@pytest.mark.parametrize(("width", "height"), [(16, 32), (65, 127), (256, 512)])
def test_sensor_effects_have_configured_strength(width, height):
    flat_image = np.full((height, width, 4), 128, np.uint8)
    edge_image = np.zeros((height, width, 4), np.uint8)
    edge_image[:, width // 2 :] = 200
    assert Sensor().apply_effects(edge_image) is edge_image
    noisy_images = [
        Sensor(noise=6, noise_seed=seed).apply_effects(flat_image)[..., :3] for seed in (0, 65535)
    ]
    assert noisy_images[0].std() == pytest.approx(6, rel=0.1)
    assert not np.array_equal(*noisy_images)
    for sensor in (Sensor(defocus=0.03), Sensor(defocus=0.001, motion_blur=0.03), Sensor(resolution=0.4)):
        gradient = np.diff(sensor.apply_effects(edge_image)[5, :, 0].astype(int))
        assert gradient.max() < 150
        assert gradient.argmax() + 1 == pytest.approx(width // 2, abs=2 + width / 50)


def test_dataset_with_realism_resumes_and_exports_meshes(run_cli):
    directory = Path("dataset")
    args = ["render-smpl", "--out", directory, "--identities", "4", "--poses", "2", "--size", "32x64"]
    assert run_cli(*args, "--realism", "All").exit_code == 0
    expected_files = read_directory_contents(directory)
    table = pl.read_csv(directory / "manifest.csv")
    for path in table["path"][::3]:
        (directory / path).unlink()
    casebench.render_smpl(
        directory, identities=4, poses=2, size=(32, 64), realism=reversed(REALISM), workers=2
    )
    assert read_directory_contents(directory) == expected_files
    image_with_bag = directory / table.filter(pl.col("bag") != "none")["path"][0]
    assert b'"bag"' in casebench.export_mesh(image_with_bag).read_bytes()
    assert "realism is ['blur'" in run_cli(*args).output
    assert "'fog' is not a known value of realism" in run_cli(*args, "--realism", "blur,fog").output
