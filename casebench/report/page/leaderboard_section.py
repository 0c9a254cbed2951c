"""The section of the page for one leaderboard."""

from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from casebench.report.boards import Board, Standing, select_detailed_standings
from casebench.report.charts import plot_cmc, plot_intervals, plot_tsne, use_plot_style
from casebench.report.page.breakdowns import (
    break_down_by_camera_pair,
    break_down_by_factor,
    compute_max_map,
)
from casebench.report.page.markup import inline_figure, inline_thumbnail, render_template
from casebench.report.paper import build_paper_table, format_paper_caption
from casebench.report.text_table import (
    build_leaderboard_table,
    describe_board,
    format_percent,
    list_board_notes,
)
from casebench.report.thumbnails import STATUS_DESCRIPTIONS, STATUS_SYMBOLS, ThumbnailBuilder


class RenderedBoard(NamedTuple):
    html: Markup
    has_restricted_images: bool  # it embeds dataset images whose licence may forbid redistribution


@use_plot_style()
def render_board(
    board: Board, all_boards: Sequence[Board], include_photos: bool, paper_scores: bool
) -> RenderedBoard:
    """Return the HTML of `board`, which is one of the page's `all_boards`."""
    paper = None
    if board.paper and paper_scores:
        paper = {"caption": format_paper_caption(board.paper), "table": build_paper_table(board.paper)}
    if not board.standings:
        html = render_template("board.html", leaderboard=None, notes=list_board_notes(board), paper=paper)
        return RenderedBoard(html, has_restricted_images=False)

    detailed_standings = select_detailed_standings(board, all_boards)
    thumbnail_builder = ThumbnailBuilder.from_board(board, include_photos)
    dataset = thumbnail_builder.dataset
    test_images = thumbnail_builder.test_images
    galleries = [
        (standing.label, [(gallery, thumbnail_builder.build_row(gallery)) for gallery in ranked_galleries])
        for standing in detailed_standings
        if (ranked_galleries := standing.cards[0].galleries)
    ]
    samples = [
        (standing.label, sample) for standing in detailed_standings if (sample := standing.cards[0].sample)
    ]
    status_descriptions = dict(STATUS_DESCRIPTIONS)
    if not (dataset and dataset.shares_outfits):
        del status_descriptions["outfit"]
    html = render_template(
        "board.html",
        description=describe_board(board),
        leaderboard=build_leaderboard_table(board, scores_first=True),
        notes=list_board_notes(board),
        paper=paper,
        cmc_plot=inline_figure(plot_cmc(board), "CMC curves of every method"),
        interval_plot=inline_figure(plot_intervals(board), "Each method's mAP with its interval"),
        camera_breakdowns=break_down_by_camera_pair(board),
        factor_breakdowns=None if test_images is None else break_down_by_factor(board, test_images),
        galleries=galleries,
        thumbnail_builder=thumbnail_builder,
        status_descriptions=status_descriptions,
        symbols=STATUS_SYMBOLS,
        inline_thumbnail=inline_thumbnail,
        sample=samples[0][1] if samples else None,
        tsne_plots=[
            (label, inline_figure(plot_tsne(sample), f"t-SNE of {label}", rasterize=True))
            for label, sample in samples
        ],
        omissions={
            "cameras": _describe_omissions("cameras", board.ranked_standings),
            "galleries": _describe_omissions("galleries", detailed_standings),
            "sample": _describe_omissions("sample", detailed_standings),
        },
        detailed_count=len(detailed_standings),
        row_count=len(board.standings),
        has_multiple_seeds=any(len(standing.cards) > 1 for standing in board.standings),
        trial_count=board.reference_result.trials,
        is_expanded=len(all_boards) == 1,
        compute_max_map=compute_max_map,
        format_percent=format_percent,
    )
    return RenderedBoard(html, bool(dataset and thumbnail_builder.embedded_count and not dataset.is_rendered))


def _describe_omissions(field_name: str, standings: Sequence[Standing]) -> list[str]:
    """Return one sentence for each reason why `standings` lack the `Scorecard` field `field_name`."""
    labels_by_reason: dict[str, list[str]] = {}
    for standing in standings:
        if reason := standing.cards[0].left_out.get(field_name):
            labels_by_reason.setdefault(reason, []).append(standing.label)
    return [
        f"Omitted: {reason}."
        if len(labels) == len(standings)
        else f"Omitted for {', '.join(labels)}: {reason}."
        for reason, labels in labels_by_reason.items()
    ]
