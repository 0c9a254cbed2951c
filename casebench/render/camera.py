"""Pinhole cameras, in OpenCV's convention: x right, y down, z forward, pixel centres at integers."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import cos, radians, sin

import numpy as np

from casebench.core.sampling import Columns, KeyedRng
from casebench.geometry.jit import jit_kernel

TARGET_HEIGHT = 0.9  # metres
# Points around a walking person, in units of stature: to the camera's right, up, and towards the camera.
FRAMING_POINTS = np.array([[0, 1.01, 0], [0, 0, 0.22], [-0.27, 0, 0], [0.27, 0, 0]])


@dataclass(frozen=True)
class Camera:
    intrinsics: np.ndarray  # (3, 3)
    extrinsics: np.ndarray  # (3, 4), world to camera
    width: int
    height: int

    @cached_property
    def position(self) -> np.ndarray:
        return -self.extrinsics[:, 3] @ self.extrinsics[:, :3]

    @cached_property
    def pixel_to_ray(self) -> np.ndarray:
        """The matrix from (column, row, 1) to a world-space ray direction of unit depth."""
        (fx, _, cx), (_, fy, cy), _ = self.intrinsics.tolist()
        inverse_intrinsics = [[1 / fx, 0, -cx / fx], [0, 1 / fy, -cy / fy], [0, 0, 1]]
        return self.extrinsics[:, :3].T @ inverse_intrinsics

    @property
    def projection_matrix(self) -> np.ndarray:
        """The 4x4 matrix from world space to (column, row, inverse depth), for `project_vertices`."""
        return _insert_inverse_depth_row(self.intrinsics @ self.extrinsics)


@dataclass(frozen=True)
class CameraParameters:
    """A camera's pose and the jitter of a simulated detector's box. The fields are manifest columns."""

    azimuth: float  # degrees; 0 views the avatar's front, 90 its left side
    pitch: float  # degrees below the horizontal
    distance: float  # metres
    margin: float  # padding of the box, as a fraction of the avatar's size
    shift_x: float  # the avatar's offset within the padding, in [-1, 1]
    shift_y: float


@dataclass(frozen=True)
class BoxError:
    """A detector's deviation from the fitted box. The fields are manifest columns. The defaults are none."""

    box_zoom: float = 1.0
    box_stretch: float = 1.0  # horizontal magnification, from resizing a narrow box to the image
    box_x: float = 0.0  # the avatar's offset, in image widths
    box_y: float = 0.0  # in image heights

    def crop_camera(self, camera: Camera) -> Camera:
        if self == BoxError():
            return camera
        size = np.array([camera.width, camera.height])
        scales = self.box_zoom * np.array([self.box_stretch, 1])
        intrinsics = camera.intrinsics.copy()
        intrinsics[:2] *= scales[:, None]
        intrinsics[:2, 2] += (1 - scales) * (size - 1) / 2 + size * [self.box_x, self.box_y]
        return replace(camera, intrinsics=intrinsics)


def sample_box_errors(rng: KeyedRng) -> Columns:
    """Return the columns of `BoxError`. Most boxes are tight; some are loose, and some cut the person."""
    zoom = rng.normal("zoom", 1.04, 0.05) * np.where(
        rng.bernoulli("misfit", 0.2), rng.uniform("misfit zoom", 0.65, 1.3), 1
    )
    return {
        "box_zoom": zoom,
        "box_stretch": rng.uniform("stretch", 1, 1.3),
        "box_x": rng.normal("x", 0, 0.06),
        # A loose or a short box more often has its error above the head or below the knees.
        "box_y": rng.normal("y", 0.01, 0.02) + 0.35 * np.abs(zoom - 1.04),
    }


def sample_camera_parameters(rng: KeyedRng, azimuth: np.ndarray) -> Columns:
    """Return the columns of one `CameraParameters` near each `azimuth`."""
    return {
        "azimuth": (azimuth + rng.uniform("azimuth", -12, 12)) % 360,
        "pitch": rng.uniform("pitch", 12, 26),
        "distance": rng.uniform("distance", 6, 9),
        "margin": rng.uniform("margin", 0.04, 0.16),
        "shift_x": rng.normal("shift_x", 0, 0.18),
        "shift_y": rng.normal("shift_y", 0, 0.25),
    }


def compute_look_at(
    azimuth: float, elevation: float, distance: float, target_height: float = TARGET_HEIGHT
) -> np.ndarray:
    """Return the extrinsics of a camera that looks at (0, `target_height`, 0). Angles are in degrees."""
    yaw = radians(azimuth)
    pitch = radians(elevation)
    return np.array(
        [
            [cos(yaw), 0, -sin(yaw), 0],
            [sin(yaw) * sin(pitch), -cos(pitch), cos(yaw) * sin(pitch), target_height * cos(pitch)],
            [
                -sin(yaw) * cos(pitch),
                -sin(pitch),
                -cos(yaw) * cos(pitch),
                target_height * sin(pitch) + distance,
            ],
        ]
    )


def fit_camera(vertices: np.ndarray, parameters: CameraParameters, width: int, height: int) -> Camera:
    """Return a camera with square pixels whose image is the padded bounding box of `vertices`."""
    extrinsics = compute_look_at(parameters.azimuth, parameters.pitch, parameters.distance)
    points = project_vertices(vertices, _insert_inverse_depth_row(extrinsics))
    (left, top, _), (right, bottom, _) = compute_bounds(points).tolist()
    focal_length = min(width / (right - left), height / (bottom - top)) / (1 + parameters.margin)
    cx = (width - focal_length * (right - left)) * (1 + parameters.shift_x) / 2 - focal_length * left - 0.5
    cy = (height - focal_length * (bottom - top)) * (1 + parameters.shift_y) / 2 - focal_length * top - 0.5
    intrinsics = np.array([[focal_length, 0, cx], [0, focal_length, cy], [0, 0, 1]])
    return Camera(intrinsics, extrinsics, width, height)


def fit_camera_to_stature(stature: float, parameters: CameraParameters, width: int, height: int) -> Camera:
    """Return a camera that frames a person of `stature` metres, whatever their pose and clothes."""
    angle = radians(parameters.azimuth)
    rotation = [[cos(angle), 0, -sin(angle)], [0, 1, 0], [sin(angle), 0, cos(angle)]]
    return fit_camera((stature * FRAMING_POINTS @ rotation).astype(np.float32), parameters, width, height)


def _insert_inverse_depth_row(matrix: np.ndarray) -> np.ndarray:
    """Extend a 3x4 projection `matrix` to 4x4, so that z is 1 / depth after the perspective divide."""
    x_row, y_row, depth_row = matrix.tolist()
    return np.array([x_row, y_row, [0, 0, 0, 1], depth_row], np.float32)


@jit_kernel
def project_vertices(vertices: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply a 4x4 `matrix` and the perspective divide. Return points shaped (3, vertex_count)."""
    points = np.empty((3, len(vertices)), np.float32)
    coordinates = vertices.reshape(-1)
    for axis in range(3):
        a, b, c, d = matrix[axis, 0], matrix[axis, 1], matrix[axis, 2], matrix[axis, 3]
        e, f, g, h = matrix[3, 0], matrix[3, 1], matrix[3, 2], matrix[3, 3]
        for vertex in range(len(vertices)):
            x, y, z = coordinates[3 * vertex], coordinates[3 * vertex + 1], coordinates[3 * vertex + 2]
            points[axis, vertex] = (a * x + b * y + c * z + d) / (e * x + f * y + g * z + h)
    return points


@jit_kernel
def compute_bounds(points: np.ndarray) -> np.ndarray:
    """Return the minimum and the maximum of each row of `points`, shaped (2, 3)."""
    bounds = np.empty((2, 3), np.float32)
    for axis in range(3):
        values = points[axis]
        minimum = maximum = values[0]
        for index in range(len(values)):
            minimum = values[index] if values[index] < minimum else minimum
            maximum = values[index] if values[index] > maximum else maximum
        bounds[0, axis] = minimum
        bounds[1, axis] = maximum
    return bounds
