"""Ownership check, lock and temporary files of an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from casebench.core.errors import CasebenchError
from casebench.core.files import TEMPORARY_FILE_PREFIX

LOCK_FILE = ".casebench.lock"
TEMPORARY_DIRECTORY = ".drafts"
_IGNORED_NAMES = {LOCK_FILE, TEMPORARY_DIRECTORY, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_MAX_LISTED_DIFFERENCES = 3


def check_output_directory(directory: Path, metadata_name: str) -> bool:
    """Return True if `directory` contains `metadata_name`, False if it is missing or empty. Else raise."""
    if directory.exists() and not directory.is_dir():
        raise CasebenchError(
            f"Output directory {directory} is a file. Set --out to a new or empty directory."
        )
    entries = directory.iterdir() if directory.exists() else ()
    existing_entry = next((entry for entry in entries if entry.name not in _IGNORED_NAMES), None)
    # Checked after the listing: a concurrent run writes its metadata file before any other.
    if (directory / metadata_name).exists():
        return True
    if existing_entry:
        raise CasebenchError(
            f"Output directory {directory} contains files that casebench did not make, such as "
            f"{existing_entry.name}. Set --out to a new or empty directory."
        )
    return False


def describe_differences(existing: dict[str, object], requested: dict[str, object]) -> str:
    """Describe the first few keys whose values differ, or return "" if there are none."""
    descriptions = [
        f"{key} is {existing.get(key)!r}, not {requested.get(key)!r}"
        for key in requested | existing
        if existing.get(key) != requested.get(key)
    ]
    return "; ".join(descriptions[:_MAX_LISTED_DIFFERENCES])


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, with a subdirectory for temporary files that exists during the block."""
    directory.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(directory), _create_temporary_directory(directory):
        yield


@contextmanager
def _acquire_lock(directory: Path) -> Iterator[None]:
    try:
        with FileLock(directory / LOCK_FILE, blocking=False):
            yield
    except Timeout as error:
        raise CasebenchError(
            f"Another run is writing to {directory}. Wait for it, or set --out to another directory."
        ) from error


@contextmanager
def _create_temporary_directory(directory: Path) -> Iterator[None]:
    temporary_directory = directory / TEMPORARY_DIRECTORY
    temporary_directory.mkdir(exist_ok=True)
    try:
        yield
    finally:
        for path in temporary_directory.glob(f"{TEMPORARY_FILE_PREFIX}*"):  # including those of a killed run
            path.unlink()
        with suppress(OSError):
            temporary_directory.rmdir()
