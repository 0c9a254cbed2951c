"""Discriminators of images and of features."""

from itertools import pairwise
from typing import Any

import timm
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

CHANNELS_PER_GROUP = 32  # group norm is several times slower on a CPU with fewer
FEATURE_DISCRIMINATOR_DIMS = (512, 256, 128, 64, 1)


def build_downsampling_stack(*channel_counts: int) -> nn.Sequential:
    """Return a stride-2 convolution and a leaky ReLU for each consecutive pair of `channel_counts`."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(channel_counts):
        layers += [nn.Conv2d(in_channels, out_channels, 4, stride=2, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers)


def build_patch_discriminator(in_channels: int, base_channels: int) -> nn.Sequential:
    """Return a PatchGAN discriminator, which outputs one score for each image patch."""
    layers = build_downsampling_stack(in_channels, 2 * base_channels, 4 * base_channels, 8 * base_channels)
    return layers.append(nn.Conv2d(8 * base_channels, 1, 1))


def build_feature_discriminator(
    feature_dim: int, layer_dims: tuple[int, ...] = FEATURE_DISCRIMINATOR_DIMS
) -> nn.Sequential:
    """Return an MLP with spectral normalization, whose layers have the output sizes `layer_dims`."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise((feature_dim, *layer_dims)):
        layers += [spectral_norm(nn.Linear(in_features, out_features)), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def build_image_discriminator() -> nn.Module:
    """Return a ResNet-18 with group norm, so that real and generated images share no statistics."""
    return timm.create_model("resnet18", num_classes=1, norm_layer=_build_group_norm)


def _build_group_norm(channel_count: int, **options: Any) -> nn.GroupNorm:
    return nn.GroupNorm(channel_count // CHANNELS_PER_GROUP, channel_count, **options)
