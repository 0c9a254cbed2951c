"""Load a dataset from a path."""

import os
from collections.abc import Iterator
from pathlib import Path

from casebench.core.csv_table import ARCHIVE_SUFFIXES, has_suffix
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, sanitize_filename
from casebench.datasets.blind.reader import (
    BLIND_METADATA_FILE,
    LISTING_FILE,
    read_blind_directory,
    read_blind_key,
)
from casebench.datasets.constants import MANIFEST_FILE, METADATA_FILE
from casebench.datasets.dataset import Dataset, compute_labels_digest
from casebench.datasets.exports.constants import EXPORT_METADATA_FILE
from casebench.datasets.layouts import IGNORED_PREFIXES, read_layout, read_layout_list
from casebench.datasets.leakage import RESTARTS_KEY, apply_declaration, check_disjoint_splits
from casebench.datasets.manifest import read_manifest
from casebench.datasets.metadata import read_metadata
from casebench.datasets.published import DEEPCHANGE_PATH_PATTERN, PUBLISHED_DATASETS
from casebench.datasets.traits import decode_traits

DATA_DIRECTORY = Path("data")  # searched when no dataset is named


class NoDatasetError(CasebenchError):
    """A directory has none of the layouts of a dataset."""


def load_dataset(path: StrPath | Dataset, *, require_camera_column: bool = True) -> Dataset:
    """Return the dataset at `path`: its directory, the parent of that, a CSV of images or a blind test's key.

    A `Dataset` is returned unchanged. A dataset whose training and test splits overlap is rejected, and with
    `require_camera_column` so is one whose cameras may be in an unrecognized column or part of a file name.
    """
    if isinstance(path, Dataset):
        return path
    dataset = read_dataset(path, require_camera_column)
    check_disjoint_splits(dataset)
    return dataset


def read_dataset(path: StrPath, require_camera_column: bool = True) -> Dataset:
    """Return the dataset at `path` even if its splits overlap, for commands that only inspect it."""
    path = Path(path)
    if path.is_file():
        return _read_file(path, require_camera_column)
    if not path.is_dir():
        raise CasebenchError(f"{path}: no such file or directory. Pass a dataset's directory or its CSV.")
    if dataset := _read_directory(path, require_camera_column):
        return dataset
    candidates = (_read_directory(child, require_camera_column) for child in list_subdirectories(path))
    datasets = [dataset for dataset in candidates if dataset]
    if len(datasets) > 1:
        roots = ", ".join(str(dataset.root) for dataset in datasets)
        raise CasebenchError(f"{path} contains several datasets: {roots}. Pass one of them.")
    if datasets:
        return datasets[0]
    archives = sorted(child for child in path.iterdir() if has_suffix(child, *ARCHIVE_SUFFIXES))
    if archives:
        raise NoDatasetError(f"{path} contains no dataset, but {archives[0].name} is an archive. Unpack it.")
    published_names = dict.fromkeys(published.name.split()[0] for published in PUBLISHED_DATASETS.values())
    raise NoDatasetError(
        f"{path} is not a dataset that casebench recognizes. It reads generated datasets; "
        f"{', '.join(published_names)} as published; and query/ and gallery/ directories, with file names "
        "like 0001_c1_0001.jpg or a subdirectory for each identity. For other data, pass a CSV with the "
        "columns path, split, identity and camera."
    )


def find_datasets(
    directory: Path, errors: list[str], max_depth: int = 2, *, require_camera_column: bool = True
) -> Iterator[Dataset]:
    """Yield the datasets in or under `directory`. For each invalid one, append a message to `errors`."""
    try:
        if dataset := _read_directory(directory, require_camera_column):
            check_disjoint_splits(dataset)
            yield dataset
        elif max_depth:
            for child in list_subdirectories(directory):
                yield from find_datasets(
                    child, errors, max_depth - 1, require_camera_column=require_camera_column
                )
    except CasebenchError as error:
        errors.append(str(error))


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the readable subdirectories that are not hidden, sorted by name."""
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)]
    return [directory / name for name in sorted(names) if not name.startswith(IGNORED_PREFIXES)]


def _read_file(path: Path, require_camera_column: bool) -> Dataset:
    if path.name == EXPORT_METADATA_FILE:
        return _read_export(path.parent)
    if path.name in (MANIFEST_FILE, METADATA_FILE) and (path.parent / METADATA_FILE).is_file():
        return apply_declaration(_read_generated(path.parent, require_camera_column))
    if path.name in (LISTING_FILE, BLIND_METADATA_FILE) and (path.parent / BLIND_METADATA_FILE).is_file():
        return read_blind_directory(path.parent)
    if path.suffix.lower() == ".json":
        return read_blind_key(path)
    return apply_declaration(read_layout_list(path) or _read_csv(path, path.stem, require_camera_column))


def _read_directory(directory: Path, require_camera_column: bool) -> Dataset | None:
    """Return the dataset whose root is exactly `directory`, if there is one."""
    if (directory / EXPORT_METADATA_FILE).is_file():
        return _read_export(directory)
    dataset: Dataset | None
    if (directory / METADATA_FILE).is_file():
        dataset = _read_generated(directory, require_camera_column)
    elif (directory / BLIND_METADATA_FILE).is_file():
        dataset = read_blind_directory(directory)
    elif (directory / MANIFEST_FILE).is_file():
        dataset = _read_csv(directory / MANIFEST_FILE, directory.resolve().name, require_camera_column)
    else:
        dataset = read_layout(directory, require_camera_column)
    return dataset and apply_declaration(dataset)


def _read_export(directory: Path) -> Dataset:
    from casebench.datasets.exports.reader import read_export  # imports pydantic

    return read_export(directory)


def _read_csv(path: Path, name: str, require_camera_column: bool) -> Dataset:
    images = read_manifest(path, require_camera_column)
    return Dataset(
        name=sanitize_filename(name),
        root=path.parent,
        images=images,
        layout="csv",
        metadata_paths=(path,),
        forbids_display=images["path"].str.contains(DEEPCHANGE_PATH_PATTERN).any(),
    )


def _read_generated(directory: Path, require_camera_column: bool) -> Dataset:
    metadata = read_metadata(directory)
    if not metadata.finished:
        raise CasebenchError(
            f"{directory} is unfinished. Run the command that made it again, and it will resume."
        )
    images = read_manifest(directory / MANIFEST_FILE, require_camera_column)
    is_edited = compute_labels_digest(images.lazy()) != metadata.answers  # no longer the generated benchmark
    sources = metadata.sources.values()
    dataset = Dataset(
        name=metadata.name,
        root=directory,
        images=images,
        layout="generated",
        protocols=tuple(map(str, metadata.protocols)),
        edition=f"{metadata.edition}-edited" if is_edited else metadata.edition,
        recorded_fingerprint=None if is_edited else metadata.fingerprint,
        metadata_paths=(directory / METADATA_FILE, directory / MANIFEST_FILE),
        is_rendered=bool(sources) and all(str(source).startswith("built in") for source in sources),
        restarts_identities=metadata.recipe.get(RESTARTS_KEY) is True,
    )
    return decode_traits(dataset)
