"""The training split of a dataset, and the identities that are held out of it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import LABELS, Dataset
from casebench.datasets.hold_out import select_held_out, select_training_rows
from casebench.datasets.images import read_image
from casebench.datasets.leakage import check_disjoint_splits
from casebench.methods.label_info import LabelInfo
from casebench.training.keypoints import Keypoints

MEASURED_IMAGE_COUNT = 32


@dataclass(frozen=True, eq=False)
class TrainingSplit:
    root: Path
    images: pl.DataFrame  # path, identity, camera, outfit and infrared; labels are contiguous from 0
    held_out: pl.DataFrame  # a test set, with the columns of a dataset CSV
    keypoints: Keypoints | None = None
    forbids_display: bool = False

    @property
    def identity_count(self) -> int:
        return self.images["identity"].n_unique()

    @property
    def outfit_ids(self) -> pl.Series:
        """Each image's outfit, contiguous from 0 and distinct between identities."""
        outfit_ids = pl.struct("identity", "outfit").rank("dense").cast(pl.Int64) - 1
        return self.images.select(outfit_ids).to_series()

    @property
    def label_info(self) -> LabelInfo:
        outfit_to_identity = self.images["identity"][self.outfit_ids.arg_unique()].sort()
        joint_count = len(self.keypoints.names) if self.keypoints else 0
        return LabelInfo(
            identity_count=self.identity_count,
            clothes_to_identity=tuple(outfit_to_identity),
            joint_count=joint_count,
        )

    @property
    def digest(self) -> str:
        """A digest of the paths and labels, but not of the image contents."""
        return hashlib.sha256(self.images.write_csv().encode()).hexdigest()[:12]


def build_training_split(dataset: Dataset, hold_out: int = 0) -> TrainingSplit:
    """Return the training rows of `dataset` without `hold_out` identities, which depend on no seed."""
    images = select_training_rows(dataset).select("path", *dataset.labels)
    is_held_out = select_held_out(dataset, hold_out)
    check_disjoint_splits(dataset)
    _check_files_exist(dataset, images["path"])
    contiguous_labels = [
        (pl.col(label).rank("dense").cast(pl.Int64) - 1 if label in dataset.labels else pl.lit(0))
        .fill_null(-1)
        .alias(label)
        for label in LABELS
    ]
    is_infrared = (
        pl.col("camera").is_in(dataset.infrared_cameras) if dataset.infrared_cameras else pl.lit(False)
    )
    return TrainingSplit(
        root=dataset.root,
        images=images.remove(is_held_out).select("path", *contiguous_labels, infrared=is_infrared),
        held_out=_build_test_set(dataset, images.filter(is_held_out)),
        forbids_display=dataset.forbids_display,
    )


def measure_image_height(dataset: Dataset) -> int:
    """Return the median height of evenly spaced training images of `dataset`, or 0 if it has none."""
    paths = select_training_rows(dataset)["path"]
    paths = paths.gather_every(len(paths) // MEASURED_IMAGE_COUNT + 1)
    _check_files_exist(dataset, paths)
    return median_low([len(read_image(dataset.root / path)) for path in paths] or [0])


def _check_files_exist(dataset: Dataset, paths: pl.Series) -> None:
    for path in paths:
        if not os.path.isfile(os.path.join(dataset.root, path)):  # noqa: PTH113, PTH118 (a Path is slower)
            raise CasebenchError(
                f"{dataset.root / path} is missing. Restore it, or remove it from the dataset."
            )


def _build_test_set(dataset: Dataset, images: pl.DataFrame) -> pl.DataFrame:
    """Split `images` into queries and a gallery, with absolute paths.

    The queries are the infrared images if there are infrared cameras, else each identity's first per camera.
    """
    labels = [label for label in dataset.labels if not images[label].has_nulls()]
    if dataset.infrared_cameras:
        is_query = pl.col("camera").is_in(dataset.infrared_cameras)
    else:
        is_query = pl.struct(label for label in labels if label != "outfit").is_first_distinct()
    root = dataset.root.resolve()
    return images.select(
        pl.Series("path", [(root / path).as_posix() for path in images["path"]], pl.String),
        pl.when(is_query).then(pl.lit("query")).otherwise(pl.lit("gallery")).alias("split"),
        *labels,
    )
