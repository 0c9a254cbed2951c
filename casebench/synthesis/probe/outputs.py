"""Rendering the probe's rows to files. A worker process imports only this module."""

from collections.abc import Iterator

from casebench.core.sampling import Row, from_row
from casebench.datasets.images import encode_jpeg
from casebench.render.camera import CameraParameters, fit_camera_to_stature
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.outputs import encode_label_files
from casebench.synthesis.smpl_reid.scenes import Scene, build_scenes
from casebench.synthesis.smpl_reid.sources import Sources

SAME_AVATAR_FACTORS = ("original", "backdrop", "light", "view", "pose")


def render_probe_files(config: SmplReidConfig, sources: Sources, rows: list[Row]) -> dict[str, bytes]:
    """Return the contents of the image and label files of `rows`, by path."""
    files: dict[str, bytes] = {}
    for scene in build_probe_scenes(rows, config, sources):
        files.update(encode_label_files(scene, config.labels))
        files[scene.row["path"]] = encode_jpeg(scene.render_image())
    return files


def build_probe_scenes(rows: list[Row], config: SmplReidConfig, sources: Sources) -> Iterator[Scene]:
    """Yield the scene of each row, with a camera that does not depend on the avatar's bounding box.

    Otherwise a different hem or pose would also shift the background.
    """
    # Consecutive rows with the same body and clothes share an avatar.
    sorted_rows = sorted(rows, key=lambda row: (row["shape_seed"], row["factor"] not in SAME_AVATAR_FACTORS))
    for scene in build_scenes(sorted_rows, config, sources):
        row = scene.row
        camera = fit_camera_to_stature(
            row["stature"], from_row(CameraParameters, row), config.width, config.height
        )
        yield scene._replace(camera=camera, background=sources.backdrops.render_background(row, camera))
