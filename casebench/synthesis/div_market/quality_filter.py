"""The quality filter: which source images can be recoloured.

The parser's outputs differ in their last digits between processors, which could move an image across the
threshold. The results on Market-1501 are therefore stored, so that every machine gets the same plan.
"""

import json
from base64 import b64decode, b64encode
from functools import partial
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from casebench.core.files import combine_checksums
from casebench.core.process_pool import Pool
from casebench.core.progress import Progress
from casebench.datasets.images import limit_opencv_threads, read_image
from casebench.recolour.confidence import has_garments, is_confident
from casebench.synthesis.div_market.masks import UserMasks
from casebench.synthesis.div_market.outputs import read_source_image

FILTER_CACHE_FILE = "market_verdicts.json"
FORMAT_VERSION = 1
BATCH_SIZE = 100


class QualityFilterCache(NamedTuple):
    """The filter's results on Market-1501. The field names are the keys of the stored file."""

    format_version: int
    parser: str  # digest of the weights
    training: str  # digest of the training images
    test: str  # digest of the test images
    sure: str  # one bit for each test image, in checksum order, as base64

    @staticmethod
    def load() -> QualityFilterCache:
        return QualityFilterCache(
            **json.loads(files("casebench_assets").joinpath(FILTER_CACHE_FILE).read_bytes())
        )

    @staticmethod
    def pack(checksums: pl.Series, is_usable: np.ndarray) -> str:
        first_indices = np.unique(checksums.to_numpy(), return_index=True)[1]
        return b64encode(np.packbits(is_usable[first_indices]).tobytes()).decode()

    def unpack(self, checksums: pl.Series) -> np.ndarray:
        bit_indices = np.unique(checksums.to_numpy(), return_inverse=True)[1]
        return np.unpackbits(np.frombuffer(b64decode(self.sure), np.uint8)).astype(bool)[bit_indices]


def find_usable_images(
    root: Path, test_rows: pl.DataFrame, masks: UserMasks | None, pool: Pool, progress: Progress
) -> np.ndarray:
    """Return whether each of `test_rows` passes the filter, from the stored results where they apply."""
    if not masks and (filter_cache := QualityFilterCache.load()).test == combine_checksums(
        test_rows["checksum"]
    ):
        return filter_cache.unpack(test_rows["checksum"])
    return run_quality_filter(root, test_rows["source"].to_list(), masks, pool, progress)


def run_quality_filter(
    root: Path, paths: list[str], masks: UserMasks | None, pool: Pool, progress: Progress
) -> np.ndarray:
    """Return whether each of `paths` passes the filter, by parsing it or by its mask."""
    batches = pool.map_batches(
        partial(_filter_batch, root, masks), paths, BATCH_SIZE, progress, "Finding clothes"
    )
    return np.array(list(chain.from_iterable(batches)), bool)


def check_training_images(root: Path, training_rows: pl.DataFrame, pool: Pool, progress: Progress) -> None:
    """Raise if a training image is corrupt, since these are later copied without being decoded."""
    if QualityFilterCache.load().training != combine_checksums(training_rows["checksum"]):
        paths = training_rows["source"].to_list()
        list(
            pool.map_batches(
                partial(_decode_batch, root), paths, BATCH_SIZE, progress, "Checking training images"
            )
        )


@limit_opencv_threads()
def _filter_batch(root: Path, masks: UserMasks | None, paths: list[str]) -> list[bool]:
    results = []
    for path in paths:
        image = read_source_image(root / path)
        results.append(has_garments(masks.read_regions(path, image.shape)) if masks else is_confident(image))
    return results


def _decode_batch(root: Path, paths: list[str]) -> None:
    for path in paths:
        read_image(root / path, min_size=(1, 1))
