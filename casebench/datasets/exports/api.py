"""`export_dataset`: write a dataset as Hugging Face Parquet or as WebDataset shards."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.output_directory import TEMPORARY_DIRECTORY, check_output_directory, lock_directory
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import check_choice, check_int_range
from casebench.datasets.dataset import Dataset
from casebench.datasets.exports.card import format_data_card
from casebench.datasets.exports.constants import (
    DEFAULT_SHARD_SIZE,
    EXPORT_FORMATS,
    EXPORT_METADATA_FILE,
    MAX_SHARD_SIZE,
    SOURCE_DIRECTORY,
    SOURCE_FILES,
)
from casebench.datasets.exports.formats import SHARD_FORMATS
from casebench.datasets.exports.metadata import ExportMetadata, ShardEntry, get_traits, read_export_metadata
from casebench.datasets.exports.plan import ExportPlan, get_dtype_names, plan_export
from casebench.datasets.exports.terms import check_image_contents, check_redistribution, resolve_licence
from casebench.datasets.loading import load_dataset
from casebench.datasets.writer import DATA_CARD_FILE


@dataclass(frozen=True)
class ExportSummary:
    directory: Path
    row_count: int
    shard_count: int
    fingerprint: str


def export_dataset(
    dataset: StrPath | Dataset,
    out: StrPath | None = None,
    format: str = "huggingface",
    *,
    licence: str | None = None,
    shard_size: int = DEFAULT_SHARD_SIZE,
    progress: Progress = ignore_progress,
) -> ExportSummary:
    """Write `dataset` to the directory `out`, by default NAME-FORMAT, or resume the same export.

    `licence` is required unless casebench knows that the dataset may be redistributed. `shard_size` is in MB.
    """
    check_choice("export format", format, EXPORT_FORMATS)
    shard_size = check_int_range("shard_size", shard_size, 1, MAX_SHARD_SIZE)
    source = load_dataset(dataset)
    check_redistribution(source)
    licence = resolve_licence(source, licence)
    directory = Path(f"{Path(source.name).name}-{format}" if out is None else out)
    inputs: Iterable[StrPath] = chain([source.location], source.list_input_files())
    check_output_paths(directories=[directory], inputs=inputs)
    check_output_directory(directory, EXPORT_METADATA_FILE)

    plan = plan_export(source, progress)
    check_image_contents(source, plan.image_checksums)
    source_files = _read_source_files(source)
    traits = get_traits(source)
    digest_input = [plan.digest, format, licence, shard_size, traits, repr(source_files)]
    requested = ExportMetadata.model_validate(
        {
            "format": format,
            "content_digest": hashlib.sha256(json.dumps(digest_input).encode()).hexdigest(),
            "licence": licence,
            "traits": traits,
            "row_count": len(plan.rows),
            "columns": get_dtype_names(plan.rows),
            "file_columns": plan.file_columns,
        }
    )
    shards = plan.assign_shards(shard_size * 10**6, SHARD_FORMATS[format].suffix)
    data_card = format_data_card(source, plan, requested, [*shards, *source_files])
    with lock_directory(directory):
        metadata = _begin_export(directory, requested)
        for name, content in ({DATA_CARD_FILE: data_card.encode()} | source_files).items():
            if not (directory / name).exists():  # the user may have edited it
                with _open_output_file(directory, name) as file:
                    file.write(content)
        _write_shards(directory, metadata, plan, shards, progress)
        metadata.finished = True
        metadata.save(directory)
    return ExportSummary(directory, len(plan.rows), len(metadata.shards), source.fingerprint)


def _read_source_files(source: Dataset) -> dict[str, bytes]:
    """Return the contents of a generated dataset's metadata, data card and preview, by name in the export."""
    paths = [source.root / name for name in SOURCE_FILES if source.is_generated]
    return {f"{SOURCE_DIRECTORY}/{path.name}": path.read_bytes() for path in paths if path.is_file()}


def _begin_export(directory: Path, requested: ExportMetadata) -> ExportMetadata:
    """Return the stored metadata if it is of the `requested` export. In an empty `directory`, store that."""
    if not check_output_directory(directory, EXPORT_METADATA_FILE):
        requested.save(directory)
        return requested
    stored = read_export_metadata(directory)
    if stored.content_digest != requested.content_digest:
        raise CasebenchError(
            f"{directory} holds an export of other data or with other options, and an export is never "
            "replaced. Set out (--out) to a new directory, or delete this one."
        )
    return stored


def _write_shards(
    directory: Path,
    metadata: ExportMetadata,
    plan: ExportPlan,
    shards: dict[str, np.ndarray],
    progress: Progress,
) -> None:
    """Write the shards that are missing or damaged, one at a time, and record their checksums."""
    shard_format = SHARD_FORMATS[metadata.format]
    for completed_count, (name, row_indices) in enumerate(shards.items(), 1):
        path = directory / name
        if not path.is_file() or ShardEntry.from_path(path) != metadata.shards.get(name):
            with _open_output_file(directory, name) as file:
                shard_format.write_shard(file, plan.rows[row_indices], metadata, plan.read_file)
            metadata.shards[name] = ShardEntry.from_path(path)
            metadata.save(directory)
        progress("Writing shards", completed_count, len(shards))


def _open_output_file(directory: Path, name: str) -> AbstractContextManager[BinaryIO]:
    (directory / name).parent.mkdir(exist_ok=True)
    return atomic_write(directory / name, directory / TEMPORARY_DIRECTORY)
