"""SMPL's 22 body joints. Units are metres; x is the body's left, y is up and z is forward.

Joint pairs are (left, right).
"""

import numpy as np
from numpy.typing import ArrayLike

JOINT_NAMES = (
    *("pelvis", "left_hip", "right_hip", "spine1", "left_knee", "right_knee", "spine2", "left_ankle"),
    *("right_ankle", "spine3", "left_foot", "right_foot", "neck", "left_collar", "right_collar", "head"),
    *("left_shoulder", "right_shoulder", "left_elbow", "right_elbow", "left_wrist", "right_wrist"),
)
JOINT_COUNT = len(JOINT_NAMES)
PARENTS = (-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19)
PELVIS = 0
SPINE = (3, 6, 9)
CHEST = SPINE[2]
NECK = 12
HEAD = 15
HIP = (1, 2)
KNEE = (4, 5)
ANKLE = (7, 8)
TOE = (10, 11)
COLLAR = (13, 14)
SHOULDER = (16, 17)
ELBOW = (18, 19)
WRIST = (20, 21)
ARM_JOINTS = (*SHOULDER, *ELBOW, *WRIST)
SIDES = ((0, 1), (1, -1))  # (index into a joint pair, sign of x)
# Row j holds the skin weights of a vertex that is rigidly bound to joint j.
ONE_HOT_WEIGHTS = np.eye(JOINT_COUNT, dtype=np.float32)
# An average adult's joints in SMPL's T pose, relative to the pelvis. The literals are in centimetres.
AVERAGE_SKELETON = 0.01 * np.array(
    [
        *([0, 0, 0], [7, -9, 0], [-7, -9, 0], [0, 11, -3], [10, -47, 0], [-10, -47, 0], [0, 25, -2]),
        *([9, -87, -4], [-9, -87, -4], [0, 30, 0], [12, -93, 8], [-12, -93, 8], [0, 51, -4], [8, 42, -3]),
        *([-8, 42, -3], [0, 58, 1], [17, 45, -4], [-17, 45, -4], [43, 44, -7], [-43, 44, -7]),
        *([68, 45, -7], [-68, 45, -7]),
    ]
)


def make_rotation(axis: str, degrees: ArrayLike) -> np.ndarray:
    """Return (..., 3, 3) matrices that rotate by `degrees` about `axis`: "x", "y" or "z"."""
    angle = np.radians(degrees)
    k = "xyz".index(axis)
    i = (k + 1) % 3
    j = (k + 2) % 3
    matrix = np.zeros((*angle.shape, 3, 3))
    matrix[..., k, k] = 1
    matrix[..., i, i] = matrix[..., j, j] = np.cos(angle)
    matrix[..., j, i] = np.sin(angle)
    matrix[..., i, j] = -matrix[..., j, i]
    return matrix


def align_vectors(source: ArrayLike, target: ArrayLike) -> np.ndarray:
    """Return the minimal rotation matrix that maps the direction of `source` to that of `target`."""
    unit_source = np.divide(source, np.linalg.norm(source))
    unit_target = np.divide(target, np.linalg.norm(target))
    skew = np.outer(unit_target, unit_source) - np.outer(unit_source, unit_target)
    return np.eye(3) + skew + skew @ skew / (1 + unit_source @ unit_target)


def compute_posed_joints(joints: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Return the rest `joints` posed by (..., 22, 3, 3) world `rotations`, with the pelvis fixed."""
    parents = list(PARENTS[1:])
    bone_vectors = np.einsum("...jab,jb->...ja", rotations[..., parents, :, :], joints[1:] - joints[parents])
    return joints[0] + _ANCESTOR_MATRIX[:, 1:] @ bone_vectors


def compute_skinning_matrices(joints: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Return the (..., 22, 3, 4) skinning matrices for the rest `joints` and world `rotations`."""
    translations = compute_posed_joints(joints, rotations) - np.einsum("...jab,jb->...ja", rotations, joints)
    return np.concatenate([rotations, translations[..., None]], -1).astype(np.float32)


def to_world(local_rotations: np.ndarray) -> np.ndarray:
    """Return world rotations for `local_rotations`, which are relative to each parent joint as in SMPL."""
    rotations = local_rotations.copy()
    for joint, parent in enumerate(PARENTS[1:], 1):
        rotations[..., joint, :, :] = rotations[..., parent, :, :] @ local_rotations[..., joint, :, :]
    return rotations


def to_local(world_rotations: np.ndarray) -> np.ndarray:
    """Return `world_rotations` relative to each parent joint. This is the inverse of `to_world`."""
    rotations = world_rotations.copy()
    inverse_parents = world_rotations[..., PARENTS[1:], :, :].swapaxes(-1, -2)
    rotations[..., 1:, :, :] = inverse_parents @ world_rotations[..., 1:, :, :]
    return rotations


def _build_ancestor_matrix() -> np.ndarray:
    """Return a (22, 22) matrix whose row j is 1 at joint j and at its ancestors."""
    matrix = np.eye(JOINT_COUNT)
    for joint, parent in enumerate(PARENTS[1:], 1):
        matrix[joint] += matrix[parent]
    return matrix


_ANCESTOR_MATRIX = _build_ancestor_matrix()
