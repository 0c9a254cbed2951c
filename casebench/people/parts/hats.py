"""Caps, beanies and sun hats: a crown fitted around the hair, with a visor, a cuff or a brim."""

import numpy as np

from casebench.core.colours import from_hex
from casebench.geometry.mesh import Part
from casebench.geometry.noise import smoothstep
from casebench.people.cloth.drape import SPOKE_COSINES, SPOKE_COUNT, UNSIGNED_SPOKE_ANGLES, Rings, fit_rings
from casebench.people.cloth.submesh import loft_rings
from casebench.people.cloth.texture_atlas import Panel, TexturedSubmesh
from casebench.people.outfit import Hat
from casebench.people.parts.head import HeadFrame
from casebench.people.skeleton import HEAD, ONE_HOT_WEIGHTS, make_rotation

RING_COUNT = 10
# (backward tilt in degrees, height of the rim's centre above the eyes, clearance above the hair), in metres
HAT_PARAMETERS = {"cap": (10, 0.028, 0.004), "beanie": (17, 0.012, 0.016), "sun hat": (7, 0.036, 0.006)}


def build_hat(
    head: HeadFrame, hat: Hat, covered_points: np.ndarray, texel_size: float
) -> list[TexturedSubmesh]:
    """Return the components of `hat`, fitted over the skull and hair vertices in `covered_points`."""
    if hat.hat not in HAT_PARAMETERS:
        return []
    tilt_degrees, rim_y, clearance = HAT_PARAMETERS[hat.hat]
    rotation = make_rotation("x", -tilt_degrees)
    points = ((covered_points - head.centre) @ rotation).astype(np.float32)
    points = points[points[:, 1] > rim_y - 0.01]
    heights = np.linspace(points[:, 1].max(), rim_y, RING_COUNT)
    spacing = float(heights[0] - heights[1])
    _, centres, radii = fit_rings(points, heights, taper=0.0, slab_half_height=0.6 * spacing)
    heights = heights + (clearance + 0.003) * np.linspace(1, 0, RING_COUNT)
    radii = radii + 0.006
    if hat.hat == "beanie":
        radii[-3:] += 0.005
    # An extra ring of radius zero closes the top.
    crown = Rings(
        heights=np.r_[heights[0] + 0.007, heights],
        centres=centres[[0, *range(RING_COUNT)]],
        radii=np.r_[np.zeros_like(radii[:1]), radii],
    )

    panel = Panel((0, 0), (rim_y, crown.heights[0]), texel_size, from_hex(hat.hat_colour))
    if hat.hat != "cap":
        band_darkness = 0.5 if hat.hat == "sun hat" else 0.15
        panel.scale_brightness(1 - band_darkness * panel.to_mask(rim_y + 0.028 - panel.y))

    def attach_to_head(grid: np.ndarray, v: np.ndarray | float) -> TexturedSubmesh:
        submesh = loft_rings(grid @ rotation.T + head.centre, ONE_HOT_WEIGHTS[HEAD])
        return TexturedSubmesh(submesh, Part.HAT, panel, u=0.0, v=v)

    components = [attach_to_head(crown.to_grid(), crown.heights.repeat(SPOKE_COUNT))]
    if hat.hat == "beanie":
        return components

    brim_fractions = np.array([[-0.1], [0.5], [1]])
    rim = Rings(heights=np.full(3, rim_y), centres=centres[[-1] * 3], radii=radii[[-1] * 3])
    if hat.hat == "cap":
        brim_grid = rim.to_grid(np.zeros_like(brim_fractions))
        visor_length = 0.078 * brim_fractions * np.sqrt(smoothstep(UNSIGNED_SPOKE_ANGLES, 1.25, 0))
        brim_grid[..., 2] += visor_length
        brim_grid[..., 1] -= visor_length * (0.2 + 0.9 * (1 - SPOKE_COSINES))
    else:
        brim_grid = rim.to_grid(0.07 * brim_fractions)
        brim_grid[..., 1] -= 0.024 * brim_fractions
    return [*components, attach_to_head(brim_grid, crown.heights[0])]
