"""Thumbnails for ranked galleries, and the rule for which images a report may show."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import Dataset
from casebench.datasets.images import read_image
from casebench.datasets.name_index import make_names_portable
from casebench.report.boards import Board
from casebench.report.scorecards.diagnostics import RankedGallery, get_garment_colours

THUMBNAIL_SIZE = (64, 128)  # width, height
STATUS_SYMBOLS = {"query": "query", "right": "✓", "wrong": "✗", "outfit": "≈"}
# The keys are also CSS classes.
STATUS_DESCRIPTIONS = {
    "right": "true match",
    "wrong": "false match",
    "outfit": "false match in the query's outfit",
}


@dataclass(frozen=True, eq=False)
class Thumbnail:
    name: str
    status: str  # "query", or a key of STATUS_DESCRIPTIONS
    pixels: np.ndarray | None = None
    colours: tuple[str, str] | None = None  # of the upper and lower garments, shown if there is no image


class ThumbnailBuilder:
    """Builds the thumbnails of one leaderboard, and counts the embedded and the unreadable images."""

    def __init__(self, dataset: Dataset | None, test_images: pl.DataFrame | None, include_photos: bool):
        self.dataset = dataset
        self.test_images = test_images
        self.embeds_images = (
            dataset is not None and not dataset.forbids_display and (include_photos or dataset.is_rendered)
        )
        self.embedded_count = 0
        self.unreadable_count = 0

    @classmethod
    def from_board(cls, board: Board, include_photos: bool) -> ThumbnailBuilder:
        """Return the builder for `board`. It has no dataset if the scores are of another dataset."""
        result = board.reference_result
        if board.dataset is not None and board.dataset.fingerprint == result.fingerprint:
            test_images = list_test_images(board.dataset)
            if set(result.outcomes.names) <= set(test_images["path"]):
                return cls(board.dataset, test_images, include_photos)
        return cls(None, None, include_photos)

    def build_row(self, gallery: RankedGallery) -> list[Thumbnail]:
        """Return the thumbnail of the query of `gallery`, then those of its nearest images."""
        names = [gallery.query, *gallery.images]
        statuses = ["query", *("right" if is_match else "wrong" for is_match in gallery.right)]
        if self.dataset is None or self.test_images is None:
            return list(map(Thumbnail, names, statuses, strict=True))
        rows = {row["path"]: row for row in self.test_images.filter(pl.col("path").is_in(names)).to_dicts()}
        thumbnails = []
        for name, status in zip(names, statuses, strict=True):
            row = rows[name]
            has_query_outfit = self.dataset.shares_outfits and row["outfit"] == rows[gallery.query]["outfit"]
            if status == "wrong" and has_query_outfit:
                status = "outfit"
            pixels = self._read_pixels(row["file_path"])
            thumbnails.append(Thumbnail(name, status, pixels, get_garment_colours(row)))
        return thumbnails

    def _read_pixels(self, path: str) -> np.ndarray | None:
        if not (self.embeds_images and self.dataset):
            return None
        try:
            pixels = read_thumbnail(self.dataset.root / path)
        except CasebenchError:  # scoring reads no images, so a dataset may have labels only
            self.unreadable_count += 1
            return None
        self.embedded_count += 1
        return pixels


def read_thumbnail(path: Path, size: tuple[int, int] = THUMBNAIL_SIZE) -> np.ndarray:
    """Return the image at `path`, resized to `size` (width, height)."""
    return cv2.resize(read_image(path, size), size, interpolation=cv2.INTER_AREA)


def list_test_images(dataset: Dataset) -> pl.DataFrame:
    """Return the query and gallery rows, with scorecards' names in `path` and the original in `file_path`."""
    images = pl.concat([dataset.queries, dataset.gallery])
    names = make_names_portable(images["path"])
    return images.with_columns(file_path="path", path=pl.col("path").replace_strict(names))


def has_restricted_images(board: Board) -> bool:
    """Return whether the galleries of `board` are of images that only `photos` shows."""
    has_galleries = any(scorecard.galleries for standing in board.standings for scorecard in standing.cards)
    dataset = board.dataset
    return has_galleries and dataset is not None and not (dataset.is_rendered or dataset.forbids_display)
