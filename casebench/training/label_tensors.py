"""tv_tensors for body labels. Unlike torchvision's own, they swap left and right under a reflection."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

FIRST_PAIRED_LIMB = 3  # from this label on, an odd label is a left limb and the next is its right one


class PartMask(tv_tensors.Mask):
    """The `Region` of each pixel. Its type distinguishes it from a sample's other masks."""


class LimbMask(tv_tensors.Mask):
    """The limb label of each pixel."""


class _JointValues(tv_tensors.TVTensor):
    """One row for each joint. `flip_indices` is kept by transforms, and by `clone` and `to`."""

    flip_indices: list[int]

    @classmethod
    def wrap(cls, tensor: Tensor, like: Any, **kwargs: Any) -> Any:
        wrapped = super().wrap(tensor, like, **kwargs)
        wrapped.flip_indices = like.flip_indices
        return wrapped

    @classmethod
    def _wrap_output(
        cls, output: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if isinstance(output, Tensor) and isinstance(args[0], cls) and output.shape == args[0].shape:
            return cls.wrap(output, args[0])
        return super()._wrap_output(output, args, kwargs)


class Joints(_JointValues, tv_tensors.KeyPoints):
    """The x and y of each joint in pixels, shaped (joint_count, 2)."""


class JointVisibility(_JointValues):
    """Whether each joint is visible in the stored image, shaped (joint_count,)."""


def _flip_limbs(flip: Callable[[Any], Tensor], limbs: LimbMask) -> Any:
    labels = flip(limbs.as_subclass(tv_tensors.Mask))
    opposite_labels = torch.where(labels % 2 == 1, labels + 1, labels - 1)
    return tv_tensors.wrap(torch.where(labels >= FIRST_PAIRED_LIMB, opposite_labels, labels), like=limbs)


def _flip_joints(flip: Callable[[Any], Tensor], joints: Joints) -> Any:
    points = flip(tv_tensors.KeyPoints(joints.as_subclass(Tensor), canvas_size=joints.canvas_size))
    return tv_tensors.wrap(points[joints.flip_indices], like=joints)


def _flip_visibility(visibility: JointVisibility) -> Any:
    return tv_tensors.wrap(visibility[visibility.flip_indices], like=visibility)


for _flip in (functional.horizontal_flip, functional.vertical_flip):
    functional.register_kernel(_flip, LimbMask)(partial(_flip_limbs, _flip))
    functional.register_kernel(_flip, Joints)(partial(_flip_joints, _flip))
    functional.register_kernel(_flip, JointVisibility)(_flip_visibility)
