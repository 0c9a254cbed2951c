"""Cloth draping: a stack of convex rings around a body, each at most slightly narrower than the one above.

A ring is sampled along SPOKE_COUNT horizontal directions, the spokes. Its extents are the values of its
convex hull's support function in those directions.
"""

from typing import NamedTuple

import numpy as np

from casebench.geometry.jit import jit_kernel
from casebench.people.skeleton import align_vectors

SPOKE_COUNT = 32
# Radians from the front (+z) towards the left (+x).
SPOKE_ANGLES = (np.arange(SPOKE_COUNT) * 2 * np.pi / SPOKE_COUNT).astype(np.float32)
SPOKE_SINES = np.sin(SPOKE_ANGLES)
SPOKE_COSINES = np.cos(SPOKE_ANGLES)
UNSIGNED_SPOKE_ANGLES = np.minimum(SPOKE_ANGLES, 2 * np.pi - SPOKE_ANGLES)
_SECANTS = 1 / np.maximum(np.cos(SPOKE_ANGLES[:, None] - SPOKE_ANGLES), np.float32(1e-3))
RING_SPACING = 0.015  # metres between the rings that a shell is draped on
SLAB_HALF_HEIGHT = 0.022  # a ring encloses the points within this vertical distance, in metres


class Rings(NamedTuple):
    heights: np.ndarray  # (R,), descending
    centres: np.ndarray  # (R, 2): x and z
    radii: np.ndarray  # (R, SPOKE_COUNT)

    def to_grid(self, radial_offset: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the (ring, spoke, 3) points, moved outwards by `radial_offset`."""
        radii = self.radii + radial_offset
        grid = np.empty((*radii.shape, 3), np.float32)
        grid[..., 0] = self.centres[:, :1] + radii * SPOKE_SINES
        grid[..., 1] = self.heights[:, None]
        grid[..., 2] = self.centres[:, 1:] + radii * SPOKE_COSINES
        return grid


def fit_rings(
    points: np.ndarray,
    heights: np.ndarray,
    *,
    taper: np.ndarray | float,
    slab_half_height: float,
    first_taut_ring: int = -1,
) -> Rings:
    """Return rings that enclose `points`, at evenly spaced, descending `heights`.

    `taper` is the maximum decrease in radius per unit of drop; a negative value forces a flare. From
    `first_taut_ring` down, the cloth runs straight between its contact points.
    """
    spacing = float(heights[0] - heights[1])
    ring_count = len(heights)
    extents = _compute_extents(points, float(heights[0]), spacing, ring_count, slab_half_height)
    _limit_taper(extents, np.full(ring_count, taper * spacing, np.float32), first_taut_ring % ring_count)
    return Rings(heights, *_convert_extents_to_rings(extents))


def drape_shell(
    shell: np.ndarray, points: np.ndarray, strength: np.ndarray, *, taper: float, ease: float
) -> np.ndarray:
    """Return the `shell` vertices moved horizontally towards the rings that enclose `points`.

    `strength` is each vertex's blend weight, and `ease` is added to the rings' radii.
    """
    y = shell[:, 1][strength > 0]
    heights = np.arange(y.max(), y.min() - 2 * RING_SPACING, -RING_SPACING)
    extents = _compute_extents(points, heights[0], RING_SPACING, len(heights), SLAB_HALF_HEIGHT)
    # Angles are measured about the limb's centre, as a widened ring's centre can lie outside the limb.
    limb_centres, _ = _convert_extents_to_rings(extents)
    _limit_taper(extents, np.full(len(heights), taper * RING_SPACING, np.float32), len(heights) - 1)
    centres, radii = _convert_extents_to_rings(extents)
    vertices = shell.copy()
    strength = strength.astype(np.float32, copy=False)
    _project_onto_rings(vertices, strength, heights[0], limb_centres, centres, radii, float(ease))
    return vertices


def drape_shell_along_axis(
    shell: np.ndarray,
    points: np.ndarray,
    strength: np.ndarray,
    *,
    axis: np.ndarray,
    taper: float,
    ease: float,
) -> np.ndarray:
    """Return the result of `drape_shell` with a limb's `axis` as the downward direction."""
    rotation = align_vectors(axis, [0, -1, 0]).astype(np.float32)
    vertices = drape_shell(shell @ rotation.T, points @ rotation.T, strength, taper=float(taper), ease=ease)
    return vertices @ rotation


@jit_kernel
def _compute_extents(
    points: np.ndarray, top_y: float, spacing: float, ring_count: int, slab_half_height: float
) -> np.ndarray:
    """Return the (ring, spoke) extents of `points`. A ring with no points copies an adjacent ring."""
    extents = np.empty((ring_count, SPOKE_COUNT), np.float32)
    has_points = np.zeros(ring_count, np.uint8)
    for index in range(len(points)):
        x, z = points[index, 0], points[index, 2]
        drop = top_y - points[index, 1]
        first_ring = int(np.ceil((drop - slab_half_height) / spacing))
        last_ring = int(np.floor((drop + slab_half_height) / spacing))
        for ring in range(max(first_ring, 0), min(last_ring + 1, ring_count)):
            initial_extent = np.float32(1e3) * (has_points[ring] - np.float32(1))
            for spoke in range(SPOKE_COUNT):
                extents[ring, spoke] = max(
                    extents[ring, spoke] if has_points[ring] else initial_extent,
                    x * SPOKE_SINES[spoke] + z * SPOKE_COSINES[spoke],
                )
            has_points[ring] = 1
    source_ring = 0
    while source_ring < ring_count - 1 and not has_points[source_ring]:
        source_ring += 1
    for ring in range(ring_count):
        source_ring = ring if has_points[ring] else source_ring
        for spoke in range(SPOKE_COUNT):
            extents[ring, spoke] = extents[source_ring, spoke] if has_points[source_ring] else 0
    return extents


@jit_kernel
def _limit_taper(extents: np.ndarray, max_decrease: np.ndarray, first_taut_ring: int) -> None:
    """Widen `extents` in place to obey `max_decrease` per ring, and fill concavities in the taut rings."""
    for ring in range(1, len(extents)):
        for spoke in range(SPOKE_COUNT):
            extents[ring, spoke] = max(extents[ring, spoke], extents[ring - 1, spoke] - max_decrease[ring])
    for ring in range(first_taut_ring + 1, len(extents) - 1):
        for lower_ring in range(ring + 1, len(extents)):
            fraction = np.float32(1 / (lower_ring - ring + 1))
            for spoke in range(SPOKE_COUNT):
                upper_extent = extents[ring - 1, spoke]
                interpolated = upper_extent + fraction * (extents[lower_ring, spoke] - upper_extent)
                extents[ring, spoke] = max(extents[ring, spoke], interpolated)


@jit_kernel
def _convert_extents_to_rings(extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and radii for `extents`, lightly smoothed across rings and spokes."""
    ring_count = len(extents)
    centres = np.zeros((ring_count, 2), np.float32)
    radii = np.empty((ring_count, SPOKE_COUNT), np.float32)
    smoothed = np.empty(SPOKE_COUNT, np.float32)
    raw_radii = np.empty(SPOKE_COUNT, np.float32)
    for ring in range(ring_count):
        upper_ring = max(ring - 1, 0)
        lower_ring = min(ring + 1, ring_count - 1)
        x = z = np.float32(0)
        for spoke in range(SPOKE_COUNT):
            smoothed[spoke] = (extents[upper_ring, spoke] + extents[lower_ring, spoke]) / 4 + extents[
                ring, spoke
            ] / 2
            x += smoothed[spoke] * SPOKE_SINES[spoke] * np.float32(2 / SPOKE_COUNT)
            z += smoothed[spoke] * SPOKE_COSINES[spoke] * np.float32(2 / SPOKE_COUNT)
            raw_radii[spoke] = 1e3
        for edge in range(SPOKE_COUNT):
            distance = max(smoothed[edge] - x * SPOKE_SINES[edge] - z * SPOKE_COSINES[edge], np.float32(1e-3))
            for spoke in range(SPOKE_COUNT):
                radius = distance * _SECANTS[edge, spoke]
                raw_radii[spoke] = radius if radius < raw_radii[spoke] else raw_radii[spoke]
        centres[ring, 0], centres[ring, 1] = x, z
        for spoke in range(SPOKE_COUNT):
            # With fastmath, splitting this expression changes its rounding, and so the rendered images.
            radii[ring, spoke] = 0.7 * raw_radii[spoke] + 0.15 * (
                raw_radii[spoke - 1] + raw_radii[(spoke + 1) % SPOKE_COUNT]
            )
    return centres, radii


@jit_kernel
def _project_onto_rings(
    vertices: np.ndarray,
    strength: np.ndarray,
    top_y: float,
    limb_centres: np.ndarray,
    centres: np.ndarray,
    radii: np.ndarray,
    ease: float,
) -> None:
    """Move `vertices` in place, by their `strength`, towards the bilinearly interpolated ring surface."""
    for index in range(len(vertices)):
        if strength[index] <= 0:
            continue
        ring_position = (top_y - vertices[index, 1]) / RING_SPACING
        ring = min(int(ring_position), len(radii) - 2)
        lower_weight = ring_position - ring
        upper_weight = 1 - ring_position + ring
        x = (
            vertices[index, 0]
            - upper_weight * limb_centres[ring, 0]
            - lower_weight * limb_centres[ring + 1, 0]
        )
        z = (
            vertices[index, 2]
            - upper_weight * limb_centres[ring, 1]
            - lower_weight * limb_centres[ring + 1, 1]
        )
        spoke_position = np.arctan2(np.float32(x), np.float32(z)) * SPOKE_COUNT / (2 * np.pi) + SPOKE_COUNT
        radius = ease
        for spoke in (int(spoke_position), int(spoke_position) + 1):
            radius += (1 - abs(spoke_position - spoke)) * (
                upper_weight * radii[ring, spoke % SPOKE_COUNT]
                + lower_weight * radii[ring + 1, spoke % SPOKE_COUNT]
            )
        scale = radius / np.sqrt(x * x + z * z + 1e-12)
        target_x = upper_weight * centres[ring, 0] + lower_weight * centres[ring + 1, 0] + scale * x
        vertices[index, 0] += strength[index] * (target_x - vertices[index, 0])
        target_z = upper_weight * centres[ring, 1] + lower_weight * centres[ring + 1, 1] + scale * z
        vertices[index, 2] += strength[index] * (target_z - vertices[index, 2])
