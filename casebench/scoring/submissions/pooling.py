"""Pool a submission's per-frame embeddings by tracklet."""

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import TRACKLET_COLUMN
from casebench.datasets.name_index import NameIndex
from casebench.datasets.tracklets import Tracklets
from casebench.scoring.retrieval.features import Features


def pool_frames(
    name_index: NameIndex, file_ids: np.ndarray, split: str, features: Features, source: str
) -> tuple[Features, np.ndarray]:
    """Return the embeddings of the items of `split`, and each item's row in them, or -1 if it is absent.

    `file_ids` holds the file of each row of `features`. They are returned unchanged if no item has two rows.
    """
    dataset = name_index.dataset
    item_rows = name_index.find_split_indices(file_ids, split)
    if not dataset.ranks_tracklets:
        return features, item_rows
    frame_rows = name_index.find_frame_indices(file_ids, split)
    if np.count_nonzero(frame_rows >= 0) == np.count_nonzero(item_rows >= 0):
        return features, item_rows

    frames = dataset.queries if split == "query" else dataset.gallery
    is_submitted = frames[TRACKLET_COLUMN].is_in(frames[TRACKLET_COLUMN].filter(frame_rows >= 0).implode())
    is_missing = is_submitted.to_numpy() & (frame_rows < 0)
    if is_missing.any():
        raise CasebenchError(
            f"{source} has embeddings of single frames, but lacks {is_missing.sum():,} of the {split} frames "
            f"of {dataset.name}, starting with {frames['path'].filter(is_missing)[0]!r}. Submit every frame, "
            "or one row for each tracklet."
        )
    tracklets = Tracklets(frames.filter(is_submitted))
    rows = frame_rows[frame_rows >= 0]
    first_rows = rows[tracklets.frame_indices[tracklets.offsets[:-1]]]
    pooled_features = Features(
        tracklets.pool_embeddings(features.values, rows),
        lambda index: f"The tracklet of {features.format_location(first_rows[index])}",
    )
    return pooled_features, np.where(item_rows >= 0, np.cumsum(item_rows >= 0) - 1, -1)
