"""Leaderboards as Markdown, CSV and LaTeX. User-supplied text is escaped in each format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from casebench.core.files import StrPath, atomic_write
from casebench.core.markdown import escape_markdown, format_markdown_table
from casebench.core.table_writer import write_table
from casebench.report.boards import Board, leaderboard
from casebench.report.output_paths import TABLE_SUFFIXES, check_report_path
from casebench.report.paper import build_paper_table, format_paper_caption, load_paper_scores
from casebench.report.publication.latex import format_latex
from casebench.report.publication.layout import (
    PublicationTable,
    ScoreCell,
    TableOptions,
    TableRow,
    Text,
    build_table,
    derive_label,
)
from casebench.report.publication.records import iterate_board_records
from casebench.report.significance import METHODOLOGY
from casebench.report.text_table import (
    TextTable,
    build_leaderboard_table,
    describe_board,
    format_percent,
    list_board_notes,
)

FORMAT_VERSION = 1  # of the CSV
MEASURED_SOURCE = "measured"
PAPER_SOURCE = "paper (other images)"
_RESULT_COLUMNS = ("dataset", "edition", "fingerprint", "protocol")
_METADATA_COLUMNS = ("board", "source", *_RESULT_COLUMNS)


def write_tables(path: StrPath, boards: Sequence[Board], *, paper_scores: bool = False) -> None:
    """Write the tables of `boards` to `path` in the format of its suffix, replacing it if it exists.

    With `paper_scores`, the source paper's table follows for each board that has one.
    """
    path = Path(path)
    check_report_path(path, TABLE_SUFFIXES, boards)
    suffix = path.suffix.lower()
    if suffix == ".csv":
        write_table(path, _build_csv_frame(boards, paper_scores))
        return
    if suffix == ".md":
        text = "\n\n".join(_generate_markdown_blocks(boards, paper_scores)) + "\n"
    else:
        text = format_latex(list(_generate_publication_tables(boards, derive_label(path), paper_scores)))
    with atomic_write(path) as file:
        file.write(text.encode())


def _build_csv_frame(boards: Sequence[Board], paper_scores: bool) -> pl.DataFrame:
    """Concatenate the leaderboards of `boards`, followed by the paper's rows. Text columns come first."""
    leading_columns = [*_METADATA_COLUMNS, "method"]
    empty_frame = pl.DataFrame(schema=dict.fromkeys(leading_columns, pl.String))
    measured_frames = [_build_measured_rows(board) for board in boards if board.standings]
    paper_frames = [
        load_paper_scores(board.paper).with_columns(
            board=pl.lit(board.title), source=pl.lit(PAPER_SOURCE), dataset=pl.lit(board.paper[1])
        )
        for board in boards
        if board.paper and paper_scores
    ]
    frame = pl.concat([empty_frame, *measured_frames, *paper_frames], how="diagonal")
    detail_columns = [name for board in boards for name in board.detail_names if name in frame.columns]
    text_columns = list(dict.fromkeys([*leading_columns, *detail_columns]))
    return frame.select(*frame[text_columns], *frame.drop(text_columns), format_version=FORMAT_VERSION)


def _build_measured_rows(board: Board) -> pl.DataFrame:
    # A detail's name becomes a header cell, so it must neither be a formula nor shadow a built-in column.
    escaped_names = {
        name: f"'{name}"
        for name in board.detail_names
        if name in (*_METADATA_COLUMNS, "lower_bound", "format_version") or re.match(r"[=+\-@\t\r]", name)
    }
    frame = leaderboard(board).rename(escaped_names)
    return frame.with_columns(
        lower_bound=pl.Series([standing.is_lower_bound for standing in board.ranked_standings]),
        board=pl.lit(board.title),
        source=pl.lit(MEASURED_SOURCE),
        **{name: pl.lit(getattr(board.reference_result, name), pl.String) for name in _RESULT_COLUMNS},
    )


def _generate_markdown_blocks(boards: Sequence[Board], paper_scores: bool) -> Iterator[str]:
    for board in boards:
        yield f"## {escape_markdown(board.title)}"
        if board.standings:
            yield escape_markdown(describe_board(board))
            yield _format_text_table(build_leaderboard_table(board))
        yield from map(escape_markdown, list_board_notes(board))
        if board.paper and paper_scores:
            yield "### In the paper"
            yield escape_markdown(format_paper_caption(board.paper))
            yield _format_text_table(build_paper_table(board.paper))
    yield f"## How to read the tables\n\n{METHODOLOGY}"


def _format_text_table(table: TextTable) -> str:
    return format_markdown_table(table.to_text_rows(), table.text_column_count)


def _generate_publication_tables(
    boards: Sequence[Board], label: str, paper_scores: bool
) -> Iterator[PublicationTable]:
    """Yield one table with a column group for each of `boards`, then any of the source paper's tables."""
    if records := list(iterate_board_records(boards)):
        table = build_table(records, TableOptions())
        yield replace(
            table,
            label=label,
            comments=[*table.comments, *(note for board in boards for note in board.notes)],
        )
    paper_tables = dict.fromkeys(board.paper for board in boards if board.paper and paper_scores)
    for number, paper_table in enumerate(paper_tables, 1):
        scores = load_paper_scores(paper_table)
        yield PublicationTable(
            groups=[(Text(paper_table[1]), Text(paper_table[2].replace("_", " ")))],
            score_names=scores.columns[1:],
            sections=[
                [
                    TableRow(Text(method), [ScoreCell(format_percent(value)) for value in values])
                    for method, *values in scores.rows()
                ]
            ],
            caption=Text("The source paper's scores (%)."),
            label=f"{label}-paper-{number}",
            notes=[format_paper_caption(paper_table)],
        )
