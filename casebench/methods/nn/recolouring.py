"""Garment recolouring, a training augmentation. It shares no code or palette with Div-Market's."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from casebench.methods.nn.transforms import compute_luma, sample_uniform
from casebench.recolour.regions import GARMENTS

PATTERN_PROBABILITY = 0.4  # per garment
MIN_PATTERN_FREQUENCY = 3  # periods per image height
MAX_PATTERN_FREQUENCY = 24
LUMA_OFFSET = 8  # the shading of a black garment would otherwise be mostly noise
SHADING_RANGE = (0.2, 2.5)


def recolour_garments(images: Tensor, regions: Tensor, add_patterns: bool = True) -> Tensor:
    """Return `images` with each garment of `regions` in a random colour, and with its shading preserved.

    With `add_patterns`, existing patterns lose contrast and random ones are added.
    """
    luma = compute_luma(images) + LUMA_OFFSET
    for garment in GARMENTS:
        mask = (regions == garment).float()
        mean_luma = (luma * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp(min=1)
        shading = (luma / mean_luma.clamp(min=1)).clamp(*SHADING_RANGE).where(mask > 0, 1)
        colour = _sample_garment_colour(images)
        if add_patterns:
            shading = shading ** sample_uniform(images)
            accent_colour = _sample_garment_colour(images)
            colour = colour + (accent_colour - colour) * _sample_pattern(images)
        # The mask is dilated slightly, to cover the original colour at the garment's edge.
        alpha = (1.5 * avg_pool2d(mask, 3, stride=1, padding=1)).clamp(max=1)
        images = images.lerp((colour * shading).clamp(max=255), alpha)
    return images.contiguous(memory_format=torch.channels_last)


def _sample_garment_colour(images: Tensor) -> Tensor:
    """Return one RGB colour per image, shaped (N, 3, 1, 1), biased to low saturation and low luminance."""
    grey_level = sample_uniform(images) ** 1.5
    rgb = sample_uniform(images, channel_count=3)
    saturation = sample_uniform(images)
    return 255 * torch.lerp(grey_level, rgb, saturation)


def _sample_pattern(images: Tensor) -> Tensor:
    """Return the accent colour's weight at each pixel: stripes in either direction, checks, dots or zero."""
    height, width = images.shape[2:]
    y = torch.arange(height, device=images.device) / height
    x = torch.arange(width, device=images.device) / height
    frequency_range = MAX_PATTERN_FREQUENCY - MIN_PATTERN_FREQUENCY
    frequency = MIN_PATTERN_FREQUENCY + frequency_range * sample_uniform(images)
    horizontal = _sample_stripes(images, frequency * y[:, None])
    vertical = _sample_stripes(images, frequency * x)
    selector = sample_uniform(images)
    stripes = torch.where(selector < 0.4, horizontal, vertical)
    checks_or_dots = torch.where(selector < 0.85, (horizontal + vertical) / 2, horizontal * vertical)
    has_pattern = sample_uniform(images) < PATTERN_PROBABILITY
    return torch.where(selector < 0.55, stripes, checks_or_dots) * has_pattern


def _sample_stripes(images: Tensor, periods: Tensor) -> Tensor:
    """Return a square wave over `periods`, with a random phase and duty cycle for each image."""
    phase = sample_uniform(images)
    threshold = sample_uniform(images) - 0.3
    return ((math.tau * (periods + phase)).sin() > threshold).float()
