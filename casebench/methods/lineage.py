"""What a model was trained on, directly or through its initial weights. This module does not import torch.

An identity is known by the checksums of its image files, since labels and file names differ between copies.
A run stores them beside its tensors, so they stay with a weights file that is copied out of its directory.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError, summarize_exception
from casebench.core.files import StrPath, compute_checksum
from casebench.core.validation import require_extras
from casebench.datasets.dataset import SOURCE_CHECKSUM_COLUMN, TEST_SPLITS, Dataset, is_junk
from casebench.methods.config import PRETRAINED, RANDOM
from casebench.methods.named_models import resolve_model_path
from casebench.methods.run import RUN_METADATA_FILE, WEIGHTS_FILE, read_run

CHECKSUMS_KEY = "lineage/image_checksums"  # in a run's weights and checkpoint


class Lineage(NamedTuple):
    runs: list[dict[str, Any]]  # the method and dataset of each run, newest first
    image_checksums: np.ndarray  # sorted int64, over all of these runs but those of formats 1 and 2


def find_weights_file(weights: StrPath | None) -> Path | None:
    """Return the file that `weights` names, or None for "pretrained", "random" and a missing file."""
    if weights is None or os.fspath(weights) in (PRETRAINED, RANDOM):
        return None
    path = resolve_model_path(weights)
    if path.is_dir():
        path /= WEIGHTS_FILE
    return path if path.is_file() else None


def compute_weights_digest(weights: StrPath | None) -> str:
    """Return a digest of the file or run `weights`, or "" if `find_weights_file` finds none."""
    if (path := find_weights_file(weights)) is None:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_lineage(weights: StrPath | None) -> Lineage | None:
    """Return the lineage of a run directory or of a run's tensor file, and None for any other `weights`."""
    path = find_weights_file(weights)
    if path is None or path.suffix.lower() != ".safetensors":
        return None
    with _open_safetensors(path) as file:
        keys = file.keys()
        if not any(key.startswith("weights/matcher.") for key in keys):
            return None
        image_checksums = file.get_tensor(CHECKSUMS_KEY) if CHECKSUMS_KEY in keys else np.empty(0, np.int64)
    if not (path.parent / RUN_METADATA_FILE).is_file():
        return Lineage([], image_checksums)
    run = read_run(path.parent)
    return Lineage([{"method": run.settings.method, "dataset": run.dataset}, *run.lineage], image_checksums)


def check_test_identities_unseen(weights: StrPath | None, dataset: Dataset) -> None:
    """Raise if the run `weights`, or a run that it started from, trained on a test identity of `dataset`."""
    if lineage := read_lineage(weights):
        check_lineage(str(weights), lineage, dataset)


def check_lineage(model_name: str, lineage: Lineage, dataset: Dataset) -> None:
    """Raise if `lineage` includes an image of a test identity of `dataset`."""
    if not len(lineage.image_checksums):
        return
    test_rows = dataset.images.filter(pl.col("split").is_in(TEST_SPLITS), ~is_junk())
    is_trained = np.isin(compute_image_checksums(dataset, test_rows), lineage.image_checksums).any(1)
    trained_rows = test_rows.filter(is_trained)
    if not trained_rows.is_empty():
        raise CasebenchError(
            f"{model_name} was trained on {trained_rows['identity'].n_unique():,} of the test identities of "
            f"{dataset.root}, directly or through its initial weights: for example, on the image "
            f"{trained_rows['path'][0]!r} or its source. Its score would be inflated. Score it on other "
            "identities, or train without these."
        )


def compute_image_checksums(dataset: Dataset, images: pl.DataFrame) -> np.ndarray:
    """Return (len(images), 2) int64 checksums: of each file, and of the file that it was derived from."""
    root = os.fspath(dataset.root)
    paths = (os.path.join(root, path) for path in images["path"])  # noqa: PTH118 (a Path per file is slower)
    file_checksums = pl.Series(list(map(compute_checksum, paths)), dtype=pl.UInt64)
    source_checksums = file_checksums
    if SOURCE_CHECKSUM_COLUMN in images.columns:
        digits = images[SOURCE_CHECKSUM_COLUMN].cast(pl.String).str.extract("^sha256:([0-9a-f]{16})$")
        source_checksums = digits.str.to_integer(base=16, dtype=pl.UInt64).fill_null(file_checksums)
    return np.stack([file_checksums.to_numpy(), source_checksums.to_numpy()], 1).view(np.int64)


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    require_extras("torch")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise CasebenchError(f"{path} is damaged ({summarize_exception(error)}). Restore it.") from error
