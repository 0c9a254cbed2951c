"""`casebench export-dataset`."""

from pathlib import Path

import click

from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import PATH
from casebench.datasets.exports.constants import DEFAULT_SHARD_SIZE, EXPORT_FORMATS


@click.command("export-dataset")
@click.argument("dataset", type=PATH, metavar="PATH")
@click.option(
    "--format",
    "export_format",
    type=click.Choice(EXPORT_FORMATS, case_sensitive=False),
    default="huggingface",
    help="Parquet files, or tar shards.",
)
@click.option("--out", type=PATH, help="A new or empty directory.  [default: NAME-FORMAT]")
@click.option(
    "--licence",
    metavar="ID",
    help="For the data card, such as cc-by-4.0. Required if casebench does not know the dataset's terms.",
)
@click.option("--shard-size", default=DEFAULT_SHARD_SIZE, metavar="MB", help="Size of a shard.")
def export_dataset(
    dataset: Path, export_format: str, out: Path | None, licence: str | None, shard_size: int
) -> None:
    """Write a dataset for Hugging Face or WebDataset, with all labels, a data card and its fingerprint.

    A dataset whose terms forbid redistribution is rejected. Run the same command again to resume.
    """
    from casebench.datasets.exports import api

    with open_progress_bar() as progress:
        summary = api.export_dataset(
            dataset, out, export_format, licence=licence, shard_size=shard_size, progress=progress
        )
    directory = Path(click.format_filename(summary.directory))
    echo(
        f"{directory}: {summary.row_count:,} images in {summary.shard_count:,} shards, fingerprint "
        f"{summary.fingerprint}.\nReview {directory / 'README.md'} before you publish the directory."
    )
