"""Trace images to the dataset that they come from, through CSVs, subsets and derived datasets."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.constants import METADATA_FILE
from casebench.datasets.dataset import TEST_SPLITS, Dataset
from casebench.datasets.layouts import MARKET_LAYOUT, PUBLISHED_FILENAME_LAYOUTS, read_layout
from casebench.datasets.loading import read_dataset
from casebench.datasets.metadata import read_metadata
from casebench.datasets.published import PUBLISHED_DATASETS

CHECKSUMS_ASSET = "test_checksums.npz"  # `compute_checksum` of each test image as int64, by dataset name
MAX_IMAGE_DEPTH = 5  # below a dataset's root, as in PRCC's rgb/test/A/001/image.jpg
STANDARD_SEED = 0
IDENTITY_SEED_COLUMNS = ("shape_seed", "face_seed")  # equal in every rendering of one identity


def find_benchmark_images(
    dataset: Dataset, rows: pl.DataFrame, checksums: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of a standard edition or published dataset, and which `rows` are in its test split.

    `checksums` is shaped (len(rows), 2): of each file, and of the file that it was derived from.
    """
    for origin, origin_rows in _trace_origins(dataset, rows):
        if name := _get_benchmark_name(origin):
            yield name, origin_rows["split"].is_in(TEST_SPLITS).fill_null(False).to_numpy()
    with files("casebench_assets").joinpath(CHECKSUMS_ASSET).open("rb") as file, np.load(file) as stored:
        checksums_by_name = dict(stored)
    for name, test_checksums in checksums_by_name.items():
        yield name, np.isin(checksums, test_checksums).any(1)
    # A grey copy keeps its source's paths, and Div-Market records them.
    paths = rows["source" if "source" in rows.columns and dataset.is_generated else "path"].cast(pl.String)
    for layout in PUBLISHED_FILENAME_LAYOUTS:
        if layout is not MARKET_LAYOUT:  # many other datasets imitate Market-1501's names
            directories = "|".join(layout.directories[split] for split in TEST_SPLITS)
            pattern = f"(?:^|/)(?:{directories}){layout.pattern}"
            yield PUBLISHED_DATASETS[layout.key].name, paths.str.contains(pattern).fill_null(False).to_numpy()


def find_forbidden_origin(dataset: Dataset) -> str | None:
    """Return the name of a dataset that holds files of `dataset` and forbids their redistribution, if any."""
    origins = (origin for origin, _ in _trace_origins(dataset, dataset.images))
    return next((origin.name for origin in origins if origin.redistribution == "forbidden"), None)


def add_identity_keys(dataset: Dataset, rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with "identity_key", which is comparable between datasets, or null if unknown."""
    keys = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
    for origin, origin_rows in _trace_origins(dataset, rows):
        if origin.is_generated and set(IDENTITY_SEED_COLUMNS) <= set(origin_rows.columns):
            key = pl.concat_str(IDENTITY_SEED_COLUMNS, separator=" ")
        else:
            root = pl.lit(origin.root.resolve().as_posix())
            key = pl.concat_str(root, pl.col("split").is_in(TEST_SPLITS), "identity", separator=" ")
        keys = keys.fill_null(origin_rows.select(key).to_series())
    return rows.with_columns(identity_key=keys)


def _get_benchmark_name(dataset: Dataset) -> str | None:
    """Return the standard edition or published dataset whose test identities `dataset` has, if any."""
    if dataset.is_validation:
        return None
    if dataset.is_published:
        # Part of Market-1501 is recognized by content, as other data in its layout is common.
        return None if dataset.layout == MARKET_LAYOUT.key and dataset.is_custom else dataset.name
    if dataset.paper_name and not dataset.is_custom:
        return dataset.paper_name
    if dataset.paper_name == "SMPL-reID" and dataset.is_rendered:  # the seed alone determines the identities
        is_standard = read_metadata(dataset.root).seed == STANDARD_SEED
        return (
            f"SMPL-reID (seed {STANDARD_SEED}; another --seed has other identities)" if is_standard else None
        )
    return None


def _trace_origins(dataset: Dataset, rows: pl.DataFrame) -> Iterator[tuple[Dataset, pl.DataFrame]]:
    """Yield each dataset that contains files of `rows`, and its own row for each of `rows`, or nulls."""
    if dataset.layout != "csv":
        yield dataset, rows
        return
    resolve_directory = cache(os.path.realpath)
    locations = (os.path.split(os.path.join(dataset.root, path)) for path in rows["path"])  # noqa: PTH118
    paths = [Path(resolve_directory(directory), name) for directory, name in locations]
    read_origin = cache(_read_origin)
    origins = (
        next(filter(None, map(read_origin, [directory, *directory.parents][:MAX_IMAGE_DEPTH])), None)
        for directory in dict.fromkeys(path.parent for path in paths)
    )
    absolute_paths = pl.DataFrame({"path": [path.as_posix() for path in paths]}, {"path": pl.String})
    for origin in dict.fromkeys(filter(None, origins)):
        origin_rows = origin.images.with_columns(path=f"{origin.root.as_posix()}/" + pl.col("path"))
        yield origin, absolute_paths.join(origin_rows.unique("path"), "path", "left", maintain_order="left")


def _read_origin(directory: Path) -> Dataset | None:
    """Return the generated dataset or directory layout whose root is `directory`, if it is readable."""
    with suppress(CasebenchError, OSError):
        return read_dataset(directory) if (directory / METADATA_FILE).is_file() else read_layout(directory)
    return None
