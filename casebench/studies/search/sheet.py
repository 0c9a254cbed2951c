"""The ranked sheet of a search, as an image or an HTML page: one row of thumbnails for each query."""

from pathlib import Path
from textwrap import wrap
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from casebench.core.errors import CasebenchError
from casebench.core.files import atomic_write
from casebench.datasets.contact_sheet import FORMAT_BY_SUFFIX
from casebench.datasets.images import read_image, resize_image
from casebench.studies.search.results import Search

PAGE_SUFFIXES = (".html", ".htm")
MAX_ROW_COUNT = 100
MAX_RANK = 30
THUMBNAIL_SIZE = (96, 192)  # width, height
LABEL_HEIGHT = 22
GAP = 6
QUERY_GAP = 14  # further space after the query
FONT_SIZE = 14
# The label's background and text colours. The keys are also CSS classes.
LABEL_COLOURS = {"query": ("#222", "#fff"), "right": ("#1a7f37", "#fff"), "unmarked": ("#e6e6e6", "#222")}


class Cell(NamedTuple):
    path: str
    label: str
    status: str  # a key of LABEL_COLOURS

    def read_thumbnail(self) -> np.ndarray:
        return resize_image(read_image(Path(self.path), THUMBNAIL_SIZE), THUMBNAIL_SIZE, "bicubic")


def check_sheet_suffix(path: Path) -> None:
    if path.suffix.lower() not in (*PAGE_SUFFIXES, *FORMAT_BY_SUFFIX):
        raise CasebenchError(f"report (--report) is {path}, but its name must end in .html, .jpg or .png.")


def write_sheet(path: Path, search: Search) -> None:
    """Write the sheet of `search` to `path`, in the format of its suffix."""
    rows = []
    for result in search.results[:MAX_ROW_COUNT]:
        cells = [Cell(result.query, "query", "query")]
        for match in result.matches[:MAX_RANK]:
            cells.append(
                Cell(match.path, f"{match.distance:#.3g}", "right" if match.is_match else "unmarked")
            )
        rows.append(cells)
    captions = [
        f"The nearest {len(rows[0]) - 1} of {search.gallery_count:,} images, by {search.metric} distance.",
        search.describe_threshold(),
    ]
    if len(rows) < len(search.results):
        captions.append(f"These are the first {len(rows)} of {len(search.results):,} queries.")
    if path.suffix.lower() in PAGE_SUFFIXES:
        _write_page(path, search, rows, " ".join(captions))
    else:
        with atomic_write(path) as file:
            _draw_sheet(rows, " ".join(captions)).save(
                file, FORMAT_BY_SUFFIX[path.suffix.lower()], quality=90
            )


def _write_page(path: Path, search: Search, rows: list[list[Cell]], caption: str) -> None:
    from casebench.report.page import Section, write_report  # slow to import
    from casebench.report.page.markup import inline_thumbnail, render_template

    html = render_template(
        "search.html", search=search, rows=rows, caption=caption, inline_thumbnail=inline_thumbnail
    )
    write_report(path, [], [Section(search.model, html)], "Search")


def _draw_sheet(rows: list[list[Cell]], caption: str) -> Image.Image:
    width, height = THUMBNAIL_SIZE
    row_height = height + LABEL_HEIGHT + GAP
    sheet_width = len(rows[0]) * (width + GAP) + GAP + QUERY_GAP
    caption_lines = wrap(caption, 2 * sheet_width // (FONT_SIZE + 1))  # a glyph is about half an em wide
    caption_top = len(rows) * row_height + GAP
    sheet = Image.new("RGB", (sheet_width, caption_top + len(caption_lines) * LABEL_HEIGHT), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(FONT_SIZE)
    for row_index, cells in enumerate(rows):
        for column_index, cell in enumerate(cells):
            left = GAP + column_index * (width + GAP) + (QUERY_GAP if column_index else 0)
            top = GAP + row_index * row_height
            sheet.paste(Image.fromarray(cell.read_thumbnail()), (left, top))
            background, foreground = LABEL_COLOURS[cell.status]
            sheet.paste(background, (left, top + height, left + width, top + height + LABEL_HEIGHT))
            label = f"match {cell.label}" if cell.status == "right" else cell.label
            draw.text((left + width / 2, top + height + LABEL_HEIGHT / 2), label, foreground, font, "mm")
    for line_index, line in enumerate(caption_lines):
        draw.text((GAP, caption_top + line_index * LABEL_HEIGHT), line, "#222", font)
    return sheet
