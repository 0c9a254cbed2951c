"""Occluders between the camera and the avatar: 2D shapes, in metres, on a vertical plane."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import cos, radians, sin
from typing import NamedTuple

import cv2
import numpy as np

from casebench.core.colours import from_hex, from_hsv, to_hex
from casebench.core.sampling import Columns, KeyedRng
from casebench.render.camera import Camera

OCCLUDER_WEIGHTS = {
    "none": 21,
    "bicycle": 3,
    "railing": 2,
    "post": 1,
    "bollard": 1,
    "hedge": 1,
    "low wall": 1,
}
SUPERSAMPLING = 3  # samples per pixel side; odd, so that one sample is at the pixel centre
RUBBER_COLOUR = np.array([0.11, 0.11, 0.12])
STEEL_COLOUR = np.array([0.6, 0.61, 0.63])
LEAF_COLOUR = np.array([0.23, 0.34, 0.16])
UNIT_CIRCLE = np.stack([np.cos(np.linspace(0, 2 * np.pi, 25)), np.sin(np.linspace(0, 2 * np.pi, 25))], 1)


class Stroke(NamedTuple):
    polylines: np.ndarray | list  # (polyline_count, point_count, 2)
    thickness: float
    colour: np.ndarray


@dataclass(frozen=True)
class Occluder:
    """The occluder of one image. The fields are manifest columns."""

    occluder: str  # a key of OCCLUDER_WEIGHTS
    occluder_distance: float  # metres in front of the avatar
    occluder_shift: float  # metres to the camera's right
    occluder_angle: float  # degrees of yaw; 0 faces the camera
    occluder_size: float  # scale factor
    occluder_colour: str
    azimuth: float  # of the camera
    exposure: float


class OccluderLayer(NamedTuple):
    pixels: np.ndarray  # (height, width, 4) uint8, premultiplied RGBA
    mask: np.ndarray  # (height, width) bool; True where the pixel centre is occluded

    def composite_over(self, image: np.ndarray) -> np.ndarray:
        transparency = cv2.cvtColor(255 - self.pixels[..., 3], cv2.COLOR_GRAY2RGBA)
        return cv2.add(self.pixels, cv2.multiply(image, transparency, scale=1 / 255))


def sample_occluders(rng: KeyedRng) -> Columns:
    saturation = rng.bernoulli("painted", 0.35) * rng.uniform("saturation", 0.4, 0.8)
    return {
        "occluder": rng.choice("kind", OCCLUDER_WEIGHTS),
        "occluder_distance": rng.uniform("distance", 0.8, 1.3),
        "occluder_shift": rng.uniform("shift", -0.45, 0.45),
        "occluder_angle": rng.uniform("angle", -25, 25) + 180 * rng.bernoulli("reversed", 0.5),
        "occluder_size": rng.uniform("size", 0.85, 1.15),
        "occluder_colour": to_hex(from_hsv(rng.uniform("hue"), saturation, rng.uniform("value", 0.18, 0.8))),
    }


def render_occluder(parameters: Occluder, camera: Camera) -> OccluderLayer | None:
    """Return the occluder alone as seen by `camera`, or None if `parameters.occluder` is "none"."""
    if parameters.occluder not in STROKE_BUILDERS:
        return None
    azimuth = radians(parameters.azimuth)
    yaw = radians(parameters.azimuth + parameters.occluder_angle)
    scale = parameters.occluder_size
    distance = parameters.occluder_distance
    shift = parameters.occluder_shift
    plane_to_world = [
        [scale * cos(yaw), 0, distance * sin(azimuth) + shift * cos(azimuth)],
        [0, scale, 0],
        [-scale * sin(yaw), 0, distance * cos(azimuth) - shift * sin(azimuth)],
        [0, 0, 1],
    ]
    centre = SUPERSAMPLING // 2
    image_to_canvas = np.array([[SUPERSAMPLING, 0, centre], [0, SUPERSAMPLING, centre], [0, 0, 1]])
    plane_to_canvas = image_to_canvas @ camera.intrinsics @ camera.extrinsics @ plane_to_world
    samples_per_metre = scale * SUPERSAMPLING * camera.intrinsics[0, 0] / plane_to_canvas[2, 2]
    canvas = np.zeros((SUPERSAMPLING * camera.height, SUPERSAMPLING * camera.width, 4), np.uint8)
    for stroke in STROKE_BUILDERS[parameters.occluder](from_hex(parameters.occluder_colour)):
        points = cv2.perspectiveTransform(np.array(stroke.polylines, float), plane_to_canvas)
        fixed_points = (16 * points).astype(np.int32)  # 4 fractional bits
        rgba = (*(255 * parameters.exposure * stroke.colour).tolist(), 255)
        thickness = max(round(stroke.thickness * samples_per_metre), 1)
        cv2.polylines(canvas, list(fixed_points), False, rgba, thickness, shift=4)
    pixels = cv2.resize(canvas, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
    return OccluderLayer(pixels, canvas[centre::SUPERSAMPLING, centre::SUPERSAMPLING, 3] > 0)


def _build_tubes(polylines: np.ndarray | list, thickness: float, colour: np.ndarray) -> Iterator[Stroke]:
    """Yield a dark stroke and a thinner highlight, which approximate cylindrical shading."""
    yield Stroke(polylines, thickness, 0.7 * colour)
    yield Stroke(np.add(polylines, 0.12 * thickness), 0.5 * thickness, 1.1 * colour)


def _build_bicycle(colour: np.ndarray) -> Iterator[Stroke]:
    rear_hub = (-0.52, 0.33)
    front_hub = (0.54, 0.33)
    crank = (-0.08, 0.29)
    seat = (-0.22, 0.8)
    head = (0.38, 0.84)
    hubs = np.array([rear_hub, front_hub])[:, None]
    spokes = [(hub[0], tip) for hub in hubs for tip in hub + 0.3 * UNIT_CIRCLE[1::2]]
    seat_post = [(-0.2, 0.7), (-0.23, 0.86), (-0.25, 0.92)]
    handlebar = [head, (0.34, 1), (0.2, 1.03)]
    frame_tubes = [
        (rear_hub, crank),
        (rear_hub, seat),
        (crank, seat),
        (crank, (0.41, 0.74)),
        (seat, head),
        (head, front_hub),
    ]
    saddle = [(-0.35, 0.94), (-0.15, 0.93)]
    rack = [(-0.78, 0.72), (-0.42, 0.72)]
    yield Stroke(spokes, 0.003, STEEL_COLOUR)
    yield Stroke(hubs + 0.29 * UNIT_CIRCLE, 0.018, STEEL_COLOUR)
    yield Stroke(hubs + 0.315 * UNIT_CIRCLE, 0.036, RUBBER_COLOUR)
    yield Stroke([crank + 0.07 * UNIT_CIRCLE], 0.03, 0.6 * STEEL_COLOUR)
    yield from _build_tubes([seat_post, handlebar], 0.026, STEEL_COLOUR)
    yield from _build_tubes(frame_tubes, 0.036, colour)
    yield Stroke([saddle, rack], 0.045, RUBBER_COLOUR)


def _build_railing(colour: np.ndarray) -> Iterator[Stroke]:
    yield from _build_tubes([[(x, 0.15), (x, 1)] for x in np.arange(-12, 13) * 0.15], 0.02, colour)
    yield from _build_tubes([[(-2, 1), (2, 1)], [(-2, 0.15), (2, 0.15)], [(0, 0), (0, 1.05)]], 0.05, colour)


def _build_post(colour: np.ndarray) -> Iterator[Stroke]:
    yield from _build_tubes([[(0, 0), (0, 3)]], 0.09, colour)


def _build_bollard(colour: np.ndarray) -> Iterator[Stroke]:
    yield from _build_tubes([[(0, 0.05), (0, 0.85)]], 0.16, colour)
    yield Stroke([[(-0.06, 0.72), (0.06, 0.72)]], 0.04, np.full(3, 0.85))


def _build_hedge(colour: np.ndarray) -> Iterator[Stroke]:
    yield Stroke([[(-2, 0.33), (2, 0.33)]], 0.8, 0.45 * LEAF_COLOUR)
    rng = KeyedRng(int(colour @ [2**24, 2**16, 2**8]), np.arange(600))
    x = rng.uniform("x", -1.1, 1.1)
    leaf_bases = np.stack([x, rng.uniform("y") ** 0.6 * (0.8 + 0.04 * np.sin(7 * x))], 1)
    leaf_tips = leaf_bases + np.stack([rng.uniform(axis, -0.04, 0.04) for axis in "uv"], 1)
    leaves = np.stack([leaf_bases, leaf_tips], 1)
    for index, brightness in enumerate((0.7, 1.0, 1.35)):
        yield Stroke(leaves[index::3], 0.035, brightness * (LEAF_COLOUR + 0.08 * colour))


def _build_low_wall(colour: np.ndarray) -> Iterator[Stroke]:
    stone_colour = 0.35 * colour + [0.36, 0.34, 0.31]
    joint_heights = (0.16, 0.32, 0.48)
    horizontal_joints = [[(-2, y), (2, y)] for y in joint_heights]
    vertical_joints = [
        [(x + y % 0.32, y), (x + y % 0.32, y + 0.16)] for x in np.arange(-4, 5) / 3 for y in joint_heights
    ]
    yield Stroke([[(-2, 0.3), (2, 0.3)]], 0.75, 0.8 * stone_colour)
    yield Stroke(horizontal_joints + vertical_joints, 0.012, 0.6 * stone_colour)
    yield Stroke([[(-2, 0.69), (2, 0.69)]], 0.1, 1.1 * stone_colour)


STROKE_BUILDERS: dict[str, Callable[[np.ndarray], Iterator[Stroke]]] = {
    "bicycle": _build_bicycle,
    "railing": _build_railing,
    "post": _build_post,
    "bollard": _build_bollard,
    "hedge": _build_hedge,
    "low wall": _build_low_wall,
}
