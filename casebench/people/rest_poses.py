"""World rotations from a body's rest pose to the standing pose and the T pose."""

import numpy as np

from casebench.people.body import Body
from casebench.people.skeleton import (
    ANKLE,
    ARM_JOINTS,
    COLLAR,
    ELBOW,
    HIP,
    JOINT_COUNT,
    KNEE,
    SHOULDER,
    SIDES,
    WRIST,
    align_vectors,
    make_rotation,
)

# How far the collar bones rotate downwards between poses.
T_TO_A_COLLAR_DEGREES = 10
A_TO_STANDING_COLLAR_DEGREES = 10
T_POSE_ANKLE_X = 0.09  # metres from the midline


def compute_arm_slope(body: Body) -> float:
    """Return the lateral offset per unit of drop at which the arms of `body` clear its waist and hips."""
    x, y, _ = body.vertices[body.sum_weights(*ARM_JOINTS) < 0.1].T
    shoulder_x, shoulder_y, _ = body.joints[SHOULDER[0]]
    is_lower_trunk = (y > body.joints[HIP[0], 1] - 0.08) & (y < shoulder_y - 0.25)
    slopes = (x[is_lower_trunk] + 0.06 - shoulder_x) / (shoulder_y - y[is_lower_trunk])
    return max(float(slopes.max()), 0.1)


def compute_standing_rotations(body: Body, step_width: float) -> np.ndarray:
    """Return rotations that lower the arms and place the feet `step_width` times the hip width apart."""
    x, y, _ = body.vertices[body.sum_weights(*ARM_JOINTS) < 0.1].T
    hip_half_width = x[np.abs(y - body.joints[HIP[0], 1]) < 0.08].max()
    collar_degrees = -A_TO_STANDING_COLLAR_DEGREES
    if body.is_t_pose:
        collar_degrees -= T_TO_A_COLLAR_DEGREES
    return _compute_limb_rotations(
        body,
        arm_direction=(compute_arm_slope(body), -1),
        collar_degrees=collar_degrees,
        ankle_x=step_width * hip_half_width,
        ankle_z=-0.02,
    )


def compute_t_pose_rotations(body: Body) -> np.ndarray:
    """Return the rotations from the A pose of `body` to SMPL's rest pose."""
    return _compute_limb_rotations(
        body,
        arm_direction=(1, 0),
        collar_degrees=T_TO_A_COLLAR_DEGREES,
        ankle_x=T_POSE_ANKLE_X,
        ankle_z=-0.03,
    )


def _compute_limb_rotations(
    body: Body, *, arm_direction: tuple[float, float], collar_degrees: float, ankle_x: float, ankle_z: float
) -> np.ndarray:
    """Return (22, 3, 3) rotations for a symmetric pose. The arguments describe the left side."""
    joints = body.joints
    rotations = np.tile(np.eye(3), (JOINT_COUNT, 1, 1))
    for side, sign in SIDES:
        arm = joints[WRIST[side]] - joints[SHOULDER[side]]
        target_arm = [sign * arm_direction[0], arm_direction[1], 0]
        rotations[[SHOULDER[side], ELBOW[side], WRIST[side]]] = align_vectors(arm, target_arm)
        rotations[COLLAR[side]] = make_rotation("z", sign * collar_degrees)
        leg = joints[ANKLE[side]] - joints[HIP[side]]
        target_leg = [sign * ankle_x - joints[HIP[side], 0], leg[1], ankle_z]
        rotations[[HIP[side], KNEE[side]]] = align_vectors(leg, target_leg)
    return rotations
