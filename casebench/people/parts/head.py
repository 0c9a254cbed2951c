"""The head's coordinate frame, and the skin texture with the face."""

import numpy as np

from casebench.core.colours import from_hex
from casebench.core.sampling import KeyedRng
from casebench.geometry.noise import generate_value_noise, smoothstep
from casebench.people.appearance import Appearance
from casebench.people.body import Body
from casebench.people.cloth.texture_atlas import Panel

REFERENCE_CROWN_HEIGHT = 0.115  # metres above the eyes, on the reference head that all sizes refer to
# Azimuth in degrees to the hairline's height above the eyes: brow, temple, sideburn, ear, nape.
HAIRLINE_HEIGHTS = {
    0: 0.06,
    32: 0.058,
    52: 0.034,
    66: -0.01,
    78: -0.01,
    86: 0.016,
    108: 0.014,
    128: -0.04,
    180: -0.068,
}

HEAD_RADIUS = 0.088  # metres from the centre of the skull to the face
MOUTH_Y = -0.068


class HeadFrame:
    """A frame with its origin at the centre of the skull, at eye height, scaled to the reference head."""

    def __init__(self, body: Body) -> None:
        self.left_eye = body.left_eye
        eye_y = body.left_eye[1]
        skull = body.vertices[body.vertices[:, 1] > eye_y + 0.03]
        self.centre = np.array([0, eye_y, (skull[:, 2].min() + skull[:, 2].max()) / 2], np.float32)
        self.scale = float(skull[:, 1].max() - eye_y) / REFERENCE_CROWN_HEIGHT

    def to_local(self, points: np.ndarray) -> np.ndarray:
        """Return the (N, 3) `points` in this frame, transposed to (3, N)."""
        return ((points - self.centre) / self.scale).T


def compute_azimuth(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the unsigned angle from the nose, in degrees."""
    return np.degrees(np.abs(np.arctan2(x, z)))


def compute_hairline_y(azimuth: np.ndarray, style: str) -> np.ndarray:
    """Return the hairline's height above the eyes at each `azimuth`, for the hair `style`."""
    heights = np.interp(azimuth, list(HAIRLINE_HEIGHTS), list(HAIRLINE_HEIGHTS.values())).astype(np.float32)
    if style == "receding":
        heights += smoothstep(azimuth, 62, 40) * (0.022 + 0.016 * smoothstep(azimuth, 5, 28))
    return heights


def compute_face_uv(head: HeadFrame, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates of `points` on the face panel, in metres."""
    x, y, z = head.to_local(points)
    return HEAD_RADIUS * np.radians(compute_azimuth(x, z)), y


def paint_face_panel(head: HeadFrame, appearance: Appearance, texel_size: float) -> Panel:
    """Return the skin panel for `appearance`: cheeks, beard, mouth, eyes, eyebrows and hairline."""
    skin_colour = from_hex(appearance.skin_colour)
    hair_colour = from_hex(appearance.hair_colour)
    panel = Panel((0, np.pi * HEAD_RADIUS), (-0.16, 0.11), texel_size / 2, skin_colour)
    x, y = panel.x, panel.y
    azimuth = np.degrees(x / HEAD_RADIUS)
    rng = KeyedRng(appearance.face_seed, np.arange(4))
    brow_thickness, brow_arch, lip_fullness, mouth_width = rng.uniform("face").tolist()
    eye_u, _ = compute_face_uv(head, head.left_eye[None] + [0, 0, 0.011])
    eye_dx = x - eye_u.astype(np.float32)

    def make_ellipse_mask(
        dx: np.ndarray, dy: np.ndarray, half_width: float, half_height: float
    ) -> np.ndarray:
        """Return an antialiased ellipse. A sub-pixel one is enlarged, and its opacity reduced."""
        radius_x = float(np.hypot(half_width, 0.45 * texel_size))
        radius_y = float(np.hypot(half_height, 0.45 * texel_size))
        opacity = (half_width * half_height / (radius_x * radius_y)) ** 0.5
        return opacity * smoothstep(np.sqrt((dx / radius_x) ** 2 + (dy / radius_y) ** 2), 1.35, 0.55)

    cheek = make_ellipse_mask(x - 0.047, y + 0.032, 0.024, 0.02)
    panel.blend_colour(skin_colour * [1.0, 0.86, 0.85], 0.55 * cheek)
    if appearance.beard:
        # The beard fades out between these two boundaries, and excludes the lips and the skin below them.
        upper_y = np.interp(azimuth, [0, 18, 45, 68, 80], [-0.082, -0.07, -0.052, -0.012, -0.01])
        lower_y = np.interp(azimuth, [0, 50, 85], [-0.14, -0.125, -0.07])
        beard = (
            smoothstep(upper_y - y, -0.012, 0.02)
            * smoothstep(y - lower_y, -0.012, 0.02)
            * smoothstep(azimuth, 86, 72)
        )
        moustache = make_ellipse_mask(x, y - MOUTH_Y - 0.013 + 14 * x * x, 0.028, 0.006)
        stubble = 0.82 + 0.2 * generate_value_noise(panel.rgb.shape[1:], (38, 44), appearance.face_seed)
        beard_alpha = appearance.beard * np.maximum(beard, moustache) * stubble
        panel.blend_colour(0.85 * hair_colour + 0.12 * skin_colour, beard_alpha)

    mouth_half_width = 0.02 + 0.005 * mouth_width
    lips = make_ellipse_mask(x, y - MOUTH_Y, mouth_half_width, 0.006 + 0.003 * lip_fullness)
    mouth_line = make_ellipse_mask(x, y - MOUTH_Y, mouth_half_width, 0.0016)
    panel.blend_colour(skin_colour * [0.86, 0.6, 0.62], (0.6 + 0.4 * lip_fullness) * lips)
    panel.blend_colour(skin_colour * 0.4, 0.8 * mouth_line)

    eye_socket = make_ellipse_mask(eye_dx, y - 0.002, 0.019, 0.01)
    sclera = make_ellipse_mask(eye_dx, y, 0.013, 0.0042)
    iris = make_ellipse_mask(eye_dx, y, 0.006, 0.006)
    eyelashes = make_ellipse_mask(eye_dx, y - 0.005, 0.015, 0.0018)
    panel.blend_colour(skin_colour * 0.74, eye_socket)
    panel.blend_colour([0.8, 0.77, 0.74], 0.9 * sclera)
    panel.blend_colour([0.1, 0.07, 0.06], np.maximum(iris, eyelashes))

    brow_dy = y - 0.019 - 0.003 * brow_arch + (5 + 8 * brow_arch) * eye_dx * eye_dx
    eyebrow = make_ellipse_mask(eye_dx - 0.002, brow_dy, 0.022, 0.0025 + 0.002 * brow_thickness)
    scalp = smoothstep(y - compute_hairline_y(azimuth, appearance.hair_style), -0.01, 0.008)
    panel.blend_colour(hair_colour * 0.6, 0.95 * eyebrow)
    panel.blend_colour(hair_colour, 0.5 * scalp)
    return panel
