"""Reject a validation dataset that overlaps the training data, or that contains a test split."""

import os
from typing import NoReturn

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.datasets.dataset import TEST_SPLITS, Dataset, is_junk
from casebench.datasets.provenance import add_identity_keys, find_benchmark_images
from casebench.methods.lineage import compute_image_checksums, read_lineage

HINT = (
    "Validate on held-out training identities: `casebench make-validation DATASET --hold-out N --out DIR` "
    "writes them, for training with the same --hold-out."
)


def check_validation_dataset(
    val_dataset: Dataset, train_dataset: Dataset, training_paths: pl.Series, weights: StrPath | None
) -> np.ndarray:
    """Raise unless `val_dataset` may validate a run from `weights` that trains on `training_paths`.

    Return the checksums of its query files, followed by those of its gallery files.
    """
    all_rows = pl.concat([val_dataset.queries, val_dataset.gallery])
    all_checksums = compute_image_checksums(val_dataset, all_rows)
    is_labelled = all_rows.select(~is_junk()).to_series().to_numpy()
    rows = add_identity_keys(val_dataset, all_rows.filter(is_labelled))
    checksums = all_checksums[is_labelled]

    def reject_rows(is_rejected: np.ndarray, reason: str) -> None:
        if is_rejected.any():
            _raise_overlap_error(val_dataset, rows.filter(is_rejected), reason)

    reference = add_identity_keys(train_dataset, _select_existing_rows(train_dataset))
    reference_checksums = compute_image_checksums(train_dataset, reference)

    def match_rows(condition: pl.Expr) -> np.ndarray:
        """Return which `rows` have the file, source file or identity key of a selected reference row."""
        is_selected = reference.select(condition.fill_null(False)).to_series().to_numpy()
        identities = reference["identity_key"].filter(is_selected).implode()
        is_same_identity = rows["identity_key"].is_in(identities).fill_null(False).to_numpy()
        return np.isin(checksums, reference_checksums[is_selected]).any(1) | is_same_identity

    is_test = pl.col("split").is_in(TEST_SPLITS)
    trained_identities = pl.col("identity").filter(pl.col("path").is_in(training_paths.implode())).implode()
    # By identity, because the "val" splits of MSMT17 and PRCC show the training identities.
    reject_rows(
        match_rows(~is_test & pl.col("identity").is_in(trained_identities)),
        f"overlaps the training split of {train_dataset.root}, which would inflate the validation scores",
    )
    if lineage := read_lineage(weights):
        reject_rows(
            np.isin(checksums, lineage.image_checksums).any(1),
            f"overlaps the training data of the initial weights {weights}, which would inflate the "
            "validation scores",
        )
    consequence = "and tuning on a test split would inflate its scores"
    reject_rows(match_rows(is_test), f"overlaps the test split of the training dataset, {consequence}")
    is_held_out = match_rows(~is_test)
    for name, is_benchmark in find_benchmark_images(val_dataset, rows, checksums):
        reject_rows(is_benchmark & ~is_held_out, f"overlaps the test split of {name}, {consequence}")
    return all_checksums[:, 0]


def _select_existing_rows(dataset: Dataset) -> pl.DataFrame:
    """Return the labelled rows whose file exists. Training does not need the test images to be present."""
    rows = dataset.images.filter(~is_junk())
    root = os.fspath(dataset.root)
    return rows.filter(pl.Series([os.path.isfile(os.path.join(root, path)) for path in rows["path"]]))  # noqa: PTH113, PTH118


def _raise_overlap_error(dataset: Dataset, rows: pl.DataFrame, reason: str) -> NoReturn:
    raise CasebenchError(
        f"`val_dataset` (--val-dataset) {dataset.location} {reason}. This affects "
        f"{rows['identity'].n_unique():,} of its identities, for example in {rows['path'][0]!r}. {HINT}"
    )
