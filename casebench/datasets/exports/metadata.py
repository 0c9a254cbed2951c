"""`casebench-export.json`: the schema, shards and dataset traits of an export."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import BaseModel, StringConstraints, TypeAdapter, ValidationError

from casebench.core.files import atomic_write
from casebench.core.output_directory import TEMPORARY_DIRECTORY
from casebench.core.serialization import open_versioned_json
from casebench.datasets.dataset import Dataset
from casebench.datasets.exports.constants import EXPORT_METADATA_FILE, SHARD_DIRECTORY

FORMAT_VERSION = 1
# The keys are the names that Hugging Face gives these types.
DTYPES: dict[str, type[pl.DataType]] = {
    "bool": pl.Boolean,
    "int64": pl.Int64,
    "uint64": pl.UInt64,
    "float64": pl.Float64,
    "string": pl.String,
}
# The names of these fields of `Dataset` are stored keys, so renaming one needs a new FORMAT_VERSION.
_TRAIT_TYPES: dict[str, Any] = {
    field.name: field.type
    for field in fields(Dataset)
    if field.name not in ("root", "images", "metadata_paths")
}

type _ShardName = Annotated[str, StringConstraints(pattern=rf"^{SHARD_DIRECTORY}/\w[\w.-]*$")]


class ShardEntry(BaseModel):
    size: int
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> ShardEntry:
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class ExportMetadata(BaseModel):
    """The field names are the keys of the JSON file."""

    format_version: int = FORMAT_VERSION
    format: Literal["huggingface", "webdataset"]
    finished: bool = False
    content_digest: str  # of the rows, the files and the options; an export resumes if it is unchanged
    licence: str | None
    traits: dict[str, Any]
    row_count: int
    columns: dict[str, Literal["bool", "int64", "uint64", "float64", "string"]]
    file_columns: dict[str, str]  # each column of paths, by the name of the field that holds their contents
    shards: dict[_ShardName, ShardEntry] = {}

    @property
    def table_schema(self) -> pl.Schema:
        return pl.Schema({name: DTYPES[dtype]() for name, dtype in self.columns.items()})

    def save(self, directory: Path) -> None:
        with atomic_write(directory / EXPORT_METADATA_FILE, directory / TEMPORARY_DIRECTORY) as file:
            file.write(self.model_dump_json(indent=2).encode() + b"\n")

    def parse_traits(self) -> dict[str, Any]:
        """Return `traits` as keyword arguments of `Dataset`."""
        return {
            name: TypeAdapter(annotation).validate_python(self.traits[name])
            for name, annotation in _TRAIT_TYPES.items()
            if name in self.traits or name in ("name", "layout")
        }


def get_traits(dataset: Dataset) -> dict[str, Any]:
    """Return the typed facts of `dataset`, with its fingerprint recorded."""
    traits = {name: getattr(dataset, name) for name in _TRAIT_TYPES}
    return traits | {"recorded_fingerprint": dataset.fingerprint}


def read_export_metadata(directory: Path) -> ExportMetadata:
    """Return the metadata of the export in `directory`, finished or not."""
    path = directory / EXPORT_METADATA_FILE
    with open_versioned_json(path, FORMAT_VERSION, "download or export the dataset again") as stored:
        try:
            metadata = ExportMetadata.model_validate(stored)
            metadata.parse_traits()
        except ValidationError as error:
            detail = error.errors()[0]
            raise ValueError(f"{str(detail['input'])[:60]!r}: {detail['msg']}") from error
    return metadata
