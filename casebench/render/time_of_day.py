"""Dusk and night: a dimmer sky, a coloured light, and at night a street lamp's falloff on the background."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from casebench.render.backgrounds.base import Background
from casebench.render.camera import Camera
from casebench.render.lighting import Light
from casebench.render.sensor import grade_colours

LAMP_SIGMA = 0.9  # metres; of the Gaussian falloff around the avatar's feet


@dataclass(frozen=True)
class _DimmedLight(Light):
    sky_gain: float = 1.0

    @property
    def sky_intensity(self) -> float:
        return self.sky_gain * super().sky_intensity


class LowLight(NamedTuple):
    sky_gain: float
    near_gains: tuple[float, float, float]  # RGB gains of the background at the avatar's feet
    far_gains: tuple[float, float, float]  # and far from them
    tint: tuple[float, float, float]  # RGB gains of the whole image
    saturation: float

    def dim_light(self, light: Light) -> Light:
        return _DimmedLight(*astuple(light), sky_gain=self.sky_gain)  # type: ignore[misc]

    def dim_background(self, background: Background, camera: Camera) -> Background:
        x, y, depth = camera.intrinsics @ camera.extrinsics[:, 3]  # the projection of the world's origin
        sigma = LAMP_SIGMA * camera.intrinsics[0, 0] / depth
        rows, columns = np.indices((camera.height, camera.width), np.float32, sparse=True)
        squared_distances = (columns - x / depth) ** 2 + (rows - y / depth) ** 2
        near_weights = np.exp(squared_distances / (-2 * sigma**2))[..., None]
        gains = self.far_gains + np.subtract(self.near_gains, self.far_gains) * near_weights
        pixels = background.pixels.copy()
        pixels[..., :3] = pixels[..., :3] * gains + 0.5
        return background._replace(pixels=pixels)

    def grade_colours(self, image: np.ndarray) -> np.ndarray:
        """Return the RGBA `image`, desaturated and then tinted."""
        return grade_colours(image, self.tint, self.saturation)


TIMES_OF_DAY = {
    "day": None,
    "dusk": LowLight(0.65, (0.85, 0.85, 0.9), (0.72, 0.78, 0.95), (0.88, 0.7, 0.6), 0.9),
    "night": LowLight(0.35, (0.8, 0.8, 0.8), (0.16, 0.22, 0.4), (0.76, 0.68, 0.57), 0.65),
}
