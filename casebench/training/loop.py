"""The training loop."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from casebench.core.progress import Progress
from casebench.core.thread_pool import parallel_map
from casebench.methods.batch import Batch
from casebench.methods.config import TrainConfig
from casebench.training.augmentation import BatchAugmenter
from casebench.training.batch_loader import BatchLoader
from casebench.training.run_recorder import RunRecorder
from casebench.training.schedules import compute_lr_factor
from casebench.training.trainer import Trainer

GPU_LOADER_THREAD_COUNT = 4  # on a CPU, prefetching would only take cores from the step


@dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    settings: TrainConfig
    trainer: Trainer
    loader: BatchLoader
    augmenter: BatchAugmenter
    rank: int
    recorder: RunRecorder | None  # on the main process
    progress: Progress

    def run_steps(self) -> None:
        """Run the remaining steps. Each depends only on the seed, its index and the rank."""
        settings = self.settings
        device = self.trainer.runtime.device
        step_count = settings.steps or 0
        steps = range(self.trainer.completed_step_count, step_count)
        if device.type == "cpu" or settings.preload:
            batches: Iterator[tuple[Batch, int]] = map(self._sample_step_inputs, steps)
        else:
            batches = parallel_map(self._sample_step_inputs, steps, GPU_LOADER_THREAD_COUNT)
        for step, (batch, torch_seed) in enumerate(batches, steps.start):
            torch.manual_seed(torch_seed)  # for augmentation, dropout and noise
            lr_factor = compute_lr_factor(step, step_count, settings.scheduler, settings.warmup)
            self.trainer.step(self.augmenter(batch.to(device)), lr_factor)
            self.progress("Training", step + 1, step_count)
            if self.recorder:
                self.recorder.record_step(step + 1)
        self.trainer.flush_metrics()

    def _sample_step_inputs(self, step: int) -> tuple[Batch, int]:
        """Return the batch and the torch seed of `step`."""
        seed_sequence = np.random.SeedSequence([self.settings.seed, step, self.rank])
        batch_seed, torch_seed = seed_sequence.generate_state(2, np.uint64).tolist()
        return self.loader.sample_batch(batch_seed), torch_seed
