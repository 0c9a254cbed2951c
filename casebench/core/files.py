"""Atomic writes, content checksums and path helpers."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from casebench.core.errors import CasebenchError

type StrPath = str | os.PathLike[str]

TEMPORARY_FILE_PREFIX = ".draft-"


@contextmanager
def atomic_write(path: Path, temporary_directory: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` if the block succeeds, and deleted otherwise.

    The file is created in `temporary_directory`, which defaults to the parent of `path`.
    """
    temporary_name = f"{TEMPORARY_FILE_PREFIX}{os.getpid()}-{threading.get_ident()}"
    temporary_path = (temporary_directory or path.parent) / temporary_name
    with translate_write_errors(path):
        file = temporary_path.open("wb")
        try:
            with file:
                yield file
            temporary_path.replace(path)
        except BaseException:
            temporary_path.unlink(missing_ok=True)
            raise


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to a CasebenchError about writing `path`."""
    try:
        yield
    except OSError as error:
        raise CasebenchError(
            f"{path}: cannot write: {error.strerror or error}. Check that the directory exists, is writable "
            "and has free space, then run the same command again."
        ) from error


def sanitize_filename(name: StrPath) -> str:
    """Return `name` as valid Unicode. On Linux a file name may contain undecodable bytes."""
    return os.fspath(name).encode(errors="replace").decode()


def compute_checksum(path: StrPath) -> int:
    """Return the first 64 bits of the SHA-256 digest of the file at `path`."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each file is slower than the read)
            return int.from_bytes(hashlib.sha256(file.read()).digest()[:8])
    except OSError as error:
        raise CasebenchError(
            f"{path}: cannot read the file: {error.strerror}. Restore it, or remove it from the dataset."
        ) from error


def combine_checksums(checksums: Iterable[int]) -> str:
    """Return a digest of `checksums` that ignores their order and duplicates."""
    return hashlib.sha256(str(sorted(set(checksums))).encode()).hexdigest()[:16]
