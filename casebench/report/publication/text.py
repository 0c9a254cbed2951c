"""A publication table as plain text and as Markdown, neither of which has merged cells."""

from casebench.core.markdown import escape_markdown, format_markdown_table
from casebench.report.publication.layout import PublicationTable, ScoreCell, format_score_heading
from casebench.report.text_table import MISSING_VALUE


def build_text_rows(table: PublicationTable) -> tuple[list[list[str]], int]:
    """Return three header rows (dataset, setting, score), then the body; and the count of text columns."""
    text_headings = ["Method", "Backbone"] if table.has_backbone_column else ["Method"]
    score_headings = list(map(format_score_heading, table.score_names))
    padding = [""] * len(text_headings)
    rows = [
        [*padding, *(group[level].value for group in table.groups for _ in score_headings)]
        for level in (0, 1)
    ]
    rows.append([*text_headings, *score_headings * len(table.groups)])
    for row in table.rows:
        texts = [row.name.value + row.mark, row.backbone or MISSING_VALUE][: len(text_headings)]
        rows.append([*texts, *map(_format_cell, row.cells)])
    return rows, len(text_headings)


def format_markdown(table: PublicationTable) -> str:
    text_rows, text_column_count = build_text_rows(table)
    header = [escape_markdown(" ".join(filter(None, texts))) for texts in zip(*text_rows[:3], strict=True)]
    body = [
        [
            *map(escape_markdown, texts[:text_column_count]),
            *(f"**{_format_cell(cell)}**" if cell.is_best else _format_cell(cell) for cell in row.cells),
        ]
        for row, texts in zip(table.rows, text_rows[3:], strict=True)
    ]
    blocks = [
        escape_markdown(table.caption.value),
        format_markdown_table([header, *body], text_column_count, is_escaped=True),
        escape_markdown(" ".join(table.notes)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _format_cell(cell: ScoreCell) -> str:
    return f"{'≥' if cell.is_lower_bound else ''}{cell.mean}{f' ± {cell.std}' if cell.std else ''}"
