"""`casebench table`."""

from pathlib import Path
from typing import Any

import click

from casebench.cli.console import echo
from casebench.cli.options import FILE

_SCORE_CHOICE = click.Choice(["rank1", "rank5", "rank10", "rank20", "mAP", "mINP"], case_sensitive=False)


@click.command()
@click.argument("results", nargs=-1, required=True, type=FILE)
@click.option("--out", type=FILE, multiple=True, help="Write the table as .tex or .md. May be repeated.")
@click.option(
    "--row",
    "row_pairs",
    type=(str, str),
    multiple=True,
    metavar="NAME PATTERN",
    help="A row of the methods that match, such as Ours 'ours-*'. Results on one test are averaged as seeds. "
    "May be repeated.  [default: a row for each method]",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="DATASET[:SETTING]",
    help="Such as PRCC or LTCC:CC. May be repeated.  [default: all]",
)
@click.option(
    "--score", "scores", type=_SCORE_CHOICE, multiple=True, default=["rank1", "mAP"], help="May be repeated."
)
@click.option(
    "--heading",
    "heading_pairs",
    type=(str, str),
    multiple=True,
    metavar="OLD NEW",
    help="Rename a dataset or a setting. May be repeated.",
)
@click.option("--cited", type=FILE, help="A CSV of method,dataset,setting,rank1,mAP from other papers, in %.")
@click.option("--caption", help="[default: the names of the scores]")
@click.option("--label", help="For LaTeX's \\ref.  [default: tab: and the output file's stem]")
@click.option("--latex-names", is_flag=True, help="Read row names, new headings and the caption as LaTeX.")
@click.option("--decimals", default=1, help="Decimal places of the scores.")
@click.option("--force", is_flag=True, help="Replace output files that exist.")
def table(
    results: tuple[Path, ...],
    out: tuple[Path, ...],
    row_pairs: tuple[tuple[str, str], ...],
    heading_pairs: tuple[tuple[str, str], ...],
    **options: Any,
) -> None:
    """Combine scores on several datasets and seeds into one table for a paper.

    RESULTS are files with the output of `evaluate --json` or of `benchmark --results`.
    """
    from casebench.cli.tables import escape_unprintable, format_table
    from casebench.report.publication.api import make_table
    from casebench.report.publication.text import build_text_rows

    rows: dict[str, list[str]] = {}
    for name, pattern in row_pairs:
        rows.setdefault(name, []).append(pattern)
    publication_table = make_table(results, out, rows=rows, headings=dict(heading_pairs), **options)
    (datasets, *other_rows), text_column_count = build_text_rows(publication_table)
    first_line, rule, *lines = format_table(datasets, other_rows, text_column_count).split("\n")
    # The rule belongs below the third header row.
    echo("\n".join([first_line, *lines[:2], rule, *lines[2:]]))
    for note in publication_table.notes:
        echo(escape_unprintable(note))
    for line in publication_table.describe_merged_rows():
        echo(escape_unprintable(f"Row {line}"), err=True)
    for path in out:
        echo(f"Wrote {click.format_filename(path)}.", err=True)
