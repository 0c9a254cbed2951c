"""WebDataset shards: uncompressed tar files, in which the members of one sample share a key."""

import io
import json
import tarfile
from collections.abc import Callable, Iterator
from itertools import batched, groupby
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from casebench.datasets.exports.constants import IMAGE_FIELD, INDEX_COLUMN, JSON_FIELDS
from casebench.datasets.exports.metadata import ExportMetadata

SUFFIX = ".tar"
LABELS_EXTENSION = "json"
_BATCH_SIZE = 100


def write_shard(
    file: BinaryIO, rows: pl.DataFrame, metadata: ExportMetadata, read_file: Callable[[str], bytes]
) -> None:
    """Write one sample for each of `rows`. `read_file` takes a path of `rows`."""
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for row in rows.iter_rows(named=True):
            contents = {
                _get_extension(field_name, row[column]): read_file(row[column])
                for field_name, column in metadata.file_columns.items()
                if row[column]
            }
            contents[LABELS_EXTENSION] = json.dumps(row).encode()
            for extension, content in contents.items():
                # The key is a number, because WebDataset cuts a name at its first dot.
                member = tarfile.TarInfo(f"{row[INDEX_COLUMN]:09}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def read_shard(path: Path, metadata: ExportMetadata) -> Iterator[tuple[pl.DataFrame, dict[str, bytes]]]:
    """Yield batches of rows, each with the contents of its files by path."""
    for samples in batched(_read_samples(path), _BATCH_SIZE, strict=False):
        rows = [json.loads(sample[LABELS_EXTENSION]) for sample in samples]
        contents = {
            row[column]: sample[_get_extension(field_name, row[column])]
            for row, sample in zip(rows, samples, strict=True)
            for field_name, column in metadata.file_columns.items()
            if row[column]
        }
        yield pl.DataFrame(rows, metadata.table_schema), contents


def list_features(rows: pl.DataFrame, metadata: ExportMetadata) -> list[dict[str, Any]]:
    """Return the features of the data card's `dataset_info`. Inference from a few samples may miss some."""
    features: list[dict[str, Any]] = []
    for field_name, column in metadata.file_columns.items():
        suffixes = rows[column].str.extract(r"(\.[^.]+)$").drop_nulls().unique()
        dtype = "json" if field_name in JSON_FIELDS else "image"
        extensions = sorted({_get_extension(field_name, suffix) for suffix in suffixes})
        features += [{"name": extension, "dtype": dtype} for extension in extensions]
    labels = [{"name": name, "dtype": dtype} for name, dtype in metadata.columns.items()]
    features.append({"name": LABELS_EXTENSION, "struct": labels})
    return [*features, {"name": "__key__", "dtype": "string"}, {"name": "__url__", "dtype": "string"}]


def _get_extension(field_name: str, path: str) -> str:
    """Return the key of a file in its sample, such as "jpg" or "depth.png"."""
    suffix = path.rpartition(".")[2].lower().replace("jpeg", "jpg")
    return suffix if field_name == IMAGE_FIELD else f"{field_name}.{suffix}"


def _read_samples(path: Path) -> Iterator[dict[str, bytes]]:
    """Yield each sample's contents by extension. No member is extracted under its own name."""

    def read_member(member: tarfile.TarInfo) -> bytes:
        file = archive.extractfile(member) if member.type == tarfile.REGTYPE else None
        if file is None:
            raise ValueError(f"its member {member.name!r} is not a regular file")
        return file.read()

    with tarfile.open(path, "r:") as archive:
        for _, members in groupby(archive, lambda member: member.name.partition(".")[0]):
            yield {member.name.partition(".")[2]: read_member(member) for member in members}
