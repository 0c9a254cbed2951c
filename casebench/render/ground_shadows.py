"""Apply the avatar's cast and contact shadows to a background."""

import numpy as np

from casebench.geometry.jit import jit_kernel
from casebench.render.lighting import CONTACT_CELL_SIZE, CONTACT_GRID_SIZE
from casebench.render.texture_sampling import f32, i32, sample_bilinear, u64


@jit_kernel
def compute_shadow_gains(
    image_shape: tuple[int, int],
    origin: np.ndarray,
    pixel_to_ray: np.ndarray,
    wall: np.ndarray,
    world_to_map: np.ndarray,
    coverage_map: np.ndarray,
    contact_map: np.ndarray,
    sunshine: float,
) -> np.ndarray:
    """Return brightness gains in units of 1/256, at half resolution, which suffices for soft shadows."""
    gains = np.empty((image_shape[0] // 2 + 1, image_shape[1] // 2 + 1), np.int32)
    # Per ray: (x, y) in `coverage_map`, (x, y) in `contact_map`, and the cast shadow's strength.
    hits = np.empty((5, gains.shape[1]), f32)
    ox, oy, oz = origin[0], origin[1], origin[2]
    wall_offset = -(wall[0] * ox + wall[2] * oz + wall[3])
    is_wall_sunlit = wall[0] * world_to_map[2, 0] + wall[2] * world_to_map[2, 2] > 0
    for row in range(gains.shape[0]):
        for column in range(gains.shape[1]):
            u, v = f32(i32(2 * column)), f32(2 * row)
            dx = pixel_to_ray[0, 0] * u + pixel_to_ray[0, 1] * v + pixel_to_ray[0, 2]
            dy = pixel_to_ray[1, 0] * u + pixel_to_ray[1, 1] * v + pixel_to_ray[1, 2]
            dz = pixel_to_ray[2, 0] * u + pixel_to_ray[2, 1] * v + pixel_to_ray[2, 2]
            ground_depth = oy / max(-dy, f32(1e-3))
            depth = min(ground_depth, wall_offset / min(wall[0] * dx + wall[2] * dz, f32(-1e-3)))
            x, y, z = ox + depth * dx, oy + depth * dy, oz + depth * dz
            for axis in range(2):
                coordinate = (
                    world_to_map[axis, 0] * x
                    + world_to_map[axis, 1] * y
                    + world_to_map[axis, 2] * z
                    + world_to_map[axis, 3]
                )
                hits[axis, column] = (coordinate - f32(1.5)) * f32(0.25)
            hits[2, column] = x * f32(1 / CONTACT_CELL_SIZE) + f32(CONTACT_GRID_SIZE / 2)
            hits[3, column] = z * f32(1 / CONTACT_CELL_SIZE) + f32(CONTACT_GRID_SIZE / 2)
            hits[4, column] = f32(0.58 * sunshine) * f32((depth == ground_depth) | is_wall_sunlit)
        for column in range(gains.shape[1]):
            irradiance = f32(1)
            x, y = hits[0, column], hits[1, column]
            if 0 < x < coverage_map.shape[1] and 0 < y < coverage_map.shape[0]:
                irradiance -= hits[4, column] * sample_bilinear(coverage_map, x, y)
            x, y = hits[2, column], hits[3, column]
            if 0 < x < CONTACT_GRID_SIZE and 0 < y < CONTACT_GRID_SIZE:
                irradiance *= max(f32(1) - f32(1.7) * sample_bilinear(contact_map, x, y), f32(0.3))
            gains[row, column] = f32(256) * np.sqrt(irradiance) + f32(0.5)
    return gains


@jit_kernel
def apply_gains(pixels: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return packed `pixels` multiplied by the half-resolution `gains`, upsampled bilinearly."""
    image: np.ndarray = np.empty(pixels.shape, np.uint32)
    row_gains = np.empty(2 * gains.shape[1], np.int32)
    for row in range(image.shape[0]):
        top_gains = gains[row >> 1]
        bottom_gains = gains[(row + 1) >> 1]
        for column in range(len(top_gains)):
            row_gains[2 * column] = row_gains[2 * column + 1] = top_gains[column] + bottom_gains[column]
        for column in range(image.shape[1]):
            gain = np.uint32((row_gains[column] + row_gains[u64(column + 1)]) >> 2)
            pixel = pixels[row, column]
            red_blue = np.uint32((pixel & 0xFF00FF) * gain)
            green = np.uint32((pixel & 0xFF00) * gain)
            image[row, column] = (red_blue >> 8 & 0xFF00FF) | (green >> 8 & 0xFF00)
    return image
