"""Tracklets: consecutive frames of a person who walks past a fixed camera.

The scene's factors are constant within a tracklet. Their distances are measured from a circle that encloses
the path, so the person never reaches the camera, the wall or an occluder.
"""

from dataclasses import replace
from math import asin, atan2, degrees
from typing import NamedTuple

import numpy as np

from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.render.backgrounds.base import Background
from casebench.render.camera import TARGET_HEIGHT, Camera, CameraParameters, compute_look_at

FRAME_RATE = 15  # frames per second
MAX_SPEED = 2.0  # metres per second
MEAN_CADENCE = 0.92  # strides per second
NOISE_SEED_STEP = 7919  # between frames
_DISTANCE_FACTORS = ("distance", "wall_distance", "occluder_distance")


def sample_cadences(rng: KeyedRng) -> Columns:
    return {"cadence": rng.normal("cadence", MEAN_CADENCE, 0.06)}


def expand_tracklets(columns: Columns, tracklet_ids: np.ndarray, frame_count: int) -> Columns:
    """Return `frame_count` rows for each row of `columns`, whose `phase` is that of the first frame."""
    frame = np.tile(np.arange(frame_count), len(tracklet_ids))
    expanded: Columns = {}
    for name, values in columns.items():
        if name == "phase":  # the first column after the labels
            expanded["tracklet"] = tracklet_ids.repeat(frame_count)
            expanded["frame"] = frame
            expanded["frame_count"] = np.full(len(frame), frame_count)
        expanded[name] = values.repeat(frame_count)
    expanded["phase"] = (expanded["phase"] + expanded["cadence"] * frame / FRAME_RATE) % 1
    if "noise_seed" in expanded:
        expanded["noise_seed"] = (expanded["noise_seed"] + NOISE_SEED_STEP * frame) % 2**31
    return expanded


class PathPosition(NamedTuple):
    """Converts between the scene's coordinates and the avatar's, in which the avatar is at the origin."""

    z: float  # metres from the path's midpoint, along the walking direction

    def aim_camera(self, parameters: CameraParameters) -> CameraParameters:
        """Return the parameters, relative to the avatar, of the scene's camera when it is turned to them."""
        extrinsics = compute_look_at(parameters.azimuth, parameters.pitch, parameters.distance)
        x, y, z = offset = -extrinsics[:, 3] @ extrinsics[:, :3] - [0, TARGET_HEIGHT, self.z]
        distance = float(np.linalg.norm(offset))
        return replace(
            parameters, azimuth=degrees(atan2(x, z)), pitch=degrees(asin(y / distance)), distance=distance
        )

    def to_scene_camera(self, camera: Camera) -> Camera:
        extrinsics = camera.extrinsics.copy()
        extrinsics[:, 3] -= self.z * extrinsics[:, 2]
        return replace(camera, extrinsics=extrinsics)

    def to_avatar_background(self, background: Background) -> Background:
        wall = background.wall.copy()
        wall[3] += self.z * wall[2]
        return background._replace(wall=wall)


def locate_frame(row: Row, stride_length: float) -> tuple[PathPosition, Row]:
    """Return the avatar's position in the frame `row`, and `row` with distances from the path's midpoint."""
    half_duration = (row["frame_count"] - 1) / 2 / FRAME_RATE
    speed = min(row["cadence"] * stride_length, MAX_SPEED)
    distances = {name: row[name] + MAX_SPEED * half_duration for name in _DISTANCE_FACTORS if name in row}
    return PathPosition(speed * (row["frame"] / FRAME_RATE - half_duration)), {**row, **distances}
