"""`casebench show`."""

from pathlib import Path

import click

from casebench.cli.console import echo
from casebench.cli.options import FILE, PATH
from casebench.core.output_paths import check_output_paths


@click.command()
@click.argument("path", type=PATH)
@click.option(
    "--out",
    type=FILE,
    help="The sheet, as JPEG or PNG.  [default: the first unused name of sheet.jpg, sheet-2.jpg, ...]",
)
@click.option(
    "--identities",
    "identity_count",
    type=click.IntRange(0, 100),
    default=6,
    help="Identities in the sheet; 0 writes no sheet.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Seed for sampling the identities.")
@click.option("--force", is_flag=True, help="Replace --out if it exists.")
def show(path: Path, out: Path | None, identity_count: int, seed: int, force: bool) -> None:
    """Count a dataset's images and write a contact sheet, one identity to a row."""
    from casebench.cli.tables import describe_dataset, escape_unprintable, format_table
    from casebench.datasets.contact_sheet import find_unused_path, sample_preview_rows, write_contact_sheet
    from casebench.datasets.loading import read_dataset

    dataset = read_dataset(path)
    check_output_paths(files=[out], inputs=dataset.list_input_files(), force=force)
    counts = dataset.count_splits()
    if not counts["junk"].sum():
        counts = counts.drop("junk")
    count_rows = [[split, *(f"{count:,}" for count in row)] for split, *row in counts.rows()]
    echo(describe_dataset(dataset.name, dataset.edition, dataset.fingerprint), bold=True)
    echo(format_table(counts.columns, count_rows))
    if not identity_count:
        return
    if dataset.forbids_display:
        echo("No contact sheet: the terms of these images forbid showing faces.")
        return
    sheet_rows = sample_preview_rows(dataset, identity_count, seed)
    if not any(image_path.is_file() for row in sheet_rows for image_path in row):
        echo(escape_unprintable(f"No contact sheet: the images are not under {dataset.root.resolve()}."))
        return
    out = out or find_unused_path(Path("sheet.jpg"))
    write_contact_sheet(out, sheet_rows)
    echo(escape_unprintable(f"Wrote {out}: {len(sheet_rows)} identities, one to a row."))
