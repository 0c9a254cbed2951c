"""Reuse the results in a benchmark directory of format 1, whose file names do not cover all inputs."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from casebench.datasets.dataset import Dataset
from casebench.methods.config import PRESETS, PRETRAINED, RANDOM, TrainConfig
from casebench.methods.registry import METHODS
from casebench.studies.benchmark.job_configs import UNTRAINED_KEYS
from casebench.studies.benchmark.result_store import (
    RESULTS_DIRECTORY,
    Job,
    ResultStore,
    compute_trials_digest,
    format_key,
    select_test_images,
)
from casebench.studies.benchmark.tasks import BenchmarkTask
from casebench.training.split import build_training_split


def migrate_results(
    store: ResultStore,
    tasks_by_job: Mapping[Job, Sequence[BenchmarkTask]],
    precision: str,
    keypoints_path: Path | None,
) -> None:
    """Rename each format-1 result to its content key, if it is newer than every file of its datasets.

    Format 1 recorded neither a weights file's content, a plugin's source nor the precision. Results that
    depend on one of those stay in place, and are computed again.
    """
    get_train_key = cache(_compute_format_1_train_key)
    get_test_key = cache(_compute_format_1_test_key)
    get_latest_mtime = cache(_find_latest_mtime)
    for job, tasks in tasks_by_job.items():
        variant = job.variant
        if job.config and not (precision == "auto" and _has_format_1_config(job, store.budget)):
            continue
        if variant.is_trained and METHODS[variant.method].source_digest:
            continue
        job_name = variant.directory_name
        if job.train_dataset:
            if variant.uses_keypoints and keypoints_path:
                job_name += f"-{hashlib.sha256(keypoints_path.read_bytes()).hexdigest()[:8]}"
            job_name = f"{get_train_key(job.train_dataset)}/{job_name}-seed{job.seed}"
        for task in store.list_pending_tasks(job, tasks):
            stem = "-".join(filter(None, [get_test_key(task.test_dataset), task.grey]))
            old_path = store.directory / RESULTS_DIRECTORY / job_name / f"{stem}.npz"
            datasets = filter(None, [task.test_dataset, job.train_dataset])
            with suppress(FileNotFoundError):  # there is no such result, or another process renamed it
                if old_path.stat().st_mtime_ns >= max(map(get_latest_mtime, datasets)):
                    new_path = store.get_result_path(job, task)
                    new_path.parent.mkdir(parents=True, exist_ok=True)
                    old_path.replace(new_path)


def _has_format_1_config(job: Job, budget: dict[str, Any]) -> bool:
    """Return whether `job` has the config that format 1 derived from `budget`, and no weights file."""
    assert job.config
    settings = job.config.settings
    if settings.weights not in (PRETRAINED, RANDOM):
        return False
    # The defaults of `TrainConfig` are those of format 1, and so is the paper preset.
    expected = TrainConfig.from_stored(PRESETS[settings.preset] | budget)
    if not job.variant.is_trained:
        return all(getattr(settings, key) == getattr(expected, key) for key in UNTRAINED_KEYS)
    if settings.method == "casenet" and settings.lr < settings.generator_lr:
        return False  # format 1 trained its colour encoder at generator_lr
    spec = METHODS[settings.method]
    return settings == replace(
        expected,
        method=settings.method,
        metric=spec.metric,
        without=settings.without,
        epochs=None if expected.steps else expected.epochs,
        hyperparameters=asdict(spec.load().Hyperparameters()),
    )


def _find_latest_mtime(dataset: Dataset) -> int:
    paths = dataset.list_input_files()
    return max(os.stat(path).st_mtime_ns for path in paths if os.path.exists(path))  # noqa: PTH110, PTH116


def _compute_format_1_train_key(dataset: Dataset) -> str:
    split = build_training_split(dataset)
    return format_key(dataset, dataset.fingerprint + split.digest + _format_file_sizes(dataset, split.images))


def _compute_format_1_test_key(dataset: Dataset) -> str:
    file_sizes = _format_file_sizes(dataset, select_test_images(dataset))
    return format_key(dataset, dataset.fingerprint + compute_trials_digest(dataset) + file_sizes)


def _format_file_sizes(dataset: Dataset, images: pl.DataFrame) -> str:
    if dataset.recorded_fingerprint:
        return ""
    return str([(dataset.root / path).stat().st_size for path in images["path"].sort()])
