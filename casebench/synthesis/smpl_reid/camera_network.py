"""A network of fixed cameras, each with its own scene, elevation, light, colour response and resolution."""

import numpy as np

from casebench.core.sampling import Columns, KeyedRng
from casebench.render.lighting import sample_lights

CAMERA_COUNT = 73  # a prime above the maximum of `views`, so that any step gives distinct cameras


def assign_cameras(identity_rng: KeyedRng, view: np.ndarray) -> np.ndarray:
    """Return the zero-based camera of each `view`. An identity's views have distinct cameras."""
    step = 1 + identity_rng.integer("camera step", CAMERA_COUNT - 1)
    return (identity_rng.integer("first camera", CAMERA_COUNT) + step * view) % CAMERA_COUNT


def sample_network_factors(camera_rng: KeyedRng, image_rng: KeyedRng) -> Columns:
    """Return columns that are a camera's values, with a small jitter for each image.

    People cross a camera's view in any direction, at any phase of their stride.
    """
    azimuth = image_rng.uniform("azimuth", 0, 360)
    return {
        "phase": image_rng.uniform("phase"),
        "azimuth": azimuth,
        "pitch": 3 + 27 * camera_rng.uniform("pitch") ** 2 + image_rng.uniform("pitch", -3, 3),
        "distance": camera_rng.uniform("distance", 5, 11) * image_rng.uniform("distance", 0.8, 1.25),
        **sample_lights(image_rng, azimuth),
        "sunshine": 0.85 * camera_rng.uniform("sunshine") ** 2 + image_rng.uniform("sunshine", 0, 0.15),
        "gain": np.exp(camera_rng.normal("gain", 0.06, 0.14) + image_rng.normal("gain", 0, 0.08)),
        "red_gain": camera_rng.normal("red", 1, 0.03) + image_rng.normal("red", 0, 0.012),
        "blue_gain": camera_rng.normal("blue", 1.01, 0.045) + image_rng.normal("blue", 0, 0.015),
        "saturation": camera_rng.uniform("saturation", 0.6, 1.2) + image_rng.normal("saturation", 0, 0.05),
        "black_level": camera_rng.normal("black", 0, 0.05) + image_rng.normal("black", 0, 0.015),
        "sharpening": 1.5 * camera_rng.uniform("sharpening") ** 2,
    }
