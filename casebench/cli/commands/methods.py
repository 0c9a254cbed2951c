"""`casebench methods`."""

import click

from casebench.cli.console import echo
from casebench.methods.registry import METHODS, list_methods


@click.command()
def methods() -> None:
    """List the methods for train, embed and benchmark."""
    from casebench.cli.tables import format_table

    rows = []
    for name, spec in list_methods().items():
        training = "yes" if name in METHODS else "no"
        rows.append([name, spec.title, "keypoints" if spec.needs_keypoints else training, spec.description])
    echo(format_table(["name", "in tables", "trains", "what defines it"], rows, text_column_count=4))
