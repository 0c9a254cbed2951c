"""The probe's tables for the terminal and the page. `probe` is the output of `probe --json`."""

from typing import Any

from casebench.report.text_table import TableCell, TextTable, format_percent


def build_choice_table(probe: dict[str, Any]) -> TextTable:
    rows = [
        [
            TableCell(model["model"]),
            TableCell(model["metric"]),
            _format_estimate(model["chooses_person"]),
            TableCell(format_percent(model["ties"]), model["ties"]),
        ]
        for model in probe["models"]
    ]
    return TextTable(
        ["model", "distance", "chooses the person", "ties (count half)"], rows, text_column_count=2
    )


def build_factor_table(model: dict[str, Any]) -> TextTable:
    rows = [
        [TableCell(factor), _format_estimate(effect["shift"]), _format_estimate(effect["rank1_cost"])]
        for factor, effect in model["factors"].items()
    ]
    return TextTable(["what changes", "shift", "rank-1 cost"], rows)


def list_probe_notes(probe: dict[str, Any]) -> list[str]:
    return [
        "Values are percentages. Intervals come from resampling identities.",
        "Clothes combines colour and garment. Person combines hair, skin, body shape, face and gait.",
        "Shift is how far a change moves the embedding, where an unrelated image is at 100.",
        f"Rank-1 cost is the drop in rank-1 from that change alone, among the {probe['people']:,} originals.",
    ]


def _format_estimate(estimate: dict[str, Any]) -> TableCell:
    interval = "-".join(map(format_percent, estimate["interval"]))
    return TableCell(format_percent(estimate["value"]), estimate["value"], interval)
