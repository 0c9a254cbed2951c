"""Run the probes of `audit --learned` on datasets in which clothes change, or on planted leaks.

    python -m experiments.audit_learned DATASET... [--plant]

It gives the command's figures for up to 100,000 test images, but reads only the images that the probes use,
and always uses the parser. --plant repeats the run with a mark on each identity's top, and with a fringe.
The `patch` probe sees a fixed square in the middle of the top, so it shows next to nothing of the outline.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from casebench.core.progress import ignore_progress
from casebench.datasets.dataset import TEST_SPLITS, is_junk
from casebench.datasets.images import limit_opencv_threads
from casebench.datasets.loading import read_dataset
from casebench.recolour.parser import predict_region_probabilities
from casebench.recolour.regions import HEIGHT, WIDTH
from casebench.studies.audit.features import read_image_and_crop
from casebench.studies.audit.probe_features import (
    BORDER,
    INTERIOR,
    build_zone_masks,
    compute_pixel_maps,
    compute_probe_features,
    pool_zone,
    to_lab_planes,
)
from casebench.studies.audit.probe_folds import ProbePlan, plan_probes
from casebench.studies.audit.probes import run_probes

MARK_SIZE = 10  # pixels at a height of 128
PATCH_SIZE = 16
Sample = tuple[np.ndarray, np.ndarray]  # a crop and its region probabilities
Transform = Callable[[Sample, int], np.ndarray]


def plant_mark(sample: Sample, identity: int, contrast: int) -> np.ndarray:
    """Add a checkered square of +/- `contrast` levels to the top, at a position that `identity` decides."""
    crop, probabilities = sample
    mask = build_zone_masks(probabilities)[INTERIOR][0]
    left, top, width, height = cv2.boundingRect(mask)
    centre_x, centre_y = (left, top) + np.random.default_rng(identity).uniform(0.2, 0.8, 2) * (width, height)
    y, x = np.indices((HEIGHT, WIDTH))
    is_marked = np.maximum(abs(x - centre_x), abs(y - centre_y)) < MARK_SIZE / 2
    offsets = contrast * (-1) ** (x // 3 + y // 3) * is_marked * mask
    return (crop + offsets[..., None]).clip(0, 255).astype(np.uint8)


def plant_fringe(sample: Sample, identity: int, opacity: float) -> np.ndarray:
    """Blend the colour of `identity` into the ring around the top."""
    crop, probabilities = sample
    alpha = opacity * build_zone_masks(probabilities)[BORDER][2][..., None]
    return (crop + alpha * (np.random.default_rng(identity).uniform(0, 255, 3) - crop)).astype(np.uint8)


PLANTED_LEAKS: dict[str, Transform] = {
    "a mark of 8 levels": partial(plant_mark, contrast=8),
    "a mark of 28 levels": partial(plant_mark, contrast=28),
    "a fringe of opacity 0.1": partial(plant_fringe, opacity=0.1),
}


def compute_features(crop: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Return the probes' features, and those of the top's innermost square, or NaN if none fits."""
    top_mask = build_zone_masks(probabilities)[INTERIOR][0]
    fits = cv2.erode(top_mask, np.ones((PATCH_SIZE, PATCH_SIZE), np.uint8), borderValue=0)
    patch_mask = np.zeros_like(top_mask)
    if fits.any():
        centres = np.argwhere(fits)
        top, left = centres[np.square(centres - centres.mean(0)).sum(1).argmin()] - PATCH_SIZE // 2
        patch_mask[top : top + PATCH_SIZE, left : left + PATCH_SIZE] = 1
    patch_features, _ = pool_zone(compute_pixel_maps(to_lab_planes(crop), patch_mask), patch_mask, 3, 3)
    return compute_probe_features(crop, probabilities) | {"patch": patch_features}


def print_probes(title: str, plan: ProbePlan, rows: list[dict[str, np.ndarray]]) -> None:
    features = {name: np.array([row[name] for row in rows], np.float16) for name in rows[0]}
    result = run_probes(plan, features, keeps_clothes=False, progress=ignore_progress)
    print(f"{title}: {result.images:,} images of {result.identities} identities")
    print(f"  chance {result.chance:.1%}, blanked control {result.blanked_rank1:.1%}")
    for name, probe in result.probes.items():
        low, high = probe.interval or (np.nan, np.nan)
        print(
            f"  {name:16} rank-1 {probe.rank1:5.1%}, with the control {probe.combined_rank1:5.1%}, "
            f"gain {probe.gain:.3f} ({low:.3f} to {high:.3f}) bits: {probe.verdict}",
        )
    # A missing patch would tell of the outline, so it is replaced with that of a random image.
    patches = features["patch"]
    is_missing = np.isnan(patches).any(1)
    patches[is_missing] = np.random.default_rng(0).choice(patches[~is_missing], is_missing.sum())
    patch_probe = run_probes(plan, features | {INTERIOR: patches}, False, ignore_progress).probes[INTERIOR]
    print(f"  {'patch':16} rank-1 {patch_probe.rank1:5.1%}; none fits in {is_missing.mean():.0%}", flush=True)


@limit_opencv_threads()
def run_experiment(path: Path, leaks: dict[str, Transform]) -> None:
    dataset = read_dataset(path)
    dataset = replace(dataset, images=dataset.images.remove(is_junk()))
    plan = plan_probes(dataset, dataset.images["split"].is_in(TEST_SPLITS), "outfit" in dataset.labels)
    transforms = {str(path): lambda sample, identity: sample[0]} | leaks
    rows_by_title: dict[str, list[dict[str, np.ndarray]]] = {title: [] for title in transforms}
    for image_path, identity in zip(dataset.images["path"].gather(plan.rows), plan.identities, strict=True):
        _, crop = read_image_and_crop(dataset.root / image_path)
        sample = crop, predict_region_probabilities(crop)
        for title, transform in transforms.items():
            rows_by_title[title].append(compute_features(transform(sample, identity), sample[1]))
    for title, rows in rows_by_title.items():
        print_probes(title, plan, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--plant", action="store_true")
    args = parser.parse_args()
    for dataset_path in args.datasets:
        run_experiment(dataset_path, PLANTED_LEAKS if args.plant else {})
