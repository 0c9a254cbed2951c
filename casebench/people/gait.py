"""The built-in walk cycle: Winter's mean joint angles, varied per identity, with foot-ground contact."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from casebench.core.sampling import Columns, KeyedRng, Row, from_row
from casebench.geometry.noise import smoothstep
from casebench.people.body import Body, IdentityBatch
from casebench.people.rest_poses import compute_standing_rotations
from casebench.people.skeleton import (
    ANKLE,
    CHEST,
    COLLAR,
    ELBOW,
    HEAD,
    HIP,
    JOINT_COUNT,
    KNEE,
    NECK,
    PELVIS,
    SHOULDER,
    SIDES,
    SPINE,
    TOE,
    WRIST,
    compute_skinning_matrices,
    make_rotation,
)

# Flexion at 0, 10, ... 90% of a stride, which starts at heel strike.
FLEXION_DEGREES = np.array(
    [
        [19.3, 16.4, 8.5, -0.1, -6.4, -10.6, -7.0, 9.2, 19.5, 21.5],  # hip
        [4.0, 19.8, 18.9, 11.1, 7.7, 13.9, 38.7, 64.1, 53.3, 17.3],  # knee
        [0, -2.4, 5.1, 7.1, 9.2, 7.2, -13.1, -15.3, -1.6, -0.5],  # ankle
    ]
)
_FLEXION_HARMONICS = np.fft.rfft(FLEXION_DEGREES) / 10 * [1, 2, 2, 2, 2, 1]
MID_STANCE_PHASE = 0.3
TOE_OFF_PHASE = 0.6
SWING_CLEARANCE = 0.015  # metres
STILL_HIP_HEIGHT = 0.992  # leg lengths above the ankle, at mid-stance
# At STILL_HIP_HEIGHT the stance knee locks, and the foot jumps by 5 cm, which is visible only in motion.
VIDEO_HIP_HEIGHT = 0.98


class MotionSource(Protocol):
    """Samples walks and computes their joint rotations."""

    source: str  # description for the data card; part of the fingerprint

    def sample_parameters(self, rng: KeyedRng, identities: IdentityBatch) -> Columns:
        """Return the motion columns for `identities`."""

    def check_row(self, row: Row) -> None:
        """Raise ValueError if `row` names a stride that this source lacks."""

    def compute_rotations(self, row: Row, body: Body, phases: np.ndarray) -> np.ndarray:
        """Return (N, 22, 3, 3) world rotations at `phases`, fractions of a stride, walking towards +z."""


@dataclass(frozen=True)
class Gait:
    """The field names are manifest columns."""

    stride: float  # scale factor on the mean stride length
    arm_swing: float  # scale factor on the mean amplitude
    elbow_bend: float  # degrees
    lean: float  # degrees forward
    sway: float  # scale factor on the mean pelvis roll and yaw
    toe_out: float  # degrees
    step_width: float  # fraction of the hip width


class ProceduralMotionSource:
    source = "built in: a walk cycle from Winter's gait tables with a personal gait, not AMASS"

    def sample_parameters(self, rng: KeyedRng, identities: IdentityBatch) -> Columns:
        return {
            "stride": rng.normal("stride", 1, 0.07),
            "arm_swing": rng.normal("arm_swing", 1, 0.2),
            "elbow_bend": rng.normal("elbow_bend", 21, 4),
            "lean": rng.normal("lean", 3, 1.7),
            "sway": rng.normal("sway", 1, 0.2),
            "toe_out": rng.normal("toe_out", 6, 2.5),
            "step_width": rng.normal("step_width", 0.42, 0.04),
        }

    def check_row(self, row: Row) -> None:
        """Accept every row: no factor of this source names a file."""

    def compute_rotations(self, row: Row, body: Body, phases: np.ndarray) -> np.ndarray:
        gait = from_row(Gait, row)
        hip_height = VIDEO_HIP_HEIGHT if "frame" in row else STILL_HIP_HEIGHT
        standing = compute_standing_rotations(body, gait.step_width)
        rotations = np.empty((len(phases), JOINT_COUNT, 3, 3))
        cycle_angle = 2 * np.pi * phases
        roll = 4 * gait.sway * np.sin(cycle_angle + 0.6)
        yaw = -3.5 * gait.sway * np.cos(cycle_angle)
        for joint, spine_fraction in zip((PELVIS, *SPINE), (0, 0.45, 0.8, 1), strict=True):
            yaw_rotation = make_rotation("y", yaw * (1 - 2.1 * spine_fraction))
            roll_rotation = make_rotation("z", roll * (1 - 1.2 * spine_fraction))
            lean_rotation = make_rotation("x", gait.lean * spine_fraction)
            rotations[:, joint] = yaw_rotation @ roll_rotation @ lean_rotation
        rotations[:, NECK] = make_rotation("x", gait.lean)
        rotations[:, HEAD] = make_rotation("x", gait.lean - 5)

        for side, sign in SIDES:
            side_phases = (phases + side / 2) % 1
            thigh_pitch, shank_pitch, foot_pitch = _solve_leg_pitches(
                body, gait, side_phases, sign * roll, hip_height
            )
            toe_flexion = np.clip(-foot_pitch, 0, 45) * np.interp(side_phases, [TOE_OFF_PHASE, 0.74], [1, 0])
            toe_out = make_rotation("y", sign * gait.toe_out)
            rotations[:, HIP[side]] = make_rotation("x", -thigh_pitch) @ standing[HIP[side]]
            rotations[:, KNEE[side]] = make_rotation("x", -shank_pitch) @ standing[KNEE[side]]
            rotations[:, ANKLE[side]] = toe_out @ make_rotation("x", -foot_pitch)
            rotations[:, TOE[side]] = toe_out @ make_rotation("x", -foot_pitch - toe_flexion)

            chest = rotations[:, CHEST]
            swing_angle = 2 * np.pi * side_phases
            shoulder_flexion = gait.lean - 9 - 12.3 * gait.arm_swing * np.cos(swing_angle)
            elbow_flexion = gait.elbow_bend - 11 * gait.arm_swing**0.5 * np.cos(swing_angle - 0.2)
            upper_arm = chest @ make_rotation("x", -shoulder_flexion)
            forearm_pitch = -shoulder_flexion - elbow_flexion
            forearm = chest @ make_rotation("y", -sign * 8) @ make_rotation("x", forearm_pitch)
            rotations[:, COLLAR[side]] = chest @ standing[COLLAR[side]]
            rotations[:, SHOULDER[side]] = upper_arm @ standing[SHOULDER[side]]
            rotations[:, ELBOW[side]] = rotations[:, WRIST[side]] = forearm @ standing[ELBOW[side]]
        return rotations


def estimate_stride_length(motion: MotionSource, row: Row, body: Body) -> float:
    """Return the distance per stride, in metres, that a foot on the ground slides least at."""
    sample_count = 20
    rotations = motion.compute_rotations(row, body, np.arange(sample_count) / sample_count)
    ankle_z_rows = compute_skinning_matrices(body.joints, rotations)[:, list(ANKLE), 2]
    ankle_z = (ankle_z_rows[..., :3] * body.joints[list(ANKLE)]).sum(2) + ankle_z_rows[..., 3]
    backward_speeds = (ankle_z - np.roll(ankle_z, -1, 0)) * sample_count
    # A foot is on the ground for over half of the stride, and then moves backwards relative to the pelvis.
    return float(np.sort(backward_speeds, 0)[sample_count // 2 :].mean())


def _solve_leg_pitches(
    body: Body, gait: Gait, phases: np.ndarray, pelvis_roll: np.ndarray, max_hip_height: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the thigh, shank and foot pitch in degrees, with the sole on the ground throughout stance.

    FLEXION_DEGREES alone leaves one foot in the air in double support and barely moves the pelvis. The
    pelvis therefore gets a vertical oscillation, and two-bone inverse kinematics places the ankle.
    """
    hip, knee, ankle, toe = body.joints[[HIP[0], KNEE[0], ANKLE[0], TOE[0]]].astype(float)
    thigh_length = np.linalg.norm(knee - hip)
    shank_length = np.linalg.norm(ankle - knee)
    leg_length = thigh_length + shank_length
    fourier_basis = np.exp(2j * np.pi * np.outer(np.arange(6), phases))
    hip_flexion, knee_flexion, ankle_flexion = (_FLEXION_HARMONICS @ fourier_basis).real
    # The offset makes the stance foot horizontal.
    foot_pitch = np.radians(hip_flexion - knee_flexion + ankle_flexion + 4.5)
    # Hip flexion is measured relative to a pelvis that tilts forward.
    thigh_pitch = np.radians((hip_flexion - 5) * 1.27 * gait.stride + 4.5)
    shank_pitch = thigh_pitch - np.radians(knee_flexion)
    # The ankle's position relative to the hip: forward_offset along z, and drop downwards.
    forward_offset = thigh_length * np.sin(thigh_pitch) + shank_length * np.sin(shank_pitch)
    unconstrained_drop = thigh_length * np.cos(thigh_pitch) + shank_length * np.cos(shank_pitch)

    heel_z = -0.08 * leg_length
    ball_z = toe[2] - ankle[2]
    contact_y = np.minimum(heel_z * np.sin(foot_pitch), ball_z * np.sin(foot_pitch))
    ankle_height = ankle[1] * np.cos(foot_pitch) - contact_y
    oscillation = 1 - np.cos(4 * np.pi * (phases - MID_STANCE_PHASE + 0.015))
    pelvis_drop = 0.038 * leg_length * gait.stride**2 * oscillation / 2
    hip_height = (
        max_hip_height * leg_length + ankle[1] - pelvis_drop + hip[0] * np.sin(np.radians(pelvis_roll))
    )
    swing_weight = smoothstep(phases, TOE_OFF_PHASE, TOE_OFF_PHASE + 0.08) * smoothstep(phases, 1, 0.9)
    drop = hip_height - ankle_height - SWING_CLEARANCE * swing_weight
    drop = np.minimum(drop + swing_weight * np.minimum(unconstrained_drop - drop, 0), 0.999 * leg_length)

    max_offset = np.sqrt((0.9995 * leg_length) ** 2 - drop**2)
    forward_offset = forward_offset.clip(-max_offset, max_offset)
    distance = np.hypot(forward_offset, drop)
    leg_pitch = np.arctan2(forward_offset, drop)
    hip_cosine = (thigh_length**2 + distance**2 - shank_length**2) / (2 * thigh_length * distance)
    ankle_cosine = (shank_length**2 + distance**2 - thigh_length**2) / (2 * shank_length * distance)
    thigh_pitch = leg_pitch + np.arccos(hip_cosine)
    shank_pitch = leg_pitch - np.arccos(ankle_cosine)
    return np.degrees(thigh_pitch), np.degrees(shank_pitch), np.degrees(foot_pitch)
