"""Write assets/test_checksums.npz, by which training recognizes a test image in a validation dataset.

python -m scripts.write_test_checksums MARKET_1501_DIRECTORY SMPL_REID_DIRECTORY
"""

import sys

import numpy as np
import polars as pl

from casebench.datasets.dataset import TEST_SPLITS, is_junk
from casebench.datasets.loading import load_dataset
from casebench.datasets.provenance import CHECKSUMS_ASSET
from casebench.methods.lineage import compute_image_checksums
from scripts.paths import ASSET_DIRECTORY


def main(directories: list[str]) -> None:
    checksums_by_name = {}
    for dataset in map(load_dataset, directories):
        if dataset.is_custom or not dataset.paper_name:
            sys.exit(f"{dataset.root} is neither a standard edition nor a whole published dataset.")
        rows = dataset.images.filter(pl.col("split").is_in(TEST_SPLITS), ~is_junk())
        checksums_by_name[dataset.paper_name] = np.unique(compute_image_checksums(dataset, rows))
    np.savez(ASSET_DIRECTORY / CHECKSUMS_ASSET, allow_pickle=False, **checksums_by_name)


if __name__ == "__main__":
    main(sys.argv[1:])
