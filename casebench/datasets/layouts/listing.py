"""The parts that all layouts share: listing images, reading list files and parsing labels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import sanitize_filename
from casebench.datasets.dataset import LABELS, Dataset, is_junk
from casebench.datasets.published import PUBLISHED_DATASETS, find_layout_by_size
from casebench.datasets.traits import NOT_PUBLISHED_SIZE, decode_traits

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
# Listed in order to be rejected: skipping such a file would silently shrink its split.
UNSUPPORTED_IMAGE_SUFFIXES = (".gif", ".ppm", ".pgm", ".avif", ".heic", ".jp2", ".jxl")
_LISTED_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES
IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir")  # hidden files, and metadata of macOS and Synology
MAX_LIST_BYTES = 2 * 10**9  # MEVID's longest list has a few million lines of 27 bytes


def list_images(root: Path, directory: str, min_depth: int = 1, max_depth: int = 1) -> Iterator[str]:
    """Yield the images from `min_depth` to `max_depth` levels below `directory`, relative to `root`."""
    if not (root / directory).is_dir():
        return
    for name in os.listdir(root / directory):  # noqa: PTH208 (a Path per file is several times slower)
        if name.startswith(IGNORED_PREFIXES):
            continue
        if min_depth <= 0 and name.lower().endswith(_LISTED_SUFFIXES):
            yield sanitize_filename(f"{directory}/{name}")
        elif max_depth:
            yield from list_images(root, f"{directory}/{name}", min_depth - 1, max_depth - 1)


def read_list(path: Path, pattern: str, example: str, is_required: bool = True) -> pl.DataFrame:
    """Return a text column for each named group of `pattern`, which must match every line that is not blank.

    Backslashes become slashes. A missing or empty file that is not required has no rows.
    """
    text = ""
    if path.is_file():
        if path.stat().st_size > MAX_LIST_BYTES:
            raise CasebenchError(f"{path} is over {MAX_LIST_BYTES:,} bytes, the limit for a dataset's list.")
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise CasebenchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if is_required and not text.strip():
        raise CasebenchError(f"{path} is missing or empty. Copy it from the dataset as published.")
    lines = pl.Series([text]).str.split("\n").explode().str.strip_chars()
    is_filled = lines != ""
    rows = lines.filter(is_filled).str.replace_all("\\", "/", literal=True)
    fields = rows.str.extract_groups(f"^(?:{pattern})$".replace(r"\d", "[0-9]")).struct.unnest()
    if fields.to_series().has_nulls():
        line_index = is_filled.arg_true()[fields.to_series().is_null().arg_true()[0]]
        raise CasebenchError(
            f"{path}, line {line_index + 1}: {lines[line_index][:100]!r} is not like {example!r}. Correct it."
        )
    return fields


def read_optional_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def build_listing(paths_by_split: dict[str, list[str]]) -> pl.DataFrame:
    return pl.concat(
        pl.DataFrame({"path": sorted(set(paths))}, {"path": pl.String}).with_columns(split=pl.lit(split))
        for split, paths in paths_by_split.items()
    )


def parse_labels(root: Path, images: pl.DataFrame, pattern: str, example: str) -> pl.DataFrame:
    """Return `images` with an integer column for each named group of `pattern`."""
    labels = images["path"].str.extract_groups(pattern.replace(r"\d", "[0-9]")).struct.unnest()
    if labels.to_series().has_nulls():
        path = images["path"].filter(labels.to_series().is_null())[0]
        raise CasebenchError(f"{root}: {path!r} is not named like {example}. Rename it or move it away.")
    labels = labels.with_columns(pl.col("^camera$").replace({"A": "1", "B": "2", "C": "3"}))
    columns = [label for label in LABELS if label in labels.columns]
    return images.hstack(labels.select(*columns, pl.exclude(columns)).cast(pl.Int64))


def build_dataset(
    layout: str, root: Path, images: pl.DataFrame, metadata_paths: Sequence[Path] = (), variant: str = ""
) -> Dataset:
    """Return the dataset of `images`. `variant`, such as "trial 3", follows its published name."""
    paths = images["path"]
    is_unsupported = paths.str.extract(r"(\.[^.]*)$").str.to_lowercase().is_in(UNSUPPORTED_IMAGE_SUFFIXES)
    if is_unsupported.any():
        raise CasebenchError(
            f"{root}: {paths.filter(is_unsupported)[0]!r} has an unsupported image format. Convert it to "
            "JPEG or PNG, or move it away."
        )
    name = sanitize_filename(root.resolve().name)
    dataset = decode_traits(Dataset(name, root, images, layout, metadata_paths=tuple(metadata_paths)))
    size = (len(dataset.query_items.remove(is_junk())), len(dataset.gallery_items.remove(is_junk())))
    layout = find_layout_by_size(layout, size)
    if not (published := PUBLISHED_DATASETS.get(layout)):
        return dataset
    edition = None if published.size in (None, size) else NOT_PUBLISHED_SIZE
    name = f"{published.name} {variant}".strip()
    return decode_traits(replace(dataset, name=name, layout=layout, edition=edition))
