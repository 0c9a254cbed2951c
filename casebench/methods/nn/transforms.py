"""Transforms of image batches, which are (N, 3, height, width) and RGB in [0, 255]."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from casebench.methods.config import Size

MAX_GREY_CHROMA = 1.5  # mean difference between a grey image's channels; JPEG coding leaves a little


def compute_luma(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def grey(images: Tensor) -> Tensor:
    """Return `images` with their luma in all three channels."""
    return compute_luma(images).expand_as(images).contiguous(memory_format=torch.channels_last)


def is_grey(images: Tensor) -> Tensor:
    """Return an (N, 1, 1, 1) mask of the grey and infrared images."""
    chroma = images.amax(1, keepdim=True) - images.amin(1, keepdim=True)
    return chroma.mean((2, 3), keepdim=True) < MAX_GREY_CHROMA


def resize_batch(images: Tensor, size: Size) -> Tensor:
    width, height = size
    return interpolate(images, (height, width), mode="bilinear", antialias=height < images.shape[2])


def to_tanh_range(images: Tensor) -> Tensor:
    """Map [0, 255] to [-1, 1], the range of generators and discriminators."""
    return images / 127.5 - 1


def from_tanh_range(images: Tensor) -> Tensor:
    return 127.5 * (images + 1)


def sample_uniform(images: Tensor, low: float = 0, high: float = 1, channel_count: int = 1) -> Tensor:
    """Return uniform random values for each of `images`, shaped (N, channel_count, 1, 1)."""
    return low + (high - low) * torch.rand(len(images), channel_count, 1, 1, device=images.device)
