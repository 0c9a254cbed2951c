"""Body region labels. Clothes and hair take the label of the region that they cover."""

import numpy as np

from casebench.people.skeleton import HIP, KNEE, PARENTS

LIMB_NAMES = (
    *("background", "head", "torso"),
    *("left_upper_arm", "right_upper_arm", "left_forearm", "right_forearm", "left_hand", "right_hand"),
    *("left_thigh", "right_thigh", "left_shin", "right_shin", "left_foot", "right_foot"),
)
BONE_TO_LIMB = np.array([2, 9, 10, 2, 11, 12, 2, 13, 14, 2, 13, 14, 1, 2, 2, 1, 3, 4, 5, 6, 7, 8], np.uint8)
# (22, 2): the labels of each joint's own bone and of its parent bone.
LIMBS_AT_JOINT = np.stack([BONE_TO_LIMB, BONE_TO_LIMB[np.maximum(PARENTS, 0)]], 1)


def assign_loose_cloth_bones(vertices: np.ndarray, bones: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """Return `bones` with the `vertices` below the hips assigned to a leg bone by their rest position.

    Loose cloth is not skinned to the legs, so its skin weights cannot give the label.
    """
    is_left = vertices[:, 0] > 0.01  # the margin keeps the vertices at x = 0 on one side
    y = vertices[:, 1]
    leg_bones = np.where(y < joints[KNEE[0], 1], np.where(is_left, *KNEE), np.where(is_left, *HIP))
    return np.where(y < joints[HIP[0], 1], leg_bones, bones)
