"""`ReidDataset`: any dataset that casebench reads, for a user's own PyTorch training code."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch.utils import data
from torchvision import transforms, tv_tensors

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.validation import check_choice, check_int_range
from casebench.datasets.dataset import SPLITS, TEST_SPLITS, Dataset, is_junk
from casebench.datasets.hold_out import select_held_out, select_training_rows
from casebench.datasets.images import read_image, read_labels
from casebench.datasets.loading import load_dataset
from casebench.training.keypoints import Keypoints
from casebench.training.label_tensors import Joints, JointVisibility, LimbMask, PartMask

MASK_TYPES = {"parts": PartMask, "limbs": LimbMask, "depth": tv_tensors.Mask}
STORED_LABELS = (*MASK_TYPES, "keypoints")
ID_COLUMNS = ("identity", "camera", "clothes_id")

type Sample = dict[str, Any]


class ReidDataset(data.Dataset[Sample]):
    """One split of the dataset at `path`, without junk images.

    An item is a dict: `image` (uint8 RGB, shaped (3, height, width)), `identity`, `camera`, `clothes_id`,
    `path`, and the stored `labels` (default: all). `transform` takes and returns that dict, as the transforms
    of torchvision.transforms.v2 do. `hold_out` omits the training identities that `train` omits.
    """

    def __init__(
        self,
        path: StrPath | Dataset,
        split: str,
        transform: Callable[[Sample], Sample] | None = None,
        *,
        hold_out: int = 0,
        labels: str | Iterable[str] | None = None,
    ) -> None:
        check_choice("split", split, SPLITS)
        _check_transform(transform)
        dataset = load_dataset(path)
        self.root = dataset.root.absolute()
        self.transform = transform
        self.images = _select_rows(dataset, split, hold_out)
        self.labels = _resolve_labels(self.images, labels)
        self.identities, self.cameras, self.clothes_ids = (
            self.images[column].to_numpy(writable=True) for column in ID_COLUMNS
        )
        # Workers read lists, because Polars may deadlock in a forked process.
        self.paths: list[str] = self.images["path"].to_list()
        self._label_paths = {label: self.images[f"{label}_path"].to_list() for label in self.labels}

    @property
    def identity_count(self) -> int:
        return len(np.unique(self.identities))

    @property
    def clothes_count(self) -> int:
        return len(np.unique(self.clothes_ids))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        pixels = read_image(self.root / self.paths[index])
        sample = {
            "image": tv_tensors.Image(pixels.transpose(2, 0, 1).copy()),
            "identity": int(self.identities[index]),
            "camera": int(self.cameras[index]),
            "clothes_id": int(self.clothes_ids[index]),
            "path": self.paths[index],
        }
        for label, label_paths in self._label_paths.items():
            label_path = self.root / label_paths[index]
            if label in MASK_TYPES:
                sample[label] = _read_mask(label_path, label, pixels.shape[:2])
            else:
                sample |= _read_joints(label_path, pixels.shape[:2])
        return self.transform(sample) if self.transform else sample


def _check_transform(transform: object) -> None:
    if type(transform).__module__ == transforms.Compose.__module__:
        raise CasebenchError(
            f"`transform` is torchvision.transforms.{type(transform).__name__}, which cannot transform a "
            "dict of an image and its labels. Use the class of that name in torchvision.transforms.v2."
        )


def _select_rows(dataset: Dataset, split: str, hold_out: int) -> pl.DataFrame:
    """Return the rows of `split`, with integers in ID_COLUMNS."""
    hold_out = check_int_range("hold_out", hold_out, 0, len(dataset.images))
    if hold_out and split != "train":
        raise CasebenchError(f"`hold_out` is {hold_out:,}, but it applies only to 'train', not to {split!r}.")
    if split == "train":
        rows = select_training_rows(dataset).with_columns(split=pl.lit(split))
        if hold_out:
            rows = rows.remove(select_held_out(dataset, hold_out))
    else:  # queries and gallery are numbered together
        splits = TEST_SPLITS if split in TEST_SPLITS else (split,)
        rows = dataset.images.filter(pl.col("split").is_in(splits), ~is_junk())
    if split not in rows["split"]:
        available_splits = ", ".join(dataset.images["split"].unique(maintain_order=True))
        raise CasebenchError(f"`split` is {split!r}, but {dataset.root} has only: {available_splits}.")
    return rows.with_columns(
        identity=_encode_ids(rows, "identity"),
        camera=_encode_cameras(dataset),
        clothes_id=_encode_ids(rows, *(label for label in dataset.labels if label != "camera")),
    ).filter(split=split)


def _encode_ids(rows: pl.DataFrame, *columns: str) -> pl.Series:
    """Number the distinct values of `columns` from 0, starting with those that queries and gallery share."""
    keys = rows.select(
        *columns,
        is_unshared=pl.col("split").n_unique().over(columns) == 1,
        is_query_only=(pl.col("split") == "query").all().over(columns),
    )
    ids = pl.struct("is_unshared", "is_query_only", *columns).rank("dense").cast(pl.Int64) - 1
    return keys.select(ids).to_series()


def _encode_cameras(dataset: Dataset) -> pl.Expr:
    if "camera" not in dataset.labels:  # the gallery gets its own, so that the camera rule has no effect
        return (pl.col("split") == "gallery").cast(pl.Int64)
    cameras = pl.col("camera")
    if not dataset.images["camera"].dtype.is_integer():
        names = dataset.images["camera"].drop_nulls().unique().sort()
        cameras = cameras.replace_strict(names, range(len(names)), default=None)
    return cameras.cast(pl.Int64).fill_null(-1)


def _resolve_labels(rows: pl.DataFrame, labels: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return `labels`, or by default the labels that are stored for all of `rows`."""
    stored_labels = tuple(
        label
        for label in STORED_LABELS
        if f"{label}_path" in rows.columns and not rows[f"{label}_path"].has_nulls()
    )
    if labels is None:
        return stored_labels
    labels = (labels,) if isinstance(labels, str) else tuple(labels)
    for label in labels:
        if label not in stored_labels:
            raise CasebenchError(
                f"`labels` includes {label!r}, but this split stores {', '.join(stored_labels) or 'none'}. "
                "`render-smpl --labels` adds labels to a rendered dataset."
            )
    return labels


def _read_mask(path: Path, label: str, image_shape: tuple[int, ...]) -> tv_tensors.Mask:
    values = read_labels(path)
    if values.shape != image_shape:
        raise CasebenchError(f"{path} has shape {values.shape}, but its image has shape {image_shape}.")
    return MASK_TYPES[label](values / np.float32(1000) if label == "depth" else values.astype(np.uint8))


def _read_joints(path: Path, image_shape: tuple[int, ...]) -> Sample:
    try:
        stored = json.loads(path.read_bytes())
        names = list(map(str, stored["names"]))
        points = np.array(stored["joints_2d"], np.float32).reshape(len(names), 2)
        is_visible = np.array(stored["visible"], bool).reshape(len(names))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CasebenchError(
            f"{path} is missing or damaged. Delete it, and rerun the command that made the dataset."
        ) from error
    joints = Joints(points, canvas_size=image_shape)
    visibility = torch.from_numpy(is_visible).as_subclass(JointVisibility)
    joints.flip_indices = visibility.flip_indices = Keypoints(names, points).flip_indices
    return {"keypoints": joints, "keypoints_visible": visibility}
