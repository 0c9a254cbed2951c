"""The label counts of a training split. This module imports no torch, as `benchmark` loads it without."""

from typing import NamedTuple


class LabelInfo(NamedTuple):
    """The label counts that determine the sizes of a method's layers."""

    identity_count: int  # the identity count
    clothes_to_identity: tuple[int, ...] = ()  # the identity of each outfit
    joint_count: int = 0  # the keypoint count per image
