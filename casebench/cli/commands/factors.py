"""`casebench factors`."""

import click

from casebench.cli.console import echo


@click.command()
def factors() -> None:
    """List the factors that render-smpl --set can fix, with their units and ranges."""
    from casebench.cli.tables import format_table
    from casebench.synthesis.smpl_reid.factor_table import FACTORS, GROUP_BY_FACTOR

    rows = [
        [name, GROUP_BY_FACTOR[name], factor.description, factor.unit, factor.format_domain()]
        for name, factor in FACTORS.items()
    ]
    table = format_table(["factor", "group", "meaning", "unit", "values"], rows, text_column_count=5)
    header, _, *lines = (line.rstrip() for line in click.unstyle(table).splitlines())
    echo("\n".join([header, "-" * len(header), *lines]))  # one long list of values would widen every line
