"""A benchmark's output directory. Each result is one file, named by a digest of all of its inputs."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from filelock import FileLock

from casebench.core.errors import CasebenchError
from casebench.core.files import atomic_write
from casebench.core.output_directory import (
    LOCK_FILE,
    TEMPORARY_DIRECTORY,
    check_output_directory,
    describe_differences,
)
from casebench.core.serialization import open_versioned_json
from casebench.datasets.dataset import Dataset, compute_labels_digest, is_junk
from casebench.methods.lineage import compute_weights_digest
from casebench.methods.registry import METHODS
from casebench.scoring.evaluation import find_split_file
from casebench.studies.benchmark.job_configs import UNTRAINED_KEYS, JobConfig
from casebench.studies.benchmark.tasks import BenchmarkTask, MethodVariant
from casebench.training.keypoints import read_keypoints
from casebench.training.split import build_training_split

FORMAT_VERSION = 2
METADATA_FILENAME = "benchmark.json"
RUNS_DIRECTORY = "runs"
RESULTS_DIRECTORY = "cells"
_OTHER_DIRECTORY_HINT = "set out (--out) to another directory"


class Job(NamedTuple):
    """One model, which is trained once and scored on each of its tasks."""

    variant: MethodVariant
    train_dataset: Dataset | None  # None if the method is not trained
    seed: int
    config: JobConfig | None = None  # None for a handcrafted descriptor


def format_key(dataset: Dataset, content: str) -> str:
    """Return a file name made of the name of `dataset` and a digest of `content`."""
    slug = re.sub("[^a-z0-9]+", "-", dataset.name.lower())[:40]
    return f"{slug}-{hashlib.sha256(content.encode()).hexdigest()[:10]}"


def compute_trials_digest(dataset: Dataset) -> str:
    """Return a digest of the official trials file of `dataset`, or "" if it has none."""
    path = find_split_file(dataset)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path else ""


def select_test_images(dataset: Dataset) -> pl.DataFrame:
    return pl.concat([dataset.queries, dataset.gallery]).remove(is_junk())


class ResultStore:
    """Locates and locks runs and results. Several processes may share one directory.

    An instance reads each input once, so it must not be reused across calls of `benchmark`.
    """

    def __init__(
        self, directory: Path, budget: dict[str, Any], precision: str, keypoints_path: Path | None
    ) -> None:
        """Open or create `directory`. `precision` is the one that networks run in, never "auto"."""
        self.directory = directory
        self._precision = precision
        self._get_weights_digest = cache(compute_weights_digest)
        self._keypoints_path = keypoints_path
        self._get_train_digests = cache(_compute_train_digests)
        self._get_test_digests = cache(_compute_test_digests)
        self._get_keypoints_digests = cache(_compute_keypoints_digests)
        self.format_version, self.budget = _open_directory(directory, budget)

    def check_budget(self, budget: dict[str, Any]) -> None:
        """Raise if `budget` and the stored one both set a key, and differ in it."""
        requested = {
            key: value
            for key, value in json.loads(json.dumps(budget)).items()
            if value is not None and self.budget.get(key) is not None
        }
        if mismatch := describe_differences({key: self.budget[key] for key in requested}, requested):
            raise CasebenchError(
                f"{self.directory} is a benchmark with other training options ({mismatch}). Use those, or "
                f"{_OTHER_DIRECTORY_HINT}."
            )

    def get_job_name(self, job: Job) -> str:
        """Return the path of `job` relative to both the runs and the results directory."""
        variant = job.variant
        if job.train_dataset is None:
            return variant.directory_name
        digests = [
            *self._get_train_digests(job.train_dataset),
            *self._get_model_key(job),
            METHODS[variant.method].source_digest,
        ]
        if variant.uses_keypoints:
            digests += self._get_keypoints_digests(job.train_dataset, self._keypoints_path)
        return f"{format_key(job.train_dataset, json.dumps(digests))}/{variant.directory_name}-seed{job.seed}"

    def get_run_directory(self, job: Job) -> Path:
        return self.directory / RUNS_DIRECTORY / self.get_job_name(job)

    def get_result_path(self, job: Job, task: BenchmarkTask) -> Path:
        digests = list(self._get_test_digests(task.test_dataset))
        digests += self._get_model_key(job)  # the untrained backbone's job name has no digest
        stem = format_key(task.test_dataset, json.dumps(digests))
        filename = f"{stem}-{task.grey}.npz" if task.grey else f"{stem}.npz"
        return self.directory / RESULTS_DIRECTORY / self.get_job_name(job) / filename

    def list_pending_tasks(self, job: Job, tasks: Sequence[BenchmarkTask]) -> list[BenchmarkTask]:
        """Return one of `tasks` for each result of `job` that is not stored yet."""
        tasks_by_path = {self.get_result_path(job, task): task for task in tasks}
        return [task for path, task in tasks_by_path.items() if not path.exists()]

    @contextmanager
    def lock_job(self, job: Job, blocking: bool) -> Iterator[Path]:
        """Lock `job`, or raise filelock's Timeout. Yield a temporary path for its submissions."""
        job_directory = self.directory / RESULTS_DIRECTORY / self.get_job_name(job)
        job_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(job_directory / LOCK_FILE, blocking=blocking):
            try:
                yield job_directory / ".draft-submission.npz"
            finally:
                for temporary_path in job_directory.glob(".draft-*"):  # including those of a killed process
                    temporary_path.unlink()

    def _get_model_key(self, job: Job) -> tuple[str, ...]:
        """Return the initial weights' digest, the precision and the resolved config of `job`."""
        if job.config is None:
            return ()
        values = job.config.settings.to_flat_dict()
        if not job.variant.is_trained:
            values = {key: values[key] for key in UNTRAINED_KEYS}
        return (
            self._get_weights_digest(values["weights"]),
            self._precision,
            json.dumps(values, sort_keys=True),
        )


def _open_directory(directory: Path, budget: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Create `directory` with `budget`, unless it exists. Return its format version and its stored budget."""
    metadata_path = directory / METADATA_FILENAME
    # Reject an unrelated directory before the lock file is created in it.
    check_output_directory(directory, METADATA_FILENAME)
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / LOCK_FILE):
        if not metadata_path.exists():
            (directory / TEMPORARY_DIRECTORY).mkdir(exist_ok=True)
            new_metadata = {"format_version": FORMAT_VERSION, "budget": budget}
            with atomic_write(metadata_path, directory / TEMPORARY_DIRECTORY) as file:
                file.write(json.dumps(new_metadata, indent=2).encode())
    with open_versioned_json(metadata_path, FORMAT_VERSION, _OTHER_DIRECTORY_HINT) as metadata:
        return int(metadata["format_version"]), dict(metadata["budget"])


def _compute_train_digests(dataset: Dataset) -> tuple[str, ...]:
    split = build_training_split(dataset)
    return split.digest, dataset.compute_content_digest(split.images)


def _compute_test_digests(dataset: Dataset) -> tuple[str | None, ...]:
    return (
        dataset.edition,
        dataset.fingerprint,
        dataset.layout,  # with `protocols`, it selects the default protocols
        *dataset.protocols,
        compute_labels_digest(dataset.images.lazy()),
        compute_trials_digest(dataset),
        dataset.compute_content_digest(select_test_images(dataset)),
    )


def _compute_keypoints_digests(dataset: Dataset, keypoints_path: Path | None) -> tuple[str, ...]:
    keypoints = read_keypoints(dataset, build_training_split(dataset).images["path"], keypoints_path)
    return keypoints.digest, *keypoints.names  # the names decide which joints a flip swaps
