"""Avatars outside the built-in renderer: GLB export and OpenGL rendering."""

import json
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import trimesh
from helpers.rendering import build_plan_table, build_table_scenes, compute_psnr
from PIL import Image

import casebench
from casebench.core import validation
from casebench.core.colours import from_hex
from casebench.geometry.mesh import Part
from casebench.render import opengl
from casebench.render.gbuffer import render_gbuffer
from casebench.synthesis.smpl_reid.config import SmplReidConfig

requires_opengl = pytest.mark.skipif(
    not (find_spec("pyrender") and find_library("EGL")), reason="requires [gl] and EGL"
)
RENDER_ARGS = ("render-smpl", "--out", "dataset", "--identities", 2, "--views", 2, "--poses", 3)


@pytest.mark.parametrize("is_licensed", [False, True])
def test_export_mesh_projects_onto_rendered_image(asset_directory, run_cli, is_licensed):
    asset_args = ()
    if is_licensed:
        asset_args = ("--smpl", asset_directory / "bodies", "--amass", asset_directory / "amass")
    run_cli(*RENDER_ARGS, "--labels", "parts,keypoints", *asset_args)
    row = casebench.load_dataset("dataset").images.row(4, named=True)
    image_path = Path("dataset", row["path"])
    if is_licensed:
        assert "--smpl" in run_cli("export-mesh", image_path).stderr
    assert run_cli("export-mesh", image_path, *asset_args).exit_code == 0
    meshes = trimesh.load(f"{image_path.stem}.glb").geometry

    camera = json.loads(Path("dataset", row["keypoints_path"]).read_text())
    part_labels = np.asarray(Image.open(Path("dataset", row["parts_path"])))
    for part in (Part.HAIR, Part.UPPER, Part.SHOES):
        vertices = meshes[part.name.lower()].vertices
        x, y, z = camera["intrinsics"] @ (camera["extrinsics"] @ np.c_[vertices, np.ones(len(vertices))].T)
        pixels = np.argwhere(part_labels == part)
        assert np.linalg.norm(pixels[::7, None] - np.c_[y / z, x / z], axis=2).min(1).max() < 5
    skin_colours = meshes["skin"].visual.to_color().vertex_colors[:, :3]
    assert np.median(skin_colours, 0) == pytest.approx(255 * from_hex(row["skin_colour"]), abs=12)
    assert "exists" in run_cli("export-mesh", image_path, *asset_args).stderr


def test_export_mesh_rejects_image_outside_manifest(run_cli):
    run_cli(*RENDER_ARGS)
    assert "not in a rendered" in run_cli("export-mesh", "image.jpg").stderr
    assert "does not list query/missing.jpg" in run_cli("export-mesh", "dataset/query/missing.jpg").stderr


@requires_opengl
def test_opengl_renderer_matches_cpu_renderer():
    for scene in build_table_scenes(build_plan_table(seed=3)[::401], SmplReidConfig()):
        mesh = scene.posed_avatar.posed_mesh.mesh
        cpu_mask = render_gbuffer(mesh, scene.camera).face_indices >= 0
        opengl_mask = opengl.OpenGLRenderer(mesh, scene.light).render_foreground(scene.camera)[..., 3] > 127
        assert (cpu_mask & opengl_mask).sum() / (cpu_mask | opengl_mask).sum() > 0.98
        assert (
            compute_psnr(
                scene.render_image()[cpu_mask][:, :3], scene.render_image("pyrender")[cpu_mask][:, :3]
            )
            > 24
        )


@requires_opengl
def test_render_smpl_rejects_resuming_with_other_renderer(run_cli):
    assert run_cli(*RENDER_ARGS, "--renderer", "pyrender", "--workers", 2).exit_code == 0
    assert "renderer is 'pyrender', not 'cpu'" in run_cli(*RENDER_ARGS).stderr


@pytest.mark.parametrize(
    ("missing_dependency", "install_command"),
    [("pyrender", 'pip install ".[gl]"'), ("EGL", "apt-get install libegl1")],
)
def test_render_smpl_reports_install_command_for_missing_dependency(
    run_cli, monkeypatch, missing_dependency, install_command
):
    monkeypatch.setattr(opengl, "_get_context", opengl._get_context.__wrapped__)
    monkeypatch.setattr(validation, "find_spec", lambda name: None if name == missing_dependency else name)
    monkeypatch.setattr(opengl, "find_library", lambda name: None)
    result = run_cli(*RENDER_ARGS, "--renderer", "pyrender")
    assert result.exit_code == 1
    assert install_command in result.stderr
    assert not Path("dataset").exists()
