"""`casebench benchmark`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import (
    FILE,
    PATH,
    device_option,
    keypoints_option,
    make_training_options,
    precision_option,
)
from casebench.cli.output_files import check_report_outputs, report_options, write_report_outputs
from casebench.core.config import parse_assignments
from casebench.core.output_paths import check_output_paths
from casebench.studies.benchmark.suites import SUITES


def parse_sweep(
    context: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, list[str]]:
    """Return the values of KEY=V1,V2,... strings by key."""
    sweep = {
        key: [value.strip() for value in text.split(",")]
        for key, text in parse_assignments(assignments).items()
    }
    if len(sweep) < len(assignments):
        raise click.BadParameter("A key is repeated. List all of its values in one KEY=V1,V2,...")
    return sweep


@click.command()
@click.argument(
    "suites", nargs=-1, type=click.Choice(list(SUITES), case_sensitive=False), metavar="[SUITE]..."
)
@click.option(
    "--dataset",
    "datasets",
    type=PATH,
    multiple=True,
    help="May be repeated.  [default: the datasets under ./data]",
)
@click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="NAME",
    help="Such as pcb, untrained or casenet-without-triplet. May be repeated.  [default: the suite's]",
)
@click.option("--seeds", default=3, help="Number of training seeds for each method.")
@click.option(
    "--submission", "submissions", type=FILE, multiple=True, help="Add your own row. May be repeated."
)
@click.option("--out", type=PATH, default="benchmark", help="Directory for the runs and the stored results.")
@make_training_options(preset="quick")
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=V1,V2,...",
    callback=parse_sweep,
    help="Add a row for each value of a config key. Repeat it for a grid of up to 100 combinations.",
)
@keypoints_option
@device_option
@precision_option
@click.option("--results", type=FILE, help="Write each seed's scores to this CSV.")
@report_options
@click.option("--force", is_flag=True, help="Replace output files that exist. Stored results are kept.")
def benchmark(
    results: Path | None,
    report: Path | None,
    table: tuple[Path, ...],
    plots: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Train, embed and score many methods at one training budget.

    The suites rebuild the paper's tables: clothes-change (the default), market-grey, duke-grey, sysu and
    ablation. With --dataset and no suite, each method is trained and tested on each dataset.

    Run the same command again to resume, or in several processes to divide the jobs.
    """
    output_paths = [results, report, *table, plots]
    check_report_outputs(report, table, plots, force=True)
    check_output_paths(files=output_paths, force=force)
    from casebench.cli.tables import escape_unprintable, format_leaderboard
    from casebench.core.table_writer import check_table_suffix, write_table
    from casebench.studies.benchmark.api import benchmark as run_benchmark

    if results:
        check_table_suffix(results)
    disable_malloc_trim()
    with open_progress_bar() as progress:
        summary = run_benchmark(
            **options, other_outputs=output_paths, progress=progress, log=partial(echo, err=True)
        )
    for board in summary.boards:
        echo(format_leaderboard(board) + "\n")
    if summary.boards:
        if results:
            write_table(results, summary.results)
        write_report_outputs(summary.boards, report, table, plots)
    for note in summary.skipped:
        echo(escape_unprintable(note), err=True)
    if summary.failures:
        hint = "Finished results are kept. Run the command again to retry the rest."
        raise click.ClickException("\n".join([*map(escape_unprintable, summary.failures), hint]))
    if not summary.boards:
        raise click.ClickException("Every method was skipped.")
