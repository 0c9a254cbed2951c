"""Decoding images of other sample types than 8-bit RGB."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from casebench import CasebenchError
from casebench.datasets.images import read_image, read_labels

LEVELS = np.array([[0, 100], [200, 255]])
RGB_LEVELS = np.dstack([LEVELS] * 3)


def write_image(path, samples):
    assert cv2.imwrite(str(path), samples)
    return path


@pytest.mark.parametrize(
    ("suffix", "samples"),
    [
        (".tif", (LEVELS / 255).astype(np.float32)),
        (".tif", (LEVELS * 257).astype(np.uint16)),
        (".png", (LEVELS * 257).astype(np.uint16)),
        (".png", (RGB_LEVELS * 257).astype(np.uint16)),
    ],
)
def test_read_image_scales_full_range_samples(tmp_path, suffix, samples):
    np.testing.assert_array_equal(read_image(write_image(tmp_path / f"a{suffix}", samples)), RGB_LEVELS)


@pytest.mark.parametrize(
    ("suffix", "samples"),
    [
        (".tif", (LEVELS * 4).astype(np.float32)),
        (".tif", (LEVELS / 128 - 1).astype(np.float32)),
        (".tif", np.full((2, 2), np.nan, np.float32)),
        (".tif", (LEVELS * 257).astype(np.int32)),
        (".tif", (LEVELS * 100).astype(np.int16)),
        (".png", LEVELS.astype(np.uint16)),
        (".png", (LEVELS * 64).astype(np.uint16)),
        (".png", (RGB_LEVELS * 16).astype(np.uint16)),
        (".tif", (RGB_LEVELS * 16).astype(np.uint16)),
    ],
)
def test_read_image_rejects_samples_with_unknown_white_level(tmp_path, suffix, samples):
    with pytest.raises(CasebenchError, match="Convert the images to 8 bits"):
        read_image(write_image(tmp_path / f"a{suffix}", samples))


def test_read_image_composites_over_black(tmp_path):
    pixels = np.array([[[200, 100, 50, alpha] for alpha in (0, 128, 255)]], np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").tolist() == [[[0, 0, 0], [100, 50, 25], [200, 100, 50]]]


def test_read_labels_rejects_16_bit_rgb(tmp_path):
    with pytest.raises(CasebenchError, match="several channels of 16 bits"):
        read_labels(write_image(tmp_path / "a.png", np.full((2, 2, 3), 4, np.uint16)))


def test_import_adds_no_warning_filter():
    code = (
        "import warnings, casebench.datasets.images; assert 'DecompressionBomb' not in str(warnings.filters)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
