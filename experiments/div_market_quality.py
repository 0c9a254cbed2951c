"""Measure a finished Div-Market.

    python -m experiments.div_market_quality histogram DATASET...
    python -m experiments.div_market_quality sheets DATASET MARKET OUT [--seed N]

`histogram` scores colour and grey histograms. `sheets` writes ten contact sheets of 200 random images beside
their sources, at twice their size.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

import casebench
from casebench.datasets.contact_sheet import write_contact_sheet
from casebench.datasets.images import read_image
from casebench.methods.handcrafted.histogram import STRIPE_COUNT, compute_colour_histogram

GREY_BIN_COUNT = 16


def compute_grey_histogram(image: np.ndarray) -> np.ndarray:
    bin_indices = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) // (256 // GREY_BIN_COUNT)
    stripes = np.array_split(bin_indices, STRIPE_COUNT)
    histograms = [np.bincount(stripe.ravel(), minlength=GREY_BIN_COUNT) / stripe.size for stripe in stripes]
    return np.sqrt(np.concatenate(histograms))


def print_histogram_scores(dataset_directories: list[Path]) -> None:
    for dataset in map(casebench.load_dataset, dataset_directories):
        splits = [dataset.queries, dataset.gallery]
        labels = [rows[label].to_numpy() for label in ("identity", "camera") for rows in splits]
        for name, extract_features in (
            ("colour", compute_colour_histogram),
            ("grey", compute_grey_histogram),
        ):
            features = [
                np.stack([extract_features(read_image(dataset.root / path)) for path in rows["path"]])
                for rows in splits
            ]
            result = casebench.score_embeddings(*features, *labels)
            print(f"{dataset.edition} {name}: rank-1 {result.rank1:.2%}, mAP {result.mAP:.2%}")


def write_sheets(dataset_directory: Path, market_directory: Path, output_directory: Path, seed: int) -> None:
    rows = casebench.load_dataset(dataset_directory).images.remove(split="train").select("source", "path")
    sampled_rows = rows[np.random.default_rng(seed).choice(len(rows), 200, replace=False)]
    pairs = [
        (market_directory / source, dataset_directory / path) for source, path in sampled_rows.iter_rows()
    ]
    output_directory.mkdir()
    for index, sheet in enumerate(np.reshape(pairs, (10, 4, 10))):
        write_contact_sheet(output_directory / f"{index}.png", sheet.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["histogram", "sheets"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    match args.command:
        case "histogram":
            print_histogram_scores(args.paths)
        case "sheets":
            write_sheets(*args.paths, args.seed)


if __name__ == "__main__":
    main()
