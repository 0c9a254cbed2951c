"""Surveillance camera degradations. Lengths are fractions of the image height, so they scale with it."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import cv2
import numpy as np
from numpy.typing import ArrayLike

from casebench.core.sampling import Columns, KeyedRng

NOISE_OFFSET_COUNT = 2**16
CHROMA_NOISE_RATIO = 0.5  # relative to the luma noise
NOISE_BUFFER_STD = 32
SHARPENING_SIGMA = 1.0  # sensor pixels


@dataclass(frozen=True)
class Sensor:
    """The degradations of one image. The fields are manifest columns. Each default disables its effect."""

    defocus: float = 0.0  # Gaussian sigma
    motion_blur: float = 0.0  # horizontal Gaussian sigma
    resolution: float = 1.0  # downscaling factor
    noise: float = 0.0  # standard deviation, in 8-bit levels
    noise_seed: int = 0
    jpeg_quality: int = 0  # of the in-camera compression
    gain: float = 1.0  # of all channels
    red_gain: float = 1.0
    blue_gain: float = 1.0
    saturation: float = 1.0
    black_level: float = 0.0  # the output for black, as a fraction of white
    sharpening: float = 0.0  # amount of the unsharp mask

    def apply_effects(self, image: np.ndarray) -> np.ndarray:
        """Return `image` as the camera records it, resized to its input size."""
        height, width, _ = image.shape
        if (self.gain, self.red_gain, self.blue_gain, self.saturation, self.black_level) != (1, 1, 1, 1, 0):
            gains = self.gain * (1 - self.black_level) * np.array([self.red_gain, 1, self.blue_gain])
            image = grade_colours(image, gains, self.saturation, 255 * self.black_level)
        if self.defocus or self.motion_blur:
            sigma_x = height * np.hypot(self.defocus, self.motion_blur)
            sigma_y = height * self.defocus
            kernel_size = 2 * ceil(2.5 * sigma_x) + 1, 2 * ceil(2.5 * sigma_y) + 1
            image = cv2.GaussianBlur(image, kernel_size, sigma_x, sigmaY=sigma_y)
        if self.resolution < 1:
            sensor_size = max(round(width * self.resolution), 1), max(round(height * self.resolution), 1)
            image = cv2.resize(image, sensor_size, interpolation=cv2.INTER_AREA)
        if self.sharpening:
            blurred = cv2.GaussianBlur(image, (0, 0), SHARPENING_SIGMA)
            image = cv2.addWeighted(image, 1 + self.sharpening, blurred, -self.sharpening, 0)
        if self.noise:
            offset = self.noise_seed % NOISE_OFFSET_COUNT
            noise = _generate_noise_buffer(height * width)[offset:][: image.size // 4].reshape(image.shape)
            image = cv2.addWeighted(image, 1, noise, self.noise / NOISE_BUFFER_STD, 0, dtype=cv2.CV_8U)
        if self.jpeg_quality:
            jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality]
            encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGBA2BGR), jpeg_options)[1]
            decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
            assert decoded is not None  # `encoded` is a valid JPEG
            image = cv2.cvtColor(decoded, cv2.COLOR_BGR2RGBA)
        return cv2.resize(image, (width, height)) if self.resolution < 1 else image


def grade_colours(image: np.ndarray, gains: ArrayLike, saturation: float, offset: float = 0.0) -> np.ndarray:
    """Return the RGBA `image` with its `saturation` scaled, then multiplied by RGB `gains`, plus `offset`."""
    desaturation = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    matrix = np.eye(4, 5)
    matrix[:3, :3] = np.diag(gains) @ desaturation
    matrix[:3, 4] = offset
    return cv2.transform(image, matrix)


def sample_blur(rng: KeyedRng) -> Columns:
    return {
        "defocus": 0.001 + 0.005 * rng.uniform("defocus") ** 2,
        "motion_blur": rng.bernoulli("moving", 0.3) * rng.uniform("motion", 0.003, 0.01),
    }


def sample_resolution(rng: KeyedRng, height: int) -> Columns:
    """Return factors, at most 1, that downscale `max(height, 128)` rows to between 56 and 200."""
    sensor_height = 56 + 144 * rng.uniform("rows")
    return {"resolution": np.minimum(sensor_height / max(height, 128), 1)}


def sample_noise(rng: KeyedRng) -> Columns:
    return {
        "noise": 1 + 7 * rng.uniform("level") ** 2,
        "noise_seed": rng.integer("seed", NOISE_OFFSET_COUNT),
        "jpeg_quality": 45 + rng.integer("quality", 51),
    }


@lru_cache(2)
def _generate_noise_buffer(pixel_count: int) -> np.ndarray:
    """Return int8 RGBA noise, from which each image reads `pixel_count` pixels at its own offset."""
    rng = KeyedRng("grain", np.arange(pixel_count + NOISE_OFFSET_COUNT))
    luma = rng.normal("brightness")
    channels = [luma + rng.normal(channel, 0, CHROMA_NOISE_RATIO) for channel in "rgb"]
    noise = np.stack([*channels, np.zeros_like(luma)], 1) * (
        NOISE_BUFFER_STD / np.hypot(1, CHROMA_NOISE_RATIO)
    )
    return noise.round().clip(-127, 127).astype(np.int8)
