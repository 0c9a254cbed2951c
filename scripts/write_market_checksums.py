"""Write assets/market_training_checksums.npz, by which export-dataset recognizes Market-1501's images.

python -m scripts.write_market_checksums MARKET_1501_DIRECTORY
"""

import sys

import numpy as np

from casebench.datasets.exports.terms import MARKET_NAME, TRAINING_CHECKSUMS_ASSET
from casebench.datasets.loading import load_dataset
from casebench.methods.lineage import compute_image_checksums
from scripts.paths import ASSET_DIRECTORY


def main(directory: str) -> None:
    dataset = load_dataset(directory)
    if dataset.is_custom or dataset.paper_name != MARKET_NAME:
        sys.exit(f"{dataset.root} is not the whole of {MARKET_NAME}.")
    checksums = np.unique(compute_image_checksums(dataset, dataset.images.filter(split="train")))
    np.savez(ASSET_DIRECTORY / TRAINING_CHECKSUMS_ASSET, allow_pickle=False, **{MARKET_NAME: checksums})


if __name__ == "__main__":
    main(*sys.argv[1:])
