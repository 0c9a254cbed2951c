"""Plain-text tables. They are never wrapped or truncated, so logs keep every digit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click
from rich.cells import cell_len

from casebench.cli.console import echo
from casebench.scoring.comparisons import Comparison, compare_with_first, group_comparable_results
from casebench.scoring.results import SCORE_LABELS, Result, format_dataset_title
from casebench.scoring.statistics import Interval
from casebench.scoring.verification import TASK_LABELS

if TYPE_CHECKING:
    from casebench.report.boards import Board


COLUMN_GAP = "  "


def format_table(
    column_names: Sequence[str], rows: Sequence[Sequence[str]], text_column_count: int = 1
) -> str:
    """Return a table whose leading text columns are left-aligned. Indented rows are dimmed."""
    escaped_rows = [[escape_unprintable(cell) for cell in row] for row in (column_names, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*escaped_rows, strict=True)]
    lines = []
    for row in escaped_rows:
        padded_cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            padded_cells.append(cell + padding if index < text_column_count else padding + cell)
        lines.append(click.style(COLUMN_GAP.join(padded_cells), dim=row[0].startswith(" ")))
    rule = "-" * (sum(widths) + len(COLUMN_GAP) * (len(widths) - 1))
    return "\n".join([lines[0], rule, *lines[1:]])


def describe_dataset(name: str, edition: str | None, fingerprint: str) -> str:
    return escape_unprintable(format_dataset_title(name, edition, fingerprint))


def escape_unprintable(text: str) -> str:
    """Return `text` with every non-printable character, newlines and tabs included, as an escape sequence."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_results(results: Sequence[Result]) -> None:
    """Print one table of percentages for each dataset and protocol, followed by footnotes."""
    for group in group_comparable_results(results):
        baseline = group[0]
        echo(describe_dataset(baseline.dataset, baseline.edition, baseline.fingerprint), bold=True)
        echo(baseline.describe_evaluation())
        rows = [row for result in group for row in _format_result_rows(result)]
        echo(format_table(["method", "distance", *SCORE_LABELS.values()], rows, text_column_count=2))
        if comparisons := compare_with_first(group):
            column_names = [f"against {baseline.method}", "score", "difference", "95% interval", "p"]
            rows = [_format_comparison_row(comparison) for comparison in comparisons]
            echo("\n" + format_table(column_names, rows, text_column_count=2))
        if baseline.verification:
            echo("\n" + _format_verification(group))
        echo("")
    for footnote in _list_footnotes(results):
        echo(footnote)


def format_leaderboard(leaderboard: Board) -> str:
    """Return `leaderboard` as a table of percentages, with its title and footnotes."""
    from casebench.report.text_table import build_leaderboard_table, describe_board, list_board_notes

    lines = [click.style(escape_unprintable(leaderboard.title), bold=True)]
    if leaderboard.standings:
        text_table = build_leaderboard_table(leaderboard)
        column_names, *rows = text_table.to_text_rows()
        lines.append(escape_unprintable(describe_board(leaderboard)))
        lines.append(format_table(column_names, rows, text_table.text_column_count))
    return "\n".join([*lines, *map(escape_unprintable, list_board_notes(leaderboard))])


def _format_result_rows(result: Result) -> Iterator[list[str]]:
    score_cells = _format_scores(result.scores, result.lower_bound)
    yield [result.method, result.describe_distance(), *score_cells]
    if any(result.intervals.values()):
        yield ["  95% interval", "", *map(_format_interval, result.intervals.values())]
    if result.best_case and (cells := _format_scores(result.best_case, result.lower_bound)) != score_cells:
        yield ["  if matches won ties", "", *cells]
    if result.cosine and (cells := _format_scores(result.cosine.scores, is_lower_bound=False)) != score_cells:
        yield ["", result.cosine.describe_distance(), *cells]


def _format_interval(interval: Interval | None) -> str:
    return f"{100 * interval[0]:.1f}-{100 * interval[1]:.1f}" if interval else "-"


def _format_verification(results: Sequence[Result]) -> str:
    """Return the table of the operating points of `results`, which have the same pairs."""
    rows = [
        [
            result.method,
            f"{TASK_LABELS[point.task]} {100 * point.false_accept_rate:g}%",
            f"{100 * point.true_accept_rate:.2f}",
            _format_interval(point.interval),
            f"{point.threshold:.6g}",
        ]
        for result in results
        for point in (result.verification.points if result.verification else ())
    ]
    counts = results[0].verification
    assert counts is not None
    return (
        f"{counts.genuine_pairs:,} genuine pairs, {counts.impostor_pairs:,} impostor pairs, "
        f"{counts.unknown_queries:,} unknown queries. A rate that allows no false accept is omitted.\n"
    ) + format_table(["method", "score", "value", "95% interval", "threshold"], rows, text_column_count=2)


def _format_scores(scores: Mapping[str, float | None], is_lower_bound: bool) -> list[str]:
    return [
        "-" if value is None else f"{'>=' if is_lower_bound and name == 'mAP' else ''}{100 * value:.2f}"
        for name, value in scores.items()
    ]


def _format_comparison_row(comparison: Comparison) -> list[str]:
    interval = comparison.interval
    return [
        comparison.method,
        SCORE_LABELS[comparison.score],
        f"{100 * comparison.difference:+.2f}",
        f"{100 * interval[0]:+.2f} to {100 * interval[1]:+.2f}" if interval else "-",
        f"{comparison.p_value:.4f}",
    ]


def _list_footnotes(results: Sequence[Result]) -> Iterator[str]:
    yield "Scores are percentages. Intervals come from resampling identities."
    if any(result.lower_bound for result in results):
        yield ">= marks a lower bound: some matches are not in the lists. - marks an unknown score."
    if any(result.protocol.endswith("-seeded") for result in results):
        yield "Seeded trials are not the official ones, which need --trials rand_perm_cam.mat."
