"""Measure how well a trained probe recovers a top's original colour after recolouring.

    python -m experiments.div_market_leak MARKET market_attribute.mat [--partition train|test]

The colours are those of the Market-1501 attributes (Lin et al., github.com/vana77/Market-1501_Attribute).
Every image gets the same outfit, which is the easiest case for the probe. The baselines are the original
images and the images with the clothes blanked. Tune with --partition train only.
"""

import argparse
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.io import loadmat
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from casebench import load_dataset
from casebench.core.sampling import KeyedRng
from casebench.datasets.images import encode_jpeg, read_image
from casebench.recolour.confidence import is_confident
from casebench.recolour.filters import dilate_mask
from casebench.recolour.holes import fill_garment_holes
from casebench.recolour.palette import Garment, Outfit
from casebench.recolour.parser import parse_regions
from casebench.recolour.recolourer import Recolourer
from casebench.recolour.regions import GARMENTS, Region

COLOURS = ("black", "white", "red", "purple", "yellow", "gray", "blue", "green")
OUTFIT = Outfit(Garment("#98999c"), Garment("#45608a"))
# Ranges of signed distance from the top's outline, in pixels.
ZONES = {"inside": [(-99, -5), (-5, -2)], "border": [(-2, 0), (0, 1), (1, 2)], "outside": [(2, 4), (4, 8)]}


class Sample(NamedTuple):
    image: np.ndarray
    regions: np.ndarray
    identity: int
    colour_index: int  # of the top, into COLOURS


def load_samples(market_directory: Path, attribute_path: Path, partition: str, count: int) -> list[Sample]:
    """Return up to `count` random images that the parser is confident of and that have a top colour label."""
    attributes = loadmat(attribute_path, simplify_cells=True)["market_attribute"][partition]
    has_colour = np.stack([attributes[f"up{colour}"] == 2 for colour in COLOURS], 1)
    colour_by_identity = {
        int(identity): row.argmax()
        for identity, row in zip(attributes["image_index"], has_colour, strict=True)
        if row.any()
    }
    dataset = load_dataset(market_directory)
    rows = dataset.images.filter(split="train" if partition == "train" else "gallery")
    order = KeyedRng("leak", np.arange(len(rows))).uniform("turn").argsort()
    samples = []
    for path, identity in rows[order].select("path", "identity").iter_rows():
        if len(samples) == count:
            break
        if identity in colour_by_identity and is_confident(image := read_image(dataset.root / path)):
            regions = fill_garment_holes(parse_regions(image))
            samples.append(Sample(image, regions, identity, colour_by_identity[identity]))
    return samples


def compute_feature_maps(image: np.ndarray) -> np.ndarray:
    """Return the Lab colour, three band-pass responses and the vertical gradient, after JPEG compression."""
    decoded = cv2.imdecode(np.frombuffer(encode_jpeg(image), np.uint8), cv2.IMREAD_COLOR)
    lab = cv2.cvtColor(decoded.astype(np.float32) / 255, cv2.COLOR_BGR2LAB)
    blurs = [lab[..., 0], *(cv2.GaussianBlur(lab[..., 0], (0, 0), sigma) for sigma in (0.7, 1.5, 3))]
    return np.dstack([lab, *np.diff(blurs, axis=0), cv2.Sobel(blurs[1], -1, 0, 1)])


def summarize_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return the mean, standard deviation and three deciles of each column, or zeros for no `pixels`."""
    values = np.sort(pixels, 0) if len(pixels) else np.zeros((1, pixels.shape[1]), pixels.dtype)
    deciles = values[np.array([1, 5, 9]) * len(values) // 10]
    return np.concatenate([values.mean(0), values.std(0), *deciles])


def extract_zone_features(image: np.ndarray, regions: np.ndarray) -> dict[str, np.ndarray]:
    """Return colour and texture statistics for each of ZONES."""
    maps = compute_feature_maps(image)
    top = (regions == Region.UPPER).view(np.uint8)
    distance = cv2.distanceTransform(1 - top, cv2.DIST_L2, 3) - cv2.distanceTransform(top, cv2.DIST_L2, 3)

    def summarize_ring(min_distance: int, max_distance: int) -> np.ndarray:
        return summarize_pixels(
            maps[(distance > min_distance) & (distance <= max_distance) & (regions != Region.LOWER)]
        )

    return {zone: np.concatenate([summarize_ring(*ring) for ring in rings]) for zone, rings in ZONES.items()}


def compute_probe_accuracy(features: np.ndarray, colours: np.ndarray, identities: np.ndarray) -> float:
    """Return the higher balanced accuracy of two classifiers, cross-validated over identities."""
    models = (
        make_pipeline(
            StandardScaler(), LogisticRegression(alpha=1 / 0.03, class_weight="balanced", max_iter=500)
        ),
        ExtraTreesClassifier(60, min_samples_leaf=12, class_weight="balanced", random_state=0),
    )
    predictions = (
        cross_val_predict(model, features, colours, groups=identities, cv=GroupKFold(5)) for model in models
    )
    return max(balanced_accuracy_score(colours, predicted) for predicted in predictions)


def print_row(name: str, transform: Callable, samples: list[Sample]) -> None:
    identities = np.array([sample.identity for sample in samples])
    colours = np.array([sample.colour_index for sample in samples])
    features_by_sample = [
        extract_zone_features(transform(sample.image, sample.regions), sample.regions) for sample in samples
    ]
    zone_features = [np.array([features[zone] for features in features_by_sample]) for zone in ZONES]
    all_features = np.hstack(zone_features)
    lightness = [sample.image[sample.regions == Region.UPPER].mean() for sample in samples]
    ridge = make_pipeline(StandardScaler(), RidgeCV([1, 10, 100, 1000]))
    predicted_lightness = cross_val_predict(
        ridge, all_features, lightness, groups=identities, cv=GroupKFold(5)
    )
    accuracies = [
        f"{compute_probe_accuracy(features, colours, identities):.1%}"
        for features in (all_features, *zone_features)
    ]
    print(
        f"| {name} | {' | '.join(accuracies)} | {r2_score(lightness, predicted_lightness):.2f} |", flush=True
    )


def repaint_clothes(image: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return Recolourer(image, regions, seed=zlib.crc32(image.tobytes())).apply_outfit(OUTFIT)


def blank_clothes(image: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return cv2.copyTo(image, 1 - dilate_mask(np.isin(regions, GARMENTS).view(np.uint8), 6))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("market", type=Path)
    parser.add_argument("attributes", type=Path)
    parser.add_argument("--partition", choices=["train", "test"], default="test")
    parser.add_argument("--images", type=int, default=3000)
    args = parser.parse_args()
    samples = load_samples(args.market, args.attributes, args.partition, args.images)
    transforms = {
        "original": lambda image, regions: image,
        "casebench": repaint_clothes,
        "clothes and 6 px blanked": blank_clothes,
    }
    identity_count = len({sample.identity for sample in samples})
    print(f"{len(samples)} images of {identity_count} identities; chance level is {1 / len(COLOURS):.1%}")
    print(f"| images | original colour | {' | '.join(ZONES)} | original lightness, R² |")
    for name, transform in transforms.items():
        print_row(name, transform, samples)


if __name__ == "__main__":
    main()
