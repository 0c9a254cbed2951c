"""`casebench explain`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import FILE, PATH, model_options
from casebench.core.output_paths import check_output_paths
from casebench.studies.explain.constants import (
    DEFAULT_EXAMPLE_COUNT,
    DEFAULT_PAIR_COUNT,
    DEFAULT_SAMPLE_COUNT,
)

if TYPE_CHECKING:
    from casebench.studies.explain.results import Explanation
    from casebench.studies.probe.metrics import Estimate


@click.command()
@click.argument("model")
@click.option("--dataset", type=PATH, required=True, help="The dataset whose queries and gallery are used.")
@click.option(
    "--out",
    type=FILE,
    help="The figure: .png, .svg or .pdf.  [default: the first unused of explain.png, explain-2.png, ...]",
)
@click.option("--pairs", default=DEFAULT_PAIR_COUNT, help="Queries to sample; more narrow the intervals.")
@click.option("--examples", default=DEFAULT_EXAMPLE_COUNT, help="How many of the queries get a heat map.")
@click.option("--samples", default=DEFAULT_SAMPLE_COUNT, help="Samples per heat map; more reduce its noise.")
@click.option("--seed", default=0, help="Random seed of the pairs and the samples.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with values as fractions.")
@click.option("--name", help="The model's name in the output.")
@click.option("--grey", is_flag=True, help="Convert all images to grey first.")
@model_options
@click.option("--force", is_flag=True, help="Replace --out if it exists.")
def explain(model: str, dataset: Path, out: Path | None, as_json: bool, force: bool, **options: Any) -> None:
    """Draw heat maps of what supports MODEL's matches.

    On a rendered dataset, it also measures the shares of the face, hair, skin, clothes and background. MODEL
    is anything that `embed` accepts.
    """
    from casebench.datasets.contact_sheet import find_unused_path
    from casebench.studies.explain import api as study

    out = out or find_unused_path(Path("explain.png"))
    check_output_paths(files=[out], force=force)  # the library function checks the inputs
    disable_malloc_trim()
    with open_progress_bar() as progress:
        result = study.explain(model, dataset, out, **options, progress=progress)
    echo(json.dumps(result.to_dict(), indent=2) if as_json else "\n".join(_format_result(result)))
    echo(f"Wrote {click.format_filename(out)}.", err=True)


def _format_result(result: Explanation) -> Iterator[str]:
    from casebench.cli.tables import describe_dataset, escape_unprintable, format_table

    yield click.style(describe_dataset(result.dataset, result.edition, result.fingerprint), bold=True)
    yield escape_unprintable(f"{result.model}, {result.metric} distance: {result.describe_pairs()}")
    yield "Mean margin: {} (95% interval {})".format(*_format_estimate(result.margin))
    yield "At 0 the match is as far from the query as other identities are, and at 100 it has its embedding."
    if not result.regions:
        yield "No shares by region: those need a rendered dataset's part maps."
        return
    names = ("area", "support", "contribution")
    rows = [
        [region, *(cell for name in names for cell in _format_estimate(getattr(summary, name)))]
        for region, summary in result.regions.items()
    ]
    yield "\n" + format_table(["region", *(cell for name in names for cell in (name, "95% interval"))], rows)
    yield "\nArea is the percentage of the pixels, and support that of the positive Shapley values."
    yield "Contribution is the mean signed value, in points of margin."
    yield "Intervals come from resampling identities."


def _format_estimate(estimate: Estimate | None) -> tuple[str, str]:
    if estimate is None:
        return "-", "-"
    low, high = estimate.interval
    return f"{100 * estimate.value:z.1f}", f"{100 * low:z.1f} to {100 * high:z.1f}"
