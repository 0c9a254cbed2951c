"""Ranked galleries as a figure. Symbols and line styles mark the matches, so that it reads in greyscale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from casebench.report.scorecards.diagnostics import TOP_K, RankedGallery
from casebench.report.text_table import format_percent
from casebench.report.thumbnails import STATUS_DESCRIPTIONS, STATUS_SYMBOLS, Thumbnail

# In units of a thumbnail's width.
THUMBNAIL_HEIGHT = 2
COLUMN_PITCH = 1.14
ROW_PITCH = 2.6
LEFT_MARGIN = 0.65
QUERY_GAP = 0.3
BORDER_GAP = 0.08  # in greyscale, a border would merge with a dark image
LEGEND_HEIGHT = 0.22  # inches
PLACEHOLDER_COLOURS = ("#e6eaee", "#e6eaee")
_BORDER_STYLES: dict[str, dict[str, Any]] = {
    "query": {"edgecolor": "#5b6675", "linewidth": 0.4},
    "right": {"edgecolor": "#0f6b3f", "linewidth": 1.3},
    "wrong": {"edgecolor": "#d9485a", "linewidth": 0.8, "linestyle": ":"},
    "outfit": {"edgecolor": "#c98a00", "linewidth": 1.1, "linestyle": "--"},
}


def plot_galleries(rows: Sequence[tuple[RankedGallery, Sequence[Thumbnail]]], width: float) -> Figure:
    """Plot each query of `rows` and its nearest images, in a figure that is `width` inches wide."""
    x_extent = LEFT_MARGIN + QUERY_GAP + (TOP_K + 1) * COLUMN_PITCH
    y_extent = len(rows) * ROW_PITCH
    height = width * y_extent / x_extent + LEGEND_HEIGHT
    figure = Figure((width, height))
    axes = figure.add_axes((0, LEGEND_HEIGHT / height, 1, 1 - LEGEND_HEIGHT / height))
    for row_index, (gallery, thumbnails) in enumerate(rows):
        y = row_index * ROW_PITCH + 0.1
        text = f"AP {format_percent(gallery.ap)}"
        axes.text(0.3, y + THUMBNAIL_HEIGHT / 2, text, rotation=90, ha="center", va="center", fontsize=7)
        for rank, thumbnail in enumerate(thumbnails):
            _draw_thumbnail(
                axes, thumbnail, LEFT_MARGIN + rank * COLUMN_PITCH + (QUERY_GAP if rank else 0), y
            )
    axes.set(xlim=(0, x_extent), ylim=(y_extent, 0))
    axes.set_axis_off()
    statuses = {thumbnail.status for _, thumbnails in rows for thumbnail in thumbnails}
    handles = [
        Patch(fill=False, label=f"{STATUS_SYMBOLS[status]} {description}", **_BORDER_STYLES[status])
        for status, description in (STATUS_DESCRIPTIONS | {"outfit": "false, same outfit"}).items()
        if status in statuses
    ]
    figure.legend(
        handles=handles,
        loc="lower center",
        ncols=3,
        fontsize=7,
        borderaxespad=0,
        columnspacing=0.9,
        handlelength=1,
        handletextpad=0.4,
    )
    return figure


def _draw_thumbnail(axes: Axes, thumbnail: Thumbnail, x: float, y: float) -> None:
    pixels = thumbnail.pixels
    if pixels is None:
        colours = np.array([[to_rgb(colour)] for colour in thumbnail.colours or PLACEHOLDER_COLOURS])
        pixels = colours.repeat(16, axis=0)  # a PDF viewer would blur two pixels into a gradient
    inset = 0 if thumbnail.status == "query" else BORDER_GAP
    extent = (x + inset, x + 1 - inset, y + THUMBNAIL_HEIGHT - 2 * inset, y + 2 * inset)
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
    axes.add_patch(
        Rectangle(
            (x, y + inset), 1, THUMBNAIL_HEIGHT - 2 * inset, fill=False, **_BORDER_STYLES[thumbnail.status]
        )
    )
    axes.text(
        x + 0.5,
        y + THUMBNAIL_HEIGHT + 0.3,
        STATUS_SYMBOLS[thumbnail.status],
        ha="center",
        va="center",
        fontsize=7,
    )
