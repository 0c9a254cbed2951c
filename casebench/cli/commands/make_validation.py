"""`casebench make-validation`."""

import shlex
from pathlib import Path

import click

from casebench.cli.console import echo, open_progress_bar, print_generation_summary
from casebench.cli.options import PATH


@click.command("make-validation")
@click.argument("dataset", type=PATH)
@click.option(
    "--hold-out", type=int, required=True, metavar="N", help="Training identities to hold out, as in `train`."
)
@click.option("--out", type=PATH, required=True, help="Output directory.")
@click.option(
    "--force", is_flag=True, help="Replace a different dataset in --out. Only its files are deleted."
)
def make_validation(dataset: Path, hold_out: int, out: Path, force: bool) -> None:
    """Make a validation dataset in which clothes change.

    Its identities are held out of DATASET's training split, which is only read. It uses their real outfits if
    they have several, and otherwise recolours their garments.
    Run the same command again to resume an interrupted run.
    """
    from casebench.synthesis import validation_set

    with open_progress_bar() as progress:
        summary = validation_set.make_validation(
            dataset, out, hold_out=hold_out, force=force, progress=progress
        )
    print_generation_summary(summary)
    args = ["--dataset", str(dataset), "--hold-out", str(hold_out), "--val-dataset", str(out)]
    echo(f"Train with:\n  casebench train casenet-plus {shlex.join(args)}")
