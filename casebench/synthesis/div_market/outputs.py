"""Encode the files for rows of Div-Market's plan."""

import zlib
from pathlib import Path

import cv2
import numpy as np

from casebench.core.sampling import Row
from casebench.datasets.images import encode_jpeg, limit_opencv_threads, read_image
from casebench.recolour.holes import fill_garment_holes
from casebench.recolour.palette import Outfit
from casebench.recolour.parser import parse_regions
from casebench.recolour.recolourer import Recolourer
from casebench.synthesis.div_market.masks import UserMasks

MAX_IMAGE_SIZE = 512  # pixels along the longer side; re-ID models take smaller inputs


def read_source_image(path: Path) -> np.ndarray:
    """Return the image at `path`, downscaled to at most MAX_IMAGE_SIZE."""
    image = read_image(path, (MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    longer_side = max(image.shape)
    if longer_side <= MAX_IMAGE_SIZE:
        return image
    size = [max(length * MAX_IMAGE_SIZE // longer_side, 1) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


@limit_opencv_threads()
def make_files(
    root: Path, masks: UserMasks | None, outfit_palette: list[Outfit] | None, rows: list[Row]
) -> dict[str, bytes]:
    """Copy training images and recolour test images. With no `outfit_palette`, only re-encode the latter."""
    files = {row["path"]: (root / row["source"]).read_bytes() for row in rows if row["split"] == "train"}
    test_rows = [row for row in rows if row["split"] != "train"]
    # Each stage processes all images before the next starts, which keeps its code and weights in the cache.
    source_paths = dict.fromkeys(row["source"] for row in test_rows)
    images = {path: read_source_image(root / path) for path in source_paths}
    if outfit_palette is None:
        return files | {row["path"]: encode_jpeg(images[row["source"]]) for row in test_rows}
    regions = {
        path: masks.read_regions(path, image.shape) if masks else fill_garment_holes(parse_regions(image))
        for path, image in images.items()
    }
    recolourers = {
        path: Recolourer(image, regions[path], seed=zlib.crc32(image.tobytes()))
        for path, image in images.items()
    }
    outputs = {
        row["path"]: recolourers[row["source"]].apply_outfit(outfit_palette[row["outfit"] - 1])
        for row in test_rows
    }
    return files | {path: encode_jpeg(image) for path, image in outputs.items()}
