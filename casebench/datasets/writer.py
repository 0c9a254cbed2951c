"""The writer of generated datasets. It deletes or overwrites only files whose checksum it recorded."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import atomic_write
from casebench.core.output_directory import (
    TEMPORARY_DIRECTORY,
    check_output_directory,
    describe_differences,
    lock_directory,
)
from casebench.datasets.checksum_file import ChecksumFile, compute_sha256
from casebench.datasets.constants import MANIFEST_FILE, METADATA_FILE, SPLIT_DIRECTORIES
from casebench.datasets.dataset import compute_labels_digest
from casebench.datasets.metadata import DatasetMetadata, read_metadata

DATA_CARD_FILE = "README.md"
PREVIEW_FILE = "preview.jpg"
ANIMATION_FILE = "preview.gif"
_READ_SIZE = 1 << 16
_TOP_LEVEL_FILES = (PREVIEW_FILE, DATA_CARD_FILE, MANIFEST_FILE)
_SPLIT_DIRECTORY_PATTERN = rf"(labels/\w+/)?({'|'.join(SPLIT_DIRECTORIES.values())})/"
_GENERATED_PATH_PATTERN = re.compile(rf"{_SPLIT_DIRECTORY_PATTERN}[\w-][\w.-]*")
_MARKET_STYLE_PATH_PATTERN = rf"^{_SPLIT_DIRECTORY_PATTERN}-?\d+_c\d[\w.-]*$"


def select_path_columns(columns: Iterable[str]) -> list[str]:
    """Return the manifest columns that list generated files: the image, then its labels."""
    return [name for name in columns if name == "path" or name.endswith("_path")]


class DatasetWriter:
    """Writes files atomically and records their checksums. Names are paths relative to `directory`."""

    def __init__(
        self, directory: Path, metadata: DatasetMetadata, stored_metadata: DatasetMetadata | None
    ) -> None:
        self.directory = directory
        self.checksums = ChecksumFile(directory)
        self.backup_directory: Path | None = None
        self.is_resuming = stored_metadata is not None and _is_resumable(stored_metadata, metadata)
        self._metadata = metadata
        self._stored_metadata = stored_metadata
        self._created_subdirectories: set[str] = set()

    def has_file(self, name: str) -> bool:
        """Return whether `name` exists. An empty file, which a power failure can leave, counts as missing."""
        try:
            return os.path.getsize(f"{self.directory}/{name}") > 0  # noqa: PTH202 (a Path per file is slower)
        except FileNotFoundError:
            return False

    def read_digest(self, name: str) -> str:
        with open(f"{self.directory}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return compute_sha256(iter(partial(file.read, _READ_SIZE), b""))

    def is_unverified(self, name: str) -> bool:
        """Return whether `name` exists with contents other than those that casebench recorded."""
        return self.has_file(name) and self.read_digest(name) != self.checksums.digests.get(name)

    def verify_file(self, name: str, expected_blocks: Iterable[bytes]) -> bool:
        """Return whether `name` contains `expected_blocks`, and record its checksum if so."""
        digest = self.read_digest(name)
        if digest != compute_sha256(expected_blocks):
            return False
        self.checksums.digests[name] = digest
        return True

    def write_file(self, name: str, blocks: Iterable[bytes]) -> None:
        subdirectory = name.rpartition("/")[0]
        if subdirectory not in self._created_subdirectories:
            (self.directory / subdirectory).mkdir(parents=True, exist_ok=True)
            self._created_subdirectories.add(subdirectory)
        hasher = hashlib.sha256()
        with atomic_write(self.directory / name, self.directory / TEMPORARY_DIRECTORY) as file:
            for block in blocks:
                hasher.update(block)
                file.write(block)
            self.checksums.append_entry(name, hasher.hexdigest())

    def begin_dataset(self, conflicting_names: list[str]) -> None:
        """Remove the stored dataset unless resuming, back up `conflicting_names` and write the metadata."""
        stored = self._stored_metadata
        if stored and (conflicting_names or not self.is_resuming):
            self._write_metadata(replace(stored, finished=False))
        if stored and not self.is_resuming:
            self._remove_stored_dataset()
        for name in conflicting_names:
            self._move_to_backup(name)
        if stored is None or not self.is_resuming or stored.recipe != self._metadata.recipe:
            self._write_metadata(self._metadata)
        self.checksums.open_for_append()
        for name in SPLIT_DIRECTORIES.values():  # other tools' loaders require all three, even if empty
            (self.directory / name).mkdir(exist_ok=True)

    def finish_dataset(self) -> None:
        self.checksums.save()
        if not (self._stored_metadata and self._stored_metadata.finished):
            with (self.directory / MANIFEST_FILE).open("rb") as file:
                labels_digest = compute_labels_digest(pl.scan_csv(file, infer_schema=False))
            self._write_metadata(replace(self._metadata, finished=True, answers=labels_digest))

    def _write_metadata(self, metadata: DatasetMetadata) -> None:
        with atomic_write(self.directory / METADATA_FILE, self.directory / TEMPORARY_DIRECTORY) as file:
            file.write(metadata.to_json())
        self._stored_metadata = metadata

    def _remove_stored_dataset(self) -> None:
        """Delete the stored dataset's verified files, and back up its others. Unrelated files stay."""
        if self.checksums.path.exists():
            names = list(filter(_GENERATED_PATH_PATTERN.fullmatch, self.checksums.digests))
        else:
            names = _list_market_style_paths(self.directory / MANIFEST_FILE)
        animation_names = {ANIMATION_FILE} & self.checksums.digests.keys()  # most datasets have none
        for name in [*names, *_TOP_LEVEL_FILES, *animation_names]:
            if self.is_unverified(name):
                self._move_to_backup(name)
            else:
                (self.directory / name).unlink(missing_ok=True)
        leaf_directories = map(Path, {name.rpartition("/")[0] for name in names})
        subdirectories = {path for leaf in leaf_directories for path in (leaf, *leaf.parents[:-1])}
        for subdirectory in sorted(subdirectories, reverse=True):
            with suppress(OSError):  # it contains the user's files
                (self.directory / subdirectory).rmdir()
        self.checksums.digests.clear()
        self.checksums.save()

    def _move_to_backup(self, name: str) -> None:
        if not (self.directory / name).exists():
            return
        if self.backup_directory is None:
            candidates = (self.directory / f"backup-{number}" for number in count(1))
            self.backup_directory = next(path for path in candidates if not path.exists())
        destination = self.backup_directory / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).move(destination)


@contextmanager
def open_dataset_writer(
    directory: Path, metadata: DatasetMetadata, force: bool = False
) -> Iterator[DatasetWriter]:
    """Lock `directory` for the dataset that `metadata` describes. Replacing another one requires `force`."""
    _check_stored_dataset(directory, metadata, force)  # reject before creating the lock file
    with lock_directory(directory):
        writer = DatasetWriter(directory, metadata, _check_stored_dataset(directory, metadata, force))
        with closing(writer.checksums):
            yield writer


def read_stored_labels(directory: Path) -> tuple[str, ...]:
    """Return the names of the labels that the dataset in `directory` has, if there is one."""
    return _get_labels(read_metadata(directory)) if check_output_directory(directory, METADATA_FILE) else ()


def _get_labels(metadata: DatasetMetadata) -> tuple[str, ...]:
    labels = metadata.recipe.get("labels")
    return tuple(map(str, labels)) if isinstance(labels, list) else ()


def _is_resumable(stored: DatasetMetadata, requested: DatasetMetadata) -> bool:
    """Return whether `requested` describes the `stored` dataset, with at most additional labels."""

    def normalize_metadata(metadata: DatasetMetadata) -> DatasetMetadata:
        return replace(metadata, recipe=metadata.recipe | {"labels": None}, finished=False, answers="")

    keeps_labels = set(_get_labels(stored)) <= set(_get_labels(requested))
    return keeps_labels and normalize_metadata(stored) == normalize_metadata(requested)


def _check_stored_dataset(directory: Path, requested: DatasetMetadata, force: bool) -> DatasetMetadata | None:
    """Return the metadata in `directory`, or None. Raise if it may be neither resumed nor replaced."""
    if not check_output_directory(directory, METADATA_FILE):
        return None
    stored = read_metadata(directory)
    if not force and not _is_resumable(stored, requested):
        configs = (
            {"kind": metadata.name} | metadata.recipe | metadata.sources for metadata in (stored, requested)
        )
        reason = (
            describe_differences(*configs)
            or f"its edition is {stored.edition}, fingerprint {stored.fingerprint}"
        )
        raise CasebenchError(
            f"{directory} already holds another dataset ({reason}). Set --out to another directory, or "
            "replace that dataset with --force (force=True)."
        )
    return stored


def _list_market_style_paths(manifest_path: Path) -> list[str]:
    """Return the paths in a manifest that casebench could have generated, for a dataset without checksums."""
    if not manifest_path.exists():
        return []
    try:
        with manifest_path.open("rb") as file:
            table = pl.scan_csv(file, infer_schema=False)
            columns = select_path_columns(table.collect_schema())
            paths = table.select("path", *columns[1:]).collect().unpivot()["value"]
    except pl.exceptions.PolarsError as error:
        raise CasebenchError(
            f"{manifest_path} is damaged, so --force cannot identify the dataset's files. Delete the "
            "directory, or set --out to another."
        ) from error
    return paths.filter(paths.str.contains(_MARKET_STYLE_PATH_PATTERN)).to_list()
