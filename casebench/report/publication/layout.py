"""Lay out records as a table: means over seeds, the best score of each column, and notes."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from casebench.core.errors import CasebenchError
from casebench.report.boards import PRIMARY_SCORES
from casebench.report.publication.readers import CitedRow
from casebench.report.publication.records import ScoreRecord, TestSpec
from casebench.report.publication.selection import (
    Column,
    build_columns,
    check_seeds_agree,
    find_columns,
    group_rows,
)
from casebench.report.text_table import MISSING_VALUE, find_shared_suffix
from casebench.scoring.results import format_dataset_title

MAX_CELL_COUNT = 100_000
CITED_MARK = "†"
SUFFIX_MARK = "*"
_SETTING_NOTES = {"CC": "CC: clothes change.", "SC": "SC: same clothes."}


class Text(NamedTuple):
    value: str
    is_latex: bool = False  # the user declared it as LaTeX, so it is not escaped in that format


class ScoreCell(NamedTuple):
    mean: str = MISSING_VALUE
    std: str = ""
    is_best: bool = False
    is_lower_bound: bool = False


class TableRow(NamedTuple):
    name: Text
    cells: list[ScoreCell]  # one for each column group and score
    mark: str = ""  # refers to a note
    backbone: str | None = None
    methods: Sequence[str] = ()  # the names of its results


@dataclass(frozen=True)
class PublicationTable:
    groups: list[tuple[Text, Text]]  # the dataset and the setting of each column group
    score_names: Sequence[str]
    sections: list[list[TableRow]]  # separated by rules
    caption: Text
    label: str = ""
    notes: Sequence[str] = ()
    comments: Sequence[str] = ()  # provenance that is not typeset

    @property
    def rows(self) -> list[TableRow]:
        return [row for section in self.sections for row in section]

    def describe_merged_rows(self) -> list[str]:
        """Return a line for each row of several methods, by which to check what its patterns matched."""
        return [f"{row.name.value}: {', '.join(row.methods)}" for row in self.rows if len(row.methods) > 1]

    @property
    def has_backbone_column(self) -> bool:
        return len({row.backbone for row in self.rows} - {None}) > 1


@dataclass(frozen=True)
class TableOptions:
    """The parameters of `make_table`."""

    rows: Mapping[str, Sequence[str]] = field(default_factory=dict)
    columns: Sequence[str] = ()
    scores: Sequence[str] = PRIMARY_SCORES
    headings: Mapping[str, str] = field(default_factory=dict)
    caption: str | None = None
    latex_names: bool = False
    decimals: int = 1


def derive_label(path: Path) -> str:
    """Return the default LaTeX label of the table in `path`, so that two files do not share one."""
    return f"tab:{re.sub(r'[^A-Za-z0-9]+', '-', path.stem).strip('-') or 'results'}"


def format_score_heading(score_name: str) -> str:
    return score_name.replace("rank", "Rank-")


def build_table(
    records: Sequence[ScoreRecord], options: TableOptions, cited_rows: Sequence[CitedRow] = ()
) -> PublicationTable:
    """Return the table of `records`, below the section of `cited_rows`."""
    all_columns = build_columns(records)
    records_by_row = group_rows(records, options.rows)
    used_tests = {record.test for row_records in records_by_row.values() for record in row_records}
    columns = [column for column in all_columns if column.test in used_tests]
    if options.columns:
        matches = (find_columns(all_columns, pattern, "columns (--column)") for pattern in options.columns)
        columns = list(dict.fromkeys(column for match in matches for column in match))
    if (len(records_by_row) + len(cited_rows)) * len(columns) > MAX_CELL_COUNT:
        raise CasebenchError(
            f"The table has over {MAX_CELL_COUNT:,} cells. Set rows (--row) or columns (--column)."
        )

    cells_by_row = _group_cells(records_by_row, columns, keep_empty_rows=bool(options.rows))
    shared_suffix = None if options.rows else find_shared_suffix(list(cells_by_row))
    cited_section = [
        _build_row(name, cells, options, is_cited=True)._replace(mark=CITED_MARK)
        for name, cells in _group_cited_cells(cited_rows, all_columns, columns).items()
    ]
    measured_section = []
    for name, cells in cells_by_row.items():
        short_name = name.removesuffix(shared_suffix or "")
        row = _build_row(short_name, cells, options)
        measured_section.append(row._replace(mark=SUFFIX_MARK) if short_name != name else row)
    sections = _mark_best([section for section in (cited_section, measured_section) if section])

    groups = _build_headings(columns, options)
    seed_counts = {len(cell) for cells in cells_by_row.values() for cell in cells}
    notes = list(_describe_cells(sections, groups, seed_counts))
    if any(column.test.protocol.endswith("-seeded") for column in columns):
        notes.append("Seeded trials are not the official ones.")
    if shared_suffix:
        notes.append(f"{SUFFIX_MARK} {shared_suffix.strip()[1:-1]}.")
    if cited_section:
        notes.append(f"{CITED_MARK} As published; not measured here.")
    default_caption = f"{' and '.join(map(format_score_heading, options.scores))} (%)."
    return PublicationTable(
        groups=groups,
        score_names=options.scores,
        sections=sections,
        caption=Text(options.caption, options.latex_names) if options.caption else Text(default_caption),
        notes=notes,
        comments=[_describe_test(column.test) for column in columns],
    )


type _Cells = list[list[ScoreRecord]]  # of one row: for each column group, one record per seed


def _group_cells(
    records_by_row: Mapping[str, Sequence[ScoreRecord]], columns: Sequence[Column], keep_empty_rows: bool
) -> dict[str, _Cells]:
    cells_by_row = {}
    for name, records in records_by_row.items():
        records_by_test = defaultdict(list)
        for record in records:
            records_by_test[record.test].append(record)
        cells = [records_by_test[column.test] for column in columns]
        for cell in cells:
            check_seeds_agree(name, cell)
        if keep_empty_rows or any(cells):
            cells_by_row[name] = cells
    return cells_by_row


def _group_cited_cells(
    cited_rows: Sequence[CitedRow], all_columns: Sequence[Column], columns: Sequence[Column]
) -> dict[str, _Cells]:
    records_by_row: dict[str, list[ScoreRecord]] = defaultdict(list)
    for row in cited_rows:
        column, *other_columns = find_columns(all_columns, row.column, row.location)
        if other_columns:
            raise CasebenchError(
                f"{row.location}: {row.column!r} matches several columns. Add its setting, such as "
                f"{column.setting!r}."
            )
        if any(record.test == column.test for record in records_by_row[row.method]):
            raise CasebenchError(
                f"{row.location}: {row.method!r} has two rows for {row.column!r}. Remove one."
            )
        records_by_row[row.method].append(ScoreRecord(row.method, column.test, row.scores, {}))
    return _group_cells(records_by_row, columns, keep_empty_rows=False)


def _build_row(name: str, cells: _Cells, options: TableOptions, is_cited: bool = False) -> TableRow:
    score_cells = []
    for records in cells:
        for score_name in options.scores:
            values = [100 * score for record in records if (score := record.scores[score_name]) is not None]
            if not values or len(values) < len(records):
                score_cells.append(ScoreCell())
                continue
            is_partial = not is_cited and any(record.is_lower_bound for record in records)
            cell = ScoreCell(
                mean=f"{statistics.fmean(values):.{options.decimals}f}",
                std=f"{statistics.stdev(values):.{options.decimals}f}" if len(values) > 1 else "",
                is_lower_bound=is_partial and score_name == "mAP",
            )
            score_cells.append(cell)
    backbones = dict.fromkeys(record.details.get("backbone") for records in cells for record in records)
    backbone = ", ".join(filter(None, backbones)) or None
    methods = list(dict.fromkeys(record.method for records in cells for record in records))
    return TableRow(Text(name, options.latex_names), score_cells, backbone=backbone, methods=methods)


def _mark_best(sections: list[list[TableRow]]) -> list[list[TableRow]]:
    """Mark the highest printed score of each column that has at least two. Ties are all marked."""
    best_means = []
    for cells in zip(*(row.cells for section in sections for row in section), strict=True):
        means = [cell.mean for cell in cells if cell.mean != MISSING_VALUE]
        best_means.append(max(means, key=float) if len(means) > 1 else None)

    def mark_row(row: TableRow) -> TableRow:
        pairs = zip(row.cells, best_means, strict=True)
        return row._replace(cells=[cell._replace(is_best=cell.mean == best) for cell, best in pairs])

    return [list(map(mark_row, section)) for section in sections]


def _build_headings(columns: Sequence[Column], options: TableOptions) -> list[tuple[Text, Text]]:
    names = {name.casefold(): name for column in columns for name in (column.dataset, column.setting)}
    replacements = {}
    for old_name, new_name in options.headings.items():
        if old_name.casefold() not in names:
            raise CasebenchError(
                f"headings (--heading): the table has no heading {old_name!r}. Choose from: "
                f"{', '.join(map(repr, names.values()))}."
            )
        replacements[old_name.casefold()] = Text(new_name, options.latex_names)

    def get_heading(name: str) -> Text:
        return replacements.get(name.casefold(), Text(name))

    return [(get_heading(column.dataset), get_heading(column.setting)) for column in columns]


def _describe_cells(
    sections: list[list[TableRow]], groups: list[tuple[Text, Text]], seed_counts: set[int]
) -> Iterator[str]:
    abbreviations = {setting.value.partition(",")[0] for _, setting in groups}
    yield from (note for abbreviation, note in _SETTING_NOTES.items() if abbreviation in abbreviations)
    if counts := sorted(count for count in seed_counts if count > 1):
        count_text = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        yield f"Mean ± standard deviation over {count_text} seeds."
    if any(cell.is_lower_bound for section in sections for row in section for cell in row.cells):
        yield "≥ marks a lower bound from a partial ranking."


def _describe_test(test: TestSpec) -> str:
    title = format_dataset_title(test.dataset, test.edition, test.fingerprint)
    return ", ".join([title, f"{test.protocol} protocol", *test.variants])
