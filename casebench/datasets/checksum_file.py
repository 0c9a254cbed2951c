"""The checksum file of a generated dataset: which files casebench wrote, and with what contents."""

import hashlib
import re
from collections.abc import Iterable
from io import FileIO
from pathlib import Path

from casebench.core.files import atomic_write, translate_write_errors
from casebench.core.output_directory import TEMPORARY_DIRECTORY

CHECKSUM_FILE = ".casebench.sha256"
_ENTRY_PATTERN = re.compile(r"^([0-9a-f]{64})  (.+)\n", re.MULTILINE)


def compute_sha256(blocks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


class ChecksumFile:
    """SHA-256 digests by relative path, stored in the format of `sha256sum`.

    An entry is appended before its file is renamed into place, so an interrupted run leaves no file unlisted.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / CHECKSUM_FILE
        self.digests: dict[str, str] = {}
        self._append_file: FileIO | None = None
        if self.path.exists():
            with self.path.open(encoding="utf-8", errors="replace") as file:
                self.digests = {match[2]: match[1] for match in map(_ENTRY_PATTERN.match, file) if match}

    def save(self) -> None:
        """Rewrite the file in sorted order, so that its bytes do not depend on the order of the writes."""
        self.close()
        with atomic_write(self.path, self.path.parent / TEMPORARY_DIRECTORY) as file:
            file.writelines(self._format_entry(name) for name in sorted(self.digests))

    def open_for_append(self) -> None:
        self.save()  # drops an entry that an interrupted run left incomplete
        self._append_file = self.path.open("ab", buffering=0)

    def append_entry(self, name: str, digest: str) -> None:
        """Record `digest` for the file `name`. Thread-safe: each entry is one unbuffered append."""
        assert self._append_file is not None
        self.digests[name] = digest
        with translate_write_errors(self.path):
            self._append_file.write(self._format_entry(name))

    def close(self) -> None:
        if self._append_file:
            self._append_file.close()

    def _format_entry(self, name: str) -> bytes:
        return f"{self.digests[name]}  {name}\n".encode()
