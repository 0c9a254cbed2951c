"""The check that prevents a command from overwriting or deleting its inputs."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath

type _FileId = tuple[int, int] | str


def check_output_paths(
    *,
    files: Iterable[StrPath | None] = (),
    directories: Iterable[StrPath | None] = (),
    inputs: Iterable[StrPath | None] = (),
    force: bool = False,
) -> None:
    """Raise CasebenchError if writing `files` or `directories` could overwrite or delete one of `inputs`.

    Paths are compared by inode, so links and case-insensitive file systems are covered. None values and
    inputs that do not exist are ignored. `inputs` is not consumed if no output can affect them.

    Args:
        files: Output files. Each must be distinct and have an existing parent directory. One that exists
            must be neither an input nor inside an input directory.
        directories: Output directories. None may be an input, contain one, or be inside an input directory.
        inputs: The files and directories that the operation reads.
        force: Whether existing `files` may be replaced. It never permits replacing an input.
    """
    output_files = [Path(path) for path in files if path is not None]
    output_directories = [Path(path) for path in directories if path is not None]
    existing_files = [path for path in output_files if path.exists()]
    if existing_files or output_directories:
        _check_inputs_preserved([*existing_files, *output_directories], inputs)
    _check_distinct_files(output_files)
    for path in existing_files:
        if path.is_dir():
            raise CasebenchError(f"Output file {path} is a directory. Choose a file name.")
        if not force:
            raise CasebenchError(
                f"{path} exists. Choose another output path, or replace it with --force (force=True)."
            )


def _check_inputs_preserved(outputs: list[Path], inputs: Iterable[StrPath | None]) -> None:
    # One entry for each output and each of its ancestors: an input with such an id is or contains an output.
    output_by_ancestor = {file_id: path for path in outputs for file_id in _get_ancestor_ids(path)}
    directory_by_id = {_get_file_id(path, path.stat()): path for path in outputs if path.is_dir()}

    @cache
    def find_enclosing_output(directory: str) -> Path | None:
        ancestor_ids = _get_ancestor_ids(Path(directory))
        return next(
            (directory_by_id[file_id] for file_id in ancestor_ids if file_id in directory_by_id), None
        )

    for path in inputs:
        if path is None:
            continue
        locations = [path]
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                locations.append(os.path.realpath(path))
                status = os.stat(path)  # noqa: PTH116 (a Path per dataset image is slower than the system call)
        except OSError, ValueError:
            continue
        output = output_by_ancestor.get(_get_file_id(path, status))
        for location in locations if directory_by_id else ():
            output = output or find_enclosing_output(os.path.dirname(location))  # noqa: PTH120
        if output:
            raise CasebenchError(
                f"Output {output} overlaps the input {os.fspath(path)}, which could be overwritten or "
                "deleted. Choose another output path."
            )


def _check_distinct_files(paths: list[Path]) -> None:
    seen = set()
    for path in paths:
        real_path = path.resolve()
        if not real_path.parent.is_dir():
            raise CasebenchError(f"{path}: the parent directory does not exist. Create it first.")
        # A file that does not exist has no inode, and its file system may be case-insensitive.
        key = _get_file_id(real_path.parent, real_path.parent.stat()), real_path.name.casefold()
        if key in seen:
            raise CasebenchError(f"Output {path} is given twice. Choose a different path for each output.")
        seen.add(key)


def _get_ancestor_ids(path: Path) -> list[_FileId]:
    """Return the ids of `path` and of its ancestors that exist, after resolving links."""
    real_path = path.resolve()
    existing_paths = (ancestor for ancestor in (real_path, *real_path.parents) if ancestor.exists())
    return [_get_file_id(ancestor, ancestor.stat()) for ancestor in existing_paths]


def _get_file_id(path: StrPath, status: os.stat_result) -> _FileId:
    if status.st_ino == 0:  # some network file systems report no inode numbers
        return os.path.normcase(os.path.realpath(path))
    return status.st_dev, status.st_ino
