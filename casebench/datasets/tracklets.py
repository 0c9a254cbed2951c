"""Group the frames of a dataset that ranks tracklets, and pool their embeddings."""

from itertools import pairwise

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import FRAME_COLUMN, LABELS, TEST_SPLITS, TRACKLET_COLUMN, Dataset

MAX_POOLED_ELEMENTS = 1 << 21  # bounds the float64 copy of the frames' embeddings


class Tracklets:
    """The tracklets of `frames`, which are rows of a dataset, in ascending order of their numbers."""

    def __init__(self, frames: pl.DataFrame) -> None:
        order = frames.select(pl.arg_sort_by(TRACKLET_COLUMN, FRAME_COLUMN, "path")).to_series()
        self.frame_indices = order.to_numpy()  # the rows of `frames`, tracklet by tracklet
        starts = frames[TRACKLET_COLUMN].gather(order).is_first_distinct().arg_true().to_numpy()
        self.offsets = np.r_[starts, len(frames)].astype(int)  # each tracklet's bounds in `frame_indices`

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def frame_count(self) -> int:
        return len(self.frame_indices)

    def split_into_chunks(self, frame_count: int) -> list[slice]:
        """Return slices of whole tracklets that each have about `frame_count` frames."""
        _, starts = np.unique(self.offsets[:-1] // max(frame_count, 1), return_index=True)
        return [slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(self)])]

    def get_frame_indices(self, chunk: slice) -> np.ndarray:
        return self.frame_indices[self.offsets[chunk.start] : self.offsets[chunk.stop]]

    def average_chunk(self, chunk: slice, values: np.ndarray) -> np.ndarray:
        """Return the mean of each tracklet of `chunk`. `values` follows `get_frame_indices(chunk)`."""
        offsets = self.offsets[chunk.start : chunk.stop + 1] - self.offsets[chunk.start]
        means = [values[start:stop].mean(axis=0, dtype=np.float64) for start, stop in pairwise(offsets)]
        return np.array(means, np.result_type(values.dtype.newbyteorder("="), np.float32))

    def pool_embeddings(self, values: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return each tracklet's mean of `values`. Frame i is `values[rows[i]]`, by default `values[i]`."""
        rows = np.arange(self.frame_count) if rows is None else rows
        chunks = self.split_into_chunks(MAX_POOLED_ELEMENTS // values.shape[1])
        return np.concatenate(
            [self.average_chunk(chunk, values[rows[self.get_frame_indices(chunk)]]) for chunk in chunks]
        )


def check_tracklets(dataset: Dataset) -> None:
    """Raise unless each test frame has a tracklet and a frame number, and each tracklet has one label."""
    frames = dataset.images.filter(pl.col("split").is_in(TEST_SPLITS))
    for column in (TRACKLET_COLUMN, FRAME_COLUMN):
        if (
            column not in frames.columns
            or not frames[column].dtype.is_integer()
            or frames[column].has_nulls()
        ):
            raise CasebenchError(
                f"{dataset.location} ranks tracklets, so every query and gallery row needs an integer in the "
                f"column {column!r}."
            )
    for label in (label for label in LABELS if label in frames.columns):
        counts = frames.group_by(TRACKLET_COLUMN).agg(pl.col(label).n_unique()).filter(pl.col(label) > 1)
        if len(counts):
            raise CasebenchError(
                f"{dataset.location}: the frames of tracklet {counts[TRACKLET_COLUMN].min()!r} differ in the "
                f"column {label!r}. Give each tracklet a number that is unique over the dataset."
            )
