"""`report`: score submissions, and write their leaderboards."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths
from casebench.datasets.dataset import Dataset
from casebench.report.boards import PRIMARY_SCORES, Board, Standing
from casebench.report.output_paths import check_suffixes, list_dataset_files, to_paths
from casebench.report.paper import find_paper_table
from casebench.report.scorecards import Scorecard, score_with_datasets
from casebench.report.text_table import format_percent
from casebench.scoring.comparisons import group_comparable_results
from casebench.scoring.results import Result


def write_outputs(
    boards: Sequence[Board],
    page_path: Path | None,
    table_paths: Sequence[Path],
    plots_path: Path | None,
    *,
    photos: bool,
    paper_scores: bool,
    force: bool = True,
) -> list[Path]:
    """Write each requested file, or none if one of the paths is rejected. Return the paths.

    `force` applies to separate plot files, whose names a caller cannot check before scoring.
    """
    paths = [*([page_path] if page_path else []), *table_paths]
    if plots_path:
        from casebench.report.plots import list_plot_paths, write_plots

        plot_paths = list_plot_paths(plots_path, boards)
        if plot_paths != [plots_path]:
            check_output_paths(files=plot_paths, force=force)
        paths += plot_paths
    check_output_paths(files=paths, inputs=list_dataset_files(boards), force=True)
    for path in table_paths:
        from casebench.report.tables import write_tables

        write_tables(path, boards, paper_scores=paper_scores)
    if page_path:
        from casebench.report.page import write_report

        write_report(page_path, boards, photos=photos, paper_scores=paper_scores)
    if plots_path:
        write_plots(plots_path, boards, photos=photos)
    return paths


def report(
    submissions: StrPath | Sequence[StrPath],
    out: StrPath,
    dataset: StrPath | Dataset | None = None,
    *,
    table: StrPath | Sequence[StrPath] = (),
    plots: StrPath | None = None,
    photos: bool = False,
    paper_scores: bool = False,
    **options: Any,
) -> list[Board]:
    """Score `submissions` with the `options` of `evaluate`, write the page `out`, and return its boards.

    Existing outputs are replaced, unless they are inputs.
    """
    submission_paths = to_paths(submissions)
    page_path = Path(out)
    table_paths = to_paths(table)
    plots_path = Path(plots) if plots else None
    check_suffixes(page_path, table_paths, plots_path)
    check_output_paths(
        files=[page_path, *table_paths, plots_path],
        inputs=[*submission_paths, options.get("trials")],
        force=True,
    )
    boards = build_boards(score_with_datasets(submission_paths, dataset, **options))
    write_outputs(boards, page_path, table_paths, plots_path, photos=photos, paper_scores=paper_scores)
    return boards


def build_boards(scorecards_and_datasets: Sequence[tuple[Scorecard, Dataset | None]]) -> list[Board]:
    """Return one board for each dataset and protocol, with one row for each scorecard."""
    cards = {scorecard.result: scorecard for scorecard, _ in scorecards_and_datasets}
    datasets = {scorecard.result: dataset for scorecard, dataset in scorecards_and_datasets}
    boards = []
    for results in group_comparable_results(cards):
        first_result = results[0]
        board = Board(
            title=f"{first_result.dataset}: {first_result.describe_protocol()}",
            dataset=datasets[first_result],
            standings=[
                Standing(result.method, [cards[result]], {"distance": result.describe_distance()})
                for result in results
            ],
            paper=find_paper_table(datasets[first_result], first_result.protocol),
            notes=[note for result in results for note in _describe_alternative_scores(result)],
        )
        boards.append(board)
    return boards


def _describe_alternative_scores(result: Result) -> Iterator[str]:
    """Yield a note for optimistic tie-breaking and for cosine distance, where they change a printed score."""
    scores_by_condition = {
        "if matches won ties": result.best_case,
        "by cosine distance": result.cosine and result.cosine.scores,
    }
    for condition, scores in scores_by_condition.items():
        if scores and any(
            format_percent(scores[name]) != format_percent(result.scores[name]) for name in PRIMARY_SCORES
        ):
            summary = f"rank-1 {format_percent(scores['rank1'])}, mAP {format_percent(scores['mAP'])}"
            yield f"{result.method}, {condition}: {summary}."
