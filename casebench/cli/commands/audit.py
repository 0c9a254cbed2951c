"""`casebench audit`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import PATH

if TYPE_CHECKING:
    from casebench.studies.audit.api import Audit
    from casebench.studies.audit.probes import LearnedAudit

FAULT_EXIT_CODE = 3  # 1 is invalid input, and 2 a usage error
REGION_SOURCE_NAMES = {
    "labels": "exact labels",
    "parser": "the clothes parser",
    "labels and parser": "labels and the parser",
}


@click.command()
@click.argument("dataset", type=PATH)
@click.option("--protocol", metavar="NAME", help="[default: clothes-changing if it applies, else the first]")
@click.option("--learned", is_flag=True, help="Also train probes on garments and on the background.")
@click.option("--parser", is_flag=True, help="Find regions with the parser even if there are exact labels.")
@click.option("--sample", default=100_000, help="Score the cues on at most this many test images.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON, with scores as fractions and all findings."
)
@click.option("--workers", type=int, help="Worker processes.  [default: all cores]")
def audit(dataset: Path, as_json: bool, **options: Any) -> None:
    """Check DATASET for shortcuts: backgrounds, kept clothes, shared identities and duplicate images.

    The exit status is 3 if it finds a fault.
    """
    from casebench.studies.audit import api as study

    with open_progress_bar() as progress:
        result = study.audit(dataset, **options, progress=progress)
    echo(json.dumps(result.to_dict(), indent=2) if as_json else "\n".join(_format_lines(result)))
    if result.faults:
        raise SystemExit(FAULT_EXIT_CODE)


def _format_lines(result: Audit) -> Iterator[str]:
    from casebench.cli.tables import describe_dataset, escape_unprintable, format_table
    from casebench.report.text_table import format_percent

    yield click.style(describe_dataset(result.dataset, result.edition, result.fingerprint), bold=True)
    image_count = f"{result.test_images:,}"
    if result.scored_images < result.test_images:
        image_count = f"a sample of {result.scored_images:,} of {image_count}"
    region_source = REGION_SOURCE_NAMES[result.regions]
    yield f"{result.protocol} protocol, {image_count} test images, regions from {region_source}\n"
    cue_rows = []
    for name, cue in result.cues.items():
        rank1_range, map_range = (
            "-".join(map(format_percent, bounds or [None])) for bounds in cue.intervals.values()
        )
        cue_rows.append(
            [name, cue.verdict, format_percent(cue.rank1), rank1_range, format_percent(cue.mAP), map_range]
        )
    for name, scores in (("  chance", result.chance), ("  limit", result.limits)):
        cue_rows.append([name, "", format_percent(scores["rank1"]), "", format_percent(scores["mAP"]), ""])
    cue_columns = ["cue alone", "verdict", "rank-1", "95% interval", "mAP", "95% interval"]
    yield format_table(cue_columns, cue_rows, 2) + "\n"
    if result.learned:
        yield from _format_probes(result.learned)
    check_rows = [
        [name, check.verdict, "-" if check.verdict == "not checked" else f"{check.count:,}"]
        for name, check in result.checks.items()
    ]
    yield format_table(["check", "verdict", "found"], check_rows, 2)
    yield "\nScores are percentages. A shortcut is a fault if a whole interval lies above its limit."
    for name, cue in result.cues.items():
        if cue.verdict == "unsure":
            yield f"Unsure about {name}: it is too close to its limit to decide with this many identities."
    if result.learned:
        yield "A probe's gain is what its pixels add to the blanked control, which sees only outlines."
        if names := [name for name, probe in result.learned.probes.items() if probe.verdict == "unsure"]:
            yield f"The probes cannot decide on: {', '.join(names)}. See docs/audit.md for the conditions."
    for fault in result.faults:
        yield click.style("Fault: ", fg="red", bold=True) + escape_unprintable(fault)
    if not result.faults:
        yield "No fault found."


def _format_probes(learned: LearnedAudit) -> Iterator[str]:
    from casebench.cli.tables import format_table
    from casebench.report.text_table import format_percent

    yield (
        f"Probes on {learned.images:,} images of {learned.identities:,} identities, "
        f"held out by {' and '.join(learned.held_out_by)}\n"
    )
    rows = [
        [
            name,
            probe.verdict,
            format_percent(probe.rank1),
            format_percent(probe.combined_rank1),
            f"{probe.gain:z.2f}",
            "{:z.2f} to {:z.2f}".format(*probe.interval) if probe.interval else "-",
            f"{probe.limit:.2f}" if probe.limit else "-",
        ]
        for name, probe in learned.probes.items()
    ]
    for name, rank1 in (("  blanked control", learned.blanked_rank1), ("  chance", learned.chance)):
        rows.append([name, "", format_percent(rank1), "", "", "", ""])
    columns = ["probe", "verdict", "rank-1", "with control", "gain, bits", "95% interval", "limit"]
    yield format_table(columns, rows, 2) + "\n"
