"""From rows of SMPL-reID's plan to scenes: a posed avatar, a camera, a light and a background."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import batched, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from casebench.core.sampling import Row, from_row
from casebench.people.appearance import Appearance
from casebench.people.avatar import Avatar, AvatarBuilder, PosedMesh
from casebench.people.body import Body, Pose
from casebench.people.gait import MotionSource, estimate_stride_length
from casebench.people.outfit import Bag, Hat, Outfit, TexturedOutfit
from casebench.render.backgrounds.base import Background
from casebench.render.camera import BoxError, Camera, CameraParameters, fit_camera, fit_camera_to_stature
from casebench.render.lighting import Light
from casebench.render.occluders import Occluder, OccluderLayer, render_occluder
from casebench.render.opengl import OpenGLRenderer
from casebench.render.renderer import Renderer
from casebench.render.sensor import Sensor
from casebench.render.time_of_day import TIMES_OF_DAY, LowLight
from casebench.synthesis.smpl_reid.config import LIMITS, SmplReidConfig
from casebench.synthesis.smpl_reid.factor_table import DECIMALS, FACTORS_BY_GROUP, NO_TEXTURE
from casebench.synthesis.smpl_reid.sources import Sources
from casebench.synthesis.smpl_reid.tracklets import locate_frame

TEXELS_PER_PIXEL = 1.4
MIN_TEXEL_SIZE = 0.0015  # metres
STAGE_BATCH_SIZE = 12  # images that pass each stage together, so that its code stays in the CPU's caches
MIN_FRAME_HEIGHT = 1.0  # metres
RENDERER_CLASSES = {"cpu": Renderer, "pyrender": OpenGLRenderer}


class PosedAvatar(NamedTuple):
    rows: list[Row]  # the rows with this outfit and pose
    body: Body
    avatar: Avatar
    pose: Pose
    posed_mesh: PosedMesh
    stride_length: float = 0.0  # metres; computed only for the frames of tracklets


class Scene(NamedTuple):
    row: Row
    posed_avatar: PosedAvatar
    camera: Camera
    light: Light
    background: Background
    occluder_layer: OccluderLayer | None = None
    sensor: Sensor = Sensor()
    low_light: LowLight | None = None

    def render_image(self, renderer_name: str = "cpu") -> np.ndarray:
        return self.sensor.apply_effects(self.render_sensor_input(renderer_name))

    def render_sensor_input(self, renderer_name: str) -> np.ndarray:
        light = self.light
        background = self.background
        if self.low_light:
            light = self.low_light.dim_light(light)
            background = self.low_light.dim_background(background, self.camera)
        renderer = RENDERER_CLASSES[renderer_name](self.posed_avatar.posed_mesh.mesh, light)
        image = renderer.render_image(self.camera, background)
        if self.occluder_layer:
            image = self.occluder_layer.composite_over(image)
        if self.low_light:
            image = self.low_light.grade_colours(image)
        return image


def build_posed_avatars(
    rows: Iterable[Row], config: SmplReidConfig, sources: Sources, texel_size: float
) -> Iterator[PosedAvatar]:
    """Yield the posed avatars of `rows`. Consecutive rows with equal factors share a body or an avatar."""
    get_gait = _make_key_function("gait")
    for _, body_group in groupby(rows, _make_key_function("body")):
        body_rows = list(body_group)
        body = sources.bodies.build_body(body_rows[0])
        avatar_builder = AvatarBuilder(body, texel_size)
        gait = None
        for _, avatar_group in groupby(
            body_rows, _make_key_function("appearance", "gait", "garments", "colours")
        ):
            avatar_rows = sorted(avatar_group, key=itemgetter("phase"))
            first_row = avatar_rows[0]
            avatar = avatar_builder.build_avatar(
                from_row(Appearance, first_row),
                _build_outfit(first_row, sources),
                from_row(Bag, first_row) if "bag" in first_row else None,
                from_row(Hat, first_row) if "hat" in first_row else None,
            )
            if gait != get_gait(first_row):
                gait = get_gait(first_row)
                pose_by_phase: dict[float, Pose] = {}
                is_frame = "frame" in first_row
                stride_length = estimate_stride_length(sources.motion, first_row, body) if is_frame else 0.0
            new_phases = {row["phase"] for row in avatar_rows} - pose_by_phase.keys()
            pose_by_phase |= _compute_poses(first_row, body, new_phases, config.poses, sources.motion)
            for phase, pose_rows in groupby(avatar_rows, itemgetter("phase")):
                pose = pose_by_phase[phase]
                yield PosedAvatar(list(pose_rows), body, avatar, pose, avatar.apply_pose(pose), stride_length)


def _compute_poses(
    row: Row, body: Body, phases: set[float], pose_count: int, motion: MotionSource
) -> dict[float, Pose]:
    """Return the pose at each of `phases`. Batches are faster than single poses."""
    pose_by_phase: dict[float, Pose] = {}
    grid = np.arange(pose_count) / pose_count
    rounded_grid = grid.round(DECIMALS).tolist()
    if not phases.isdisjoint(rounded_grid):
        poses = body.compute_poses(motion.compute_rotations(row, body, grid))
        pose_by_phase.update(zip(rounded_grid, poses, strict=True))
    if other_phases := sorted(phases - pose_by_phase.keys()):
        rotations = motion.compute_rotations(row, body, np.array(list(map(_restore_phase, other_phases))))
        # One at a time, because the float32 rounding of SMPL's correctives depends on the batch size.
        for phase, pose_rotations in zip(other_phases, rotations, strict=True):
            (pose_by_phase[phase],) = body.compute_poses(pose_rotations[None])
    return pose_by_phase


def _make_key_function(*groups: str) -> Callable[[Row], tuple]:
    """Return a function from a row to its values for the factors in `groups`."""
    names = [name for group in groups for name in FACTORS_BY_GROUP[group]]
    return lambda row: tuple(map(row.get, names))


def _restore_phase(phase: float) -> float:
    """Return the fraction that `phase` was rounded from, such as 1/3 for 0.3333, or else `phase`."""
    fraction = float(Fraction(phase).limit_denominator(LIMITS["poses"][1]))
    return fraction if np.round(fraction, DECIMALS) == phase else phase


def _build_outfit(row: Row, sources: Sources) -> Outfit:
    outfit = from_row(Outfit, row)
    if sources.textures is None:
        return outfit
    return TexturedOutfit(
        **vars(outfit),
        top_image=sources.textures.decode_texture(row.get("top_texture", NO_TEXTURE)),
        bottom_image=sources.textures.decode_texture(row.get("bottom_texture", NO_TEXTURE)),
    )


def build_scenes(rows: Iterable[Row], config: SmplReidConfig, sources: Sources) -> Iterator[Scene]:
    """Yield one scene for each of `rows`, not necessarily in their order."""
    pixel_size = 1.8 / min(config.height, 2 * config.width)  # metres, approximately
    texel_size = max(pixel_size / TEXELS_PER_PIXEL, MIN_TEXEL_SIZE)
    for batch in batched(
        build_posed_avatars(rows, config, sources, texel_size), STAGE_BATCH_SIZE, strict=False
    ):
        for posed_avatar in batch:
            for row in posed_avatar.rows:
                yield _build_scene(row, posed_avatar, config, sources)


def _build_scene(row: Row, posed_avatar: PosedAvatar, config: SmplReidConfig, sources: Sources) -> Scene:
    position, scene_row = locate_frame(row, posed_avatar.stride_length) if "frame" in row else (None, row)
    parameters = from_row(CameraParameters, scene_row)
    stature = row.get("frame_height")
    if position is not None:
        parameters = position.aim_camera(parameters)
        # A box that fitted each pose would pulsate with the stride.
        stature = stature or float(np.ptp(posed_avatar.body.vertices[:, 1]))
    if stature:
        camera = fit_camera_to_stature(
            max(stature, MIN_FRAME_HEIGHT), parameters, config.width, config.height
        )
    else:
        camera = fit_camera(posed_avatar.posed_mesh.mesh.vertices, parameters, config.width, config.height)
    camera = _from_partial_row(BoxError, row).crop_camera(camera)
    scene_camera = camera if position is None else position.to_scene_camera(camera)
    background = sources.backdrops.render_background(scene_row, scene_camera)
    occluder_layer = (
        render_occluder(from_row(Occluder, scene_row), scene_camera) if "occluder" in row else None
    )
    return Scene(
        row=row,
        posed_avatar=posed_avatar,
        camera=camera,
        light=from_row(Light, row),
        background=background if position is None else position.to_avatar_background(background),
        occluder_layer=occluder_layer,
        sensor=_from_partial_row(Sensor, row),
        low_light=TIMES_OF_DAY[row.get("time_of_day", "day")],
    )


def _from_partial_row[T: (BoxError, Sensor)](cls: type[T], row: Row) -> T:
    """Return an instance of `cls`. A field whose column is not in `row` has its default."""
    return cls(**{name: row[name] for name in cls.__match_args__ if name in row})
