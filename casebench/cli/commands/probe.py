"""`casebench probe`."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.cli.console import echo, open_progress_bar, print_generation_summary
from casebench.cli.options import FILE, PATH, model_options
from casebench.core.output_paths import check_output_paths

RENDER_OPTIONS = ("out", "identities", "seed", "workers", "force")


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--out", type=PATH, help="Keep the probe dataset here. With no MODEL, only render it.")
@click.option("--dataset", type=PATH, help="Use the probe dataset that --out wrote.  [default: render one]")
@click.option("--identities", type=int, help="Identity count; more narrow the intervals.  [default: 200]")
@click.option("--seed", type=int, help="Random seed of the identities.  [default: 0]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with values as fractions.")
@click.option("--report", type=FILE, help="Write an .html page, with example pairs.")
@click.option("--chart", type=FILE, help="Write a chart that compares the models: .png, .svg or .pdf.")
@click.option("--name", "names", multiple=True, help="The name in tables, once for each model.")
@click.option("--grey", is_flag=True, help="Convert all images to grey first.")
@model_options
@click.option("--workers", type=int, help="Rendering processes.  [default: all cores]")
@click.option("--force", is_flag=True, help="Replace output files, and a different dataset in --out.")
def probe(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Test whether MODEL matches the person or the clothes.

    It changes one factor of a rendered image at a time. MODEL is anything that `embed` accepts, or a file of
    embeddings of the probe dataset.
    """
    if not models:
        get_source = click.get_current_context().get_parameter_source
        explicit_options = {name for name in options if get_source(name) is not ParameterSource.DEFAULT}
        if not options["out"] or as_json or not explicit_options <= set(RENDER_OPTIONS):
            raise click.UsageError("Pass a MODEL to probe, or only --out DIRECTORY to render the dataset.")
        return _render_dataset(
            **{name: options[name] for name in RENDER_OPTIONS if options[name] is not None}
        )
    output_files = [path for path in (options["report"], options["chart"]) if path]
    check_output_paths(files=output_files, force=options["force"])  # the library function checks the inputs
    from casebench.studies.probe import api as study

    disable_malloc_trim()
    with open_progress_bar() as progress:
        result = study.probe(models, **options, progress=progress).to_dict()
    echo(json.dumps(result, indent=2) if as_json else "\n".join(_format_result(result)))
    for path in output_files:
        echo(f"Wrote {click.format_filename(path)}.", err=True)


def _render_dataset(out: Path, **options: Any) -> None:
    from casebench.synthesis.probe.api import make_probe

    with open_progress_bar() as progress:
        print_generation_summary(make_probe(out, **options, progress=progress))
    echo(f"Embed every image, then:\n  casebench probe embeddings.csv --dataset {shlex.quote(str(out))}")


def _format_result(result: dict[str, Any]) -> Iterator[str]:
    from casebench.cli.tables import describe_dataset, escape_unprintable, format_table
    from casebench.report.probe.tables import build_choice_table, build_factor_table, list_probe_notes

    description = describe_dataset("probe", result["edition"], result["fingerprint"])
    yield f"{description}, {result['people']:,} identities"
    question = "The same person in other clothes, or another person in the same clothes?"
    tables = [(model["model"], build_factor_table(model)) for model in result["models"]]
    tables.append((question, build_choice_table(result)))
    for heading, table in tables:
        column_names, *rows = table.to_text_rows()
        yield "\n" + click.style(escape_unprintable(heading), bold=True)
        yield format_table(column_names, rows, table.text_column_count)
    yield ""
    yield from list_probe_notes(result)
