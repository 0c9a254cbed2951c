"""Data-parallel training across the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from casebench.acceleration.device import Runtime


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank in the process group. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only rank 0 writes the run directory, so nodes need no shared file system."""
        return self.rank == 0

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects, src=0)
        return objects[0]

    def all_reduce_mean(self, tensors: list[Tensor]) -> None:
        """Replace each of `tensors` in place by its mean over all ranks, with one collective call."""
        if self.world_size == 1:
            return
        buffer = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.world_size)
        distributed.all_reduce(buffer)
        for tensor, mean in zip(tensors, buffer.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


@contextmanager
def open_distributed_context(runtime: Runtime) -> Iterator[DistributedContext]:
    """Initialize the process group for the block, if `torchrun` started more than one process."""
    if not distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        yield DistributedContext()
        return
    distributed.init_process_group("nccl" if runtime.device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
