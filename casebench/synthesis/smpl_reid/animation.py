"""The animation in the data card of a dataset with tracklets."""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path

import polars as pl
from PIL import Image

from casebench.datasets.contact_sheet import build_contact_sheet
from casebench.synthesis.runner import Plan
from casebench.synthesis.smpl_reid.tracklets import FRAME_RATE

ANIMATED_TRACKLET_COUNT = 8


def make_animation_encoder(plan: Plan) -> Callable[[Path], bytes] | None:
    """Return a function from the dataset's directory to a GIF of the first tracklets, if there are any."""
    table = next(plan.iter_manifest_chunks())
    if "tracklet" not in table.columns:
        return None
    first_tracklets = table.filter(
        pl.col("tracklet") == pl.col("tracklet").first().over("identity", "camera")
    )
    groups = first_tracklets.group_by("tracklet", maintain_order=True).agg(pl.col("path").sort_by("frame"))
    return partial(_encode_animation, groups["path"].head(ANIMATED_TRACKLET_COUNT).to_list())


def _encode_animation(tracklet_paths: list[list[str]], directory: Path) -> bytes:
    """Return a looping GIF of the tracklets side by side. Each is a list of paths below `directory`."""
    frames = [
        Image.fromarray(build_contact_sheet([[directory / path for path in paths]]))
        for paths in zip(*tracklet_paths, strict=False)
    ]
    frames = [frame.quantize(palette=frame.quantize()) for frame in frames]  # dithers, unlike `save`
    buffer = BytesIO()
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=1000 / FRAME_RATE, loop=0)
    return buffer.getvalue()
