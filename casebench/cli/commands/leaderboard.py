"""`casebench leaderboard`."""

from itertools import chain
from pathlib import Path

import click

from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import PATH
from casebench.cli.output_files import check_report_outputs, report_options, write_report_outputs
from casebench.datasets.blind.constants import PARTS


@click.command()
@click.argument("directory", type=PATH)
@click.option("--dataset", "dataset_path", type=PATH, required=True, help="A blind test's key, or a dataset.")
@click.option(
    "--part",
    type=click.Choice(PARTS, case_sensitive=False),
    help="The queries to score.  [default: public if the blind test has a private part, else all]",
)
@click.option(
    "--protocol", multiple=True, metavar="NAME", help="May be repeated.  [default: the dataset's protocols]"
)
@report_options
@click.option("--force", is_flag=True, help="Replace output files that exist.")
def leaderboard(
    directory: Path,
    dataset_path: Path,
    part: str | None,
    protocol: tuple[str, ...],
    report: Path | None,
    table: tuple[Path, ...],
    plots: Path | None,
    force: bool,
) -> None:
    """Rank a directory of participants' submissions, each under its file's name.

    An invalid file is listed below the table, and does not affect the others.
    """
    from casebench.cli.tables import escape_unprintable, format_leaderboard
    from casebench.datasets.loading import load_dataset
    from casebench.report.challenge import score_challenge

    dataset = load_dataset(dataset_path)
    for path in filter(None, [report, *table, plots]):
        if path.resolve().parent == directory.resolve():
            raise click.UsageError(f"{path} would be scored as a participant's file. Write it elsewhere.")
    check_report_outputs(report, table, plots, force, chain(directory.glob("*"), dataset.list_input_files()))
    with open_progress_bar() as progress:
        summary = score_challenge(directory, dataset, part=part, protocol=protocol, progress=progress)
    if not summary.boards:
        lines = [escape_unprintable(f"{name}: {reason}") for name, reason in summary.failures.items()]
        raise click.ClickException("\n  ".join(["No file could be scored.", *lines]))
    for board in summary.boards:
        echo(format_leaderboard(board) + "\n")
    write_report_outputs(summary.boards, report, table, plots)
