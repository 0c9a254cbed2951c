"""`PKSampler`: batches of P identities with K images each, for a user's own DataLoader."""

import os
from collections.abc import Iterator

import numpy as np
from torch import distributed
from torch.utils.data import Sampler

from casebench.core.errors import CasebenchError
from casebench.core.validation import MAX_SEED, check_int_range
from casebench.training.reid_dataset import ReidDataset

MAX_COUNT = 65_536  # of identities per batch, instances per identity and processes


class PKSampler(Sampler[list[int]]):
    """A `batch_sampler`. Over all ranks, an epoch has about as many images as `dataset`.

    The batches depend only on `seed`, the epoch and the rank. Each iteration advances the epoch, unless
    `set_epoch` sets it. `rank` and `world_size` default to the process group's, or else to torchrun's.
    """

    def __init__(
        self,
        dataset: ReidDataset,
        identities_per_batch: int,
        instances_per_identity: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, ReidDataset):
            raise CasebenchError(f"`dataset` is a {type(dataset).__name__}, but must be a ReidDataset.")
        self.identities_per_batch = check_int_range(
            "identities_per_batch", identities_per_batch, 1, MAX_COUNT
        )
        self.instances_per_identity = check_int_range(
            "instances_per_identity", instances_per_identity, 1, MAX_COUNT
        )
        if identities_per_batch > dataset.identity_count:
            raise CasebenchError(
                f"`identities_per_batch` is {identities_per_batch:,}, but the dataset has only "
                f"{dataset.identity_count:,} identities."
            )
        self.seed = check_int_range("seed", seed, 0, MAX_SEED)
        self.rank, self.world_size = _resolve_rank(rank, world_size)
        self.epoch = 0
        self._image_count = len(dataset)
        order = dataset.identities.argsort(kind="stable")
        self._indices_by_identity = np.split(order, np.flatnonzero(np.diff(dataset.identities[order])) + 1)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration. Every rank must set the same one."""
        self.epoch = check_int_range("epoch", epoch, 0, MAX_SEED)

    def __len__(self) -> int:
        global_batch_size = self.world_size * self.identities_per_batch * self.instances_per_identity
        return max(self._image_count // global_batch_size, 1)

    def __iter__(self) -> Iterator[list[int]]:
        # Every rank samples all ranks' batches, so that they share no identity if there are enough.
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        identity_queue = _ShuffledQueue(np.arange(len(self._indices_by_identity)), rng)
        image_queues = [_ShuffledQueue(indices, rng) for indices in self._indices_by_identity]
        batch_size = self.identities_per_batch * self.instances_per_identity
        for _ in range(len(self)):
            indices = [
                index
                for identity in identity_queue.pop_values(self.world_size * self.identities_per_batch)
                for index in image_queues[identity].pop_values(self.instances_per_identity)
            ]
            yield indices[self.rank * batch_size : (self.rank + 1) * batch_size]


class _ShuffledQueue:
    """An endless sequence of permutations of `values`."""

    def __init__(self, values: np.ndarray, rng: np.random.Generator) -> None:
        self._values = values
        self._rng = rng
        self._pending: list[int] = []

    def pop_values(self, count: int) -> list[int]:
        """Return `count` values. One recurs only after all the others, so any short slice is distinct."""
        distinct_count = min(count, len(self._values))
        if len(self._pending) < distinct_count:
            pending = set(self._pending)
            permutation = self._rng.permutation(self._values).tolist()
            self._pending += sorted(permutation, key=pending.__contains__)
        values = self._pending[:distinct_count]
        del self._pending[:distinct_count]
        return [values[index % distinct_count] for index in range(count)]


def _resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        default_rank = distributed.get_rank()
        default_world_size = distributed.get_world_size()
    else:
        default_rank = int(os.environ.get("RANK", "0"))
        default_world_size = int(os.environ.get("WORLD_SIZE", "1"))
    world_size = default_world_size if world_size is None else world_size
    world_size = check_int_range("world_size", world_size, 1, MAX_COUNT)
    if rank is None:
        rank = default_rank if world_size > 1 else 0
    return check_int_range("rank", rank, 0, world_size - 1), world_size
