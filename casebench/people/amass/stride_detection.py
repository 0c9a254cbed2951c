"""Detect strides of plain forward walking from kinematics. File names do not identify walks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from casebench.people.skeleton import (
    ANKLE,
    AVERAGE_SKELETON,
    HEAD,
    HIP,
    KNEE,
    NECK,
    PELVIS,
    SIDES,
    WRIST,
    compute_posed_joints,
)

MIN_STRIDE_SECONDS = 0.8
MAX_STRIDE_SECONDS = 1.9
MIN_SPEED = 0.5  # metres per second
MAX_SPEED = 2.2
MIN_STEP_LENGTH = 0.25  # metres between the ankles at heel strike
MAX_STRIDES_PER_CLIP = 40
UP = np.array([0, 1, 0])


class Stride(NamedTuple):
    start: int  # frame index of a heel strike
    end: int  # frame index of the same foot's next heel strike
    side: int  # 0 is left, 1 is right


def has_stride_displacement(pelvis: np.ndarray, frame_rate: float) -> bool:
    """Return True if the (frames, 3) `pelvis` trajectory ever moves horizontally as far as a stride does."""
    window = round(MIN_STRIDE_SECONDS * frame_rate)
    displacements = np.hypot(*(pelvis[window:] - pelvis[:-window])[:, ::2].T)
    return bool((displacements > 0.8 * MIN_SPEED * MIN_STRIDE_SECONDS).any())


def find_strides(rotations: np.ndarray, pelvis: np.ndarray, frame_rates: Sequence[float]) -> list[Stride]:
    """Return the walking strides in (frames, 22, 3, 3) world `rotations` and a y-up `pelvis` trajectory.

    A stride's duration and speed must be within the limits at one or more of `frame_rates`.
    """
    joints = compute_posed_joints(AVERAGE_SKELETON, rotations)  # AMASS files store no joint positions
    heading = np.unwrap(np.arctan2(-rotations[:, PELVIS, 2, 0], rotations[:, PELVIS, 0, 0]))
    ankle_offset = joints[:, ANKLE[0]] - joints[:, ANKLE[1]]
    left_lead = ankle_offset[:, 0] * np.sin(heading) + ankle_offset[:, 2] * np.cos(heading)
    strides = []
    for side, sign in SIDES:
        foot_lead = sign * left_lead
        for start, end in pairwise(_find_heel_strikes(foot_lead)):
            frames = slice(start, end + 1)
            plausible_rates = [
                rate
                for rate in frame_rates
                if MIN_STRIDE_SECONDS <= (end - start) / rate <= MAX_STRIDE_SECONDS
            ]
            if plausible_rates and _is_plain_walk(
                joints=joints[frames],
                head_up=rotations[frames, HEAD, :, 1],
                pelvis=pelvis[frames],
                heading=heading[frames],
                foot_lead=foot_lead[frames],
                frame_rates=plausible_rates,
            ):
                strides.append(Stride(start, end, side))
    return sorted(strides)[:: 1 + len(strides) // MAX_STRIDES_PER_CLIP]


def _find_heel_strikes(foot_lead: np.ndarray) -> list[int]:
    """Return the frame at which `foot_lead` peaks, for each interval in which it is positive."""
    intervals = np.flatnonzero(np.diff(foot_lead > 0, prepend=False, append=False)).reshape(-1, 2)
    peaks = (start + int(foot_lead[start:end].argmax()) for start, end in intervals.tolist())
    return [peak for peak in peaks if 0 < peak < len(foot_lead) - 1 and foot_lead[peak] > MIN_STEP_LENGTH]


def _is_plain_walk(
    *,
    joints: np.ndarray,
    head_up: np.ndarray,
    pelvis: np.ndarray,
    heading: np.ndarray,
    foot_lead: np.ndarray,
    frame_rates: Sequence[float],
) -> bool:
    """Return True if the frames of one stride pass every kinematic check."""
    quarter_frames = np.linspace(0, len(pelvis) - 1, 5).round().astype(int)
    forward = np.array([np.sin(heading.mean()), 0, np.cos(heading.mean())])
    metres_per_frame = np.diff(pelvis[quarter_frames] @ forward) / np.diff(quarter_frames)
    displacement = pelvis[-1] - pelvis[0]
    pelvis_y = pelvis[:, 1]
    trunk = joints[:, NECK] - joints[:, PELVIS]
    knee_flexion = _compute_angle(joints[:, KNEE] - joints[:, HIP], joints[:, ANKLE] - joints[:, KNEE])
    step_lengths = foot_lead[0], -foot_lead.min(), foot_lead[-1]
    checks = {
        "speed": any(MIN_SPEED < metres_per_frame.mean() * rate < MAX_SPEED for rate in frame_rates),
        "steady speed": metres_per_frame.min() > 0.5 * metres_per_frame.max(),
        "forward": _compute_angle(displacement, forward) < 20,
        "straight": abs(heading[-1] - heading[0]) < np.radians(40),
        "level": abs(displacement[1]) < 0.05 and np.ptp(pelvis_y) < 0.11,
        "upright": _compute_angle(trunk, UP).max() < 20 and _compute_angle(head_up, UP).mean() < 42,
        "symmetric steps": min(step_lengths) > 0.55 * max(step_lengths),
        # The pelvis is highest with the legs together in walking, and with the legs apart in running.
        "inverted pendulum": (pelvis_y - pelvis_y.mean()) @ np.abs(foot_lead) < 0,
        "knee flexion": knee_flexion.max(0).min() > 35 and knee_flexion.max() < 90,
        "knee extension": knee_flexion.min(0).max() < 35,
        "wrist height": joints[:, WRIST, 1].max() < 0.2,
        "arm abduction": np.abs(joints[:, WRIST] @ np.cross(UP, forward)).max() < 0.42,
    }
    return all(checks.values())


def _compute_angle(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the angle in degrees between vectors along the last axis."""
    squared_norms = (first * first).sum(-1) * (second * second).sum(-1)
    return np.degrees(np.arccos((first * second).sum(-1) / np.sqrt(squared_norms + 1e-12)))
