"""A publication table as a LaTeX float."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from casebench.core.markdown import replace_unprintable
from casebench.report.publication.layout import (
    PublicationTable,
    ScoreCell,
    TableRow,
    Text,
    format_score_heading,
)
from casebench.report.text_table import MISSING_VALUE

MAX_COLUMN_CHARACTERS = 62  # about what one column of a two-column page holds in \small
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "≥": r"$\geq$",
        "†": r"$^\dagger$",
    }
)


def format_latex(tables: Sequence[PublicationTable]) -> str:
    """Return a fragment for `\\input`, with one float for each of `tables`."""
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *map(_format_float, tables)]) + "\n"


def _format_float(table: PublicationTable) -> str:
    environment = "table*" if _estimate_width(table) > MAX_COLUMN_CHARACTERS else "table"
    text_column_count = 2 if table.has_backbone_column else 1
    score_columns = zip(*(row.cells for row in table.rows), strict=True)
    alignment = "".join("c" if any(cell.std for cell in cells) else "r" for cells in score_columns)
    lines = [
        *(f"% {_escape_latex(comment)}" for comment in (*table.comments, *table.describe_merged_rows())),
        rf"\begin{{{environment}}}[t]",
        r"\centering",
        rf"\caption{{{_format_text(table.caption)}}}",
        rf"\label{{{table.label}}}",
        r"\smallskip\small\setlength{\tabcolsep}{4pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% shrinks only if too wide",
        rf"\begin{{tabular}}{{{'l' * text_column_count}{alignment}}}",
        r"\toprule",
        *_format_header(table, text_column_count),
    ]
    for section in table.sections:
        lines += [r"\midrule", *(_format_row(row, table.has_backbone_column) for row in section)]
    lines += [r"\bottomrule", r"\end{tabular}}"]
    if table.notes:
        lines.append(rf"\par\smallskip{{\footnotesize {_escape_latex(' '.join(table.notes))}\par}}")
    return "\n".join([*lines, rf"\end{{{environment}}}"])


def _format_header(table: PublicationTable, text_column_count: int) -> Iterator[str]:
    score_count = len(table.score_names)
    datasets = [
        (name, score_count * len(list(groups)))
        for name, groups in groupby(dataset for dataset, _ in table.groups)
    ]
    settings = [(setting, score_count) for _, setting in table.groups]
    for spans in (datasets, settings):
        if not any(heading.value for heading, _ in spans):
            continue
        cells = [""] * text_column_count
        rules = []
        first_column = text_column_count + 1
        for heading, column_count in spans:
            cells.append(rf"\multicolumn{{{column_count}}}{{c}}{{{_format_text(heading)}}}")
            if heading.value:
                rules.append(rf"\cmidrule(lr){{{first_column}-{first_column + column_count - 1}}}")
            first_column += column_count
        yield " & ".join(cells) + r" \\"
        yield " ".join(rules)
    score_headings = list(map(format_score_heading, table.score_names)) * len(table.groups)
    yield " & ".join([*["Method", "Backbone"][:text_column_count], *score_headings]) + r" \\"


def _format_row(row: TableRow, has_backbone_column: bool) -> str:
    name = _format_text(row.name) + _escape_latex(row.mark)
    if name.startswith(("(", "[", "*")):  # a rule or a line break would parse it as an argument
        name = "{}" + name
    backbone = [_escape_latex(row.backbone or "--")] if has_backbone_column else []
    return " & ".join([name, *backbone, *map(_format_cell, row.cells)]) + r" \\"


def _format_cell(cell: ScoreCell) -> str:
    if cell.mean == MISSING_VALUE:
        return "--"
    prefix = r"$\geq$" if cell.is_lower_bound else ""
    mean = rf"\textbf{{{cell.mean}}}" if cell.is_best else cell.mean
    return prefix + mean + (rf"{{\scriptsize$\pm${cell.std}}}" if cell.std else "")


def _estimate_width(table: PublicationTable) -> int:
    """Return the width in characters. LaTeX commands in a name are not counted."""
    names = (
        re.sub(r"\\\w+\{[^}]*\}", "[0]", row.name.value) if row.name.is_latex else row.name.value
        for row in table.rows
    )
    width = max(map(len, names), default=0)
    if table.has_backbone_column:
        width += max(len(row.backbone or "") for row in table.rows) + 2
    has_std = any(cell.std for row in table.rows for cell in row.cells)
    group_width = len(table.score_names) * (10 if has_std else 7)
    return width + sum(max(group_width, len(setting.value) + 2) for _, setting in table.groups)


def _format_text(text: Text) -> str:
    return replace_unprintable(text.value) if text.is_latex else _escape_latex(text.value)


def _escape_latex(text: str) -> str:
    return re.sub(r'"([^"]*)"', r"``\1''", replace_unprintable(text).translate(_ESCAPES))
