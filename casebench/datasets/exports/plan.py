"""Plan an export: its rows under portable paths, and the shard of each row."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import compute_checksum
from casebench.core.progress import Progress
from casebench.core.thread_pool import parallel_map
from casebench.datasets.dataset import SPLITS, Dataset
from casebench.datasets.exports.constants import (
    IMAGE_FIELD,
    INDEX_COLUMN,
    JSON_FIELDS,
    SHARD_DIRECTORY,
    UNSAFE_PATH_PATTERN,
)
from casebench.datasets.exports.metadata import DTYPES
from casebench.datasets.images import read_image
from casebench.datasets.layouts import IMAGE_SUFFIXES

LABEL_FIELDS = ("parts", "limbs", "depth", *JSON_FIELDS)
ROW_OVERHEAD_BYTES = 2048  # about a row's labels and tar headers; it also bounds the row count of a shard
_CHUNK_SIZE = 256


@dataclass(frozen=True)
class ExportPlan:
    root: Path  # the directory that the paths of `rows` are relative to
    rows: pl.DataFrame
    file_columns: dict[str, str]  # each column of paths, by field name
    row_sizes: np.ndarray  # the bytes of each row's files
    image_checksums: np.ndarray
    digest: str  # of `rows` and of the contents of their files

    def read_file(self, path: str) -> bytes:
        try:
            return (self.root / path).read_bytes()
        except OSError as error:
            raise CasebenchError(f"{self.root / path}: cannot read the file: {error.strerror}.") from error

    def assign_shards(self, shard_bytes: int, suffix: str) -> dict[str, np.ndarray]:
        """Return the row indices of each shard by file name. One exceeds `shard_bytes` by at most a row."""
        shards = {}
        for split in SPLITS:
            indices = (self.rows["split"] == split).arg_true().to_numpy()
            if not len(indices):
                continue
            sizes = self.row_sizes[indices] + ROW_OVERHEAD_BYTES
            boundaries = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // shard_bytes)) + 1
            for number, shard_indices in enumerate(np.split(indices, boundaries)):
                shards[f"{SHARD_DIRECTORY}/{split}-{number:05}{suffix}"] = shard_indices
        return shards


def plan_export(dataset: Dataset, progress: Progress) -> ExportPlan:
    """Return the plan for `dataset`. Every file is read, so a missing or corrupt image raises here."""
    label_fields = [name for name in LABEL_FIELDS if f"{name}_path" in dataset.images.columns]
    file_columns = {IMAGE_FIELD: "path"} | {name: f"{name}_path" for name in label_fields}
    if reserved_names := {INDEX_COLUMN, *file_columns} & set(dataset.images.columns):
        raise CasebenchError(
            f"{dataset.location} has the column {min(reserved_names)!r}, which an export adds. Rename it."
        )
    rows = dataset.images.cast({name: _widen_dtype(dtype) for name, dtype in dataset.images.schema.items()})
    rows = rows.with_columns(
        pl.col(file_columns.values()).cast(pl.String), pl.int_range(pl.len()).alias(INDEX_COLUMN)
    )
    root, rows = _make_paths_relative(dataset.root, rows, list(file_columns.values()))
    _check_paths(root, rows, file_columns)

    hasher = hashlib.sha256()
    row_sizes = []
    image_checksums = []
    completed_count = 0
    inspect_rows = partial(_inspect_rows, root, list(file_columns.values()))
    for text, sizes, checksums in parallel_map(inspect_rows, rows.iter_slices(_CHUNK_SIZE)):
        hasher.update(text + checksums.tobytes())
        row_sizes.append(sizes)
        image_checksums.append(checksums[:, 0].copy())
        completed_count += len(sizes)
        progress("Checking", completed_count, len(rows))
    return ExportPlan(
        root,
        rows,
        file_columns,
        np.concatenate(row_sizes),
        np.concatenate(image_checksums),
        hasher.hexdigest(),
    )


def get_dtype_names(rows: pl.DataFrame) -> dict[str, str]:
    """Return the key of DTYPES for each column of a plan's `rows`."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    return {column: names[dtype.base_type()] for column, dtype in rows.schema.items()}


def _widen_dtype(dtype: pl.DataType) -> type[pl.DataType]:
    if dtype.base_type() in DTYPES.values():
        return dtype.base_type()
    return pl.Int64 if dtype.is_integer() else pl.Float64 if dtype.is_float() else pl.String


def _make_paths_relative(root: Path, rows: pl.DataFrame, columns: list[str]) -> tuple[Path, pl.DataFrame]:
    """Return a directory and `rows` with paths below it. Absolute paths would reveal user names."""
    paths = pl.concat([rows[column] for column in columns]).drop_nulls()
    if not paths.str.contains(UNSAFE_PATH_PATTERN).any():
        return root, rows
    paths = paths.unique()
    resolve_directory = cache(os.path.realpath)  # `..` after a link is not the lexical parent
    locations = [os.path.split(os.path.join(root, path)) for path in paths]  # noqa: PTH118
    real_paths = [Path(resolve_directory(directory), name) for directory, name in locations]
    common_directory = Path(os.path.commonpath({path.parent for path in real_paths}))
    relative_paths = [path.relative_to(common_directory).as_posix() for path in real_paths]
    return common_directory, rows.with_columns(pl.col(columns).replace(paths, relative_paths))


def _check_paths(root: Path, rows: pl.DataFrame, file_columns: dict[str, str]) -> None:
    for field_name, column in file_columns.items():
        suffixes = (".json",) if field_name in JSON_FIELDS else IMAGE_SUFFIXES
        paths = rows[column].drop_nulls()
        has_suffix = paths.str.to_lowercase().str.extract(r"(\.[^.]+)$").is_in(suffixes).fill_null(False)
        invalid_paths = paths.filter(~has_suffix | paths.str.contains(UNSAFE_PATH_PATTERN))
        if len(invalid_paths):
            raise CasebenchError(
                f"{root / invalid_paths[0]}, in the column {column!r}, cannot be exported. Give it a name "
                f"that ends in {' or '.join(suffixes)}, without a backslash or a drive letter."
            )


def _inspect_rows(root: Path, columns: list[str], rows: pl.DataFrame) -> tuple[bytes, np.ndarray, np.ndarray]:
    """Return `rows` as CSV, the size of each row's files, and their checksums as (rows, columns)."""
    sizes = np.zeros(len(rows), np.int64)
    checksums = np.zeros((len(rows), len(columns)), np.uint64)
    for row_index, paths in enumerate(rows.select(columns).iter_rows()):
        read_image(root / paths[0], min_size=(1, 1))
        for column_index, path in enumerate(paths):
            if path:
                checksums[row_index, column_index] = compute_checksum(root / path)
                sizes[row_index] += (root / path).stat().st_size
    return rows.write_csv().encode(), sizes, checksums
