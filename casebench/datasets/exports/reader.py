"""Read an export. Its files are unpacked once into the user's cache, where every command can open them."""

import hashlib
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import polars as pl
from filelock import FileLock
from platformdirs import user_cache_path

from casebench.core.errors import CasebenchError, summarize_exception
from casebench.core.files import atomic_write, translate_write_errors
from casebench.datasets.constants import MANIFEST_FILE, METADATA_FILE
from casebench.datasets.dataset import SPLITS, Dataset
from casebench.datasets.exports.constants import (
    EXPORT_METADATA_FILE,
    INDEX_COLUMN,
    SOURCE_DIRECTORY,
    SOURCE_FILES,
    UNSAFE_PATH_PATTERN,
)
from casebench.datasets.exports.formats import SHARD_FORMATS
from casebench.datasets.exports.metadata import ExportMetadata, ShardEntry, read_export_metadata

_TABLE_FILE = "images.arrow"
_FILES_DIRECTORY = "files"


@dataclass(frozen=True, eq=False)
class ExportedDataset(Dataset):
    """A dataset whose `root` is the unpacked copy of an export."""

    @property
    def location(self) -> Path:
        return self.metadata_paths[0].parent


def read_export(directory: Path) -> ExportedDataset:
    """Return the dataset that `export_dataset` wrote to `directory`."""
    metadata = read_export_metadata(directory)
    if not metadata.finished:
        raise CasebenchError(f"{directory} is an unfinished export. Run the same export-dataset again.")
    for name, entry in metadata.shards.items():
        if not (directory / name).is_file():
            _raise_damaged(directory / name, "it is missing")
        if (size := (directory / name).stat().st_size) != entry.size:
            _raise_damaged(directory / name, f"it has {size:,} bytes, not {entry.size:,}")
    key = hashlib.sha256(metadata.model_dump_json().encode()).hexdigest()[:24]
    cache_directory = user_cache_path("casebench") / "exports" / key
    if not (cache_directory / _TABLE_FILE).is_file():
        _fill_cache(directory, metadata, cache_directory)
    return ExportedDataset(
        root=cache_directory / _FILES_DIRECTORY,
        images=pl.read_ipc((cache_directory / _TABLE_FILE).read_bytes()),
        metadata_paths=tuple(directory / name for name in (EXPORT_METADATA_FILE, *metadata.shards)),
        **metadata.parse_traits(),
    )


def _fill_cache(directory: Path, metadata: ExportMetadata, cache_directory: Path) -> None:
    """Unpack into `cache_directory`. Its table is written last, and marks it as complete."""
    with translate_write_errors(cache_directory):
        cache_directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory.with_suffix(".lock")):
            if (cache_directory / _TABLE_FILE).is_file():  # another process held the lock
                return
            try:
                images = _unpack_files(directory, metadata, cache_directory / _FILES_DIRECTORY)
                with atomic_write(cache_directory / _TABLE_FILE) as file:
                    file.write(images.write_ipc(None).getbuffer())
            except BaseException:
                shutil.rmtree(cache_directory, ignore_errors=True)
                raise


def _unpack_files(directory: Path, metadata: ExportMetadata, root: Path) -> pl.DataFrame:
    """Verify each shard of the export, write its contents below `root`, and return the table of images."""
    root.mkdir(parents=True, exist_ok=True)
    frames = [metadata.table_schema.to_frame()]
    for name, entry in metadata.shards.items():
        path = directory / name
        if ShardEntry.from_path(path) != entry:
            _raise_damaged(path, "its checksum is not the recorded one")
        frames.append(_unpack_shard(path, metadata, root))
    images = pl.concat(frames)
    has_columns = {"path", "split", "identity", INDEX_COLUMN} <= set(images.columns)
    if not has_columns or len(images) != metadata.row_count or not set(images["split"]) <= set(SPLITS):
        _raise_damaged(directory / EXPORT_METADATA_FILE, "its shards lack rows or columns")
    images = images.sort(INDEX_COLUMN).drop(INDEX_COLUMN)
    if metadata.traits.get("is_generated"):  # for the commands that read a generated dataset's own files
        with atomic_write(root / MANIFEST_FILE) as file:
            images.write_csv(file)
        for name in SOURCE_FILES:
            if (path := directory / SOURCE_DIRECTORY / name).is_file():
                path.copy(root / name)
            elif name == METADATA_FILE:
                _raise_damaged(path, "it is missing")
    return images


def _unpack_shard(path: Path, metadata: ExportMetadata, root: Path) -> pl.DataFrame:
    frames = [metadata.table_schema.to_frame()]
    try:
        for rows, contents in SHARD_FORMATS[metadata.format].read_shard(path, metadata):
            paths = pl.concat([rows[column] for column in {"path", *metadata.file_columns.values()}])
            unsafe_paths = paths.filter(paths.str.contains(UNSAFE_PATH_PATTERN))
            if len(unsafe_paths):
                raise ValueError(f"the path {unsafe_paths[0]!r} is outside the dataset")
            for subdirectory in {name.rpartition("/")[0] for name in contents}:
                (root / subdirectory).mkdir(parents=True, exist_ok=True)
            for name, content in contents.items():
                (root / name).write_bytes(content)
            frames.append(rows)
    except (pl.exceptions.PolarsError, tarfile.TarError, ValueError, LookupError, TypeError) as error:
        _raise_damaged(path, summarize_exception(error))
    return pl.concat(frames, rechunk=True)


def _raise_damaged(path: Path, reason: str) -> NoReturn:
    raise CasebenchError(
        f"{path} is damaged: {reason}. Download it again (in a Git clone, with `git lfs pull`), or run the "
        "same export-dataset again."
    )
