"""Contact sheets that preview a dataset: a few identities across their cameras and outfits."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import polars as pl
from PIL import Image, ImageDraw

from casebench.core.errors import CasebenchError
from casebench.core.files import atomic_write
from casebench.datasets.dataset import TEST_SPLITS, Dataset, is_junk
from casebench.datasets.images import read_image

CELL_SIZE = (128, 256)  # width, height

FORMAT_BY_SUFFIX = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


def build_contact_sheet(rows: Sequence[Sequence[Path]]) -> np.ndarray:
    """Return a grid of the images in `rows`, each resized to one cell. Short rows are padded with white."""
    width, height = CELL_SIZE
    column_count = max(map(len, rows))
    sheet = np.full((len(rows), height, column_count, width, 3), 255, np.uint8)
    for row_index, paths in enumerate(rows):
        for column_index, path in enumerate(paths):
            image = read_image(path, CELL_SIZE)
            sheet[row_index, :, column_index] = cv2.resize(image, CELL_SIZE, interpolation=cv2.INTER_AREA)
    return sheet.reshape(len(rows) * height, -1, 3)


def build_placeholder_sheet() -> np.ndarray:
    """Return the image that replaces the contact sheet of a dataset whose terms forbid showing it."""
    sheet = Image.new("RGB", (512, 48), "white")
    ImageDraw.Draw(sheet).text(
        (12, 14), "The source dataset's terms forbid a preview.", "black", font_size=18
    )
    return np.asarray(sheet)


def sample_preview_rows(
    dataset: Dataset, identity_count: int, seed: int, images_per_identity: int = 12
) -> list[list[Path]]:
    """Return a row of images for each sampled identity, from the test splits if the dataset has them."""
    images = dataset.images.filter(~is_junk())
    test_images = images.filter(pl.col("split").is_in(TEST_SPLITS))
    if not test_images.is_empty():
        images = test_images
    identities = images["identity"].unique().sort()
    sampled_indices = np.sort(np.random.default_rng(seed).permutation(len(identities))[:identity_count])
    sort_columns = [column for column in ("outfit", "camera", "path") if column in images.columns]
    rows = []
    for identity in identities[sampled_indices]:
        paths = images.filter(pl.col("identity") == identity).sort(sort_columns)["path"]
        indices = np.linspace(0, len(paths) - 1, min(images_per_identity, len(paths))).round().astype(int)
        rows.append([dataset.root / path for path in paths[indices]])
    return rows


def write_contact_sheet(path: Path, rows: list[list[Path]]) -> None:
    """Write a contact sheet of `rows` to `path`, in the format of its suffix."""
    if path.suffix.lower() not in FORMAT_BY_SUFFIX:
        raise CasebenchError(f"{path}: a contact sheet's name must end in .jpg or .png.")
    sheet = Image.fromarray(build_contact_sheet(rows))
    with atomic_write(path) as file:
        sheet.save(file, FORMAT_BY_SUFFIX[path.suffix.lower()], quality=90)


def find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, and otherwise the first of STEM-2, STEM-3, ... that does not."""
    if not path.exists():
        return path
    candidates = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in candidates if not candidate.exists())
