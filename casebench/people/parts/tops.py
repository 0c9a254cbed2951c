"""Tees, shirts, jackets and the upper halves of coats and dresses, with their collars and hoods."""

import numpy as np

from casebench.core.colours import from_hex
from casebench.geometry.mesh import Part, compute_vertex_normals
from casebench.geometry.noise import generate_value_noise, smoothstep
from casebench.people.body import sum_joint_weights
from casebench.people.cloth.body_fit import BodyFit, Hems
from casebench.people.cloth.drape import (
    SPOKE_COSINES,
    UNSIGNED_SPOKE_ANGLES,
    drape_shell,
    drape_shell_along_axis,
    fit_rings,
)
from casebench.people.cloth.fabrics import paint_fabric_panel, paint_hem
from casebench.people.cloth.submesh import Submesh, loft_rings
from casebench.people.cloth.texture_atlas import Panel, TexturedSubmesh
from casebench.people.outfit import Outfit
from casebench.people.skeleton import ARM_JOINTS, CHEST, ELBOW, NECK, ONE_HOT_WEIGHTS, SHOULDER, SIDES, WRIST

OUTERWEAR_OFFSET = 0.011  # metres between a jacket or coat and its undershirt
SLEEVE_CIRCUMFERENCE = 0.34  # metres


def build_collar(body_fit: BodyFit, outfit: Outfit) -> tuple[Submesh, np.ndarray]:
    """Return a folded band around the neck, open at the throat."""
    radial_offsets = np.array([[0.002], [0.009], [0.019], [0.036]])
    y_offsets = np.array([[0.025], [0.042], [0.032], [0.002]])
    if outfit.is_outerwear:
        radial_offsets += 0.009
        y_offsets += 0.006
    opening_angle = 0.75 if outfit.is_outerwear else 0.3
    return _loft_neck_band(body_fit, radial_offsets, y_offsets, opening_angle)


def build_hood(body_fit: BodyFit, outfit: Outfit) -> tuple[Submesh, np.ndarray]:
    """Return a lowered hood: a band around the neck that widens between the shoulder blades."""
    back_weight = smoothstep(-SPOKE_COSINES, -0.3, 1)
    radial_offsets = np.array([[0.002], [0.012], [0.028], [0.042], [0.05], [0.04]])
    y_offsets = np.array([[0.015], [0.045], [0.045], [0.022], [0], [-0.02]])
    if outfit.is_outerwear:
        radial_offsets += 0.008
    radial_offsets = radial_offsets + back_weight * [[0], [0.015], [0.04], [0.055], [0.055], [0.025]]
    y_offsets = y_offsets + back_weight * [[0], [0], [-0.005], [-0.03], [-0.09], [-0.13]]
    opening_angle = 0.6 if outfit.is_outerwear else 0.12
    return _loft_neck_band(body_fit, radial_offsets, y_offsets, opening_angle)


def _loft_neck_band(
    body_fit: BodyFit, radial_offsets: np.ndarray, y_offsets: np.ndarray, opening_angle: float
) -> tuple[Submesh, np.ndarray]:
    """Loft one ring per row of the offsets, leaving a gap within `opening_angle` radians of the front."""
    body = body_fit.body
    _, neck_y, neck_z = body.joints[NECK]
    ring_count = len(radial_offsets)
    heights = neck_y + 0.02 - 1e-3 * np.arange(ring_count)
    neck_vertices = body.vertices[body.weights[:, NECK] > 0.3]
    grid = fit_rings(neck_vertices, heights, taper=0.0, slab_half_height=0.018).to_grid(radial_offsets)
    grid[..., 1] = neck_y + y_offsets - 0.052 * smoothstep(SPOKE_COSINES, -0.6, 1.1)
    weights = 0.75 * ONE_HOT_WEIGHTS[CHEST] + 0.25 * ONE_HOT_WEIGHTS[NECK]
    band = loft_rings(grid, weights, hem_distance=0.01)
    band = band.cut_hem(np.tile(UNSIGNED_SPOKE_ANGLES - opening_angle, ring_count))
    # The angles are mirrored, and avoid the buttons and prints on the front of the panel.
    return band, 1 + 0.5 * np.abs(np.arctan2(band.vertices[:, 0], band.vertices[:, 2] - neck_z))


def build_top(body_fit: BodyFit, outfit: Outfit, hems: Hems, texel_size: float) -> list[TexturedSubmesh]:
    """Return the top's components. The trunk is first; for outerwear, the undershirt is second."""
    shell_vertices = _drape_top_shell(body_fit, outfit, hems)
    shell = body_fit.make_creased_submesh(shell_vertices, 0.001 + 0.0025 * outfit.fit, outfit.cut_seed)
    garment = shell.cut_hem(hems.compute_top_distance(shell))
    armhole_distance = sum_joint_weights(garment.weights, *ARM_JOINTS) - 0.45
    trunk = garment.clip_faces(-armhole_distance)

    x, _, z = trunk.vertices[trunk.vertices[:, 1] < body_fit.chest_y].T
    half_width = float(x.max())
    half_depth = float(np.ptp(z)) / 2
    centre_z = float(z.max() + z.min()) / 2
    panel = _paint_trunk_panel(body_fit, outfit, hems, np.pi * (half_width + half_depth), texel_size)

    def apply_trunk_texture(submesh: Submesh, brightness: float = 1.0) -> TexturedSubmesh:
        x, y, z = submesh.vertices.T
        x, z = x / half_width, (z - centre_z) / half_depth
        # The cloth is nearly horizontal over the shoulders, so v also increases towards the neck there.
        shoulder_weight = smoothstep(y, body_fit.chest_y, body_fit.chest_y + 0.16)
        v = y + 0.1 * shoulder_weight * (1 - np.sqrt(x * x + z * z)).clip(0)
        tint = brightness * (0.88 + 0.12 * smoothstep(submesh.hem_distance, 0, 0.012))[:, None]
        return TexturedSubmesh(submesh, Part.UPPER, panel, u=np.arctan2(x, z), v=v, tint=tint)

    if outfit.is_outerwear:
        opening_distance = _compute_opening_distance(trunk, body_fit, outfit, centre_z)
        open_trunk = trunk.cut_hem(opening_distance)
        undershirt = trunk.offset_vertices(
            -OUTERWEAR_OFFSET * compute_vertex_normals(trunk.vertices, trunk.faces)
        )
        undershirt = undershirt.clip_faces(0.05 - opening_distance)
        undershirt_panel = Panel((0, 0), (0, 0), texel_size, from_hex(outfit.shirt_colour))
        components = [
            apply_trunk_texture(open_trunk),
            TexturedSubmesh(undershirt, Part.UPPER, undershirt_panel, u=0.0, v=0.0),
        ]
        if outfit.neck == "collar":
            lapels = _build_lapels(open_trunk, body_fit, outfit, centre_z)
            components.append(apply_trunk_texture(lapels, brightness=0.9))
    else:
        components = [apply_trunk_texture(trunk)]
    if outfit.neck in ("collar", "hood"):
        build_neck_band = build_collar if outfit.neck == "collar" else build_hood
        band, angles = build_neck_band(body_fit, outfit)
        components.append(TexturedSubmesh(band, Part.UPPER, panel, u=angles, v=band.vertices[:, 1] - 0.06))
    sleeves = garment.clip_faces(armhole_distance)
    return [*components, _texture_sleeves(sleeves, body_fit, outfit, hems, texel_size)]


def _drape_top_shell(body_fit: BodyFit, outfit: Outfit, hems: Hems) -> np.ndarray:
    """Return the shell's vertices, draped from the chest and shoulder blades and along each arm."""
    body = body_fit.body
    y = body_fit.shell[:, 1]
    crotch_y = body_fit.crotch_y
    shoulder_y = body.joints[SHOULDER[0], 1]
    normal_offset = 0.005 + (OUTERWEAR_OFFSET if outfit.is_outerwear else 0)
    offset_shell = body_fit.shell + body_fit.normals * normal_offset
    is_trunk = (body_fit.arm_weight < 0.25) & (y > crotch_y) & (y < body.joints[NECK, 1])
    strength = smoothstep(body_fit.arm_weight, 0.4, 0.02) * smoothstep(y, crotch_y - 0.02, crotch_y + 0.03)
    strength *= smoothstep(y, shoulder_y, shoulder_y - 0.09)
    taper = 0.4 if outfit.tucked or outfit.top == "dress" else 0.22 - 0.2 * outfit.fit
    trunk_points = offset_shell[is_trunk]
    shell = offset_shell
    for sigma in (0.024, 0.012):
        shell = drape_shell(shell, trunk_points, strength, taper=taper, ease=0.002 + 0.006 * outfit.fit)
        shell = body_fit.smoother.smooth_values(shell, sigma, strength)

    # A tucked hem lies inside the waistband; any other lies outside the lower garment.
    hem_strength = smoothstep(y, hems.top_y + 0.09, hems.top_y + 0.02) * strength
    if outfit.tucked:
        shell = drape_shell(shell, body_fit.shell[is_trunk], hem_strength, taper=1.0, ease=-0.003)
    else:
        shell = drape_shell(shell, shell[is_trunk], hem_strength, taper=0.3, ease=0.007)

    sleeve_strength = smoothstep(body_fit.project_onto_arm(offset_shell), 0.03, 0.14)
    for side, _ in SIDES:
        arm_weight = body.sum_weights(SHOULDER[side], ELBOW[side], WRIST[side])
        shell = drape_shell_along_axis(
            shell,
            points=offset_shell[(arm_weight > 0.8) & (body.weights[:, WRIST[side]] < 0.6)],
            strength=smoothstep(arm_weight, 0.6, 0.98) * sleeve_strength,
            axis=body.joints[WRIST[side]] - body.joints[SHOULDER[side]],
            taper=0.11 - 0.05 * outfit.fit,
            ease=0.001 + 0.005 * outfit.fit,
        )
    return shell


def _compute_opening_distance(
    trunk: Submesh, body_fit: BodyFit, outfit: Outfit, centre_z: float
) -> np.ndarray:
    """Return the signed distance from the front opening: full length on a jacket, and a V on a coat."""
    x, y, z = trunk.vertices.T
    above_chest = y - body_fit.chest_y
    if outfit.top == "coat":
        half_width = np.minimum(0.33 * (above_chest + 0.05), 0.055)
    else:
        half_width = 0.022 + 0.02 * outfit.fit + 0.022 * smoothstep(above_chest, -0.1, 0.15)
    back_depth = np.maximum(np.minimum(centre_z, body_fit.body.joints[NECK, 2]) + 0.02 - z, 0)
    return np.abs(x) - half_width + 3 * back_depth


def _build_lapels(trunk: Submesh, body_fit: BodyFit, outfit: Outfit, centre_z: float) -> Submesh:
    width = np.minimum(0.3 * (trunk.vertices[:, 1] - body_fit.chest_y + 0.1), 0.055)
    lapels = trunk.offset_vertices(0.007 * compute_vertex_normals(trunk.vertices, trunk.faces))
    return lapels.cut_hem(width - _compute_opening_distance(trunk, body_fit, outfit, centre_z))


def _paint_trunk_panel(
    body_fit: BodyFit, outfit: Outfit, hems: Hems, circumference: float, texel_size: float
) -> Panel:
    fabric = outfit.top_fabric
    neck_y = float(body_fit.body.joints[NECK, 1])
    waist_y = body_fit.waist_y
    panel = paint_fabric_panel(
        fabric, circumference, (hems.top_y, neck_y + 0.09), texel_size, outfit.cut_seed
    )
    x, y = panel.x, panel.y
    if fabric.pattern == "yoke":
        panel.blend_colour(fabric.accent, panel.to_mask(y - body_fit.chest_y))
    elif fabric.pattern == "print":
        _, height, width = panel.rgb.shape
        cell_counts = round(height * texel_size * 42), round(width * texel_size * 42)
        print_noise = generate_value_noise((height, width), cell_counts, outfit.cut_seed)
        box_mask = panel.to_mask(0.085 - np.abs(x)) * panel.to_mask(
            0.07 - np.abs(y - body_fit.chest_y + 0.02)
        )
        panel.blend_colour(fabric.accent, box_mask * smoothstep(print_noise, -0.35, 0.15))

    if outfit.top == "jacket":
        pockets = [[(sign * 0.1, waist_y + 0.05), (sign * 0.15, waist_y - 0.03)] for sign in (1, -1)]
        panel.draw_stitches(pockets, darkness=0.5)
    elif outfit.top == "dress":
        belt_mask = panel.to_mask(0.017 - np.abs(y - waist_y + 0.018))
        panel.blend_colour(fabric.colour * 0.55, belt_mask)
    elif outfit.neck == "hood" and outfit.top != "coat":
        pocket = [(-0.12, -0.05), (-0.08, 0.07), (0.08, 0.07), (0.12, -0.05), (-0.12, -0.05)]
        panel.draw_stitches([np.add(pocket, (0, waist_y))], darkness=0.3)
    if outfit.top == "coat" or (outfit.neck == "collar" and not outfit.is_outerwear):
        button_radius = 0.01 if outfit.top == "coat" else 0.005
        panel.draw_stitches([[(0.014, hems.top_y), (0.014, neck_y)]], darkness=0.3)
        panel.blend_colour(
            fabric.accent, panel.to_mask(button_radius - np.sqrt(x * x + (y % 0.09 - 0.045) ** 2))
        )
    if outfit.top not in ("dress", "coat"):
        paint_hem(panel, hems.top_y)
    return panel


def _texture_sleeves(
    sleeves: Submesh, body_fit: BodyFit, outfit: Outfit, hems: Hems, texel_size: float
) -> TexturedSubmesh:
    shoulder, wrist = body_fit.body.joints[[SHOULDER[0], WRIST[0]]]
    fabric = outfit.top_fabric
    if fabric.pattern == "sleeves":
        fabric = fabric._replace(colour=fabric.accent)
    if fabric.image is not None:  # the lowest quarter, so that a print on the chest is not repeated
        fabric = fabric._replace(image=fabric.image[3 * len(fabric.image) // 4 :])
    y_range = -hems.sleeve_length, 0.08
    panel = paint_fabric_panel(fabric, SLEEVE_CIRCUMFERENCE, y_range, texel_size, outfit.cut_seed + 1)
    if fabric.pattern == "yoke":
        panel.blend_colour(fabric.accent, panel.to_mask(panel.y + shoulder[1] - body_fit.chest_y))
    paint_hem(panel, -hems.sleeve_length)

    x, y, z = sleeves.vertices.T
    dx, dy, dz = (wrist - shoulder) / body_fit.arm_length
    arm_position = body_fit.project_onto_arm(sleeves.vertices)
    lateral_offset = (y - shoulder[1]) * dx - (np.abs(x) - shoulder[0]) * dy
    angles = np.arctan2(lateral_offset, z - shoulder[2] - arm_position * dz)
    return TexturedSubmesh(sleeves, Part.UPPER, panel, u=angles, v=-arm_position)
