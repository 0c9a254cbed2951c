"""Backpacks, shoulder bags and handbags. Straps are clipped from the top's mesh and deform with it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from casebench.core.colours import from_hex
from casebench.geometry.mesh import Part, compute_vertex_normals
from casebench.people.cloth.body_fit import BodyFit
from casebench.people.cloth.drape import SPOKE_COSINES, SPOKE_SINES, Rings
from casebench.people.cloth.submesh import Submesh, loft_rings
from casebench.people.cloth.texture_atlas import Panel, TexturedSubmesh
from casebench.people.outfit import Bag
from casebench.people.skeleton import (
    CHEST,
    ELBOW,
    NECK,
    ONE_HOT_WEIGHTS,
    PELVIS,
    SHOULDER,
    SPINE,
    WRIST,
    make_rotation,
)

# A pouch's profile: each ring's distance from the top, and its radius, as fractions of the full size.
POUCH_RING_DROPS = np.array([0, 0.015, 0.07, 0.2, 0.5, 0.85, 0.95, 0.99, 1])
POUCH_RING_SCALES = np.array([0, 0.55, 0.85, 0.97, 1, 1, 0.94, 0.75, 0])
STRAP_OFFSET = 0.011  # metres above the cloth, which clears a lapel


def build_bag(
    body_fit: BodyFit, bag: Bag, trunk_meshes: list[Submesh], hip_meshes: list[Submesh], texel_size: float
) -> list[TexturedSubmesh]:
    """Return the components of `bag`, fitted over the garments in `trunk_meshes` and `hip_meshes`."""
    match bag.bag:
        case "backpack":
            return _build_backpack(body_fit, bag, trunk_meshes, texel_size)
        case "shoulder bag":
            return _build_shoulder_bag(body_fit, bag, trunk_meshes, hip_meshes, texel_size)
        case "handbag":
            return _build_handbag(body_fit, bag, texel_size)
    return []


def _build_backpack(
    body_fit: BodyFit, bag: Bag, trunk_meshes: list[Submesh], texel_size: float
) -> list[TexturedSubmesh]:
    width, height, depth = np.array([0.3, 0.42, 0.14]) * bag.bag_size
    top_y = body_fit.body.joints[NECK, 1] - 0.07
    x, y, z = trunk_meshes[0].vertices.T
    # The backpack touches the shoulder blades and the lower back.
    upper_contact_z, lower_contact_z = (
        z[(np.abs(x) < 0.12) & (np.abs(y - contact_y) < 0.08)].min()
        for contact_y in (top_y - 0.1, max(top_y - height + 0.05, y.min()))
    )
    slope = (lower_contact_z - upper_contact_z) / (height - 0.15)
    weights = 0.6 * ONE_HOT_WEIGHTS[CHEST] + 0.4 * ONE_HOT_WEIGHTS[SPINE[1]]

    def attach_to_back(local_grid: np.ndarray, colour: str) -> TexturedSubmesh:
        grid = local_grid @ make_rotation("y", 180).T + [0, top_y, upper_contact_z - 0.42 * depth]
        grid[..., 2] -= slope * (local_grid[..., 1] + 0.1)
        return _texture_pouch(loft_rings(grid, weights), local_grid, colour, texel_size)

    main_grid = _make_pouch_grid(width, height, depth, top_scale=0.72)
    pocket_grid = _make_pouch_grid(0.72 * width, 0.48 * height, 0.6 * depth, top_scale=0.92)
    pocket_grid = pocket_grid + np.array([0, -0.46 * height, 0.42 * depth])
    strap_x = _compute_strap_x(body_fit)

    def compute_strap_distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        below_chest = np.maximum(body_fit.chest_y - y, 0)  # where the strap curves under the arm
        return (np.abs(x) - strap_x - 4 * below_chest**2) / np.hypot(1, 8 * below_chest)

    return [
        attach_to_back(main_grid, bag.bag_colour),
        attach_to_back(pocket_grid, bag.bag_accent),
        *_build_straps(trunk_meshes, compute_strap_distance, 0.042, bag.bag_colour, texel_size),
    ]


def _build_shoulder_bag(
    body_fit: BodyFit, bag: Bag, trunk_meshes: list[Submesh], hip_meshes: list[Submesh], texel_size: float
) -> list[TexturedSubmesh]:
    width, height, depth = np.array([0.25, 0.2, 0.075]) * bag.bag_size
    top_y = body_fit.waist_y - 0.005
    rotation = make_rotation("y", bag.bag_angle)
    vertices = np.vstack([submesh.vertices for submesh in (*trunk_meshes, *hip_meshes)])
    hip_points = vertices[(vertices[:, 1] < top_y) & (vertices[:, 1] > top_y - height)] @ rotation
    centre_x = (hip_points[:, 0].min() + hip_points[:, 0].max()) / 2
    contact_z = hip_points[:, 2].max()
    local_grid = _make_pouch_grid(width, height, depth, top_scale=0.95)
    grid = local_grid + np.array([centre_x, top_y, contact_z + 0.4 * depth])
    grid[..., 2] -= 1.3 * local_grid[..., 0] ** 2  # curve the bag around the hip
    submesh = loft_rings(grid @ rotation.T, ONE_HOT_WEIGHTS[PELVIS])
    pouch = _texture_pouch(submesh, local_grid, bag.bag_colour, texel_size)
    flap_mask = pouch.panel.to_mask(pouch.panel.y + 0.6 * height)
    pouch.panel.blend_colour(from_hex(bag.bag_accent) * 0.85, flap_mask)

    sign = np.sign(bag.bag_angle)
    strap_start = np.array([-sign * _compute_strap_x(body_fit), body_fit.body.joints[NECK, 1] - 0.02])
    dx, dy = np.array([(rotation @ [centre_x, 0, contact_z])[0], top_y]) - strap_start
    strap_length = np.hypot(dx, dy)

    def compute_strap_distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return ((x - strap_start[0]) * dy - (y - strap_start[1]) * dx) / strap_length

    return [pouch, *_build_straps(trunk_meshes, compute_strap_distance, 0.03, bag.bag_colour, texel_size)]


def _build_handbag(body_fit: BodyFit, bag: Bag, texel_size: float) -> list[TexturedSubmesh]:
    width, height, depth = np.array([0.3, 0.26, 0.09]) * bag.bag_size
    side = int(bag.bag_angle < 0)
    handle_height = 0.1
    elbow, wrist = body_fit.body.joints[[ELBOW[side], WRIST[side]]]
    grip = wrist + 0.4 * (wrist - elbow)
    rotation = make_rotation("y", np.copysign(90, bag.bag_angle))
    pouch_grid = _make_pouch_grid(width, height, depth, top_scale=1.08)
    pouch_grid = pouch_grid + np.array([0, -handle_height, 0.3 * depth])
    # The handle is a thin tube along a parabola in t, with its apex at the grip.
    t = np.linspace(-1, 1, 9)[:, None]
    handle_grid = np.zeros((9, 4, 3))
    handle_grid[..., 0] = 0.28 * width * t + 0.009 * SPOKE_COSINES[::8] * t
    handle_grid[..., 1] = -(handle_height + 0.03) * t**2 + 0.009 * SPOKE_COSINES[::8] * (1 - np.abs(t))
    handle_grid[..., 2] = 0.3 * depth * t**2 + 0.009 * SPOKE_SINES[::8]

    def attach_to_hand(local_grid: np.ndarray, colour: str) -> TexturedSubmesh:
        offsets = local_grid @ rotation.T

        def cancel_wrist_rotation(matrices: np.ndarray) -> np.ndarray:
            """Return rest vertices that hang vertically from the grip after skinning by `matrices`."""
            return grip + offsets.reshape(-1, 3) @ matrices[WRIST[side], :, :3]

        submesh = loft_rings(grip + offsets, ONE_HOT_WEIGHTS[WRIST[side]])
        component = _texture_pouch(submesh, local_grid, colour, texel_size)
        return replace(component, deform_vertices=cancel_wrist_rotation)

    return [attach_to_hand(pouch_grid, bag.bag_colour), attach_to_hand(handle_grid, bag.bag_accent)]


def _make_pouch_grid(width: float, height: float, depth: float, top_scale: float) -> np.ndarray:
    """Return the (ring, spoke, 3) points of a rounded box that faces +z, with its top at the origin."""
    superellipse = (np.abs(SPOKE_SINES) ** 3.5 + np.abs(SPOKE_COSINES) ** 3.5) ** (-1 / 3.5)
    scales = POUCH_RING_SCALES * (1 + (top_scale - 1) * (1 - POUCH_RING_DROPS) ** 2)
    rings = Rings(
        heights=-POUCH_RING_DROPS,
        centres=np.zeros((len(POUCH_RING_DROPS), 2)),
        radii=scales[:, None] * superellipse / 2,
    )
    return rings.to_grid() * [width, height, depth]


def _texture_pouch(
    submesh: Submesh, local_grid: np.ndarray, colour: str, texel_size: float
) -> TexturedSubmesh:
    """Return `submesh` textured by a frontal projection of `local_grid`, with a zip near the top."""
    x, y, _ = local_grid.reshape(-1, 3).T
    panel = Panel((x.min(), x.max()), (y.min(), y.max()), texel_size, from_hex(colour))
    zip_y = y.max() - 0.18 * np.ptp(y)
    zip_mask = panel.to_mask(0.004 - np.abs(panel.y - zip_y + 1.5 * panel.x**2))
    panel.blend_colour([0.5, 0.5, 0.52], 0.4 * zip_mask)
    return TexturedSubmesh(submesh, Part.BAG, panel, u=x, v=y)


def _compute_strap_x(body_fit: BodyFit) -> float:
    """Return the distance from the midline at which a strap crosses the shoulder."""
    return 0.62 * float(body_fit.body.joints[SHOULDER[0], 0])


def _build_straps(
    trunk_meshes: list[Submesh],
    compute_distance: Callable[[np.ndarray, np.ndarray], np.ndarray],
    width: float,
    colour: str,
    texel_size: float,
) -> list[TexturedSubmesh]:
    """Return bands offset from the front and back of `trunk_meshes`.

    `compute_distance(x, y)` returns the signed distance from the strap's centre line.
    """
    panel = Panel((0, 0), (0, 0), texel_size, 0.85 * from_hex(colour))
    straps = []
    for submesh in trunk_meshes:
        strap = submesh.offset_vertices(
            STRAP_OFFSET * compute_vertex_normals(submesh.vertices, submesh.faces)
        )
        for sign in (1, -1):  # each edge is clipped separately, as a strap can be narrower than a triangle
            strap = strap.clip_faces(width / 2 - sign * compute_distance(*strap.vertices.T[:2]))
        straps.append(TexturedSubmesh(strap, Part.BAG, panel, u=0.0, v=0.0))
    return straps
