"""`benchmark`: train and score methods on datasets over several seeds, at one budget."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import check_choice, check_int_range, require_extras
from casebench.datasets.dataset import Dataset
from casebench.datasets.leakage import check_disjoint_splits
from casebench.datasets.loading import load_dataset
from casebench.methods.config import PRECISIONS, PRETRAINED, RANDOM, Size
from casebench.methods.lineage import check_lineage, find_weights_file, read_lineage
from casebench.methods.registry import METHODS
from casebench.report.boards import Board
from casebench.scoring.evaluation import find_split_file
from casebench.studies.benchmark.job_configs import ConfigGrid, JobConfig
from casebench.studies.benchmark.leaderboards import (
    build_results_frame,
    build_task_boards,
    load_rows,
    score_submissions,
)
from casebench.studies.benchmark.migration import migrate_results
from casebench.studies.benchmark.result_store import (
    METADATA_FILENAME,
    RESULTS_DIRECTORY,
    RUNS_DIRECTORY,
    Job,
    ResultStore,
)
from casebench.studies.benchmark.runner import BenchmarkRunner
from casebench.studies.benchmark.suites import UNTRAINED
from casebench.studies.benchmark.tasks import BenchmarkTask, MethodVariant, plan_tasks
from casebench.training.keypoints import check_keypoint_source
from casebench.training.split import measure_image_height

MAX_SEEDS = 100


@dataclass(frozen=True)
class BenchmarkSummary:
    boards: list[Board]  # one for each task and protocol
    results: pl.DataFrame  # one row for each board, method and seed
    skipped: list[str]  # each dataset or method that was skipped, and why
    failures: list[str]


def benchmark(
    suites: str | Iterable[str] = (),
    datasets: StrPath | Dataset | Iterable[StrPath | Dataset] = (),
    out: StrPath = "benchmark",
    *,
    methods: str | Iterable[str] = (),
    seeds: int = 3,
    submissions: StrPath | Iterable[StrPath] = (),
    preset: str | None = None,
    config: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    backbone: str | None = None,
    weights: StrPath | None = None,
    size: Size | None = None,
    identities_per_batch: int | None = None,
    lr: float | None = None,
    keypoints: StrPath | None = None,
    device: str = "auto",
    precision: str = "auto",
    other_outputs: Iterable[StrPath | None] = (),
    progress: Progress = ignore_progress,
    log: Callable[[str], None] = lambda message: None,
) -> BenchmarkSummary:
    """Compute the results that `out` lacks, and rank the methods. The parameters are the command's options.

    `overrides` is `--set`, and `sweep` maps each swept key to its values. The default preset is "quick".
    `other_outputs` are files that the caller will write afterwards. They are rejected before any work if they
    would overwrite an input. `log` receives a line for each finished job. A job that fails is listed in
    `failures`, and raises nothing.
    """
    seed_count = check_int_range("seeds", seeds, 1, MAX_SEEDS)
    check_choice("precision", precision, PRECISIONS)
    output_directory = Path(out)
    keypoints_path = Path(keypoints) if keypoints else None
    submission_paths = [Path(path) for path in _to_list(submissions)]
    method_names = _to_list(methods)
    arguments = {
        "preset": preset,
        "steps": steps,
        "epochs": epochs,
        "backbone": backbone,
        "weights": weights,
        "size": size,
        "identities_per_batch": identities_per_batch,
        "lr": lr,
    }
    grid = ConfigGrid(arguments, Path(config) if config else None, overrides or {}, sweep or {})
    tasks, skipped = plan_tasks(_to_list(suites), list(map(load_dataset, _to_list(datasets))), method_names)
    tasks_by_job, skipped_methods = _plan_jobs(tasks, seed_count, keypoints_path)
    skipped += skipped_methods
    has_backbone = any(job.variant.has_backbone for job in tasks_by_job)
    if has_backbone:
        require_extras("torch")
    grid.check_keys(dict.fromkeys(job.variant for job in tasks_by_job))
    tasks_by_job = _configure_jobs(tasks_by_job, grid)
    all_weights = list(dict.fromkeys(job.config.settings.weights for job in tasks_by_job if job.config))
    for job_weights in all_weights:
        _check_weights_exist(job_weights)
        skipped += _remove_untrained_jobs(tasks_by_job, job_weights, is_requested=bool(method_names))
        _check_leakage(tasks_by_job, job_weights)
    resolved_precision = _resolve_precision(device, precision) if has_backbone else precision
    input_paths = [*submission_paths, keypoints_path, config, weights, *all_weights]
    _check_outputs(output_directory, list(other_outputs), tasks, input_paths)
    for note in skipped:
        log(note)
    submitted_rows = score_submissions(submission_paths, tasks)

    store = ResultStore(output_directory, grid.budget, resolved_precision, keypoints_path)
    if has_backbone:
        store.check_budget(grid.budget)
    if store.format_version == 1:
        migrate_results(store, tasks_by_job, precision, keypoints_path)
    runner = BenchmarkRunner(
        store=store,
        device=device,
        precision=precision,
        keypoints_path=keypoints_path,
        progress=progress,
        log=log,
    )
    runner.run_jobs(tasks_by_job)

    boards: list[Board] = []
    all_rows = []
    for task in tasks:
        rows = load_rows(task, tasks_by_job, store)
        rows += [row for row in submitted_rows if row.task is task]
        boards += build_task_boards(task, rows)
        all_rows += rows
    return BenchmarkSummary(boards, build_results_frame(all_rows), skipped, runner.failures)


def _to_list(argument: Any) -> list[Any]:
    return [argument] if isinstance(argument, str | PathLike | Dataset) else list(argument)


def _plan_jobs(
    tasks: Sequence[BenchmarkTask], seed_count: int, keypoints_path: Path | None
) -> tuple[dict[Job, list[BenchmarkTask]], list[str]]:
    """Return each job's tasks, and a note for each skipped method.

    Jobs are ordered by seed, so that an interrupted benchmark has complete tables for its first seeds.
    """
    tasks_by_job: dict[Job, list[BenchmarkTask]] = defaultdict(list)
    notes = []
    for seed in range(seed_count):
        for task in tasks:
            for variant in task.variants:
                if not variant.is_trained:
                    if seed == 0:
                        tasks_by_job[Job(variant, None, seed)].append(task)
                    continue
                try:
                    if variant.uses_keypoints:
                        check_keypoint_source(task.train_dataset, keypoints_path)
                except CasebenchError as error:
                    notes.append(f"{variant.name} is skipped. {error}")
                else:
                    tasks_by_job[Job(variant, task.train_dataset, seed)].append(task)
    return dict(tasks_by_job), list(dict.fromkeys(notes))


def _configure_jobs(
    tasks_by_job: Mapping[Job, list[BenchmarkTask]], grid: ConfigGrid
) -> dict[Job, list[BenchmarkTask]]:
    """Replace each job that has a backbone by one job for each of its configs in `grid`."""
    get_image_height = cache(measure_image_height)

    @cache
    def get_configs(variant: MethodVariant, dataset: Dataset | None) -> Sequence[JobConfig | None]:
        if not variant.has_backbone:
            return [None]
        return grid.resolve_configs(variant, get_image_height(dataset) if dataset else 0)

    return {
        job._replace(config=config): tasks
        for job, tasks in tasks_by_job.items()
        for config in get_configs(job.variant, job.train_dataset)
    }


def _select_jobs(jobs: Iterable[Job], weights: str) -> list[Job]:
    """Return those of `jobs` whose backbone starts from `weights`."""
    return [job for job in jobs if job.config and job.config.settings.weights == weights]


def _remove_untrained_jobs(
    tasks_by_job: dict[Job, list[BenchmarkTask]], weights: str, is_requested: bool
) -> list[str]:
    """If `weights` is a re-ID run, remove its untrained jobs and return a note. Raise if `is_requested`."""
    jobs = [job for job in _select_jobs(tasks_by_job, weights) if not job.variant.is_trained]
    if not jobs or read_lineage(weights) is None:
        return []
    reason = (
        f"weights (--weights) is {weights}, which was trained for re-identification. To rank that run, embed "
        "it and pass the file in submissions (--submission)."
    )
    if is_requested:
        raise CasebenchError(f"Method {UNTRAINED!r} cannot be scored: {reason}")
    for job in jobs:
        del tasks_by_job[job]
    return [f"{UNTRAINED} is skipped: {reason}"]


def _check_leakage(tasks_by_job: Mapping[Job, Sequence[BenchmarkTask]], weights: str) -> None:
    """Raise if a job would be scored on identities in its training split or in that of `weights`."""
    jobs = _select_jobs(tasks_by_job, weights)
    for dataset in dict.fromkeys(job.train_dataset for job in jobs):
        if dataset:
            check_disjoint_splits(dataset)
    if lineage := read_lineage(weights):
        for dataset in dict.fromkeys(task.test_dataset for job in jobs for task in tasks_by_job[job]):
            check_lineage(weights, lineage, dataset)


def _check_weights_exist(weights: str) -> None:
    if weights not in (PRETRAINED, RANDOM) and find_weights_file(weights) is None:
        raise CasebenchError(
            f"weights (--weights) is {weights!r}, which is neither a file nor a finished run. Pass one of "
            f"those, {PRETRAINED!r} or {RANDOM!r}."
        )


def _resolve_precision(device: str, precision: str) -> str:
    """Return the precision that networks run in. An explicit one needs no device, to open stored results."""
    if precision != "auto":
        return precision
    from casebench.acceleration.device import choose_runtime

    runtime = choose_runtime(device, precision)
    if runtime.bf16:
        return "bf16"
    return "tf32" if runtime.device.type == "cuda" else "fp32"


def _check_outputs(
    output_directory: Path,
    output_files: Sequence[StrPath | None],
    tasks: Sequence[BenchmarkTask],
    input_paths: Sequence[StrPath | None],
) -> None:
    """Raise if an output could overwrite `input_paths`, a file of `tasks`, or a stored run or result."""
    store_directories = [output_directory / RUNS_DIRECTORY, output_directory / RESULTS_DIRECTORY]
    check_output_paths(
        files=output_files,
        directories=store_directories,
        inputs=chain(input_paths, _list_task_files(tasks)),
        force=True,
    )
    store_paths = [*store_directories, output_directory / METADATA_FILENAME]
    check_output_paths(files=output_files, inputs=store_paths, force=True)


def _list_task_files(tasks: Sequence[BenchmarkTask]) -> Iterator[StrPath | None]:
    """Yield the dataset files and plugin source files that `tasks` read."""
    for dataset in dict.fromkeys(chain(*((task.test_dataset, task.train_dataset) for task in tasks))):
        yield find_split_file(dataset)
        yield from dataset.list_input_files()
    for method_spec in METHODS.values():
        yield from method_spec.source_files
