"""Human parsing with a small U-Net. OpenCV's DNN module runs it, so it does not require PyTorch."""

import threading
from importlib.resources import files

import cv2
import numpy as np

from casebench.recolour.edge_refinement import refine_edges
from casebench.recolour.regions import HEIGHT, WIDTH

WEIGHTS_FILENAME = "parser.onnx"
_COORDINATES = np.stack(np.meshgrid(np.linspace(-1, 1, WIDTH), np.linspace(-1, 1, HEIGHT))).astype(np.float32)
_thread_local = threading.local()  # a cv2.dnn.Net stores its input and output, so it is not thread-safe


def build_network_input(images: np.ndarray) -> np.ndarray:
    """Convert uint8 `images`, shaped (N, 128, 64, 3), to (N, 5, 128, 64): red, green, blue, x and y."""
    inputs = np.empty((len(images), 5, HEIGHT, WIDTH), np.float32)
    inputs[:, :3] = images.transpose(0, 3, 1, 2) * np.float32(1 / 64) - 2
    inputs[:, 3:] = _COORDINATES
    return inputs


def predict_region_probabilities(image: np.ndarray) -> np.ndarray:
    """Return the probability of each `Region`, shaped (7, 64, 32), for an RGB `image` of any size."""
    if not hasattr(_thread_local, "network"):
        _thread_local.network = cv2.dnn.readNetFromONNX(np.frombuffer(read_weights(), np.uint8))
    return run_network(_thread_local.network, image)


def run_network(network: cv2.dnn.Net, image: np.ndarray) -> np.ndarray:
    """Return what `predict_region_probabilities` does, with the weights of `network`."""
    resized_image = cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
    network.setInput(build_network_input(resized_image[None]))
    logits = network.forward()[0]
    exponentials = np.exp(logits - logits.max(0))
    return exponentials / exponentials.sum(0)


def parse_regions(image: np.ndarray) -> np.ndarray:
    """Return the `Region` of each pixel of `image`, an RGB crop of one person."""
    return refine_edges(image, predict_region_probabilities(image))


def read_weights() -> bytes:
    return files("casebench_assets").joinpath(WEIGHTS_FILENAME).read_bytes()
