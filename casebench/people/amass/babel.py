"""Keep only the strides that BABEL also labels as walking."""

import json
import re
from collections import defaultdict
from math import inf
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from casebench.core.errors import CasebenchError
from casebench.people.amass.clips import WalkClip
from casebench.people.amass.index import WalkIndex

MAX_FILE_BYTES = 500_000_000


class _Segment(NamedTuple):
    """One BABEL label of the category `walk`. Times are in seconds."""

    start: float
    end: float
    clip_duration: float  # BABEL's `dur`, or 0 if the entry has none


def filter_by_babel(index: WalkIndex, babel_path: Path) -> WalkIndex:
    """Return `index` with only the strides whose midpoint lies in a `walk` segment from `babel_path`."""
    segments_by_clip = _read_walk_segments(babel_path)
    clips = {}
    for name, clip in index.clips.items():
        segments = segments_by_clip.get(_make_clip_key((index.root.resolve() / name).as_posix()), [])
        frame_ranges = [_to_frame_range(segment, clip, name) for segment in segments]
        # Segment boundaries are imprecise, so only the stride's midpoint is tested.
        strides = [
            stride
            for stride in clip.strides
            if any(start <= (stride.start + stride.end) / 2 <= end for start, end in frame_ranges)
        ]
        if strides:
            clips[name] = clip._replace(strides=strides)
    return index._replace(clips=clips)


def _to_frame_range(segment: _Segment, clip: WalkClip, clip_name: str) -> tuple[float, float]:
    """Return `segment` in frames. If `clip` has no reliable frame rate, BABEL's duration supplies it."""
    if (segment.start, segment.end) == (0, inf):
        return 0, inf
    if clip.frame_rate is not None:
        frame_rate = clip.frame_rate
    elif 0 < segment.clip_duration < inf:
        frame_rate = clip.frame_count / segment.clip_duration
    else:
        raise CasebenchError(
            f"The frame rate of {clip_name} is unknown: the file stores a placeholder, and its BABEL entry "
            "has no positive 'dur'. Set babel (--babel) to BABEL's unmodified files."
        )
    return segment.start * frame_rate, segment.end * frame_rate


def _make_clip_key(path: str) -> str:
    """Return `subject/stem`, normalized: the releases differ in dataset names and in separators."""
    clip_path = PurePosixPath(path.lower())
    stem = re.sub(r"_(poses|stageii)$", "", clip_path.stem)
    return re.sub(r"[^a-z0-9/]", "", f"{clip_path.parent.name}/{stem}")


def _has_walk_category(categories: list[str] | str | None) -> bool:
    if isinstance(categories, str):
        categories = [categories]
    return any(str(category).strip().lower() == "walk" for category in categories or [])


def _get_annotations(entry: dict[str, Any], level: str) -> list[dict[str, Any]]:
    """Return the annotations at `level`, "frame" or "seq". The extra_ files hold lists, under plural keys."""
    annotations = entry.get(f"{level}_anns") or [entry.get(f"{level}_ann")]
    return [annotation for annotation in annotations if annotation]


def _parse_walk_segments(entry: dict[str, Any]) -> list[_Segment]:
    annotations = _get_annotations(entry, "frame") or _get_annotations(entry, "seq")
    return [
        _Segment(float(label.get("start_t", 0)), float(label.get("end_t", inf)), float(entry.get("dur") or 0))
        for annotation in annotations
        for label in annotation["labels"]
        if _has_walk_category(label.get("act_cat"))
    ]


def _read_walk_segments(babel_path: Path) -> dict[str, list[_Segment]]:
    """Return the `walk` segments by clip key, from a JSON file or a directory of them."""
    json_paths = [babel_path]
    if babel_path.is_dir():
        json_paths = sorted(path for path in babel_path.rglob("*.json") if not path.name.startswith("."))
    if not json_paths:
        raise CasebenchError(
            f"{babel_path} contains no JSON file. Set babel (--babel) to the directory with BABEL's "
            "train.json and val.json."
        )
    segments_by_clip: dict[str, list[_Segment]] = defaultdict(list)
    for path in json_paths:
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {MAX_FILE_BYTES // 10**6} MB")
            for entry in json.loads(path.read_bytes()).values():
                if segments := _parse_walk_segments(entry):
                    segments_by_clip[_make_clip_key(entry["feat_p"])] += segments
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CasebenchError(
                f"{path}: cannot read it as BABEL's labels ({error}). Set babel (--babel) to BABEL's "
                "unmodified files."
            ) from error
    return segments_by_clip
