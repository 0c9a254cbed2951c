"""Shoe meshes and textures."""

import numpy as np

from casebench.core.colours import from_hex
from casebench.geometry.mesh import Part
from casebench.geometry.noise import smoothstep
from casebench.people.body import Body
from casebench.people.cloth.drape import fit_rings
from casebench.people.cloth.submesh import Submesh, loft_rings
from casebench.people.cloth.texture_atlas import Panel, TexturedSubmesh
from casebench.people.outfit import Outfit
from casebench.people.skeleton import ANKLE, KNEE, ONE_HOT_WEIGHTS, TOE, make_rotation

RING_COUNT = 14
HEIGHT_ABOVE_ANKLE = 0.022  # metres
SOLE_THICKNESS = 0.018  # metres


def build_shoe_mesh(body: Body, side: int) -> Submesh:
    """Return a loft through the convex cross-sections of the foot on `side`, from toe to heel."""
    is_below_top = body.vertices[:, 1] < body.joints[ANKLE[side], 1] + HEIGHT_ABOVE_ANKLE
    is_lower_leg = body.sum_weights(KNEE[side], ANKLE[side], TOE[side]) > 0.5
    toes_up_rotation = make_rotation("x", -90).astype(np.float32)
    points = body.vertices[is_below_top & is_lower_leg] @ toes_up_rotation.T
    heights = np.linspace(points[:, 1].max() + 0.012, points[:, 1].min() - 0.006, RING_COUNT)
    rings = fit_rings(points, heights, taper=0.25, slab_half_height=0.02)
    rings.radii[:] = (rings.radii + 0.005) * np.r_[0, 0.85, np.ones(RING_COUNT - 4), 0.9, 0][:, None]
    rings.heights[[0, -1]] += [-0.012, 0.012]
    grid = rings.to_grid()[:, ::2] @ toes_up_rotation
    grid[..., 1] = np.maximum(grid[..., 1], 0)
    toe_weight = smoothstep(grid[..., 2].reshape(-1, 1) - body.joints[TOE[side], 2], -0.025, 0.02)
    weights = (1 - toe_weight) * ONE_HOT_WEIGHTS[ANKLE[side]] + toe_weight * ONE_HOT_WEIGHTS[TOE[side]]
    return loft_rings(grid, weights)


def texture_shoes(shoe_meshes: list[Submesh], outfit: Outfit, texel_size: float) -> list[TexturedSubmesh]:
    """Return `shoe_meshes` textured by a side projection of the upper, the sole and the laces."""
    _, _, heel_z = shoe_meshes[0].vertices.min(0)
    _, top_y, toe_z = shoe_meshes[0].vertices.max(0)
    panel = Panel((heel_z, toe_z), (0, top_y), texel_size, from_hex(outfit.shoe_colour))
    sole_colour = from_hex(outfit.sole_colour)
    length_fraction = (panel.x - heel_z) / (toe_z - heel_z)
    instep_mask = (
        smoothstep(length_fraction, 0.4, 0.45)
        * smoothstep(length_fraction, 0.72, 0.67)
        * panel.to_mask(panel.y - top_y * (1.25 - length_fraction))
    )
    lace_mask = panel.to_mask(0.005 - np.abs(panel.x % 0.022 - 0.011))
    panel.blend_colour(sole_colour, 0.55 * instep_mask * lace_mask)
    panel.blend_colour(sole_colour, panel.to_mask(SOLE_THICKNESS - panel.y))
    return [
        TexturedSubmesh(submesh, Part.SHOES, panel, u=submesh.vertices[:, 2], v=submesh.vertices[:, 1])
        for submesh in shoe_meshes
    ]
