"""Measure what the inside of a repainted garment keeps of the old one.

    python -m experiments.div_market_marks DATASET MARKET [--identities 200] [--logos 300]

DATASET is a Div-Market made from MARKET. Its source images are repainted, all in one outfit, which is the
easiest case for a probe. Two tests follow: whether the garment interiors identify a person, and how much of a
planted logo remains. The `outline only` control repaints a blank image with the same masks.
Tune only on a DATASET made from training identities.
"""

import argparse
import zlib
from pathlib import Path

import cv2
import numpy as np
import polars as pl
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

from casebench import load_dataset
from casebench.datasets.images import read_image
from casebench.recolour.confidence import is_confident
from casebench.recolour.filters import dilate_mask
from casebench.recolour.holes import fill_garment_holes
from casebench.recolour.palette import Garment, Outfit
from casebench.recolour.parser import parse_regions
from casebench.recolour.recolourer import Recolourer
from casebench.recolour.regions import GARMENTS, Region
from experiments.div_market_leak import OUTFIT, compute_feature_maps, repaint_clothes, summarize_pixels

INTERIOR_MARGIN = 3  # pixels
PATCH_SHAPE = (12, 12)
WHITE_OUTFIT = Outfit(Garment("#d8d8da"), Garment("#d0d0ce"))  # shading is most visible on white
LOGO = (255 * ((np.indices((14, 12)) // 4).sum(0) % 2)).astype(np.uint8)  # a black and white checkerboard


def extract_interior_features(image: np.ndarray, regions: np.ndarray) -> dict[str, np.ndarray]:
    """Return colour and texture features of both garments, from their whole interiors and from patches.

    A whole interior has the garment's outline. A patch is a fixed square inside it, or NaN if none fits.
    """
    maps = compute_feature_maps(image)
    whole_features, patch_features = [], []
    for garment in GARMENTS:
        mask = dilate_mask((regions == garment).view(np.uint8), -INTERIOR_MARGIN)
        whole_features.append(summarize_pixels(maps[mask.view(bool)]))
        area = find_central_area(mask, PATCH_SHAPE)
        patch = maps[area] if area else np.full((*PATCH_SHAPE, maps.shape[2]), np.nan, np.float32)
        thumbnail = cv2.resize(patch[..., 0] - patch[..., 0].mean(), (4, 4), interpolation=cv2.INTER_AREA)
        patch_features.append(np.append(summarize_pixels(patch.reshape(-1, maps.shape[2])), thumbnail))
    return {"whole": np.concatenate(whole_features), "patches": np.array(patch_features)}


def find_central_area(mask: np.ndarray, shape: tuple[int, int]) -> tuple[slice, slice] | None:
    """Return the most central rectangle of `shape` within `mask`, or None if there is none."""
    corners = np.argwhere(cv2.erode(mask, np.ones(shape, np.uint8), anchor=(0, 0), borderValue=(0,)))
    if not len(corners):
        return None
    top, left = corners[np.abs(corners - corners.mean(0)).sum(1).argmin()]
    return np.s_[top : top + shape[0], left : left + shape[1]]


def fill_missing_patches(patches: np.ndarray) -> np.ndarray:
    """Replace each NaN patch, which would tell of the outline, with that of a random image."""
    rng = np.random.default_rng(0)
    for garment_patches in patches.swapaxes(0, 1):
        is_missing = np.isnan(garment_patches).any(1)
        garment_patches[is_missing] = rng.choice(garment_patches[~is_missing], is_missing.sum())
    return patches.reshape(len(patches), -1)


def compute_identification_accuracies(features: np.ndarray, rows: pl.DataFrame) -> list[float]:
    """Return the balanced accuracy of LDA and of the nearest neighbour, each tested on a held-out camera."""
    identities, cameras = rows["identity"].to_numpy(), rows["camera"].to_numpy()
    models = (LinearDiscriminantAnalysis("lsqr", shrinkage=0.1), KNeighborsClassifier(1))
    predictions = (
        cross_val_predict(
            model, scale(features.astype(float)), identities, groups=cameras, cv=LeaveOneGroupOut()
        )
        for model in models
    )
    return [balanced_accuracy_score(identities, predicted) for predicted in predictions]


def print_identification(images: list[np.ndarray], label_maps: list[np.ndarray], rows: pl.DataFrame) -> None:
    identity_count = rows["identity"].n_unique()
    print(f"{len(rows)} images of {identity_count} identities; chance level is {1 / identity_count:.2%}")
    transforms = {
        "original": lambda image, regions: image,
        "casebench": repaint_clothes,
        "outline only": lambda image, regions: Recolourer(
            np.full_like(image, 125), regions, zlib.crc32(regions)
        ).apply_outfit(OUTFIT),
    }
    print("| images | patches: LDA | nearest neighbour | whole interiors: LDA | nearest neighbour |")
    for name, transform in transforms.items():
        samples = [
            extract_interior_features(transform(image, regions), regions)
            for image, regions in zip(images, label_maps, strict=True)
        ]
        patches, whole = (np.array([sample[key] for sample in samples]) for key in ("patches", "whole"))
        accuracies = [
            f"{accuracy:.2%}"
            for features in (fill_missing_patches(patches), whole)
            for accuracy in compute_identification_accuracies(features, rows)
        ]
        print(f"| {name} | {' | '.join(accuracies)} |", flush=True)


def measure_logo_residual(image: np.ndarray, regions: np.ndarray) -> tuple[float, bool] | None:
    """Return the mean change that a logo on `image` makes to its area after parsing and repainting.

    Also return whether the image with the logo passes the quality filter. If no logo fits, return None.
    """
    area = find_central_area(
        dilate_mask((regions == Region.UPPER).view(np.uint8), -INTERIOR_MARGIN), LOGO.shape
    )
    if area is None:
        return None
    printed_image = image.copy()
    printed_image[area] = LOGO[..., None]
    printed_regions = fill_garment_holes(parse_regions(printed_image))
    plain_output = Recolourer(image, regions).apply_outfit(WHITE_OUTFIT)
    printed_output = Recolourer(printed_image, printed_regions).apply_outfit(WHITE_OUTFIT)
    return cv2.absdiff(plain_output, printed_output)[area].mean(), is_confident(printed_image)


def print_logo_residuals(images: list[np.ndarray], label_maps: list[np.ndarray]) -> None:
    residuals, is_usable = np.array(
        list(filter(None, map(measure_logo_residual, images, label_maps, strict=True)))
    ).T
    for name, values in {"all": residuals, "passing the filter": residuals[is_usable > 0]}.items():
        print(
            f"logos, {name}: {len(values)} images, mean {values.mean():.2f} grey levels, median "
            f"{np.median(values):.2f}, {np.mean(values < 3):.1%} under 3, maximum {values.max():.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("market", type=Path, help="the directory that contains query/")
    parser.add_argument("--identities", type=int, default=200)
    parser.add_argument("--logos", type=int, default=300)
    args = parser.parse_args()
    rows = load_dataset(args.dataset).images.remove(split="train").unique("source").sort("source")
    rows = rows.filter(pl.col("identity").rank("dense") <= args.identities).sample(
        fraction=1, shuffle=True, seed=0
    )
    images = [read_image(args.market / path) for path in rows["source"]]
    label_maps = [fill_garment_holes(parse_regions(image)) for image in images]
    print_identification(images, label_maps, rows)
    print_logo_residuals(images[: args.logos], label_maps[: args.logos])


if __name__ == "__main__":
    main()
