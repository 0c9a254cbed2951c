"""Extract each image's features for one cue at a time. This is all that a worker process imports."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from casebench.core.errors import CasebenchError
from casebench.datasets.images import limit_opencv_threads, read_image, read_labels
from casebench.methods.handcrafted.histogram import compute_colour_histogram
from casebench.recolour.parser import predict_region_probabilities
from casebench.recolour.regions import GARMENTS, HEIGHT, WIDTH, Region
from casebench.studies.audit.probe_features import compute_probe_features

# The names of the cues, which are keys of `audit --json`.
BACKGROUND = "backdrop"
CLOTHES = "clothes colour"
SKIN_AND_HAIR = "skin and hair"
SILHOUETTE = "silhouette"

CROP_SIZE = (WIDTH, HEIGHT)  # the parser's input
THUMBNAIL_SIZE = (8, 16)  # width, height
REGION_BY_PART = np.array([*Region, Region.UPPER], np.uint8)  # the last part is a hat
SILHOUETTE_SLICE_COUNT = 32  # from head to foot


class RegionSpec(NamedTuple):
    regions: tuple[Region, ...]
    min_probability: float  # of these regions together, at a pixel that is included
    erosion_radius: int  # pixels, at CROP_SIZE


# Identity must not leak into a shortcut's features, so those two exclude uncertain and border pixels.
REGION_SPECS = {
    BACKGROUND: RegionSpec((Region.BACKGROUND,), min_probability=0.9, erosion_radius=2),
    CLOTHES: RegionSpec((*GARMENTS, Region.SHOES), min_probability=0.9, erosion_radius=1),
    SKIN_AND_HAIR: RegionSpec((Region.SKIN, Region.HAIR), min_probability=0.5, erosion_radius=0),
}
CUES = (*REGION_SPECS, SILHOUETTE)


class ImageRecord(NamedTuple):
    path: str
    label_path: str | None  # its exact part labels
    is_scored: bool  # other images are only checked for duplicates
    is_probed: bool  # implies `is_scored`


@limit_opencv_threads()
def extract_batch_features(
    root: Path, records: list[ImageRecord]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the thumbnails of `records`, and the cue and probe features of those that need them."""
    thumbnails = []
    rows_by_name: dict[str, list[np.ndarray]] = {}
    for record in records:
        image, crop = read_image_and_crop(root / record.path)
        thumbnails.append(make_thumbnail(image))
        if not record.is_scored:
            continue
        probabilities = (
            _read_region_maps(root / record.label_path)
            if record.label_path
            else predict_region_probabilities(crop)
        )
        features = _compute_cue_features(crop, probabilities)
        if record.is_probed:
            features |= compute_probe_features(crop, probabilities)
        for name, row in features.items():
            rows_by_name.setdefault(name, []).append(row)
    return np.array(thumbnails), {name: np.array(rows, np.float16) for name, rows in rows_by_name.items()}


def read_image_and_crop(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the image at `path`, possibly decoded at a reduced size, and the same at CROP_SIZE."""
    image = read_image(path, (2 * WIDTH, 2 * HEIGHT))
    return image, _resize(image, CROP_SIZE)


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    return _resize(image, THUMBNAIL_SIZE)


def standardize_per_camera(features: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Return `features` standardized within each camera, as the viewpoint and the scene outweigh identity."""
    features = features.astype(np.float32)
    order = np.argsort(cameras)
    for rows in np.split(order, np.flatnonzero(np.diff(cameras[order])) + 1):
        features[rows] = (features[rows] - features[rows].mean(0)) / (features[rows].std(0) + 1e-3)
    return features


def _compute_cue_features(crop: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Return the features of `crop` for each of CUES. `probabilities` has one map for each Region."""
    features = {}
    for cue, spec in REGION_SPECS.items():
        mask = _resize(probabilities[list(spec.regions)].sum(0), CROP_SIZE) > spec.min_probability
        kernel_size = 2 * spec.erosion_radius + 1
        eroded_mask = cv2.erode(mask.view(np.uint8), np.ones((kernel_size, kernel_size), np.uint8))
        features[cue] = compute_colour_histogram(crop, eroded_mask > 0)
    features[SILHOUETTE] = _measure_widths(_resize(1 - probabilities[Region.BACKGROUND], CROP_SIZE))
    return features


def _measure_widths(foreground: np.ndarray) -> np.ndarray:
    """Return the width of `foreground` in each horizontal slice, as a fraction of its height."""
    is_occupied = foreground.max(1) > 0.5
    top = is_occupied.argmax()
    bottom = len(is_occupied) - is_occupied[::-1].argmax()
    widths = foreground[top:bottom].sum(1, keepdims=True)
    return _resize(widths / len(widths), (1, SILHOUETTE_SLICE_COUNT)).ravel()


def _read_region_maps(path: Path) -> np.ndarray:
    """Return the part labels at `path` as one probability map for each Region."""
    labels = read_labels(path)
    if labels.max() >= len(REGION_BY_PART):
        raise CasebenchError(
            f"{path} holds the label {labels.max()}. Number the parts as `render-smpl --labels parts` does, "
            "or set parser=True (--parser)."
        )
    regions = REGION_BY_PART.take(labels)
    return np.stack([_resize((regions == region.value).astype(np.float32), CROP_SIZE) for region in Region])


def _resize(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    is_downscaling = len(values) > size[1]
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)
