"""Check that a dataset's training and test splits share no identity and no image."""

import tomllib
from dataclasses import replace
from pathlib import Path

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.constants import MANIFEST_FILE
from casebench.datasets.dataset import TEST_SPLITS, Dataset, is_junk

DECLARATION_FILE = "casebench.toml"
RESTARTS_KEY = "restarts_identities"
DECLARATION_KEYS = (RESTARTS_KEY, "ranks_tracklets")  # boolean fields of Dataset


def get_declaration_path(dataset: Dataset) -> Path:
    """Return where the user may set DECLARATION_KEYS. Each CSV in a directory has its own file."""
    if not dataset.owns_root and dataset.metadata_paths:
        csv_path = dataset.metadata_paths[0]
        if csv_path.name != MANIFEST_FILE:
            return csv_path.with_name(f"{csv_path.stem}.{DECLARATION_FILE}")
    return dataset.root / DECLARATION_FILE


def apply_declaration[D: Dataset](dataset: D) -> D:
    """Return `dataset` with the fields that its declaration file sets, if it has one."""
    path = get_declaration_path(dataset)
    if not path.is_file():
        return dataset
    hint = f"Each line should be {' or '.join(f'`{key} = true`' for key in DECLARATION_KEYS)}."
    try:
        declaration = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CasebenchError(f"{path} cannot be read as TOML ({error}). {hint}") from error
    is_valid = all(key in DECLARATION_KEYS and isinstance(value, bool) for key, value in declaration.items())
    if not declaration or not is_valid:
        raise CasebenchError(f"{path} sets {str(declaration)[:200]}. {hint}")
    return replace(dataset, **declaration, metadata_paths=(*dataset.metadata_paths, path))


def get_inherited_config(source: Dataset) -> dict[str, bool]:
    """Return the config entry through which a dataset made from `source` keeps `restarts_identities`."""
    return {RESTARTS_KEY: True} if source.restarts_identities else {}


def find_shared_values(dataset: Dataset, column: str, training_splits: tuple[str, ...]) -> pl.Series:
    """Return the sorted values of `column` that occur in both `training_splits` and the test splits."""
    images = dataset.images.select("split", "identity", value=column).filter(~is_junk())
    training_values = images["value"].filter(images["split"].is_in(training_splits))
    test_values = images["value"].filter(images["split"].is_in(TEST_SPLITS))
    return training_values.filter(training_values.is_in(test_values.implode())).unique().sort()


def check_disjoint_splits(dataset: Dataset) -> None:
    """Raise if an image or an identity is in both the training and the test splits."""
    shared_paths = find_shared_values(dataset, "path", dataset.training_splits)
    if len(shared_paths):
        raise CasebenchError(
            f"{dataset.root}: {shared_paths[0]!r} is both a training and a test image, which would inflate "
            "every score. Remove one of its rows."
        )
    if dataset.restarts_identities or dataset.shares_identities:
        return
    shared_identities = find_shared_values(dataset, "identity", dataset.training_splits)
    if len(shared_identities):
        raise CasebenchError(
            f"{dataset.name} ({dataset.root}): identity {shared_identities[0]!r} is in both the training and "
            f"the test splits ({len(shared_identities):,} identities in all), which would inflate every "
            "score. Split the dataset by identity, not by image. If the test splits only restart their "
            f"numbering, write `{RESTARTS_KEY} = true` in {get_declaration_path(dataset)}."
        )
