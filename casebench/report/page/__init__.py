"""The report page: one HTML file that makes no network request, and whose tables need no JavaScript."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from markupsafe import Markup

from casebench.core.files import StrPath, atomic_write
from casebench.report.boards import Board
from casebench.report.charts import precompute_tsne
from casebench.report.output_paths import PAGE_SUFFIXES, check_report_path
from casebench.report.page.leaderboard_section import render_board
from casebench.report.page.markup import render_template
from casebench.report.significance import METHODOLOGY

DEFAULT_TITLE = "Re-identification results"
PHOTO_WARNING = (
    "This page contains images from the dataset, which may show real people. Check its terms before you "
    "share the page: those of Market-1501, and therefore of Div-Market, forbid redistribution."
)


@dataclass(frozen=True)
class Section:
    """A titled part of the page. `html` may use the classes listed at the top of templates/page.css."""

    title: str
    html: Markup


def write_report(
    path: StrPath,
    boards: Sequence[Board],
    sections: Sequence[Section] = (),
    title: str = DEFAULT_TITLE,
    *,
    photos: bool = False,
    paper_scores: bool = False,
) -> None:
    """Write `boards`, then `sections`, to the HTML file `path`, replacing it if it exists.

    Unless `photos` is True, galleries embed only images that casebench rendered from its built-in assets.
    With `paper_scores`, the source paper's table follows each board that has one.
    """
    path = Path(path)
    check_report_path(path, PAGE_SUFFIXES, boards)
    precompute_tsne(boards)
    rendered_boards = [render_board(board, boards, photos, paper_scores) for board in boards]
    board_sections = [
        Section(board.title, rendered.html) for board, rendered in zip(boards, rendered_boards, strict=True)
    ]
    page = render_template(
        "page.html",
        title=title,
        warning=PHOTO_WARNING if any(rendered.has_restricted_images for rendered in rendered_boards) else "",
        sections=[*board_sections, *sections],
        methodology=METHODOLOGY if boards else "",
        version=version("casebench"),
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
