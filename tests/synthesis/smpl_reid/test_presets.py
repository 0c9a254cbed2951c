"""The presets, and the effects of --variation."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.rendering import get_built_in_sources, read_directory_contents

from casebench import CasebenchError, export_mesh, render_rows, render_smpl, sample_rows
from casebench.core.colours import from_hex
from casebench.synthesis.smpl_reid.camera_network import CAMERA_COUNT
from casebench.synthesis.smpl_reid.config import PRESETS, SmplReidConfig
from casebench.synthesis.smpl_reid.config_resolution import resolve_config
from casebench.synthesis.smpl_reid.outputs import encode_label_files
from casebench.synthesis.smpl_reid.scenes import build_scenes

SMALL_CONFIG = {"train_identities": 1, "test_identities": 0, "views": 2, "poses": 2}


def build_scene(row):
    (scene,) = build_scenes([row], SmplReidConfig(width=32, height=64), get_built_in_sources())
    return scene


def test_config_file_and_flags_override_preset(tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text('preset = "pretrain"\nviews = 3\nposes = 5\n')
    expected = SmplReidConfig(**PRESETS["pretrain"] | {"views": 3, "poses": 4})
    assert resolve_config(config_path, {"poses": 4}, None).config == expected
    assert resolve_config(None, {"preset": "paper"}, None).config == SmplReidConfig()
    with pytest.raises(CasebenchError, match="'pretrian' is not a known preset"):
        resolve_config(None, {}, {"preset": "pretrian"})


def test_pretrain_dataset_is_reproduced_from_its_config_and_rows(run_cli):
    args = ("render-smpl", "--size", "32x64", "--workers", 1)
    result = run_cli(*args, "--preset", "pretrain", "--train-identities", 1, "--poses", 2, "--out", "first")
    assert result.exit_code == 0
    expected_files = read_directory_contents(Path("first"))
    assert run_cli(*args, "--config", "first/dataset.json", "--out", "second").exit_code == 0
    assert read_directory_contents(Path("second")) == expected_files
    table = pl.read_csv("first/manifest.csv")
    table[::5].write_csv("rows.csv")
    render_smpl("rows", from_manifest="rows.csv", size=(32, 64))
    for path in table["path"][::5]:
        assert Path("rows", path).read_bytes() == expected_files[path]
    assert export_mesh(Path("first", table["path"][-1])).exists()
    assert "Remove --preset" in run_cli(*args, "--config", "first/dataset.json", "--preset", "video").output


def test_each_camera_has_its_own_scene_and_many_identities():
    table = sample_rows({"preset": "pretrain", "train_identities": 200, "poses": 2})
    assert table["camera"].n_unique() == CAMERA_COUNT
    assert table.select("identity", "camera").n_unique() == 200 * SmplReidConfig(**PRESETS["pretrain"]).views
    assert table.select("camera", "wall", "ground", "resolution", "sharpening").n_unique() == CAMERA_COUNT
    assert table["sharpening"].n_unique() > CAMERA_COUNT / 2
    assert table.group_by("camera").agg(pl.col("identity").n_unique())["identity"].min() > 2


def test_look_alikes_have_closer_colours():
    def compute_nearest_distance(variation):
        table = sample_rows(SMALL_CONFIG | {"train_identities": 300, "variation": variation})[::4]
        names = ("skin_colour", "hair_colour", "top_colour", "bottom_colour")
        colours = np.hstack([[from_hex(colour) for colour in table[name]] for name in names])
        distances = np.linalg.norm(colours[:, None] - colours, axis=2)
        return np.median(np.sort(distances)[:, 1])

    assert compute_nearest_distance("look-alikes") < 0.6 * compute_nearest_distance("")


def test_cropped_camera_is_consistent_and_hides_joints_outside_image():
    row = sample_rows(SMALL_CONFIG | {"labels": "keypoints"}).row(0, named=True)
    scene = build_scene(row | {"box_zoom": 1.4, "box_stretch": 1.3, "box_y": 0.2})
    camera = scene.camera
    np.testing.assert_allclose(
        camera.intrinsics @ camera.extrinsics[:, :3] @ camera.pixel_to_ray, np.eye(3), atol=1e-9
    )
    keypoints = json.loads(dict(encode_label_files(scene, ("keypoints",)))[row["keypoints_path"]])
    is_below_image = np.array(keypoints["joints_2d"])[:, 1] > camera.height
    assert is_below_image.any()
    assert not np.array(keypoints["visible"])[is_below_image].any()
    assert any(keypoints["visible"])


@pytest.mark.parametrize(("frame_height", "expected_ratio"), [(0, 1), (2, 1.9 / 1.5)])
def test_frame_height_preserves_relative_stature(frame_height, expected_ratio):
    row = sample_rows(SMALL_CONFIG | {"frame_height": frame_height, "pitch": 5}).row(0, named=True)
    pixel_heights = []
    for stature in (1.5, 1.9):
        scene = build_scene(row | {"stature": stature})
        _, y, depth = (
            scene.camera.intrinsics @ scene.camera.extrinsics @ [[0, 0], [0, stature], [0, 0], [1, 1]]
        )
        pixel_heights.append(np.ptp(y / depth))
    assert pixel_heights[1] / pixel_heights[0] == pytest.approx(expected_ratio, rel=0.03)


def test_sensor_colour_response_follows_its_factors():
    row = sample_rows(SMALL_CONFIG).row(0, named=True)
    rows = [row, row | {"gain": 0.5, "blue_gain": 1.2}, row | {"saturation": 0}]
    original, dimmed, grey = render_rows(rows, (32, 64)).astype(float)
    np.testing.assert_allclose(dimmed, original * [0.5, 0.5, 0.6], atol=1)
    assert np.ptp(grey, axis=2).max() <= 1
