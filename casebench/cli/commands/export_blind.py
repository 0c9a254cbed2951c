"""`casebench export-blind`."""

import shlex
from pathlib import Path

import click

from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import PATH


@click.command("export-blind")
@click.option("--dataset", type=PATH, required=True, help="A dataset's directory, or its CSV.")
@click.option("--out", type=PATH, default="blind-test", help="A new or empty directory, to distribute.")
@click.option("--key", type=PATH, help="The answer key, to keep secret.  [default: OUT-key.json]")
@click.option(
    "--private",
    type=float,
    metavar="FRACTION",
    help="Reserve this fraction of the query identities for the final `leaderboard`.",
)
@click.option("--with-training", is_flag=True, help="Add the training split, with its labels.")
def export_blind(
    dataset: Path, out: Path, key: Path | None, private: float | None, with_training: bool
) -> None:
    """Copy a test dataset under random names, with a separate answer key that `evaluate --dataset` takes."""
    from casebench.datasets.blind import export

    with open_progress_bar() as progress:
        summary = export.export_blind(
            dataset, out, key, private=private, with_training=with_training, progress=progress
        )
    if summary.note:
        echo(summary.note, err=True)
    command = "leaderboard DIRECTORY" if private else "evaluate SUBMISSION"
    echo(
        f"Distribute {summary.folder}. Keep {summary.key} secret, and keep a copy: it cannot be recreated. "
        f"Score with:\n  casebench {command} --dataset {shlex.quote(str(summary.key))}"
    )
