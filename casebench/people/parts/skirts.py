"""Skirts and coat tails, which are draped around the legs again in every pose."""

from collections.abc import Callable

import numpy as np

from casebench.geometry.mesh import Part
from casebench.geometry.noise import smoothstep
from casebench.people.cloth.body_fit import BodyFit, Hems
from casebench.people.cloth.drape import SPOKE_ANGLES, fit_rings
from casebench.people.cloth.fabrics import paint_fabric_panel, paint_hem
from casebench.people.cloth.submesh import Submesh, loft_rings
from casebench.people.cloth.texture_atlas import Panel, TexturedSubmesh
from casebench.people.outfit import Fabric, Outfit
from casebench.people.skeleton import ANKLE, ONE_HOT_WEIGHTS, PELVIS, TOE
from casebench.people.skinning import SkinBinding, bind_vertices

RING_COUNT = 18


def build_skirt(body_fit: BodyFit, outfit: Outfit, hems: Hems, texel_size: float) -> TexturedSubmesh:
    """Return a skirt, or the lower half of a dress."""
    body = body_fit.body
    is_collider = (
        (body_fit.arm_weight < 0.1)
        & (body.vertices[:, 1] < body_fit.waist_y + 0.06)
        & (body.sum_weights(*ANKLE, *TOE) < 0.5)
    )
    heights = np.linspace(hems.waistband_y, hems.leg_y, RING_COUNT)
    ease_weight = smoothstep(heights, body_fit.hip_y + 0.06, body_fit.hip_y - 0.06)[:, None]
    pleats = 1 + np.sin(8 * SPOKE_ANGLES + 1.5 * np.sin(3 * SPOKE_ANGLES + outfit.cut_seed % 7))
    pleat_weight = smoothstep(heights, body_fit.hip_y + 0.05, body_fit.hip_y - 0.45)[:, None]
    ease = 0.004 + 0.01 * ease_weight + pleat_weight * pleats * (0.003 + 0.06 * outfit.flare)
    if not outfit.tucked:
        ease[0] -= 0.008
    collider = bind_vertices(body.vertices[is_collider], body_fit.weights[is_collider])
    drape = _SkirtDrape(body_fit, collider, heights, flare=outfit.flare, ease=ease)
    panel = drape.paint_panel(outfit.bottom_fabric, texel_size, outfit.cut_seed + 2)
    if outfit.tucked:
        paint_hem(panel, hems.waistband_y - 0.012)
    return drape.build_component(Part.UPPER if outfit.top == "dress" else Part.LOWER, panel)


def build_coat_tail(
    body_fit: BodyFit, outfit: Outfit, hems: Hems, trunk: Submesh, lower: TexturedSubmesh, texel_size: float
) -> TexturedSubmesh:
    """Return the coat below the waist, draped over its `trunk` and the `lower` garment."""
    inner_layers = trunk, lower.submesh
    vertices = np.vstack([submesh.vertices for submesh in inner_layers])
    weights = np.vstack([submesh.weights for submesh in inner_layers])
    if outfit.bottom != "trousers":  # the legs can extend past the lower garment's hem
        is_leg = body_fit.arm_weight < 0.1
        vertices = np.vstack([vertices, body_fit.body.vertices[is_leg]])
        weights = np.vstack([weights, body_fit.weights[is_leg]])
    hem_y = body_fit.compute_leg_y(0.26 + 0.24 * (outfit.cut_seed % 101) / 100)
    is_collider = (vertices[:, 1] < hems.top_y + 0.04) & (vertices[:, 1] > hem_y - 0.15)
    heights = np.linspace(hems.top_y + 0.03, hem_y, RING_COUNT)
    pleat_weight = smoothstep(heights, hems.top_y, hem_y)[:, None]
    ease_weight = smoothstep(heights, hems.top_y, body_fit.hip_y)[:, None]
    ease = 0.002 + 0.007 * ease_weight + pleat_weight * (0.007 + 0.003 * np.sin(7 * SPOKE_ANGLES))
    ease[0] -= 0.012
    collider = bind_vertices(vertices[is_collider], weights[is_collider])
    drape = _SkirtDrape(
        body_fit,
        collider,
        heights,
        flare=outfit.flare / 3,
        ease=ease,
        deform_inner_skirt=lower.deform_vertices,
    )

    panel = drape.paint_panel(outfit.top_fabric, texel_size, outfit.cut_seed + 3)
    pocket_y = body_fit.hip_y + 0.01
    back_x = panel.circumference / 2
    front_opening = [(0.014, hem_y), (0.014, heights[0])]
    back_vent = [(back_x, hem_y), (back_x, body_fit.hip_y - 0.06)]
    pockets = [[(sign * 0.09, pocket_y), (sign * 0.21, pocket_y)] for sign in (1, -1)]
    panel.draw_stitches([front_opening, back_vent], darkness=0.45)
    panel.draw_stitches(pockets, darkness=0.5)
    return drape.build_component(Part.UPPER, panel)


class _SkirtDrape:
    """Rings below the waist, in the pelvis's frame, that enclose the posed vertices of `collider`."""

    def __init__(
        self,
        body_fit: BodyFit,
        collider: SkinBinding,
        heights: np.ndarray,
        *,
        flare: float,
        ease: np.ndarray,
        deform_inner_skirt: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._deform_inner_skirt = deform_inner_skirt
        self._collider = collider
        self._heights = heights
        self._ease = ease.astype(np.float32)
        self._taper = 0.1 - (0.1 + flare) * smoothstep(heights, body_fit.hip_y + 0.04, body_fit.hip_y - 0.06)
        self._hip_ring_index = int(np.argmax(heights < body_fit.hip_y + 0.03))
        self._slab_half_height = max(0.6 * float(heights[0] - heights[1]), 0.02)
        self._rest_grid = self._fit_grid(collider.rest_vertices)

    def _fit_grid(self, points: np.ndarray) -> np.ndarray:
        rings = fit_rings(
            points,
            self._heights,
            taper=self._taper,
            slab_half_height=self._slab_half_height,
            first_taut_ring=self._hip_ring_index,
        )
        return rings.to_grid(self._ease)

    def _deform_vertices(self, matrices: np.ndarray) -> np.ndarray:
        points = (self._collider.apply_skinning(matrices) - matrices[PELVIS, :, 3]) @ matrices[PELVIS, :, :3]
        if self._deform_inner_skirt:
            points = np.vstack([points, self._deform_inner_skirt(matrices)])
        return self._fit_grid(points).reshape(-1, 3)

    def paint_panel(self, fabric: Fabric, texel_size: float, seed: int) -> Panel:
        hip_ring = self._rest_grid[self._hip_ring_index]
        circumference = 1.06 * float(np.linalg.norm(hip_ring - np.roll(hip_ring, 1, 0), axis=1).sum())
        panel = paint_fabric_panel(
            fabric, circumference, (self._heights[-1], self._heights[0]), texel_size, seed
        )
        paint_hem(panel, self._heights[-1])
        return panel

    def build_component(self, part: Part, panel: Panel) -> TexturedSubmesh:
        submesh = loft_rings(self._rest_grid, ONE_HOT_WEIGHTS[PELVIS], hem_distance=0.0)
        return TexturedSubmesh(
            submesh,
            part,
            panel,
            u=np.tile(SPOKE_ANGLES, RING_COUNT),
            v=submesh.vertices[:, 1],
            deform_vertices=self._deform_vertices,
        )
