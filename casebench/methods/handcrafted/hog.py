"""Histograms of oriented gradients (Dalal and Triggs, 2005)."""

import cv2
import numpy as np

from casebench.datasets.images import resize_image

WIDTH = 64
HEIGHT = 128
CELL_SIZE = 8
ORIENTATION_COUNT = 9
L2_HYS_CLIP = 0.2
ROW_COUNT = HEIGHT // CELL_SIZE
COLUMN_COUNT = WIDTH // CELL_SIZE
# For each pixel, the index of the first bin in its cell's histogram.
BIN_OFFSETS = ORIENTATION_COUNT * (
    np.arange(HEIGHT)[:, None] // CELL_SIZE * COLUMN_COUNT + np.arange(WIDTH) // CELL_SIZE
)


def compute_hog(image: np.ndarray) -> np.ndarray:
    """Return 3,780 values: 15 x 7 blocks of 2 x 2 cells, each with nine unsigned orientations."""
    channels = cv2.split(resize_image(image, (WIDTH, HEIGHT)))
    gradient = _compute_gradient(channels[0])
    dx, dy, squared_magnitude = gradient
    for channel in channels[1:]:  # each pixel uses the channel with the largest gradient
        channel_gradient = _compute_gradient(channel)
        is_larger = (channel_gradient[2] > squared_magnitude).view(np.uint8)
        for destination, source in zip(gradient, channel_gradient, strict=True):
            cv2.copyTo(source, is_larger, destination)
    bins_per_radian = np.float32(ORIENTATION_COUNT / np.pi)
    orientation = np.arctan2(dy, dx) * bins_per_radian + np.float32(ORIENTATION_COUNT + 1e-5)
    bins = BIN_OFFSETS + orientation.astype(np.uint8) % ORIENTATION_COUNT
    bin_count = ROW_COUNT * COLUMN_COUNT * ORIENTATION_COUNT
    votes = np.bincount(bins.ravel(), np.sqrt(squared_magnitude).ravel(), bin_count)
    cells = votes.astype(np.float32).reshape(ROW_COUNT, COLUMN_COUNT, ORIENTATION_COUNT)
    blocks = np.concatenate([cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]], axis=2)
    return _normalize_blocks(np.minimum(_normalize_blocks(blocks), L2_HYS_CLIP)).ravel()


def _compute_gradient(channel: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the x derivative, the y derivative and the squared magnitude."""
    dx = cv2.Sobel(channel, cv2.CV_32F, 1, 0, ksize=1)
    dy = cv2.Sobel(channel, cv2.CV_32F, 0, 1, ksize=1)
    return dx, dy, dx * dx + dy * dy


def _normalize_blocks(blocks: np.ndarray) -> np.ndarray:
    return blocks / np.sqrt(np.vecdot(blocks, blocks) + 1e-10)[..., None]
