"""The images and label files of SMPL-reID's rows. Worker processes import this module."""

import json
from collections.abc import Iterator
from itertools import batched
from typing import TYPE_CHECKING

import cv2
import numpy as np

from casebench.core.sampling import Row
from casebench.datasets.images import encode_jpeg, encode_png, limit_opencv_threads
from casebench.people.limb_labels import LIMBS_AT_JOINT
from casebench.people.skeleton import HIP, JOINT_NAMES, PELVIS, SPINE, to_local
from casebench.render.gbuffer import render_gbuffer
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.scenes import STAGE_BATCH_SIZE, PosedAvatar, Scene, build_scenes
from casebench.synthesis.smpl_reid.sources import Sources

if TYPE_CHECKING:  # workers do not need Polars
    import polars as pl


# For each label, the suffix of each file type that it produces.
LABEL_FILES = {
    "parts": {"parts": "png", "limbs": "png"},
    "depth": {"depth": "png"},
    "keypoints": {"keypoints": "json"},
    "silhouettes": {"silhouettes": "png"},
    "parameters": {"parameters": "json"},
}
# How far a visible joint may be behind the rendered surface, in metres.
MAX_JOINT_DEPTH = np.full(len(JOINT_NAMES), 0.2)
MAX_JOINT_DEPTH[[PELVIS, *SPINE, *HIP]] = 0.35


def encode_label_files(scene: Scene, labels: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and the content of each file of `labels`."""
    if not labels:
        return
    row = scene.row
    mesh = scene.posed_avatar.posed_mesh.mesh
    gbuffer = render_gbuffer(mesh, scene.camera)
    if scene.occluder_layer:
        gbuffer.face_indices[scene.occluder_layer.mask] = -1
        gbuffer.depth[scene.occluder_layer.mask] = 0
    limb_map = gbuffer.gather_face_values(scene.posed_avatar.avatar.limb_labels)
    if "parts" in labels:
        yield row["parts_path"], encode_png(gbuffer.gather_face_values(mesh.parts))
        yield row["limbs_path"], encode_png(limb_map)
    if "silhouettes" in labels:
        yield row["silhouettes_path"], encode_png((gbuffer.face_indices >= 0) * np.uint8(255))
    if "depth" in labels:
        yield row["depth_path"], encode_png((gbuffer.depth * 1000 + 0.5).astype(np.uint16))
    if "keypoints" in labels:
        yield row["keypoints_path"], _encode_keypoints(scene, limb_map, gbuffer.depth)
    yield row["parameters_path"], _encode_parameters(scene.posed_avatar)


def _encode_parameters(posed_avatar: PosedAvatar) -> bytes:
    """Use smplx's parameter names, so that its forward pass aligns the unclothed body with the avatar."""
    local_rotations = to_local(posed_avatar.pose.matrices[..., :3].astype(float))
    axis_angles = np.array([cv2.Rodrigues(matrix)[0].ravel() for matrix in local_rotations]).round(7)
    translation = posed_avatar.posed_mesh.joints[PELVIS] - posed_avatar.body.origin
    pose_parameters = {
        "global_orient": axis_angles[0].tolist(),
        "body_pose": axis_angles[1:].ravel().tolist(),
        "transl": translation.astype(float).round(7).tolist(),
    }
    return json.dumps(posed_avatar.body.parameters | pose_parameters).encode()


def _encode_keypoints(scene: Scene, limb_map: np.ndarray, depth_map: np.ndarray) -> bytes:
    camera = scene.camera
    world_joints = scene.posed_avatar.posed_mesh.joints.astype(float)
    camera_joints = world_joints @ camera.extrinsics[:, :3].T + camera.extrinsics[:, 3]
    image_joints = (camera_joints @ camera.intrinsics.T)[:, :2] / camera_joints[:, 2:]
    pixels = image_joints.round().astype(int)
    x, y = pixels.clip(0, [camera.width - 1, camera.height - 1]).T
    is_in_image = (pixels == np.stack([x, y], 1)).all(1)
    is_on_adjacent_limb = (limb_map[y, x][:, None] == LIMBS_AT_JOINT).any(1)
    is_near_surface = camera_joints[:, 2] - depth_map[y, x] < MAX_JOINT_DEPTH
    keypoints = {
        "names": JOINT_NAMES,
        "joints_2d": image_joints.round(3).tolist(),
        "joints_3d": world_joints.round(5).tolist(),
        "visible": (is_in_image & is_on_adjacent_limb & is_near_surface).tolist(),
        "intrinsics": camera.intrinsics.round(5).tolist(),
        "extrinsics": camera.extrinsics.round(8).tolist(),
    }
    return json.dumps(keypoints).encode()


@limit_opencv_threads()
def render_files(config: SmplReidConfig, sources: Sources, rows: list[Row]) -> dict[str, bytes]:
    """Return the encoded images and labels of `rows`, which share one identity, by relative path."""
    files: dict[str, bytes] = {}
    for scenes in batched(build_scenes(rows, config, sources), STAGE_BATCH_SIZE, strict=False):
        images = [scene.render_sensor_input(config.renderer) for scene in scenes]
        for scene, image in zip(scenes, images, strict=True):
            files[scene.row["path"]] = encode_jpeg(scene.sensor.apply_effects(image))
        for scene in scenes:
            files.update(encode_label_files(scene, config.labels))
    return files


def add_path_columns(table: pl.DataFrame, stem: pl.Expr, labels: tuple[str, ...]) -> pl.DataFrame:
    """Return `table` with `path` as its first column and a `TYPE_path` column for each label file."""
    label_paths = {
        f"{file_type}_path": f"labels/{file_type}/" + stem + f".{suffix}"
        for label in labels
        for file_type, suffix in LABEL_FILES[label].items()
    }
    return table.select((stem + ".jpg").alias("path"), *table.columns, **label_paths)
