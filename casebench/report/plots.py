"""Write the plots of leaderboards: to one PDF, or each to its own PDF, SVG or PNG file."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from casebench.core.files import StrPath, atomic_write
from casebench.core.output_paths import check_output_paths
from casebench.report.boards import Board, Standing, select_detailed_standings
from casebench.report.charts import (
    COLUMN_WIDTH,
    FIGURE_WIDTH,
    METADATA_BY_SUFFIX,
    plot_cmc,
    plot_intervals,
    plot_tsne,
    precompute_tsne,
    truncate_middle,
    use_plot_style,
)
from casebench.report.gallery_chart import plot_galleries
from casebench.report.output_paths import NAME_PLACEHOLDER, check_plots_path, list_dataset_files
from casebench.report.thumbnails import ThumbnailBuilder

PNG_DPI = 300
MAX_SLUG_LENGTH = 60


class _Plot(NamedTuple):
    name: str  # for a file name
    title_lines: list[str]
    draw: Callable[[float], Figure]  # takes the width in inches


def write_plots(path: StrPath, boards: Sequence[Board], *, photos: bool = False) -> None:
    """Write the plots of `boards` to the PDF file `path`, one per page, replacing it if it exists.

    If the file name contains "{name}", each plot gets its own untitled .pdf, .svg or .png file instead.
    Unless `photos` is True, galleries show only images that casebench rendered from its built-in assets.
    """
    path = Path(path)
    output_paths = list_plot_paths(path, boards)
    check_output_paths(files=output_paths, inputs=list_dataset_files(boards), force=True)
    precompute_tsne(boards)
    plots = list(_list_plots(boards, photos))
    with use_plot_style():
        if NAME_PLACEHOLDER not in path.name:
            _write_pages(path, plots)
            return
        suffix = path.suffix.lower()
        for output_path, plot in zip(output_paths, plots, strict=True):
            figure = plot.draw(COLUMN_WIDTH)
            with atomic_write(output_path) as file:
                figure.savefig(file, format=suffix[1:], dpi=PNG_DPI, metadata=METADATA_BY_SUFFIX[suffix])


def list_plot_paths(path: Path, boards: Sequence[Board]) -> list[Path]:
    """Return the files that `write_plots` writes."""
    check_plots_path(path)
    if NAME_PLACEHOLDER not in path.name:
        return [path]
    names: dict[str, None] = {}
    for plot in _list_plots(boards, include_photos=False):
        candidates = (plot.name, *(f"{plot.name}-{number}" for number in range(2, len(names) + 2)))
        names[next(name for name in candidates if name not in names)] = None
    return [path.with_name(path.name.replace(NAME_PLACEHOLDER, name)) for name in names]


def _write_pages(path: Path, plots: Sequence[_Plot]) -> None:
    empty_plot = _Plot("", ["No method has been scored."], lambda width: Figure((width, 1)))
    with atomic_write(path) as file, PdfPages(file, metadata=METADATA_BY_SUFFIX[".pdf"]) as pdf:
        for plot in plots or [empty_plot]:
            figure = plot.draw(FIGURE_WIDTH)
            title = "\n".join(textwrap.fill(truncate_middle(line, 130), 66) for line in plot.title_lines)
            figure.suptitle(title, y=1.02, va="bottom", fontsize=9, fontweight="bold")
            pdf.savefig(figure, bbox_inches="tight")


def _list_plots(boards: Sequence[Board], include_photos: bool) -> Iterator[_Plot]:
    for board in boards:
        if not board.standings:
            continue
        # A plot is shown without its table's caption, so its title must name the protocol.
        protocol = board.reference_result.describe_protocol()
        title_lines = [board.title] if protocol in board.title else [board.title, protocol]
        prefix = _make_slug(board.title.replace(" protocol", ""))
        yield _Plot(f"{prefix}-cmc", title_lines, partial(plot_cmc, board))
        yield _Plot(f"{prefix}-map", title_lines, partial(plot_intervals, board))
        for standing in select_detailed_standings(board, boards):
            method = _make_slug(standing.label)
            method_lines = [*title_lines, standing.label]
            if sample := standing.cards[0].sample:
                yield _Plot(f"{prefix}-tsne-{method}", method_lines, partial(plot_tsne, sample))
            if standing.cards[0].galleries:
                draw = partial(_plot_standing_galleries, board, standing, include_photos)
                yield _Plot(f"{prefix}-galleries-{method}", method_lines, draw)


def _plot_standing_galleries(board: Board, standing: Standing, include_photos: bool, width: float) -> Figure:
    builder = ThumbnailBuilder.from_board(board, include_photos)
    return plot_galleries(
        [(gallery, builder.build_row(gallery)) for gallery in standing.cards[0].galleries], width
    )


def _make_slug(text: str) -> str:
    """Return `text` as ASCII that is safe in a file name and in LaTeX's \\includegraphics."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[-MAX_SLUG_LENGTH:].strip("-") or "unnamed"
