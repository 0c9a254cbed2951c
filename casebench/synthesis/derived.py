"""What the datasets that are made from another dataset's images share."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import polars as pl

from casebench.core.files import compute_checksum
from casebench.core.output_paths import check_output_paths
from casebench.datasets.dataset import SOURCE_CHECKSUM_COLUMN, Dataset


def check_source_preserved(
    source: Dataset, output_directories: Iterable[Path], mask_directory: Path | None = None
) -> None:
    """Raise if one of `output_directories` is inside or contains `source` or `mask_directory`."""
    root = source.root if source.owns_root else None
    inputs = chain([root, mask_directory], source.list_input_files())
    check_output_paths(directories=output_directories, inputs=inputs)


def add_checksums(images: pl.DataFrame, root: Path) -> pl.DataFrame:
    """Return `images` with each file's "checksum", and its "source_checksum" where that is missing.

    A derived image inherits "source_checksum", by which training detects identities that a run has seen.
    """
    checksums = [compute_checksum(root / path) for path in images["path"]]
    source_checksums = pl.Series([f"sha256:{value:016x}" for value in checksums], dtype=pl.String)
    if SOURCE_CHECKSUM_COLUMN in images.columns:
        source_checksums = images[SOURCE_CHECKSUM_COLUMN].cast(pl.String).fill_null(source_checksums)
    return images.with_columns(
        source_checksums.alias(SOURCE_CHECKSUM_COLUMN), checksum=pl.Series(checksums, dtype=pl.UInt64)
    )


def compute_rows_digest(rows: pl.DataFrame) -> str:
    """Return a digest of every value of `rows`, in any row order."""
    return hashlib.sha256(rows.sort(rows.columns).write_csv().encode()).hexdigest()[:16]
