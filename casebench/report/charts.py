"""Draw CMC, confidence-interval and t-SNE plots. None of them relies on colour alone."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle

from casebench.core.markdown import replace_unprintable
from casebench.core.thread_pool import parallel_map
from casebench.report.boards import Board, leaderboard, select_detailed_standings
from casebench.report.scorecards.tsne import Sample, compute_tsne
from casebench.report.text_table import find_shared_suffix

FIGURE_WIDTH = 5.2  # inches
COLUMN_WIDTH = 3.4  # inches: one column of a two-column paper
FOOTNOTE_HEIGHT = 0.2  # inches
MAX_CMC_RANK = 20
CMC_TICKS = (1, 5, 10, 15, MAX_CMC_RANK)
LEGEND_CHARACTERS_PER_INCH = 8.5  # of the figure's width
TICK_CHARACTERS_PER_INCH = 6.6
COLOURS = ("#1f5fa8", "#e06c00", "#1a8a5a", "#c22f3d", "#7d55b5", "#8a5a3c", "#d060b0", "#58a9d6")
LINE_STYLES = ("-", "--", ":", "-.")
MARKERS = "os^DvP<X>*"
# Without timestamps, the files are reproducible.
METADATA_BY_SUFFIX: dict[str, dict[str, Any]] = {
    ".png": {},
    ".svg": {"Date": None},
    ".pdf": {"CreationDate": None},
}
_RC_PARAMS = {
    "text.parse_math": False,  # a dollar sign in a method's name is literal
    "svg.fonttype": "none",
    "svg.hashsalt": "casebench",  # for reproducible element ids
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "font.size": 9.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b95a3",
    "axes.axisbelow": True,
    "grid.color": "#e6eaee",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Override the user's matplotlibrc. Figures must be both created and saved inside this context."""
    with style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a browser uses its own fonts
        yield


def precompute_tsne(boards: Sequence[Board]) -> None:
    """Fill the cache of `compute_tsne` for every t-SNE plot of `boards`, in parallel."""
    samples = [
        standing.cards[0].sample for board in boards for standing in select_detailed_standings(board, boards)
    ]
    list(parallel_map(compute_tsne, filter(None, samples)))


def plot_cmc(board: Board, width: float = FIGURE_WIDTH) -> Figure:
    """Plot the CMC curve of each standing of `board`, averaged over seeds."""
    labels, footnote = _abbreviate_labels(board, int(LEGEND_CHARACTERS_PER_INCH * width))
    legend_column_count = 2 if max(map(len, labels)) <= 7.2 * width - 8 else 1
    legend_row_count = math.ceil(len(labels) / legend_column_count)
    figure = _create_figure(
        width, min(0.6 * width, 2.6), left=0.55, bottom=0.6 + 0.16 * legend_row_count, footnote=footnote
    )
    axes = figure.subplots()
    ranks = range(1, MAX_CMC_RANK + 1)
    lines = []
    for index, standing in enumerate(board.ranked_standings):
        seed_curves = [
            scorecard.result.outcomes.compute_cmc(MAX_CMC_RANK)[:MAX_CMC_RANK] for scorecard in standing.cards
        ]
        curve = np.mean(seed_curves, axis=0)
        lines += axes.plot(
            ranks,
            100 * curve,
            color=_get_colour(index),
            linestyle=LINE_STYLES[index % len(LINE_STYLES)],
            linewidth=1.2,
            marker=MARKERS[index % len(MARKERS)],
            markevery=[rank - 1 for rank in CMC_TICKS],
            markersize=4.5,
            markerfacecolor="white" if index // len(MARKERS) % 2 else _get_colour(index),
            clip_on=False,
        )
    axes.set(xlabel="rank", ylabel="matched (%)", xlim=(1, MAX_CMC_RANK), xticks=CMC_TICKS)
    axes.set_ylim(0, min(max(axes.get_ylim()[1], 1), 100))
    axes.grid()
    figure.legend(
        lines,
        labels,
        loc="lower center",
        bbox_to_anchor=(0.5, FOOTNOTE_HEIGHT / figure.get_figheight() if footnote else 0),
        ncols=legend_column_count,
        borderaxespad=0,
        columnspacing=1,
        handlelength=3,
        labelspacing=0.3,
    )
    return figure


def plot_intervals(board: Board, width: float = FIGURE_WIDTH) -> Figure:
    """Plot the mAP of each standing of `board`, with its confidence interval and a tick for each seed."""
    frame = leaderboard(board)
    labels, footnote = _abbreviate_labels(board, int(TICK_CHARACTERS_PER_INCH * width))
    labels = [
        f"{label} (≥)" if standing.is_lower_bound else label
        for label, standing in zip(labels, board.ranked_standings, strict=True)
    ]
    figure = _create_figure(
        width,
        0.26 * max(len(frame), 3),
        left=0.3 + 0.068 * max(map(len, labels)),
        bottom=0.5,
        footnote=footnote,
    )
    axes = figure.subplots()
    row_indices = range(len(frame))
    colours = [_get_colour(index) for index in row_indices]
    low, mean, high = (100 * frame[name].to_numpy() for name in ("mAP_low", "mAP", "mAP_high"))
    axes.hlines(row_indices, low, high, colours, linewidth=5, alpha=0.35)
    axes.scatter(mean, row_indices, s=22, c=colours, zorder=3, clip_on=False)
    for index, standing in enumerate(board.ranked_standings):
        seed_maps = 100 * standing.get_seed_scores("mAP")
        if len(seed_maps) > 1:
            axes.plot(seed_maps, [index] * len(seed_maps), "|", color=colours[index], markersize=9)
    axes.set_yticks(row_indices, labels, fontsize=8.5)
    has_lower_bound = any(standing.is_lower_bound for standing in board.standings)
    axes.set(
        xlabel="mAP (%); ≥ lower bound" if has_lower_bound else "mAP (%)",
        xlim=(0, min(max(axes.get_xlim()[1], 1), 100)),
        ylim=(len(frame) - 0.4, -0.6),
    )
    axes.grid(axis="x")
    return figure


def plot_tsne(sample: Sample, width: float = FIGURE_WIDTH) -> Figure:
    """Plot the t-SNE of `sample` coloured by identity and, if it has outfit labels, again by outfit."""
    figure = _create_figure(width, 0.48 * width, left=0.02, bottom=0.02, top=0.25)
    positions = compute_tsne(sample)
    panels = figure.subplots(1, 2 if len(sample.outfits) else 1, squeeze=False)[0]
    marker_size = 3 * width
    _scatter_by_label(panels[0], positions, sample.people, marker_size)
    if sample.colours is not None:
        upper_colours, lower_colours = sample.colours[sample.outfits].T
        x, y = positions.T
        panels[1].scatter(x, y, s=1.3 * marker_size, c=lower_colours, edgecolors="#5b6675", linewidths=0.25)
        panels[1].scatter(
            x, y, s=1.3 * marker_size, c=upper_colours, marker=MarkerStyle("o", "top"), linewidths=0
        )
    elif len(sample.outfits):
        _scatter_by_label(panels[1], positions, sample.outfits, marker_size)
    for axes, title in zip(panels, ("by identity", "by outfit"), strict=False):
        axes.set(title=title, xticks=[], yticks=[], box_aspect=1)
        axes.spines[:].set(visible=True, color="#dde2e8")
    return figure


def _create_figure(
    width: float, axes_height: float, left: float, bottom: float, top: float = 0.1, footnote: str = ""
) -> Figure:
    """Return a figure with fixed margins, in inches. Matplotlib's layout engines would double the time."""
    if footnote:
        bottom += FOOTNOTE_HEIGHT
    height = bottom + axes_height + top
    figure = Figure((width, height), dpi=170)
    figure.subplots_adjust(
        left=left / width,
        bottom=bottom / height,
        right=1 - 0.12 / width,
        top=1 - top / height,
        wspace=0.04,
    )
    if footnote:
        figure.text(0.98, 0.04 / height, footnote, ha="right", va="bottom", fontsize=8, color="#5b6675")
    return figure


def _scatter_by_label(axes: Axes, positions: np.ndarray, labels: np.ndarray, size: float) -> None:
    """Encode `labels` as marker and fill, which distinguish 30 labels in greyscale. Hue is redundant."""
    hues = np.array([to_rgb(colour) for colour in COLOURS])[labels % len(COLOURS)]
    fill_indices = labels // len(MARKERS) % 3
    fills = np.stack([0.45 * hues, np.ones_like(hues), 0.35 + 0.65 * hues])[fill_indices, range(len(labels))]
    for marker_index, marker in enumerate(MARKERS):
        mask = labels % len(MARKERS) == marker_index
        x, y = positions[mask].T
        axes.scatter(x, y, s=size, c=fills[mask], marker=marker, edgecolors=0.6 * hues[mask], linewidths=0.35)


def _abbreviate_labels(board: Board, max_length: int) -> tuple[list[str], str]:
    """Return the row labels and a footnote, which replaces a shared suffix such as "(reimplemented)"."""
    full_labels = [standing.label for standing in board.ranked_standings]
    shared_suffix = find_shared_suffix(full_labels)
    labels = [
        f"{truncate_middle(label.removesuffix(shared_suffix), max_length - 1)}*"
        if shared_suffix and label.endswith(shared_suffix)
        else truncate_middle(label, max_length)
        for label in full_labels
    ]
    footnote = f"* {truncate_middle(shared_suffix.strip()[1:-1], 80)}" if shared_suffix else ""
    return labels, footnote


def _get_colour(row_index: int) -> str:
    return COLOURS[row_index % len(COLOURS)]


def truncate_middle(label: str, max_length: int) -> str:
    """Shorten `label` in the middle, because names with a common prefix often differ at the end."""
    text = replace_unprintable(label)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-(max_length // 2 - 1) :]}"
