"""A best-effort JSON cache of expensive results, in the user's cache directory."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from casebench.core.errors import CasebenchError
from casebench.core.files import atomic_write


def read_cache(namespace: str, key: bytes) -> Any:
    """Return the value cached under `key`, or None. `namespace` should end in a format version."""
    with suppress(OSError, ValueError):
        return json.loads(_get_cache_path(namespace, key).read_bytes())


def write_cache(namespace: str, key: bytes, value: Any) -> None:
    with suppress(OSError, CasebenchError):
        path = _get_cache_path(namespace, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(value).encode())


def _get_cache_path(namespace: str, key: bytes) -> Path:
    return user_cache_path("casebench") / f"{namespace}-{hashlib.sha256(key).hexdigest()[:24]}.json"
