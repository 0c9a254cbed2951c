"""The keypoints of training images, from a rendered dataset's labels or from a user's CSV."""

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from casebench.core.csv_table import Header, Table, find_header, read_table
from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import Dataset
from casebench.datasets.name_index import ImageNames, NameIndex

IMAGE_COLUMNS = ("image", "path", "file", "filename", "name")
MAX_JOINTS = 200
# Either "nose_x" or "x0".
COORDINATE_PATTERN = r"(?:(?P<name>.+)_(?P<suffix_axis>[xy])|(?P<prefix_axis>[xy])_?(?P<index>\d+))"
EXPECTED_HEADER = (
    "A keypoint file needs the column image, then x and y for each joint: nose_x, nose_y, ... or x0, y0, ..."
)


class Keypoints(NamedTuple):
    names: list[str]
    points: np.ndarray  # (image_count, joint_count, 2): x and y in the file's pixels, NaN if not detected

    @property
    def flip_indices(self) -> list[int]:
        """The index of the joint that each joint becomes under a horizontal flip."""
        opposite_sides = {"left": "right", "right": "left"}
        flipped_names = (
            re.sub("left|right", lambda match: opposite_sides[match[0]], name) for name in self.names
        )
        return [
            self.names.index(name) if name in self.names else index
            for index, name in enumerate(flipped_names)
        ]

    @property
    def digest(self) -> str:
        return hashlib.sha256(np.nan_to_num(self.points, nan=-1).tobytes()).hexdigest()[:12]


def check_keypoint_source(dataset: Dataset, csv_path: Path | None) -> None:
    """Raise unless `dataset` has keypoint labels or `csv_path` is given."""
    if csv_path is None and "keypoints_path" not in dataset.images.columns:
        raise CasebenchError(
            f"This method trains with keypoints, and {dataset.name} has none. Render SMPL-reID with --labels "
            "keypoints, or pass a pose estimator's CSV as `keypoints` (--keypoints)."
        )


def read_keypoints(dataset: Dataset, image_paths: pl.Series, csv_path: Path | None) -> Keypoints:
    """Return the keypoints of `image_paths` in that order, from `csv_path` or else from label files."""
    check_keypoint_source(dataset, csv_path)
    if csv_path:
        return _read_keypoint_csv(dataset, image_paths, csv_path)
    return _read_label_files(dataset, image_paths)


def _read_label_files(dataset: Dataset, image_paths: pl.Series) -> Keypoints:
    label_paths = dict(dataset.images.select("path", "keypoints_path").iter_rows())
    points: list[np.ndarray] = []
    for image_path in image_paths:
        label_path = dataset.root / str(label_paths[image_path])
        try:
            label = json.loads(label_path.read_bytes())
            names = list(map(str, label["names"]))
            joint_count = len(points[0]) if points else len(names)
            points.append(np.array(label["joints_2d"], np.float32).reshape(joint_count, 2))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise CasebenchError(
                f"{label_path} is missing or damaged. Delete it, and rerun the command that made the dataset."
            ) from error
    return Keypoints(names, np.stack(points))


def _read_keypoint_csv(dataset: Dataset, image_paths: pl.Series, csv_path: Path) -> Keypoints:
    header = find_header(
        csv_path,
        lambda keys: bool(set(IMAGE_COLUMNS) & set(keys) and _group_joint_columns(keys)),
        EXPECTED_HEADER,
    )
    columns_by_joint = _group_joint_columns(header.keys)
    _check_joint_columns(header, columns_by_joint)
    table = read_table(header)
    points = _parse_points(table, [index for axes in columns_by_joint.values() for _, index in sorted(axes)])
    if not (points > 2).any():
        raise CasebenchError(
            f"{csv_path} has no coordinate above 2. Write x and y in pixels, not as fractions."
        )

    name_index = NameIndex(dataset)
    image_column = header.find_column(*IMAGE_COLUMNS)
    assert image_column is not None
    image_indices = name_index.resolve_unique_names(
        ImageNames(table.get_text(image_column).to_list(), table.format_location)
    )
    row_by_path = {name_index.paths[image_index]: row for row, image_index in enumerate(image_indices)}
    if missing_paths := [path for path in image_paths if path not in row_by_path]:
        raise CasebenchError(
            f"{csv_path} lacks {len(missing_paths):,} training images, starting with {missing_paths[0]!r}. "
            "Add them, with empty cells where no joint was detected."
        )
    return Keypoints(list(columns_by_joint), points[[row_by_path[path] for path in image_paths]])


def _group_joint_columns(keys: list[str]) -> dict[str, list[tuple[str, int]]]:
    """Return the (axis, column index) pairs of each joint in the header `keys`."""
    columns_by_joint: dict[str, list[tuple[str, int]]] = {}
    for column_index, key in enumerate(keys):
        if match := re.fullmatch(COORDINATE_PATTERN, key):
            joint = match["name"] or match["index"]
            axis = match["suffix_axis"] or match["prefix_axis"]
            columns_by_joint.setdefault(joint, []).append((axis, column_index))
    return columns_by_joint


def _check_joint_columns(header: Header, columns_by_joint: dict[str, list[tuple[str, int]]]) -> None:
    for joint, axes in columns_by_joint.items():
        if sorted(axis for axis, _ in axes) != ["x", "y"]:
            raise CasebenchError(f"{header.location}: the joint {joint!r} needs one x and one y column.")
    if len(columns_by_joint) > MAX_JOINTS:
        raise CasebenchError(
            f"{header.path} has {len(columns_by_joint):,} joints, and the limit is {MAX_JOINTS}. Keep fewer."
        )


def _parse_points(table: Table, column_indices: list[int]) -> np.ndarray:
    """Return (row_count, joint_count, 2) coordinates. A joint with an empty, NaN or negative one is NaN."""
    cells = pl.col([table.frame.columns[index] for index in column_indices])
    is_missing = cells.is_null() | (cells.str.to_lowercase() == "nan")
    frame = table.frame.with_columns(pl.when(~is_missing).then(cells).otherwise(pl.lit("-1")))
    points = (
        Table(table.header, frame, table.line_numbers)
        .parse_numbers(column_indices)
        .reshape(len(frame), -1, 2)
    )
    return np.where((points < 0).any(2, keepdims=True), np.nan, points).astype(np.float32)
