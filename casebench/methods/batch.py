"""The batches that the trainer passes to a method."""

from typing import NamedTuple

import torch
from torch import Tensor

from casebench.methods.nn.transforms import grey


class BatchSpec(NamedTuple):
    """What a method requires of its batches."""

    random_erasing: bool = False  # random erasing, with probability 0.5
    infrared_branch: bool = False  # infrared images are delivered separately from colour images
    parsing_masks: bool = False  # the clothes parser's masks
    same_outfit_pairs: bool = False  # both images of a pair have the same outfit
    two_per_identity: bool = False  # two instances per identity, and so more identities per batch


class Batch(NamedTuple):
    images: Tensor  # (N, 3, height, width), RGB in [0, 255]
    identities: Tensor  # (N,), identity labels from 0
    cameras: Tensor  # (N,), camera labels from 0, or -1 where unknown
    positive_indices: Tensor  # (N,), the index of another row of the same identity
    infrared: Tensor  # (M, 3, height, width), with `BatchSpec.infrared_branch`
    infrared_rows: Tensor  # (M,), the index of a row with each infrared image's identity
    colour_rows: Tensor  # (N - M,), the indices of the other rows
    clothes_ids: Tensor  # (N,), outfit labels from 0
    regions: Tensor  # (N, 1, height, width) of `Region` labels, with `BatchSpec.parsing_masks`
    keypoints: Tensor  # (N, joint_count, 2), x and y as fractions of the width and height, or NaN

    def to(self, device: torch.device) -> Batch:
        """Return the batch on `device`, with its uint8 tensors converted to float."""
        tensors = (tensor.to(device, non_blocking=device.type == "cuda") for tensor in self)
        return Batch(*(tensor.float() if tensor.dtype == torch.uint8 else tensor for tensor in tensors))


def split_modalities(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the even rows in colour, the odd rows in infrared or else grey, and the identities of either."""
    infrared_images = grey(batch.images[1::2])
    infrared_images[batch.infrared_rows // 2] = batch.infrared
    return batch.images[::2], infrared_images, batch.identities[::2]
