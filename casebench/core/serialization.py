"""Versioned JSON metadata, and npz files that are read without unpickling."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.lib.npyio import NpzFile

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath


def check_format_version(path: StrPath, version: object, max_version: int) -> None:
    """Raise CasebenchError unless `version`, an integer or its text, is from 1 to `max_version`."""
    if str(version) not in map(str, range(1, max_version + 1)):
        raise CasebenchError(
            f"{path} has format version {version}, and this casebench reads up to {max_version}. "
            "Upgrade casebench."
        )


@contextmanager
def open_versioned_json(path: Path, max_version: int, hint: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON object in `path`.

    A missing or mistyped field, also within the block, raises a CasebenchError that ends with `hint`.
    """
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields["format_version"], int):
            raise TypeError("'format_version' is not an integer")
        check_format_version(path, fields["format_version"], max_version)
        yield fields
    except (ValueError, KeyError, TypeError, ArithmeticError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CasebenchError(
            f"{path} is damaged, or casebench did not write it ({reason}). Restore it, or {hint}."
        ) from error


@contextmanager
def open_npz(path: Path, hint: str, max_bytes: int) -> Iterator[NpzFile]:
    """Open `path` for lazy reading. Any exception in the block becomes an error that ends in `hint`."""
    with (
        translate_numpy_errors(path, hint),
        path.open("rb") as file,
        NpzFile(file, allow_pickle=False) as archive,
    ):
        assert archive.zip is not None
        if sum(member.file_size for member in archive.zip.infolist()) > max_bytes:
            raise ValueError(f"it unpacks to more than {max_bytes / 1e9:.0f} GB")
        yield archive


@contextmanager
def translate_numpy_errors(path: Path, hint: str) -> Iterator[None]:
    """Convert any exception in the block to a CasebenchError that names `path` and ends with `hint`."""
    try:
        yield
    except CasebenchError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each raise their own exception types
        reason = getattr(error, "strerror", None) or str(error).strip("'")
        if "allow_pickle" in reason:
            reason = "it holds Python objects, which could run code when loaded"
        raise CasebenchError(f"{path}: cannot read it: {reason}. {hint}") from error
