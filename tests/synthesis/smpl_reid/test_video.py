"""Datasets of tracklets."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.rendering import get_built_in_sources
from PIL import Image

from casebench import embed, evaluate, export_mesh, load_dataset, render_smpl, sample_rows
from casebench.people.skeleton import ANKLE
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.factor_table import FACTORS_BY_GROUP
from casebench.synthesis.smpl_reid.scenes import build_scenes
from casebench.synthesis.smpl_reid.tracklets import locate_frame

CONFIG = {"preset": "video", "views": 2, "frames": 3, "size": "32x64"}


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    overrides = CONFIG | {"train_identities": 0, "test_identities": 2}
    return render_smpl(tmp_path_factory.mktemp("video"), overrides=overrides).folder


def test_only_phase_and_noise_vary_within_tracklet_and_gait_survives_clothes_change():
    table = sample_rows({"preset": "video", "identities": 6, "realism": "all"})
    unique_counts = table.group_by("tracklet").n_unique().max()
    varying_names = {name for name in table.columns if unique_counts[name].item() > 1}
    assert {name for name in varying_names if "path" not in name} == {
        "tracklet",
        "frame",
        "phase",
        "noise_seed",
    }
    assert table["tracklet"].n_unique() == 6 * 4 * 2
    assert table["path"].is_unique().all()
    gait_names = [name for name in FACTORS_BY_GROUP["gait"] if name in table]
    assert table.select(gait_names).n_unique() == table["cadence"].n_unique() == 6
    assert table.select("identity", "cut_seed").n_unique() == 6 * 4


@pytest.mark.parametrize("seed", range(2))
def test_camera_and_wall_are_fixed_and_stance_foot_barely_slides(seed):
    table = sample_rows(CONFIG | {"identities": 2, "frames": 24, "seed": seed})
    rows = table.filter(tracklet=seed).to_dicts()
    scenes = build_scenes(rows, SmplReidConfig(width=32, height=64), get_built_in_sources())
    camera_positions, wall_offsets, stance_z = [], [], []
    for scene in sorted(scenes, key=lambda scene: scene.row["frame"]):
        z = locate_frame(scene.row, scene.posed_avatar.stride_length)[0].z
        camera_positions.append(scene.camera.position + np.array([0, 0, z]))
        wall_offsets.append(scene.background.wall @ [0, 0, -z, 1])
        is_in_stance = 0.1 < scene.row["phase"] < 0.45
        stance_z.append(scene.posed_avatar.posed_mesh.joints[ANKLE[0], 2] + z if is_in_stance else np.nan)
    assert np.ptp(camera_positions, axis=0).max() < 1e-6
    assert np.ptp(wall_offsets) < 1e-4
    assert z > 0.5
    slips = np.abs(np.diff(stance_z))  # metres per frame; the body moves about 0.08
    assert np.nanmean(slips) < 0.02
    assert np.nanmax(slips) < 0.035


def test_video_dataset_has_silhouettes_animation_and_tracklet_scores(video_directory, tmp_path):
    table = pl.read_csv(video_directory / "manifest.csv")
    silhouette = np.array(Image.open(video_directory / table["silhouettes_path"][0]))
    assert set(np.unique(silhouette)) == {0, 255}
    assert 0.15 < (silhouette > 0).mean() < 0.6
    with Image.open(video_directory / "preview.gif") as animation:
        assert animation.n_frames == CONFIG["frames"]
    assert "(preview.gif)" in (video_directory / "README.md").read_text()
    assert len(load_dataset(video_directory).query_items) == 2 * 2
    assert 0 < evaluate(embed("histogram", video_directory, tmp_path / "a.npz"), video_directory)[0].mAP <= 1
    assert export_mesh(video_directory / table["path"][-1], tmp_path / "a.glb").exists()


def test_single_frames_render_again_from_their_rows(video_directory, tmp_path):
    table = pl.read_csv(video_directory / "manifest.csv")[1::7]
    table.write_csv(tmp_path / "rows.csv")
    render_smpl(tmp_path / "out", from_manifest=tmp_path / "rows.csv", size=(32, 64))
    actual_paths = pl.read_csv(tmp_path / "out/manifest.csv")["path"]
    for actual_path, expected_path in zip(actual_paths, table["path"], strict=True):
        assert (tmp_path / "out" / actual_path).read_bytes() == (video_directory / expected_path).read_bytes()


@pytest.mark.parametrize(
    ("edit_table", "expected_message"),
    [
        (lambda table: table.drop("cadence"), "lacks 'cadence'"),
        (lambda table: table.with_columns(frame_count=2), "frame is 2, but must be less than frame_count"),
        (lambda table: table.with_columns(frame=0), "already has a frame 0"),
        (lambda table: table.with_columns(camera=pl.col("frame") + 1), "tracklet 0 differ"),
    ],
)
def test_invalid_frames_are_reported_and_write_nothing(
    run_cli, video_directory, edit_table, expected_message
):
    edit_table(pl.read_csv(video_directory / "manifest.csv")).write_csv("rows.csv")
    assert expected_message in run_cli("render-smpl", "--from-manifest", "rows.csv", "--out", "out").output
    assert not Path("out").exists()


def test_cadence_requires_several_frames(run_cli):
    assert "Set --frames too" in run_cli("render-smpl", "--set", "cadence=1").output
