"""`casebench make-grey`."""

from pathlib import Path

import click

from casebench.cli.console import open_progress_bar, print_generation_summary
from casebench.cli.options import PATH
from casebench.datasets.constants import GREY_SPLITS


@click.command("make-grey")
@click.option(
    "--dataset", type=PATH, required=True, help="Market-1501, DukeMTMC-reID or a generated dataset."
)
@click.option(
    "--out", type=PATH, default="data/grey", help="Output directory, with a subdirectory per setting."
)
@click.option(
    "--grey",
    multiple=True,
    type=click.Choice(list(GREY_SPLITS)),
    help="Which splits are converted to grey. May be repeated.  [default: all three settings]",
)
@click.option(
    "--force", is_flag=True, help="Replace different datasets in --out. Only their files are deleted."
)
def make_grey(dataset: Path, out: Path, grey: tuple[str, ...], force: bool) -> None:
    """Copy a dataset with grey queries, a grey gallery or both, for other tools.

    With the source, these are the paper's four RGB/grey settings. `casebench embed --grey` needs no copy.
    """
    from casebench.synthesis.grey import make_grey_copies

    directory_by_setting = {setting: out / setting for setting in grey or GREY_SPLITS}
    with open_progress_bar() as progress:
        summaries = make_grey_copies(dataset, directory_by_setting, force, progress)
    for summary in summaries:
        print_generation_summary(summary)
