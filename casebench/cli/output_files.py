"""The report options, shared by every command that scores methods."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from casebench.cli.console import echo
from casebench.cli.options import FILE, combine_options
from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths
from casebench.report.output_paths import check_suffixes

if TYPE_CHECKING:
    from casebench.report.boards import Board


def _make_flag_option(name: str, help_text: str) -> Callable[[Any], Any]:
    """Return a flag that is stored in the click context, so that commands need no parameter for it."""
    return click.option(
        name,
        is_flag=True,
        expose_value=False,
        callback=lambda context, _, value: context.meta.update({f"casebench{name}": value}),
        help=help_text,
    )


# The command receives the arguments `report`, `table` and `plots`, and must have the option --force.
report_options = combine_options(
    click.option("--report", type=FILE, help="Write a self-contained HTML page to this file."),
    click.option(
        "--table",
        type=FILE,
        multiple=True,
        help="Write the leaderboards as .md or .csv, or one table for a paper as .tex. May be repeated.",
    ),
    click.option(
        "--plots",
        type=FILE,
        help="Write the plots and ranked galleries to one PDF. A name like 'fig-{name}.svg' writes each to "
        "its own .pdf, .svg or .png file.",
    ),
    _make_flag_option(
        "--photos", "Show the dataset's images in the page and plots. Their terms may forbid sharing those."
    ),
    _make_flag_option("--paper-scores", "Add the source paper's scores to the page and tables."),
)


def check_report_outputs(
    page_path: Path | None,
    table_paths: Sequence[Path],
    plots_path: Path | None,
    force: bool,
    inputs: Iterable[StrPath | None] = (),
) -> None:
    """Raise if an output has the wrong suffix, is in `inputs`, or exists without `force`."""
    if _get_flag("--photos") and not (page_path or plots_path):
        raise click.UsageError("--photos requires --report FILE or --plots FILE.")
    if _get_flag("--paper-scores") and not (page_path or table_paths):
        raise click.UsageError("--paper-scores requires --report FILE or --table FILE.")
    check_suffixes(page_path, table_paths, plots_path)
    check_output_paths(files=[page_path, *table_paths, plots_path], inputs=inputs, force=force)


def write_report_outputs(
    boards: Sequence[Board], page_path: Path | None, table_paths: Sequence[Path], plots_path: Path | None
) -> None:
    """Write the requested files, and list them on standard error."""
    from casebench.report.api import write_outputs

    photos = _get_flag("--photos")
    paths = write_outputs(
        boards,
        page_path,
        table_paths,
        plots_path,
        photos=photos,
        paper_scores=_get_flag("--paper-scores"),
        force=click.get_current_context().params["force"],
    )
    for path in paths:
        echo(f"Wrote {click.format_filename(path)}.", err=True)
    if (page_path or plots_path) and not photos:
        from casebench.report.thumbnails import has_restricted_images

        if any(has_restricted_images(board) for board in boards):
            echo("The galleries contain none of the dataset's images. --photos adds them.", err=True)


def _get_flag(name: str) -> bool:
    return bool(click.get_current_context().meta[f"casebench{name}"])
