"""Texture panels, addressed in metres, and their packing into one texture atlas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import cv2
import numpy as np
from numpy.typing import ArrayLike

from casebench.geometry.jit import jit_inline, jit_kernel
from casebench.geometry.mesh import Part
from casebench.geometry.noise import smoothstep
from casebench.people.cloth.submesh import Submesh

# Fractions of the circumference. A cylindrical panel starts at its seam and extends past one full
# revolution, so that a triangle that crosses the seam has continuous texture coordinates.
SEAM_POSITION = -0.25
SEAM_OVERLAP = 0.14


class Panel:
    """A (3, height, width) sRGB texture. `x` (a row vector) and `y` (a column vector) are in metres."""

    def __init__(
        self, x_range: tuple[float, float], y_range: tuple[float, float], texel_size: float, colour: ArrayLike
    ) -> None:
        self.texel_size = texel_size
        self.circumference = 0.0  # 0 for a planar panel
        self.x = _make_axis(*x_range, texel_size)
        self.y = _make_axis(*y_range, texel_size)[:, None]
        self.rgb = np.empty((3, len(self.y), len(self.x)), np.float32)
        self.rgb[:] = np.reshape(colour, (3, 1, 1))

    @classmethod
    def from_circumference(
        cls, circumference: float, y_range: tuple[float, float], texel_size: float, colour: ArrayLike
    ) -> Panel:
        """Return a cylindrical panel, with x = 0 at the front."""
        x_range = SEAM_POSITION * circumference, (SEAM_POSITION + 1 + SEAM_OVERLAP) * circumference
        panel = cls(x_range, y_range, texel_size, colour)
        panel.circumference = circumference
        return panel

    def to_mask(self, signed_distance: np.ndarray) -> np.ndarray:
        """Return an antialiased mask that is 1 where `signed_distance` is positive."""
        return smoothstep(signed_distance, -self.texel_size, self.texel_size)

    def blend_colour(self, colour: ArrayLike, alpha: np.ndarray) -> None:
        """Blend `colour` over the panel. `alpha` must broadcast to (height, width)."""
        full_alpha = np.empty(self.rgb.shape[1:], np.float32)
        full_alpha[:] = alpha
        _blend_colour(self.rgb, np.asarray(colour, np.float32), full_alpha)

    def scale_brightness(self, factor: np.ndarray) -> None:
        self.rgb *= factor

    def draw_stitches(self, polylines: Sequence[ArrayLike], darkness: float) -> None:
        """Darken thin `polylines`, each a sequence of (x, y) points, by the fraction `darkness`."""
        mask = np.zeros(self.rgb.shape[1:], np.uint8)
        origin = self.x[0], self.y[0, 0]
        # OpenCV takes fixed-point coordinates, here with 4 fractional bits.
        points = [(np.subtract(line, origin) * (16 / self.texel_size)).astype(np.int32) for line in polylines]
        thickness = max(round(0.004 / self.texel_size), 1)
        cv2.polylines(mask, points, False, (255,), thickness, cv2.LINE_AA, shift=4)
        self.scale_brightness(1 - mask * np.float32(darkness / 255))


@dataclass(frozen=True)
class TexturedSubmesh:
    """A submesh with a panel, per-vertex coordinates on that panel, and a tint that multiplies it."""

    submesh: Submesh
    part: Part
    panel: Panel
    u: np.ndarray | float  # metres; on a cylindrical panel, radians from the front
    v: np.ndarray | float  # metres
    tint: np.ndarray | float = 1.0  # must broadcast to (V, 3)
    # For loose components: takes a pose's skinning matrices and returns the rest vertices for that pose.
    deform_vertices: Callable[[np.ndarray], np.ndarray] | None = None


def build_texture_atlas(components: Sequence[TexturedSubmesh]) -> tuple[np.ndarray, np.ndarray]:
    """Return the panels of `components` stacked into one texture, and the (F, 3, 2) texel coordinates."""
    panels = list(dict.fromkeys(component.panel for component in components))
    heights = [len(panel.y) for panel in panels]
    row_offsets = dict(zip(panels, np.cumsum([0, *heights[:-1]]).tolist(), strict=True))
    atlas = np.zeros((sum(heights), max(len(panel.x) for panel in panels)), np.uint32)
    for panel, row_offset in row_offsets.items():
        _pack_rgb(atlas, row_offset, panel.rgb)
    face_uvs = []
    for component in components:
        panel = component.panel
        u = component.u
        if panel.circumference:
            u = panel.circumference * ((u / (2 * np.pi) - SEAM_POSITION) % 1 + SEAM_POSITION)
        vertex_uv = np.empty((2, len(component.submesh.vertices)), np.float32)
        vertex_uv[0] = (u - panel.x[0]) / panel.texel_size
        vertex_uv[1] = (component.v - panel.y[0, 0]) / panel.texel_size
        wrap_width = float(panel.circumference / panel.texel_size)
        _, height, width = panel.rgb.shape
        faces = component.submesh.faces
        face_uvs.append(_compute_face_uv(faces, vertex_uv, wrap_width, height, width, row_offsets[panel]))
    return atlas.view(np.uint8).reshape(*atlas.shape, 4), np.concatenate(face_uvs)


def _make_axis(start: float, stop: float, texel_size: float) -> np.ndarray:
    """Return texel positions that cover the range from `start` to `stop`."""
    return np.float32(start) + texel_size * np.arange(ceil((stop - start) / texel_size) + 2, dtype=np.float32)


@jit_kernel
def _blend_colour(rgb: np.ndarray, colour: np.ndarray, alpha: np.ndarray) -> None:
    for channel in range(3):
        value = colour[channel]
        for row in range(rgb.shape[1]):
            for column in range(rgb.shape[2]):
                rgb[channel, row, column] += (value - rgb[channel, row, column]) * alpha[row, column]


@jit_inline
def _to_byte(value: np.float32) -> np.int32:
    return np.int32(min(max(value * np.float32(255) + np.float32(0.5), np.float32(0)), np.float32(255)))


@jit_kernel
def _pack_rgb(atlas: np.ndarray, row_offset: int, rgb: np.ndarray) -> None:
    """Write the float planes `rgb` into the uint32 `atlas`, at 8 bits per channel."""
    for row in range(rgb.shape[1]):
        atlas_row = atlas[row_offset + row]
        for column in range(rgb.shape[2]):
            red, green, blue = rgb[0, row, column], rgb[1, row, column], rgb[2, row, column]
            atlas_row[column] = _to_byte(red) | _to_byte(green) << 8 | _to_byte(blue) << 16


@jit_kernel
def _compute_face_uv(
    faces: np.ndarray, vertex_uv: np.ndarray, wrap_width: float, height: int, width: int, row_offset: int
) -> np.ndarray:
    """Return (F, 3, 2) atlas coordinates, unwrapped across the seam and clamped to the panel."""
    face_uv = np.empty((len(faces), 3, 2), np.float32)
    for face in range(len(faces)):
        max_u = max(vertex_uv[0, faces[face, 0]], vertex_uv[0, faces[face, 1]], vertex_uv[0, faces[face, 2]])
        for corner in range(3):
            u, v = vertex_uv[0, faces[face, corner]], vertex_uv[1, faces[face, corner]]
            u += wrap_width * (max_u - u > wrap_width / 2)
            face_uv[face, corner, 0] = min(max(u, 0.01), width - 1.01)
            face_uv[face, corner, 1] = min(max(v, 0.01), height - 1.01) + row_offset
    return face_uv
