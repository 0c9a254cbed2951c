"""Hair: a scalp shell that blends into the skin and, depending on the style, loose or tied hair."""

from functools import cache

import numpy as np

from casebench.core.colours import from_hex
from casebench.core.sampling import KeyedRng
from casebench.geometry.mesh import Part
from casebench.geometry.noise import generate_value_noise, smoothstep
from casebench.people.appearance import Appearance
from casebench.people.body import Body
from casebench.people.cloth.body_fit import BodyFit
from casebench.people.cloth.drape import SPOKE_ANGLES, SPOKE_COUNT, UNSIGNED_SPOKE_ANGLES, Rings, fit_rings
from casebench.people.cloth.submesh import Submesh, loft_rings
from casebench.people.cloth.texture_atlas import Panel, TexturedSubmesh
from casebench.people.parts.head import HeadFrame, compute_azimuth, compute_hairline_y
from casebench.people.skeleton import CHEST, HEAD, NECK, ONE_HOT_WEIGHTS

# (thickness on top in metres, thickness at the sides in metres, relative amplitude of the tufts)
SCALP_PARAMETERS = {
    "buzz": (0.002, 0.001, 0.1),
    "receding": (0.006, 0.006, 0.4),
    "short": (0.017, 0.006, 0.55),
    "parted": (0.019, 0.01, 0.35),
    "curly": (0.03, 0.024, 0.35),
    "bob": (0.013, 0.012, 0.25),
    "long": (0.013, 0.012, 0.25),
    "ponytail": (0.007, 0.005, 0.2),
    "bun": (0.007, 0.005, 0.2),
}
LOOSE_HAIR_LENGTHS = {"bob": 0.12, "long": 0.27}  # metres below the eyes
STRAND_BRIGHTNESS = 0.72  # mean of the strand texture, which leaves headroom for highlights
HAIR_CIRCUMFERENCE = 0.6  # metres


class HairBuilder:
    """Builds the hair of one appearance. The scalp shell is shared by all outfits."""

    def __init__(self, body_fit: BodyFit, head: HeadFrame, appearance: Appearance, texel_size: float) -> None:
        style = appearance.hair_style
        self.appearance = appearance
        self._body = body_fit.body
        self._head = head
        self._rng = KeyedRng(appearance.face_seed, np.arange(SPOKE_COUNT))
        self._tint = from_hex(appearance.hair_colour) / STRAND_BRIGHTNESS
        self._panel = _paint_strand_panel(texel_size, is_curly=style in ("curly", "buzz"))
        scalp = _build_scalp_shell(body_fit, head, style, self._rng)
        if style == "buzz":
            skin_fraction = 0.2 + 0.4 * smoothstep(scalp.hem_distance, 0.02, 0)
        else:
            skin_fraction = 0.8 * smoothstep(scalp.hem_distance, 0.012, -0.006)
        skin_tint = 0.8 * from_hex(appearance.skin_colour) / STRAND_BRIGHTNESS
        self._scalp = self._apply_texture(
            scalp, self._tint + (skin_tint - self._tint) * skin_fraction[:, None]
        )

    def build_hair(self, garment_vertices: np.ndarray, has_hood: bool) -> list[TexturedSubmesh]:
        """Return the scalp shell, then any long hair, which rests on `garment_vertices` or ends in a hood."""
        style = self.appearance.hair_style
        scalp_vertices = self._scalp.submesh.vertices
        eye_y = float(self._head.left_eye[1])
        back_z = float(scalp_vertices[:, 2].min())
        x, _, z = garment_vertices.T
        back_vertices = garment_vertices[(np.abs(x) < 0.095) & (z < self._body.joints[NECK, 2] + 0.01)]
        if style in LOOSE_HAIR_LENGTHS:
            support_points = scalp_vertices if has_hood else np.vstack([scalp_vertices, back_vertices])
            length = min(LOOSE_HAIR_LENGTHS[style], 0.15 if has_hood else 1)
            submesh = _build_loose_hair(self._body, support_points, length, self._rng)
        elif style == "bun":
            submesh = _build_tied_hair(
                root_y=eye_y + 0.1, root_z=back_z + 0.008, length=0.08, radius=0.038, tip_offset=0.02
            )
        elif style == "ponytail":
            clearance = back_z - back_vertices[back_vertices[:, 1] > eye_y - 0.18, 2].min(initial=back_z)
            submesh = _build_tied_hair(
                root_y=eye_y + 0.06,
                root_z=back_z - 0.006,
                length=0.24,
                radius=0.026,
                tip_offset=0.035 + 0.7 * clearance,
            )
        else:
            return [self._scalp]
        return [self._scalp, self._apply_texture(submesh, self._tint)]

    def _apply_texture(self, submesh: Submesh, tint: np.ndarray) -> TexturedSubmesh:
        x, y, z = self._head.to_local(submesh.vertices)
        z = z + 0.6 * np.maximum(y, 0)  # strands radiate from a whorl behind the top of the head
        whorl_distance = np.sqrt(x * x + z * z + (0.12 - y) ** 2)
        return TexturedSubmesh(
            submesh, Part.HAIR, self._panel, u=np.arctan2(x, z), v=-whorl_distance, tint=np.minimum(tint, 1)
        )


def _build_scalp_shell(body_fit: BodyFit, head: HeadFrame, style: str, rng: KeyedRng) -> Submesh:
    # The smoothed shell lies inside the skull, so the hair is offset from the unsmoothed vertices.
    vertices = body_fit.body.vertices
    x, y, z = head.to_local(vertices)
    azimuth = compute_azimuth(x, z)
    parting, x_phase, z_phase, warp_phase = rng.uniform("cap", -1, 1)[:4].tolist()
    hairline_y = compute_hairline_y(azimuth, style)
    if style in ("short", "parted", "bob", "long"):  # an uneven fringe, longer away from the parting
        sweep = 0.018 * smoothstep(-np.sign(parting) * x, -0.035, 0.04)
        hairline_y -= smoothstep(azimuth, 58, 30) * (sweep + 0.004 * np.sin(210 * x + 3 * x_phase))
    hairline_distance = y - hairline_y

    top_thickness, side_thickness, tuft_amplitude = SCALP_PARAMETERS[style]
    x_wave = np.sin(120 * x + 3 * x_phase + 2 * np.sin(70 * z))
    z_wave = np.sin(105 * z + 90 * y + 3 * z_phase + np.sin(80 * x + warp_phase))
    tufts = x_wave * z_wave
    base_thickness = side_thickness + (top_thickness - side_thickness) * smoothstep(y, 0.03, 0.09)
    thickness = base_thickness * (1 + tuft_amplitude * tufts)
    if style in ("parted", "bob", "long"):
        thickness *= 1 - 0.8 * smoothstep(np.abs(x - 0.035 * parting), 0.018, 0) * smoothstep(
            z, -0.06, -0.02
        ) * (y > 0.05)
    offset = 0.0025 + thickness * smoothstep(hairline_distance, -0.006, 0.026) * smoothstep(y, -0.11, 0.02)
    shell = body_fit.make_submesh(vertices + body_fit.normals * offset[:, None].astype(np.float32))
    return shell.cut_hem(hairline_distance)


def _build_loose_hair(body: Body, support_points: np.ndarray, length: float, rng: KeyedRng) -> Submesh:
    """Return locks of uneven length, draped over `support_points` and open at the face."""
    eye_y = body.left_eye[1]
    length *= float(rng.uniform("length", 0.85, 1.2)[0])
    heights = np.linspace(eye_y + 0.085, eye_y - length, 16)
    rings = fit_rings(support_points, heights, taper=0.06, slab_half_height=0.016, first_taut_ring=4)
    volume_weight = smoothstep(heights, heights[0], eye_y)[:, None]
    lock_noise = rng.uniform("locks", -1, 1)
    waves = 0.003 * np.sin(55 * heights[:, None] + 2 * lock_noise)
    tip_inset = 0.007 * smoothstep(heights, heights[-1] + 0.05, heights[-1])[:, None]
    grid = rings.to_grid(volume_weight * (0.013 + 0.004 * lock_noise + waves) - 0.006 - tip_inset)

    y = grid[..., 1].ravel()
    azimuth = np.tile(np.degrees(UNSIGNED_SPOKE_ANGLES), len(heights))
    opening_azimuth = np.interp(eye_y - y, [-0.07, 0, 0.12, 0.2, 0.3], [30, 52, 62, 112, 135])
    tip_distance = y - heights[-1] - np.tile(rng.uniform("tips", 0.001, 0.14 * length), len(heights))
    head_weight = smoothstep(y, body.joints[NECK, 1], eye_y - 0.02)[:, None]
    weights = head_weight * ONE_HOT_WEIGHTS[HEAD] + (1 - head_weight) * ONE_HOT_WEIGHTS[CHEST]
    submesh = loft_rings(grid, weights, hem_distance=0.0)
    return submesh.cut_hem(np.minimum((azimuth - opening_azimuth) * 0.002, tip_distance))


def _build_tied_hair(
    *, root_y: float, root_z: float, length: float, radius: float, tip_offset: float
) -> Submesh:
    """Return a bun or a ponytail whose tip is `length` below its root and `tip_offset` behind it."""
    t = (1 - np.cos(np.linspace(0, np.pi, 10))) / 2
    profile = radius * np.sqrt(4 * t * (1 - t)) * (1.3 - 0.6 * t)
    rings = Rings(
        heights=root_y - length * t,
        centres=np.stack([np.zeros_like(t), root_z - tip_offset * np.sqrt(t)], 1),
        radii=profile[:, None] * (1 + 0.12 * np.sin(5 * SPOKE_ANGLES)),
    )
    return loft_rings(rings.to_grid()[:, ::2], ONE_HOT_WEIGHTS[HEAD])


@cache
def _paint_strand_panel(texel_size: float, is_curly: bool) -> Panel:
    panel = Panel.from_circumference(HAIR_CIRCUMFERENCE, (-0.48, 0), texel_size, [STRAND_BRIGHTNESS] * 3)
    shape = panel.rgb.shape[1:]
    strands = generate_value_noise(shape, (50, 66) if is_curly else (7, 72), "strands")
    locks = generate_value_noise(shape, (24, 32) if is_curly else (6, 24), "locks")
    panel.scale_brightness(1 + 0.24 * strands + 0.14 * locks)
    return panel
