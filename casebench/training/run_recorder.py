"""Record a run as it trains: validation scores, checkpoints, logs and the final weights."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from statistics import median

import numpy as np
import polars as pl
import torch
from torch import Tensor

from casebench.methods.lineage import CHECKSUMS_KEY
from casebench.methods.nn.lora import merge_lora
from casebench.methods.run import RUN_METADATA_FILE, WEIGHTS_FILE, Run
from casebench.training import visualization
from casebench.training.batch_loader import BatchLoader
from casebench.training.event_log import EventLog
from casebench.training.run_writer import (
    CHECKPOINT_FILE,
    CURVES_FILE,
    LOSSES_FILE,
    SAMPLES_FILE,
    VALIDATION_FILE,
    write_log_files,
    write_run_file,
    write_tensors,
)
from casebench.training.trainer import Trainer
from casebench.training.validation import Validator

CHECKPOINT_INTERVAL = 60.0  # seconds
TIMED_STEP_COUNT = 8  # before the remaining time is estimated
CHECKPOINT_SAMPLE_BATCH_COUNT = 2  # for generator.png
FINAL_SAMPLE_BATCH_COUNT = 8  # for generator.png and the generator's metrics
DEFAULT_EVALUATION_COUNT = 4  # per run
VALIDATION_KEY = "validation/rows"
VALIDATION_SCORES = ("rank1", "rank5", "rank10", "mAP", "mINP")


@dataclass(kw_only=True)
class RunRecorder:
    run: Run
    trainer: Trainer
    loader: BatchLoader
    validator: Validator | None
    validation_rows: list[list[float]]  # the step, then VALIDATION_SCORES
    event_log: EventLog
    image_checksums: Tensor  # of the images that this run and its ancestors train on
    forbids_display: bool  # of the training images
    log: Callable[[str], None]
    _checkpoint_time: float = field(default_factory=time.monotonic)
    _step_times: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._step_count = self.run.settings.steps or 0
        self._first_step = self.trainer.completed_step_count
        self._logged_step_count = self._first_step  # in the event log
        self._eval_every = self.run.settings.eval_every or math.ceil(
            self._step_count / DEFAULT_EVALUATION_COUNT
        )

    def record_step(self, completed_step_count: int) -> None:
        """Validate and write a checkpoint, if either is due."""
        if len(self._step_times) <= TIMED_STEP_COUNT:
            self._step_times.append(time.monotonic())
            if len(self._step_times) > TIMED_STEP_COUNT:
                self._log_remaining_time(completed_step_count)
        is_last_step = completed_step_count == self._step_count
        if self.validator and (is_last_step or completed_step_count % self._eval_every == 0):
            self._validate(self.validator, completed_step_count)
        if not is_last_step and time.monotonic() - self._checkpoint_time >= CHECKPOINT_INTERVAL:
            tensors = self.trainer.state_dict()
            if self.validation_rows:
                tensors[VALIDATION_KEY] = torch.tensor(self.validation_rows, dtype=torch.float64)
            self._write_loss_events()
            write_tensors(self.run, CHECKPOINT_FILE, tensors | {CHECKSUMS_KEY: self.image_checksums})
            log_files, _ = self._render_logs(CHECKPOINT_SAMPLE_BATCH_COUNT)
            write_log_files(self.run, log_files)
            self._checkpoint_time = time.monotonic()

    def finish_run(self) -> Run:
        """Write the final weights and logs, and return the finished run."""
        tensors = merge_lora(self.trainer.state_dict(include_optimizers=False))
        write_tensors(self.run, WEIGHTS_FILE, tensors | {CHECKSUMS_KEY: self.image_checksums})
        self._write_loss_events()
        log_files, generator_metrics = self._render_logs(FINAL_SAMPLE_BATCH_COUNT)
        write_log_files(self.run, log_files, warn=self.log)
        run = replace(self.run, finished=True, measures=generator_metrics)
        write_run_file(run, RUN_METADATA_FILE, run.to_json())
        (run.folder / CHECKPOINT_FILE).unlink(missing_ok=True)
        return run

    def _validate(self, validator: Validator, step: int) -> None:
        self._write_loss_events()
        scores = validator.evaluate(
            self.trainer.method.matcher, self.trainer.runtime, self.run.settings.metric
        )
        self.validation_rows.append([step, *(scores[name] for name in VALIDATION_SCORES)])
        self.event_log.write_scalars(step, {f"validation/{name}": scores[name] for name in VALIDATION_SCORES})
        write_log_files(self.run, {VALIDATION_FILE: self._build_validation_table().write_csv().encode()})
        self.log(
            f"Step {step:,}: validation rank-1 {100 * scores['rank1']:.1f}, mAP {100 * scores['mAP']:.1f}"
        )

    def _build_validation_table(self) -> pl.DataFrame:
        table = pl.DataFrame(self.validation_rows, ["step", *VALIDATION_SCORES], orient="row")
        return table.cast({"step": pl.Int64})

    def _write_loss_events(self) -> None:
        self.trainer.flush_metrics()
        for index in range(self._logged_step_count, self.trainer.completed_step_count):
            losses = {f"loss/{name}": values[index] for name, values in self.trainer.history.items()}
            self.event_log.write_scalars(
                index + 1, {tag: loss for tag, loss in losses.items() if not math.isnan(loss)}
            )
        self._logged_step_count = self.trainer.completed_step_count
        self.event_log.flush()

    def _log_remaining_time(self, completed_step_count: int) -> None:
        step_duration = median(np.diff(self._step_times))
        remaining_time = timedelta(seconds=round(step_duration * (self._step_count - completed_step_count)))
        if self._first_step:
            status = f"Resumed at step {self._first_step:,} of {self._step_count:,}"
        else:
            status = f"Training for {self._step_count:,} steps"
        suffix = ", plus validation" if self.validator else ""
        self.log(
            f"{status} on {self.trainer.runtime}. It needs about {remaining_time} (h:mm:ss) more{suffix}."
        )

    def _render_logs(self, sample_batch_count: int) -> tuple[dict[str, bytes], dict[str, float]]:
        """Return the contents of the log files by name, and any generator's metrics."""
        losses = pl.DataFrame(self.trainer.history).fill_nan(None).cast(pl.Float32).with_row_index("step", 1)
        validation = self._build_validation_table() if self.validation_rows else None
        log_files = {
            LOSSES_FILE: losses.write_csv().encode(),
            CURVES_FILE: visualization.plot_loss_curves(losses, validation),
        }
        if validation is not None:
            log_files[VALIDATION_FILE] = validation.write_csv().encode()
        samples = visualization.generate_samples(self.trainer, self.loader, sample_batch_count)
        if not samples:
            return log_files, {}
        targets, colour_sources, generated = samples
        if not self.forbids_display:
            log_files[SAMPLES_FILE] = visualization.plot_generator_samples(targets, colour_sources, generated)
        return log_files, visualization.compute_generator_metrics(targets, generated)


def read_validation_rows(checkpoint: dict[str, Tensor]) -> list[list[float]]:
    return checkpoint[VALIDATION_KEY].tolist() if VALIDATION_KEY in checkpoint else []
