"""Parquet shards, in which a file is a column in the layout of Hugging Face's `Image` feature."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from casebench.datasets.exports.constants import JSON_FIELDS
from casebench.datasets.exports.metadata import ExportMetadata

SUFFIX = ".parquet"
ROW_GROUP_SIZE = 100  # the Hub's viewer reads whole row groups


def write_shard(
    file: BinaryIO, rows: pl.DataFrame, metadata: ExportMetadata, read_file: Callable[[str], bytes]
) -> None:
    """Write `rows`, with one more column for each kind of file. `read_file` takes a path of `rows`."""

    def embed_files(group: pl.DataFrame, field_name: str, column: str) -> pl.Expr:
        contents = pl.Series([path and read_file(path) for path in group[column]], dtype=pl.Binary)
        if field_name in JSON_FIELDS:
            return pl.lit(contents.cast(pl.String)).alias(field_name)
        image = pl.struct(bytes=contents, path=pl.col(column).str.extract("([^/]+)$"))
        return pl.when(pl.col(column).is_not_null()).then(image).alias(field_name)

    groups = [
        group.select(*(embed_files(group, *item) for item in metadata.file_columns.items()), pl.all())
        for group in rows.iter_slices(ROW_GROUP_SIZE)
    ]
    frame = pl.concat(groups, rechunk=False)
    buffer = io.BytesIO()  # Polars would report a full disk as a ComputeError
    frame.write_parquet(buffer, compression="snappy", statistics=False, row_group_size=ROW_GROUP_SIZE)
    file.write(buffer.getbuffer())


def read_shard(path: Path, metadata: ExportMetadata) -> Iterator[tuple[pl.DataFrame, dict[str, bytes]]]:
    """Yield batches of rows, each with the contents of its files by path."""
    with path.open("rb") as file:
        frame = pl.read_parquet(file)
    for group in frame.iter_slices(ROW_GROUP_SIZE):
        contents: dict[str, bytes] = {}
        for field_name, column in metadata.file_columns.items():
            values = group[field_name]
            values = values.struct.field("bytes") if values.dtype == pl.Struct else values
            contents |= dict(pl.DataFrame([group[column], values.cast(pl.Binary)]).drop_nulls().iter_rows())
        yield group.select(list(metadata.columns)).cast(metadata.table_schema), contents


def list_features(rows: pl.DataFrame, metadata: ExportMetadata) -> list[dict[str, Any]]:
    """Return the features of the data card's `dataset_info`."""
    file_dtypes = {name: "string" if name in JSON_FIELDS else "image" for name in metadata.file_columns}
    return [{"name": name, "dtype": dtype} for name, dtype in (file_dtypes | metadata.columns).items()]
