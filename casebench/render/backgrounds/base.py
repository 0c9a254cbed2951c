"""The background image type, and the interface of background sources."""

from typing import NamedTuple, Protocol

import numpy as np

from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.render.camera import Camera

NO_WALL = np.array([0, 0, 0, 1e6], np.float32)


class Background(NamedTuple):
    pixels: np.ndarray  # (height, width, 4) uint8
    wall: np.ndarray = NO_WALL  # unit normal and offset of the vertical plane that receives shadows


class BackgroundSource(Protocol):
    source: str  # a description, shown in the data card and compared on resume

    def sample_parameters(self, rng: KeyedRng, /) -> Columns:
        """Return the manifest columns of one random background per element of `rng`."""

    def check_row(self, row: Row) -> None:
        """Raise ValueError if `row` names an image that this source lacks."""

    def render_background(self, row: Row, camera: Camera) -> Background:
        """Return the background that `row` specifies, as seen by `camera`."""
