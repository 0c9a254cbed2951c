"""Extracting handcrafted features from many images, in worker processes."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from casebench.core.process_pool import open_pool
from casebench.core.progress import Progress, ignore_progress
from casebench.datasets.images import read_model_input
from casebench.methods.registry import DESCRIPTORS

BATCH_SIZE = 100
MIN_IMAGES_PER_WORKER = 1500


def extract_features(
    name: str, paths: Sequence[Path], progress: Progress = ignore_progress, grey: bool = False
) -> np.ndarray:
    """Return the descriptor `name` of each image in `paths`, shaped (len(paths), feature_dim)."""
    extract_batch = partial(_extract_batch, DESCRIPTORS[name].load(), grey)
    features = np.empty(0, np.float32)
    with open_pool(__name__, len(paths), MIN_IMAGES_PER_WORKER) as pool:
        batches = pool.map_batches(extract_batch, paths, BATCH_SIZE, progress, "Embedding")
        for start, batch in zip(range(0, len(paths), BATCH_SIZE), batches, strict=True):
            if start == 0:
                features = np.empty((len(paths), batch.shape[1]), np.float32)
            features[start : start + len(batch)] = batch
    return features


def _extract_batch(
    descriptor: Callable[[np.ndarray], np.ndarray], grey: bool, paths: Sequence[Path]
) -> np.ndarray:
    return np.stack([descriptor(read_model_input(path, size=None, grey=grey)) for path in paths])
