"""The image files under a directory that has no labels."""

import os
from pathlib import Path
from typing import NamedTuple

from casebench.datasets.layouts.listing import IGNORED_PREFIXES, IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES


class ImageDirectory(NamedTuple):
    root: Path
    names: list[str]  # sorted, relative to `root`, with forward slashes
    errors: dict[str, str]  # a message for the path of each entry that cannot be listed or opened

    def list_input_files(self) -> list[str]:
        """Return the path of each of `names`. A Path per file would take longer than reading the file."""
        prefix = "" if self.root == Path() else os.path.join(self.root, "")  # noqa: PTH118
        return [prefix + name for name in self.names]


def scan_image_directory(root: Path) -> ImageDirectory:
    """Return the images at any depth under `root`, except hidden ones. Links are followed.

    Images of an unsupported format are included, so that reading them reports them.
    """
    names = []
    errors = {}
    visited_directories = set()
    prefixes = [""]
    for prefix in prefixes:  # breadth first: subdirectories are appended
        directory = root / prefix
        if (real_path := os.path.realpath(directory)) in visited_directories:
            continue
        visited_directories.add(real_path)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            errors[str(directory)] = f"{directory}: cannot list the directory: {error.strerror}."
            continue
        for entry in entries:
            if entry.name.startswith(IGNORED_PREFIXES):
                continue
            # `entry` knows a regular file without a system call, but raises for a cycle of links.
            is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()  # noqa: PTH113
            if not is_file and os.path.isdir(entry):  # noqa: PTH112
                prefixes.append(f"{prefix}{entry.name}/")
            elif entry.name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES):
                if is_file:
                    names.append(prefix + entry.name)
                else:
                    path = directory / entry.name
                    errors[str(path)] = f"{path}: it is a broken link, or not a regular file."
    return ImageDirectory(root, sorted(names), errors)
