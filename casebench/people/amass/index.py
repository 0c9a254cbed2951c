"""A cached index of the walks in an AMASS directory. Only new or modified files are scanned."""

import os
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from casebench.core.cache import read_cache, write_cache
from casebench.core.errors import CasebenchError
from casebench.core.process_pool import Pool
from casebench.core.progress import Progress, ignore_progress
from casebench.people.amass.clips import WalkClip, scan_clip
from casebench.people.amass.stride_detection import Stride

CACHE_NAME = "amass-index-2"  # increment the version whenever the result of `scan_clip` changes
MAX_FILE_COUNT = 200_000
BATCH_SIZE = 50


class WalkIndex(NamedTuple):
    root: Path
    file_count: int
    clips: dict[str, WalkClip]  # by path relative to `root`, sorted
    errors: list[str]  # one message per unreadable file


def index_walks(root: Path, pool: Pool, progress: Progress = ignore_progress) -> WalkIndex:
    """Return the index of the AMASS files under `root`, scanning uncached files on `pool`."""
    file_stats = _stat_motion_files(root)
    cache_key = os.fsencode(root.resolve())
    # Each entry is [[size, modification time], the fields of a WalkClip or None].
    cached_entries = read_cache(CACHE_NAME, cache_key) or {}
    entries = {name: entry for name, entry in cached_entries.items() if entry[0] == file_stats.get(name)}
    uncached_names = [name for name in file_stats if name not in entries]
    paths = [root / name for name in uncached_names]
    batches = pool.map_batches(_scan_clips, paths, BATCH_SIZE, progress, "Detecting walks")
    errors = []
    try:
        for name, result in zip(uncached_names, chain.from_iterable(batches), strict=True):
            if isinstance(result, str):
                errors.append(result)
            else:
                entries[name] = [file_stats[name], result]
    finally:
        if len(errors) < len(uncached_names):
            write_cache(CACHE_NAME, cache_key, entries)
    clips = {name: _parse_clip(fields) for name, (_, fields) in sorted(entries.items()) if fields}
    return WalkIndex(root, len(file_stats), clips, errors)


def _parse_clip(fields: list[Any]) -> WalkClip:
    """Return a WalkClip from its JSON form, in which tuples are lists."""
    clip = WalkClip._make(fields)
    return clip._replace(strides=[Stride(*stride) for stride in clip.strides])


def _scan_clips(paths: list[Path]) -> list[WalkClip | str | None]:
    """Return the result of `scan_clip` for each of `paths`, or its error message."""
    results: list[WalkClip | str | None] = []
    for path in paths:
        try:
            results.append(scan_clip(path))
        except CasebenchError as error:
            results.append(str(error))
    return results


def _is_motion_file(filename: str) -> bool:
    name = filename.lower()
    is_shape_file = name == "shape.npz" or name.endswith("_stagei.npz")
    return name.endswith(".npz") and not name.startswith(".") and not is_shape_file


def _stat_motion_files(root: Path) -> dict[str, list[int]]:
    """Return [size, modification time] for each motion file under `root`, following symbolic links."""
    if not root.is_dir():
        raise CasebenchError(
            f"{root} is not a directory. Set amass (--amass) to the unpacked AMASS directory."
        )
    file_stats = {}
    visited_directories = set()
    for directory, subdirectories, filenames in os.walk(root, followlinks=True):
        resolved_directory = Path(directory).resolve()
        if resolved_directory in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(resolved_directory)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for filename in filter(_is_motion_file, filenames):
            path = Path(directory, filename)
            stat = path.stat() if path.exists() else path.lstat()
            file_stats[path.relative_to(root).as_posix()] = [stat.st_size, stat.st_mtime_ns]
        if len(file_stats) > MAX_FILE_COUNT:
            raise CasebenchError(
                f"{root} contains more than {MAX_FILE_COUNT:,} npz files. Set amass (--amass) to a directory "
                "that contains only AMASS."
            )
    if not file_stats:
        raise CasebenchError(
            f"{root} contains no AMASS motion files (*_poses.npz or *_stageii.npz). "
            "Unpack the downloads there."
        )
    return dict(sorted(file_stats.items()))


def to_manifest_path(name: str) -> str:
    """Return `name` as valid UTF-8, prefixed with "./" so that a spreadsheet reads it as text."""
    return "./" + name.encode(errors="backslashreplace").decode()
