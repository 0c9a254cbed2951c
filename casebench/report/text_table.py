"""Leaderboards as formatted text, shared by the terminal, HTML and Markdown writers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from casebench.report.boards import MAX_GROUPED_STANDINGS, PRIMARY_SCORES, Board, leaderboard
from casebench.scoring.results import SCORE_LABELS

MISSING_VALUE = "-"
LOWER_BOUND_NOTE = (
    "≥ marks a lower bound: some matches are not in the submitted lists, so the row is not tested. "
    f"{MISSING_VALUE} is a score that the lists do not determine."
)
_SIGNIFICANCE_HEADINGS = {"group": "group", "p_leader": "p vs leader", "p_next": "p vs next"}


@dataclass(frozen=True)
class TableCell:
    text: str
    value: float | None = None  # the sort key
    interval: str = ""

    @property
    def name_and_suffix(self) -> tuple[str, str]:
        return split_label_suffix(self.text)


@dataclass(frozen=True)
class TextTable:
    column_names: list[str]
    rows: list[list[TableCell]]
    text_column_count: int = 1  # the count of leading text columns; the rest are numeric

    def is_text_column(self, index: int) -> bool:
        return index < self.text_column_count

    def to_text_rows(self) -> list[list[str]]:
        """Return the header and the rows as strings, with each interval in a separate column."""
        column_count = len(self.column_names)
        has_intervals = [any(row[index].interval for row in self.rows) for index in range(column_count)]
        header = [TableCell(name, interval="95% interval") for name in self.column_names]
        text_rows = []
        for row in [header, *self.rows]:
            texts = []
            for cell, has_interval in zip(row, has_intervals, strict=True):
                texts.append(cell.text)
                if has_interval:
                    texts.append(cell.interval or MISSING_VALUE)
            text_rows.append(texts)
        return text_rows


def format_percent(fraction: float | None) -> str:
    return MISSING_VALUE if fraction is None else f"{100 * fraction:.1f}"


def split_label_suffix(label: str) -> tuple[str, str]:
    """Split "PCB (reimplemented)" into "PCB" and " (reimplemented)"."""
    start = label.find(" (")
    return (label[:start], label[start:]) if start > 0 and label.endswith(")") else (label, "")


def find_shared_suffix(labels: Sequence[str]) -> str | None:
    """Return the most common suffix such as " (reimplemented)", if at least two of `labels` have it."""
    counts = Counter(suffix for _, suffix in map(split_label_suffix, labels) if suffix)
    return next((suffix for suffix, count in counts.most_common(1) if count > 1), None)


def build_leaderboard_table(board: Board, scores_first: bool = False) -> TextTable:
    """Format `board`. Omit the seed count if it is always 1, and the significance tests if there is one row.

    `scores_first` moves the main scores next to the method, for narrow viewports.
    """
    frame = leaderboard(board)
    text_names = ["method", *board.detail_names]
    seed_names = ["seeds"] if (frame["seeds"] > 1).any() else []
    significance_names = list(_SIGNIFICANCE_HEADINGS) if len(frame) > 1 else []
    if len(frame) > MAX_GROUPED_STANDINGS:
        significance_names.remove("group")
    if scores_first:
        leading_names = ["method", "mAP", "rank1", *significance_names[:1]]
        names = list(
            dict.fromkeys([*leading_names, *SCORE_LABELS, *significance_names, *seed_names, *text_names])
        )
    else:
        names = [*text_names, *seed_names, *SCORE_LABELS, *significance_names]
    rows = [
        [_format_cell(row, name, standing.is_lower_bound) for name in names]
        for row, standing in zip(frame.iter_rows(named=True), board.ranked_standings, strict=True)
    ]
    headings = SCORE_LABELS | _SIGNIFICANCE_HEADINGS
    return TextTable(
        [headings.get(name, name) for name in names], rows, 1 if scores_first else len(text_names)
    )


def list_board_notes(board: Board) -> list[str]:
    """Return the footnotes of the table of `board`."""
    if not board.standings:
        return [*board.notes, "No method has been scored on this test."]
    notes = list(board.notes)
    if any(standing.is_lower_bound for standing in board.standings):
        notes.append(LOWER_BOUND_NOTE)
    if board.reference_result.protocol.endswith("-seeded"):
        notes.append("These trials are seeded, and are not the official ones.")
    return notes


def describe_board(board: Board) -> str:
    """Return one sentence with the dataset, protocol and query count of `board`."""
    if not board.standings:
        return ""
    result = board.reference_result
    return f"{result.describe_dataset()}: {result.describe_evaluation()}."


def _format_cell(row: Mapping[str, Any], column_name: str, is_lower_bound: bool) -> TableCell:
    value = row[column_name]
    if value is None:
        return TableCell(MISSING_VALUE)
    if isinstance(value, str):
        return TableCell(value)
    if column_name == "seeds":
        return TableCell(str(value), value)
    if column_name.startswith("p_"):
        return TableCell("<0.001" if value < 0.001 else f"{value:.3f}", value)
    text = format_percent(value)
    if is_lower_bound and column_name == "mAP":
        text = f"≥{text}"
    interval = ""
    if column_name in PRIMARY_SCORES:
        if (std := row[f"{column_name}_sd"]) is not None:
            text += f" ± {format_percent(std)}"
        if (low := row[f"{column_name}_low"]) is not None:
            interval = f"{format_percent(low)}-{format_percent(row[f'{column_name}_high'])}"
    return TableCell(text, value, interval)
