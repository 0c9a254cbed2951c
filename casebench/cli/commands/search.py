"""`casebench search`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import FILE, PATH, model_options
from casebench.studies.search.constants import DEFAULT_FALSE_ACCEPT_RATE, DEFAULT_MODEL, DEFAULT_TOP_K

MATCH_LABELS = {True: "yes", False: "no", None: "-"}


@click.command()
@click.argument("query", type=PATH)
@click.argument("gallery", metavar="GALLERY_DIRECTORY", type=PATH)
@click.option("--model", default=DEFAULT_MODEL, metavar="NAME", help="Any model that `embed` accepts.")
@click.option("--top-k", type=int, default=DEFAULT_TOP_K, help="Images to list for each query.")
@click.option(
    "--far",
    "false_accept_rate",
    type=float,
    help="Use the threshold that is calibrated at this false accept rate."
    f"  [default: {DEFAULT_FALSE_ACCEPT_RATE}]",
)
@click.option("--threshold", type=float, help="A distance below this is a match, in place of --far.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option("--report", type=FILE, help="Write the ranked sheet: .html, .jpg or .png.")
@click.option("--cache/--no-cache", default=True, help="Keep embeddings in your cache directory.")
@model_options
@click.option("--force", is_flag=True, help="Replace --report if it exists.")
def search(query: Path, gallery: Path, as_json: bool, **options: Any) -> None:
    """Find the person in QUERY among unlabelled images.

    QUERY is a crop of one person, or a directory of crops. Unreadable images are named and skipped.
    """
    from casebench.cli.tables import escape_unprintable, format_table
    from casebench.inference.loading import is_descriptor
    from casebench.studies.search import api

    if not is_descriptor(options["model"]):
        disable_malloc_trim()
    with open_progress_bar() as progress:
        result = api.search(query, gallery, **options, progress=progress, log=partial(echo, err=True))
    for file in result.skipped:
        echo(f"Skipped {escape_unprintable(file.reason)}", err=True)
    if as_json:
        echo(json.dumps(result.to_dict(), indent=2))
    else:
        for query_result in result.results:
            rows = [
                [str(rank), match.path, f"{match.distance:#.4g}", MATCH_LABELS[match.is_match]]
                for rank, match in enumerate(query_result.matches, 1)
            ]
            echo(escape_unprintable(query_result.query), bold=True)
            echo(format_table(["rank", "image", "distance", "match"], rows, text_column_count=2) + "\n")
        echo(f"Gallery images: {result.gallery_count:,}. {result.describe_threshold()}")
    if options["report"]:
        echo(f"Wrote {options['report']}.", err=True)
