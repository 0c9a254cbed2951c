"""`SmplReidStream`: an endless PyTorch dataset of newly rendered training identities."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.sampling import KeyedRng, Row
from casebench.core.validation import check_int_range, require_extras
from casebench.synthesis.smpl_reid.config_resolution import resolve_config
from casebench.synthesis.smpl_reid.factors import sample_factors
from casebench.synthesis.smpl_reid.scenes import build_scenes
from casebench.synthesis.smpl_reid.sources import AssetPaths, open_local_sources

require_extras("torch")

from torch import distributed  # noqa: E402
from torch.utils import data  # noqa: E402
from torchvision import tv_tensors  # noqa: E402

IDENTITIES_PER_EPOCH = 2**28  # the interval between the first identities of consecutive epochs
MAX_EPOCH = 2**20
IDENTITIES_PER_CHUNK = 8  # whose factors are sampled in one call
_UNSUPPORTED_KEYS = {"identities", "train_identities", "test_identities", "labels", "shapes", "renderer"}

type Sample = dict[str, Any]


class SmplReidStream(data.IterableDataset[Sample]):
    """Yields `instances_per_identity` consecutive images of each training identity of a seed, without end.

    An item is a dict: `image` (uint8 RGB, shaped (3, height, width)), `identity`, `camera` and `clothes_id`.
    `transform` takes and returns that dict. `overrides` holds config keys and factors, as for `render_smpl`.
    DataLoader workers and distributed ranks get disjoint identities.
    """

    def __init__(
        self,
        overrides: Mapping[str, Any] | None = None,
        transform: Callable[[Sample], Sample] | None = None,
        *,
        instances_per_identity: int = 4,
        config: StrPath | None = None,
        smpl: StrPath | None = None,
        amass: StrPath | None = None,
        babel: StrPath | None = None,
        backgrounds: StrPath | None = None,
        textures: StrPath | None = None,
    ) -> None:
        resolved = resolve_config(config, {}, overrides)
        self.config = resolved.require_sampled_config()
        if unsupported_keys := _UNSUPPORTED_KEYS.intersection(overrides or ()):
            raise CasebenchError(f"{min(unsupported_keys)} does not apply to a stream. Remove it.")
        if self.config.shapes == "subjects":
            raise CasebenchError(f"{config} sets shapes to 'subjects', but a stream needs 'sampled' shapes.")
        if self.config.frames > 1:
            raise CasebenchError(f"frames is {self.config.frames}, but a stream yields single frames. Set 1.")
        self.transform = transform
        self.instances_per_identity = check_int_range(
            "instances_per_identity", instances_per_identity, 1, self.config.views * self.config.poses
        )
        self._sources = open_local_sources(self.config, AssetPaths(smpl, amass, babel, backgrounds, textures))
        self._sources.check_stored_sources(resolved.stored_sources)
        self._epoch = 0
        # Read here, because a spawned worker is not in the process group.
        is_distributed = distributed.is_available() and distributed.is_initialized()
        self._rank = distributed.get_rank() if is_distributed else 0
        self._world_size = distributed.get_world_size() if is_distributed else 1
        sample_factors(self.config, self._sources, "train", range(IDENTITIES_PER_CHUNK))  # raises if invalid

    def set_epoch(self, epoch: int) -> None:
        """Select the identities of later iterators. Different epochs share none."""
        self._epoch = check_int_range("epoch", epoch, 0, MAX_EPOCH)

    def __iter__(self) -> Iterator[Sample]:
        worker = data.get_worker_info()
        worker_index, worker_count = (worker.id, worker.num_workers) if worker else (0, 1)
        shard_count = self._world_size * worker_count
        first_identity = self._epoch * IDENTITIES_PER_EPOCH + self._rank + self._world_size * worker_index
        thread_pools = ThreadpoolController()
        chunk_span = IDENTITIES_PER_CHUNK * shard_count
        for start in count(first_identity, chunk_span):
            for rows in self._sample_rows(range(start, start + chunk_span, shard_count)):
                with thread_pools.limit(limits=1):
                    samples = list(self._render_samples(rows))
                yield from map(self.transform, samples) if self.transform else samples

    def _sample_rows(self, identities: range) -> Iterator[list[Row]]:
        """Yield the rows of each of `identities`, with as many different views as possible."""
        view_count = self.config.views
        pose_count = self.config.poses
        # The "train" key makes these independent of every seed's test identities.
        columns = sample_factors(self.config, self._sources, "train", identities)
        for index, identity in enumerate(identities):
            rng = KeyedRng(self.config.seed, "stream", identity, np.arange(view_count * pose_count))
            view_order = rng.uniform("view")[:view_count].argsort()
            pose_orders = rng.uniform("pose").reshape(view_count, pose_count).argsort()
            offsets = (view_order[:, None] * pose_count + pose_orders).T.ravel()
            row_indices = index * view_count * pose_count + np.sort(offsets[: self.instances_per_identity])
            yield [
                {name: values[row_index].item() for name, values in columns.items()} | {"identity": identity}
                for row_index in row_indices
            ]

    def _render_samples(self, rows: list[Row]) -> Iterator[Sample]:
        for scene in build_scenes(rows, self.config, self._sources):
            row = scene.row
            yield {
                "image": tv_tensors.Image(scene.render_image()[..., :3].transpose(2, 0, 1).copy()),
                "identity": row["identity"],
                "camera": row["camera"],
                "clothes_id": row["identity"] * self.config.train_outfits + row["outfit"],
            }
