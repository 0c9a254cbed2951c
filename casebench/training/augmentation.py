"""Augment whole batches on the training device, with PyTorch's global RNG."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.nn.transforms import compute_luma, sample_uniform

DEFAULT_ERASING_PROBABILITY = 0.5
ERASING_AREA_RANGE = (0.02, 0.4)
ERASING_ASPECT_RANGE = (0.3, 1 / 0.3)
ERASING_COLOUR = (124, 116, 104)  # ImageNet's mean
# The factors at a `camera_jitter` of 1.
EXPOSURE_RANGE = (0.6, 1.3)
WHITE_BALANCE_RANGE = (0.88, 1.12)
SATURATION_RANGE = (0.5, 1.2)
CONTRAST_RANGE = (0.6, 1.2)


class BatchAugmenter:
    """Applies a config's augmentations. Parsing masks and keypoints follow the images."""

    def __init__(
        self, settings: TrainConfig, needs: BatchSpec, flip_indices: Sequence[int], device: torch.device
    ) -> None:
        """`flip_indices` gives each joint's counterpart under a horizontal flip."""
        self._settings = settings
        self._erasing_probability = settings.erasing_probability
        if self._erasing_probability is None:
            self._erasing_probability = DEFAULT_ERASING_PROBABILITY if needs.random_erasing else 0.0
        self._flip_indices = torch.tensor(flip_indices, dtype=torch.long, device=device)
        self._erasing_colour = torch.tensor(ERASING_COLOUR, device=device).view(1, 3, 1, 1)
        self._size = torch.tensor(settings.size, device=device)
        width, height = settings.size
        x = (torch.arange(width, device=device) + 0.5) / width
        y = (torch.arange(height, device=device) + 0.5) / height
        self._pixel_centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)  # (height, width, 2)

    def __call__(self, batch: Batch) -> Batch:
        images, regions, keypoints = self._augment_samples(batch.images, batch.regions, batch.keypoints)
        batch = batch._replace(images=images, regions=regions, keypoints=keypoints)
        if len(batch.infrared):
            count = len(batch.infrared)
            infrared = self._augment_samples(batch.infrared, regions[:count, :0], keypoints[:count])[0]
            if self._settings.camera_jitter:  # undo its white balance
                infrared = compute_luma(infrared).expand_as(infrared)
            batch = batch._replace(infrared=infrared)
        return batch

    def _augment_samples(
        self, images: Tensor, regions: Tensor, keypoints: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        images, regions, keypoints = self._transform_geometry(images, regions, keypoints)
        if self._settings.camera_jitter:
            images = _jitter_colours(images, self._settings.camera_jitter)
        if self._settings.grey_probability:
            images = torch.where(
                sample_uniform(images) < self._settings.grey_probability, compute_luma(images), images
            )
        if self._erasing_probability:
            is_erased = self._sample_boxes(images) & (sample_uniform(images) < self._erasing_probability)
            images = torch.where(is_erased, self._erasing_colour, images)
            regions = regions.masked_fill(is_erased, 0)
        return images.contiguous(memory_format=torch.channels_last), regions, keypoints

    def _transform_geometry(
        self, images: Tensor, regions: Tensor, keypoints: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Flip, shift and zoom in one resampling, with mirrored edges."""
        settings = self._settings
        is_flipped = sample_uniform(images) < settings.flip_probability
        scale = (1 + settings.zoom) ** sample_uniform(images, -1, 1)
        scales = torch.cat([scale.where(~is_flipped, -scale), scale], 3)
        # Whole pixels, so that an image is not blurred unless it is zoomed.
        max_shift = round(settings.shift * settings.size[1])
        offsets = torch.randint(-max_shift, max_shift + 1, scales.shape, device=images.device) / self._size
        grid = 2 * ((self._pixel_centres - 0.5) * scales + offsets)
        mode = "bilinear" if settings.zoom else "nearest"
        images = grid_sample(images, grid, mode, "reflection", align_corners=False)
        if regions.shape[1]:
            regions = grid_sample(regions, grid, "nearest", "reflection", align_corners=False)
        keypoints = torch.where(is_flipped[:, 0], keypoints[:, self._flip_indices], keypoints)
        return images, regions, (keypoints - 0.5 - offsets[:, 0]) / scales[:, 0] + 0.5

    def _sample_boxes(self, images: Tensor) -> Tensor:
        """Return a mask of one box in each image, as in Random Erasing (Zhong et al., 2020)."""
        height, width = images.shape[2:]
        area = sample_uniform(images, *ERASING_AREA_RANGE) * height * width
        aspect_ratio = sample_uniform(images, *ERASING_ASPECT_RANGE)
        extents = (torch.cat([area / aspect_ratio, area * aspect_ratio], 3).sqrt() / self._size).clamp(max=1)
        corners = torch.rand_like(extents) * (1 - extents)
        is_inside = (self._pixel_centres >= corners) & (self._pixel_centres < corners + extents)
        return (is_inside[..., 0] & is_inside[..., 1]).unsqueeze(1)


def _jitter_colours(images: Tensor, strength: float) -> Tensor:
    """Vary exposure, white balance, saturation and contrast, as different cameras do."""

    def sample_factors(factor_range: tuple[float, float], channel_count: int = 1) -> Tensor:
        return 1 + strength * (sample_uniform(images, *factor_range, channel_count) - 1)

    images = images * (sample_factors(EXPOSURE_RANGE) * sample_factors(WHITE_BALANCE_RANGE, 3))
    images = torch.lerp(compute_luma(images), images, sample_factors(SATURATION_RANGE))
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, sample_factors(CONTRAST_RANGE)).clamp(
        0, 255
    )
