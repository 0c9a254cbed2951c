"""Trousers and shorts."""

from functools import lru_cache

import numpy as np

from casebench.geometry.mesh import Part
from casebench.geometry.noise import smoothstep
from casebench.people.body import sum_joint_weights
from casebench.people.cloth.body_fit import BodyFit, Hems
from casebench.people.cloth.drape import drape_shell, drape_shell_along_axis
from casebench.people.cloth.fabrics import paint_fabric_panel, paint_hem
from casebench.people.cloth.texture_atlas import Panel, TexturedSubmesh
from casebench.people.outfit import Outfit
from casebench.people.skeleton import ANKLE, HIP, KNEE, SIDES

LEG_CIRCUMFERENCE = 0.56  # metres
BELT_COLOUR = (0.12, 0.09, 0.08)
BUCKLE_COLOUR = (0.7, 0.68, 0.6)


def build_trousers(body_fit: BodyFit, outfit: Outfit, hems: Hems, texel_size: float) -> TexturedSubmesh:
    """Return trousers or shorts. Both legs share one mirrored panel, with its seam at the inseam."""
    fold_weight = smoothstep(body_fit.shell[:, 1], body_fit.hip_y, body_fit.crotch_y - 0.05)
    fold_amplitude = (0.0015 + 0.0025 * outfit.fit) * fold_weight
    shell = body_fit.make_creased_submesh(
        _drape_legs(body_fit, outfit, hems), fold_amplitude, outfit.cut_seed
    )
    submesh = shell.cut_hem(hems.compute_bottom_distance(shell))

    x, y, z = submesh.vertices.T
    axis_x, axis_y, axis_z = body_fit.body.joints[[ANKLE[0], KNEE[0], HIP[0]]].T
    left_weight = sum_joint_weights(submesh.weights, HIP[0], KNEE[0], ANKLE[0])
    right_weight = sum_joint_weights(submesh.weights, HIP[1], KNEE[1], ANKLE[1])
    mirrored_x = np.where(y < body_fit.crotch_y, x * np.sign(left_weight - right_weight), np.abs(x))
    angles = np.arctan2(mirrored_x - np.interp(y, axis_y, axis_x), z - np.interp(y, axis_y, axis_z))
    panel = _paint_leg_panel(body_fit, outfit, hems, texel_size)
    return TexturedSubmesh(submesh, Part.LOWER, panel, u=angles, v=y)


@lru_cache(1)
def _drape_hips(body_fit: BodyFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset shell before and after draping the hips. Neither depends on the outfit."""
    y = body_fit.shell[:, 1]
    crotch_y = body_fit.crotch_y
    offset_shell = body_fit.shell + body_fit.normals * 0.005
    is_hip = (body_fit.arm_weight < 0.1) & (y > crotch_y - 0.03) & (y < body_fit.waist_y + 0.05)
    strength = is_hip * smoothstep(y, crotch_y - 0.01, crotch_y + 0.09)
    hip_points = offset_shell[is_hip]
    shell = offset_shell
    for sigma in (0.024, 0.012):
        shell = drape_shell(shell, hip_points, strength, taper=0.5, ease=0.0)
        shell = body_fit.smoother.smooth_values(shell, sigma, strength)
    return offset_shell, shell


def _drape_legs(body_fit: BodyFit, outfit: Outfit, hems: Hems) -> np.ndarray:
    """Return the shell's vertices, draped around the hips and along each leg."""
    joints = body_fit.body.joints
    y = body_fit.shell[:, 1]
    crotch_y = body_fit.crotch_y
    offset_shell, shell = _drape_hips(body_fit)
    for side, sign in SIDES:
        is_leg = (sign * body_fit.signed_leg_weight > 0.1) & (y < crotch_y + 0.02)
        points = offset_shell[is_leg & (y > body_fit.ankle_y + 0.02)]
        thigh_radius = np.ptp(points[points[:, 1] > crotch_y - 0.05, 2]) / 2
        shell = drape_shell_along_axis(
            shell,
            points,
            strength=is_leg * smoothstep(y, crotch_y + 0.01, crotch_y - 0.1),
            axis=joints[ANKLE[side]] - joints[HIP[side]],
            taper=(thigh_radius - 0.03 - 0.04 * outfit.fit) / crotch_y,
            ease=0.001 + 0.006 * outfit.fit,
        )
    if not outfit.tucked:
        shell -= body_fit.normals * (0.008 * smoothstep(y, hems.top_y - 0.01, hems.waistband_y))[:, None]
    return shell


def _paint_leg_panel(body_fit: BodyFit, outfit: Outfit, hems: Hems, texel_size: float) -> Panel:
    y_range = hems.leg_y, hems.waistband_y
    panel = paint_fabric_panel(
        outfit.bottom_fabric, LEG_CIRCUMFERENCE, y_range, texel_size, outfit.cut_seed + 2
    )
    side_x = LEG_CIRCUMFERENCE / 4
    back_x = LEG_CIRCUMFERENCE / 2
    hip_y = body_fit.hip_y
    side_seam = [(side_x, hems.leg_y), (side_x, hems.waistband_y)]
    front_pocket = [(0.04, hip_y + 0.09), (0.07, hip_y + 0.03), (side_x, hip_y + 0.01)]
    pocket_outline = np.array([(-4, 4), (4, 4), (4, -4), (0, -6), (-4, -4), (-4, 4)]) / 100
    back_pocket = np.add(pocket_outline, (back_x + 0.01, hip_y))
    panel.draw_stitches([side_seam, front_pocket, back_pocket], darkness=0.24)
    paint_hem(panel, hems.leg_y)
    if outfit.tucked:
        belt_mask = panel.to_mask(panel.y - hems.waistband_y + 0.034)
        panel.blend_colour(BELT_COLOUR, belt_mask)
        panel.blend_colour(BUCKLE_COLOUR, belt_mask * panel.to_mask(-0.047 - panel.x))
    return panel
