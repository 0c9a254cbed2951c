"""Read one AMASS motion file, of either release."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile
from scipy.spatial.transform import Rotation

from casebench.core.serialization import open_npz
from casebench.people.amass.stride_detection import Stride, find_strides, has_stride_displacement
from casebench.people.skeleton import JOINT_COUNT, make_rotation, to_world

FAMILY_BY_POSE_DIM = {72: "SMPL", 156: "SMPL-H", 165: "SMPL-X"}
MAX_UNPACKED_BYTES = 2_000_000_000
SEARCH_FRAME_RATE = 60  # clips are subsampled to about this rate for stride detection
ERROR_HINT = "Unpack it again, or remove it."
Z_UP_TO_Y_UP = make_rotation("x", -90)
# The SMPL-X release stores exactly 120 for thousands of clips that were captured at another frame rate.
PLACEHOLDER_FRAME_RATE = 120.0
CAPTURE_FRAME_RATES = (60.0, 100.0, 120.0, 150.0)


class WalkClip(NamedTuple):
    """The index entry of a file that contains walking strides."""

    family_name: str  # of the body model that `betas` were fitted with
    gender: str
    betas: list[float]
    frame_rate: float | None  # None if the file stores PLACEHOLDER_FRAME_RATE
    frame_count: int
    checksum: int
    strides: list[Stride]


def scan_clip(path: Path) -> WalkClip | None:
    """Return the forward walking in the file at `path`, or None. A stationary clip's `poses` are not read."""
    with open_npz(path, ERROR_HINT, MAX_UNPACKED_BYTES) as archive:
        is_smplx_release = "mocap_frame_rate" in archive
        frame_rate = float(archive["mocap_frame_rate" if is_smplx_release else "mocap_framerate"].item())
        if not 5 <= frame_rate <= 2000:
            raise ValueError(f"its frame rate is {frame_rate}, outside the range 5 to 2000")
        is_placeholder = is_smplx_release and frame_rate == PLACEHOLDER_FRAME_RATE
        step = max(round(frame_rate / SEARCH_FRAME_RATE), 1)
        search_rates = [rate / step for rate in (CAPTURE_FRAME_RATES if is_placeholder else [frame_rate])]

        translations = _read_finite_array(archive, "trans")
        frame_count = len(translations)
        pelvis = translations[::step] @ Z_UP_TO_Y_UP.T
        if not any(has_stride_displacement(pelvis, rate) for rate in search_rates):
            return None
        poses = _read_finite_array(archive, "poses")
        if poses.ndim != 2 or len(poses) != frame_count or poses.shape[1] not in FAMILY_BY_POSE_DIM:
            raise ValueError(f"'poses' has shape {poses.shape}; expected ({frame_count}, 72 or 156 or 165)")
        strides = find_strides(_to_y_up_world(_to_body_rotations(poses[::step])), pelvis, search_rates)
        if not strides:
            return None

        gender = archive["gender"].astype(str).item().lower()
        if gender not in ("male", "female", "neutral"):
            raise ValueError(f"'gender' is {gender!r}; expected male, female or neutral")
        betas = _read_finite_array(archive, "betas")
        if betas.ndim != 1 or not 10 <= len(betas) <= 400 or np.abs(betas).max() > 20:
            raise ValueError("'betas' must be one vector of 10 to 400 values between -20 and 20")
        return WalkClip(
            family_name=FAMILY_BY_POSE_DIM[poses.shape[1]],
            gender=gender,
            betas=betas.tolist(),
            frame_rate=None if is_placeholder else frame_rate,
            frame_count=frame_count,
            checksum=archive.zip.getinfo("poses.npy").CRC,  # type: ignore[union-attr]
            strides=[Stride(start * step, end * step, side) for start, end, side in strides],
        )


def read_rotations(path: Path, frames: np.ndarray) -> np.ndarray:
    """Return (N, 22, 3, 3) y-up world rotations from `path`, interpolated at the fractional `frames`."""
    with open_npz(path, ERROR_HINT, MAX_UNPACKED_BYTES) as archive:
        poses = archive["poses"]
        previous = _to_body_rotations(poses[np.floor(frames).astype(int)])
        following = _to_body_rotations(poses[np.ceil(frames).astype(int)])
    increments = (previous.inv() * following).as_rotvec() * np.repeat(frames % 1, JOINT_COUNT)[:, None]
    return _to_y_up_world(previous * Rotation.from_rotvec(increments))


def _read_finite_array(archive: NpzFile, key: str) -> np.ndarray:
    values = archive[key].astype(float, copy=False)
    if not np.isfinite(values).all():
        raise ValueError(f"{key!r} contains NaN or infinity")
    return values


def _to_body_rotations(poses: np.ndarray) -> Rotation:
    """Return the 22 body joints' local rotations from axis-angle `poses`, flattened over frames."""
    return Rotation.from_rotvec(poses[:, : 3 * JOINT_COUNT].reshape(-1, 3))


def _to_y_up_world(local_rotations: Rotation) -> np.ndarray:
    matrices = local_rotations.as_matrix().reshape(-1, JOINT_COUNT, 3, 3)
    matrices[:, 0] = Z_UP_TO_Y_UP @ matrices[:, 0]
    return to_world(matrices)
