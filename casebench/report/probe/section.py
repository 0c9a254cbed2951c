"""The probe's section of a report page."""

from typing import Any

from casebench.datasets.dataset import Dataset
from casebench.report.page import Section
from casebench.report.page.markup import inline_figure, inline_thumbnail, render_template
from casebench.report.probe.chart import plot_probe
from casebench.report.probe.tables import build_choice_table, build_factor_table, list_probe_notes
from casebench.report.thumbnails import read_thumbnail

EXAMPLE_IDENTITY_COUNT = 3
THUMBNAIL_SIZE = (80, 160)  # width, height


def render_probe_section(probe: dict[str, Any], dataset: Dataset) -> Section:
    """Render `probe`, the output of `probe --json`, with example pairs from `dataset`."""
    examples = dataset.images.filter(dataset.images["identity"] <= EXAMPLE_IDENTITY_COUNT)
    thumbnails = {
        factor: [
            inline_thumbnail(read_thumbnail(dataset.root / path, THUMBNAIL_SIZE), str(factor))
            for path in rows["path"]
        ]
        for (factor,), rows in examples.group_by("factor", maintain_order=True)
    }
    html = render_template(
        "probe.html",
        probe=probe,
        chart=inline_figure(plot_probe(probe), "Each model's choice, and how far each factor moves it"),
        thumbnails=thumbnails,
        choice_table=build_choice_table(probe),
        factor_tables=[build_factor_table(model) for model in probe["models"]],
        notes=list_probe_notes(probe),
    )
    return Section("The person or the clothes?", html)
