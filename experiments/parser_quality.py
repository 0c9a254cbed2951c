"""Compare parser weights on held-out data. See docs/parser.md.

    python -m experiments.parser_quality CCP MARKET WEIGHTS... --renders RENDERS... [--split test|tune]

Each of RENDERS has the same scenes in another skin tone.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from casebench.datasets.images import read_image
from casebench.recolour.edge_refinement import refine_edges
from casebench.recolour.parser import run_network
from casebench.recolour.regions import GARMENTS, HEIGHT, WIDTH, Region
from scripts.parser.data import (
    LabelledImage,
    compute_iou,
    list_market_images,
    read_box_masks,
    read_ccp,
    read_renders,
    sample_surveillance_crop,
)

CROPS_PER_IMAGE = 5
PRINT_SIZE = 16  # pixels, at the parser's input size
MAX_HOLE_FRACTION = 0.1  # a print has a hole if more of it than this is outside the garment mask
Metrics = dict[str, float]


def parse_images(network: cv2.dnn.Net, images: np.ndarray) -> np.ndarray:
    return np.stack([refine_edges(image, run_network(network, image)) for image in images])


def stack_samples(samples: list[LabelledImage]) -> LabelledImage:
    """Return `samples` as one batch at the parser's input size."""
    size = (WIDTH, HEIGHT)
    return LabelledImage(
        np.stack([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image, _ in samples]),
        np.stack([cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT) for _, labels in samples]),
    )


def paste_photo_prints(crops: LabelledImage, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Paste a miniature of another person's upper body on each top that has room. Return images and masks."""
    images = []
    masks = []
    for image, regions in zip(*crops, strict=True):
        padded_top_mask = np.pad(regions == Region.UPPER, 1).view(np.uint8)
        distances = cv2.distanceTransform(padded_top_mask, cv2.DIST_C, 3)[1:-1, 1:-1]
        if distances.max() > PRINT_SIZE / 2 + 1:
            top, left = np.subtract(np.unravel_index(distances.argmax(), distances.shape), PRINT_SIZE // 2)
            mask = np.zeros_like(regions, bool)
            mask[top : top + PRINT_SIZE, left : left + PRINT_SIZE] = True
            source = rng.choice(crops.image)[:48, 8:56]
            miniature = cv2.resize(source, (PRINT_SIZE, PRINT_SIZE), interpolation=cv2.INTER_AREA)
            images.append(image.copy())
            images[-1][mask] = miniature.reshape(-1, 3)
            masks.append(mask)
    return np.stack(images), np.stack(masks)


def measure_regions(network: cv2.dnn.Net, crops: LabelledImage) -> Metrics:
    predicted = parse_images(network, crops.image)
    ious = compute_iou(predicted, crops.regions)
    is_garment = np.isin(predicted, GARMENTS)
    metrics = {f"{name} IoU": ious[name] for name in ("clothes", "skin", "hair", "bag")}
    metrics["bag recall"] = (predicted[crops.regions == Region.BAG] == Region.BAG).mean()
    metrics["clothes recall"] = is_garment[np.isin(crops.regions, GARMENTS)].mean()
    for region in (Region.BAG, Region.SKIN, Region.BACKGROUND):
        metrics[f"{region.name.lower()} labelled as clothes"] = is_garment[crops.regions == region].mean()
    return metrics


def measure_prints(network: cv2.dnn.Net, images: np.ndarray, masks: np.ndarray) -> Metrics:
    is_missed = masks & ~np.isin(parse_images(network, images), GARMENTS)
    return {"prints with a hole": (is_missed.sum((1, 2)) / masks.sum((1, 2)) > MAX_HOLE_FRACTION).mean()}


def measure_boxes(network: cv2.dnn.Net, images: np.ndarray, box_masks: np.ndarray) -> Metrics:
    is_garment = np.isin(parse_images(network, images), GARMENTS)
    metrics = {"clothes recall": is_garment[box_masks[:, GARMENTS].any(1)].mean()}
    for region in (Region.BAG, Region.HAIR, Region.BACKGROUND):
        metrics[f"{region.name.lower()} labelled as clothes"] = is_garment[box_masks[:, region]].mean()
    return metrics


def print_rows(dataset_name: str, image_count: int, columns: list[Metrics]) -> None:
    for name in columns[0]:
        values = " | ".join(f"{metrics[name]:.3f}" for metrics in columns)
        print(f"| {dataset_name}, {image_count} images | {name} | {values} |", flush=True)


def main(ccp: Path, market: Path, weights: list[Path], renders: list[Path], split: str) -> None:
    networks = [cv2.dnn.readNetFromONNX(str(path)) for path in weights]
    print(f"| data | metric | {' | '.join(path.name for path in weights)} |")
    rng = np.random.default_rng(1)
    crops = stack_samples(
        [sample_surveillance_crop(sample, rng) for sample in read_ccp(ccp, split) * CROPS_PER_IMAGE]
    )
    print_rows("CCP", len(crops.image), [measure_regions(network, crops) for network in networks])
    images, masks = paste_photo_prints(crops, rng)
    print_rows("CCP", len(images), [measure_prints(network, images, masks) for network in networks])

    masks_by_path = read_box_masks(list_market_images(market, held_out=True))
    images = np.stack(list(map(read_image, masks_by_path)))
    masks = np.stack(list(masks_by_path.values()))
    print_rows("Market-1501", len(images), [measure_boxes(network, images, masks) for network in networks])
    for directory in renders:
        crops = stack_samples(read_renders(directory))
        print_rows(
            directory.name, len(crops.image), [measure_regions(network, crops) for network in networks]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ccp", type=Path)
    parser.add_argument("market", type=Path)
    parser.add_argument("weights", type=Path, nargs="+")
    parser.add_argument("--renders", type=Path, nargs="+", default=[])
    parser.add_argument("--split", choices=["test", "tune"], default="test")
    main(**vars(parser.parse_args()))
