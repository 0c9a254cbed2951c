"""Load training batches. A batch depends only on its seed, so a run resumes exactly."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from casebench.core.errors import CasebenchError
from casebench.core.thread_pool import parallel_map
from casebench.datasets.images import read_image, resize_image
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.recolour.parser import parse_regions
from casebench.training.sampler import PairSampler
from casebench.training.split import TrainingSplit

MAX_CACHE_BYTES = 1_500_000_000  # of decoded images; Market-1501 fits at 128x256
MAX_PRELOAD_BYTES = 16_000_000_000
CPU = torch.device("cpu")


class BatchLoader:
    """Returns batches without augmentation.

    By default it decodes images on demand, on the CPU. With `settings.preload`, it decodes all of them once
    and keeps them on `device`, where sampling then runs too.
    """

    def __init__(
        self, split: TrainingSplit, settings: TrainConfig, needs: BatchSpec, device: torch.device = CPU
    ) -> None:
        self._device = device if settings.preload else CPU
        self._size = settings.size
        self._has_masks = needs.parsing_masks
        self._root = split.root
        self._paths = split.images["path"]
        self._keypoints = split.keypoints
        self._sampler = PairSampler(split, settings, needs, self._device)
        self._labels = torch.tensor(
            np.stack([split.images["identity"], split.images["camera"], split.outfit_ids]),
            device=self._device,
        )
        width, height = settings.size
        image_shape = (height, width, 4 if needs.parsing_masks else 3)
        self._get_sample = lru_cache(MAX_CACHE_BYTES // int(np.prod(image_shape)))(self._load_sample)
        self._preloaded_samples = self._preload_samples(image_shape) if settings.preload else None

    def sample_batch(self, seed: int) -> Batch:
        """Return the batch of `seed`, with uint8 images. Rows 2i and 2i + 1 are a pair of one identity."""
        sampled = self._sampler.sample_rows(torch.Generator(self._device).manual_seed(seed))
        images, keypoints = self._gather_samples(torch.cat([sampled.rows, sampled.infrared_rows]))
        channels = images.permute(0, 3, 1, 2)
        batch_size = len(sampled.rows)
        identities, cameras, clothes_ids = self._labels[:, sampled.rows]
        return Batch(
            images=channels[:batch_size, :3],
            identities=identities,
            cameras=cameras,
            clothes_ids=clothes_ids,
            positive_indices=torch.arange(batch_size, device=self._device) ^ 1,
            infrared=channels[batch_size:, :3],
            infrared_rows=sampled.infrared_positions,
            colour_rows=sampled.colour_positions,
            regions=channels[:batch_size, 3:],
            keypoints=keypoints[:batch_size],
        )

    def _gather_samples(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self._preloaded_samples:
            all_images, all_keypoints = self._preloaded_samples
            return all_images[rows], all_keypoints[rows]
        images, keypoints = zip(*map(self._get_sample, rows.tolist()), strict=True)
        return torch.from_numpy(np.stack(images)), torch.from_numpy(np.stack(keypoints))

    def _preload_samples(self, image_shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        image_count = len(self._paths)
        byte_count = image_count * int(np.prod(image_shape))
        if byte_count > MAX_PRELOAD_BYTES:
            raise CasebenchError(
                f"preload would keep {byte_count / 1e9:.0f} GB of images on {self._device}, and its limit is "
                f"{MAX_PRELOAD_BYTES / 1e9:.0f} GB. Set preload to false."
            )
        images = torch.empty((image_count, *image_shape), dtype=torch.uint8, device=self._device)
        keypoints = []
        for row, (image, points) in enumerate(parallel_map(self._load_sample, range(image_count))):
            images[row] = torch.tensor(image)
            keypoints.append(points)
        return images, torch.from_numpy(np.stack(keypoints)).to(self._device)

    def _load_sample(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the resized image of `row` and its normalized keypoints. Regions are a fourth channel."""
        source_image = read_image(self._root / self._paths[row])
        image = resize_image(source_image, self._size)
        if self._has_masks:
            image = np.dstack([image, parse_regions(image)])
        keypoints = self._keypoints.points[row] + 0.5 if self._keypoints else np.empty((0, 2))
        return image, (keypoints / source_image.shape[1::-1]).astype(np.float32)
