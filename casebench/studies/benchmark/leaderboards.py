"""Collect a benchmark's stored results and submissions into leaderboards and a table of scores."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import sanitize_filename
from casebench.datasets.name_index import make_names_portable
from casebench.report.boards import Board, Standing
from casebench.report.paper import find_paper_table
from casebench.report.publication.records import split_grey_label
from casebench.report.scorecards import Scorecard, read_scorecards, scorecards
from casebench.scoring.results import SCORE_NAMES
from casebench.studies.benchmark.result_store import Job, ResultStore
from casebench.studies.benchmark.tasks import BenchmarkTask

_RESULTS_SCHEMA = pl.Schema(
    dict.fromkeys(["test", "fingerprint", "protocol", "method", "backbone", "trained on", "input"], pl.String)
    | {"seed": pl.Int64}
    | dict.fromkeys(SCORE_NAMES, pl.Float64)
    | {"protocol description": pl.String}
)


class TaskRow(NamedTuple):
    """One leaderboard row of one task."""

    task: BenchmarkTask
    standing: Standing
    seeds: Sequence[int | None]  # one for each scorecard; None without training

    @property
    def protocol(self) -> str:
        return self.standing.cards[0].result.protocol


class _SubmittedScorecard(NamedTuple):
    task: BenchmarkTask
    method_name: str  # without the grey label
    path: Path
    scorecard: Scorecard


def score_submissions(paths: Sequence[Path], tasks: Sequence[BenchmarkTask]) -> list[TaskRow]:
    """Return the rows of the submissions `paths`. Rows with the same method name also name their file."""
    unique_paths = list({path.resolve(): path for path in paths}.values())
    entries = [entry for path in unique_paths for entry in _score_submission(path, tasks)]
    name_counts = Counter(
        (entry.task, entry.scorecard.result.protocol, entry.method_name) for entry in entries
    )
    file_names = make_names_portable(path.as_posix() for path in unique_paths)
    rows = []
    for task, method_name, path, scorecard in entries:
        suffix = "submitted"
        if name_counts[task, scorecard.result.protocol, method_name] > 1:
            suffix += f", {sanitize_filename(file_names[path.as_posix()])}"
        rows.append(TaskRow(task, Standing(f"{method_name} ({suffix})", [scorecard]), [None]))
    return rows


def load_rows(
    task: BenchmarkTask,
    tasks_by_job: Mapping[Job, Sequence[BenchmarkTask]],
    store: ResultStore,
) -> list[TaskRow]:
    """Return one row for each method variant, config and protocol that has stored results for `task`."""
    scorecards_by_row: dict[tuple[Job, str], dict[int | None, Scorecard]] = defaultdict(dict)
    for job, job_tasks in tasks_by_job.items():
        if task not in job_tasks or not (path := store.get_result_path(job, task)).exists():
            continue
        seed = job.seed if job.train_dataset else None
        for scorecard in read_scorecards(path):
            if task.test_dataset.changes_clothes:  # scorecards of format 1 do not store it
                scorecard = replace(scorecard, result=replace(scorecard.result, changes_clothes=True))
            scorecards_by_row[job._replace(seed=0), scorecard.result.protocol][seed] = scorecard
    train_dataset_name = task.train_dataset.paper_name or task.train_dataset.name
    rows = []
    for (job, _), scorecards_by_seed in scorecards_by_row.items():
        settings = job.config.settings if job.config else None
        details = {
            "backbone": settings.backbone if settings else None,
            "trained on": train_dataset_name if job.variant.is_trained else None,
            "input": "{}x{}".format(*settings.size) if settings else None,
        }
        label = job.variant.format_label(settings, job.config.sweep_label if job.config else "")
        standing = Standing(label, list(scorecards_by_seed.values()), details)
        rows.append(TaskRow(task, standing, list(scorecards_by_seed)))
    return rows


def build_task_boards(task: BenchmarkTask, rows: Sequence[TaskRow]) -> Iterator[Board]:
    """Yield one board for each protocol in `rows`, which belong to `task`."""
    standings_by_protocol = defaultdict(list)
    for row in rows:
        standings_by_protocol[row.protocol].append(row.standing)
    for protocol, standings in standings_by_protocol.items():
        title = task.title
        if task.test_dataset.changes_clothes:
            title += f", {standings[0].cards[0].result.describe_protocol()}"
        elif len(standings_by_protocol) > 1:
            title += f", {protocol}"
        paper_table = None
        if task.table_number is not None:
            paper_table = find_paper_table(
                task.test_dataset, protocol, grey=task.grey, table_number=task.table_number
            )
        yield Board(title, task.test_dataset, standings, paper_table)


def build_results_frame(rows: Sequence[TaskRow]) -> pl.DataFrame:
    """Return the scores of `rows`, one frame row for each seed. Values that do not apply are null."""
    records: list[dict[str, Any]] = [
        {
            "test": task.title,
            "fingerprint": scorecard.result.fingerprint,
            "protocol": scorecard.result.protocol,
            "method": standing.label,
            **standing.details,
            "seed": seed,
            **{name: value and round(value, 5) for name, value in scorecard.result.scores.items()},
            "protocol description": scorecard.result.describe_protocol(),
        }
        for task, standing, seeds in rows
        for scorecard, seed in zip(standing.cards, seeds, strict=True)
    ]
    return pl.DataFrame(records, _RESULTS_SCHEMA)


def _score_submission(path: Path, tasks: Sequence[BenchmarkTask]) -> list[_SubmittedScorecard]:
    """Score `path` on those of `tasks` whose image names and grey setting it matches."""
    entries = []
    errors = []
    for dataset in dict.fromkeys(task.test_dataset for task in tasks):
        try:
            cards = scorecards(path, dataset)
        except CasebenchError as error:
            errors.append(str(error))
            continue
        for scorecard in cards:
            method_name, grey = split_grey_label(scorecard.result.method)
            entries += [
                _SubmittedScorecard(task, method_name, path, scorecard)
                for task in tasks
                if task.test_dataset is dataset and task.grey == grey
            ]
    if not entries:
        reasons = "".join(f"\n  {error}" for error in dict.fromkeys(errors))
        raise CasebenchError(
            f"{path} fits none of this benchmark's tests. Remove it from submissions (--submission), or add "
            f"its dataset.{reasons}"
        )
    roots = {entry.task.test_dataset.root.resolve(): entry.task.test_dataset.root for entry in entries}
    if len(roots) > 1:
        raise CasebenchError(
            f"The names in {path} fit several datasets: {', '.join(map(str, roots.values()))}. Keep only its "
            "own in datasets (--dataset)."
        )
    return entries
