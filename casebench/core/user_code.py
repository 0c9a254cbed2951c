"""Running a user's own Python files: their imports and their errors."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType


@contextmanager
def prepend_import_path(directory: Path) -> Iterator[None]:
    """Put `directory` first on `sys.path` within the block, as `python FILE` does for a script."""
    entry = str(directory.resolve())
    sys.path.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the user's code may have removed it
            sys.path.remove(entry)


class SiblingImports:
    """The modules that one Python file imports from its own directory.

    They are in `sys.modules` only while that file's code runs. Otherwise two model files, each beside a
    different `network.py`, would silently share the first.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        outer_names = set(sys.modules)
        sys.modules.update(
            {name: module for name, module in self._modules.items() if name not in outer_names}
        )
        with prepend_import_path(self._directory):
            try:
                yield
            finally:
                new_names = sys.modules.keys() - outer_names
                sibling_names = {name for name in new_names if self._is_sibling(sys.modules[name])}
                for name in new_names:
                    if name.partition(".")[0] in sibling_names:
                        self._modules[name] = sys.modules.pop(name)

    def _is_sibling(self, module: ModuleType) -> bool:
        spec = getattr(module, "__spec__", None)
        if spec is None:
            return False
        locations = spec.submodule_search_locations or [spec.origin]
        return any(location and Path(location).parent == self._directory for location in locations)


def format_exception(error: Exception) -> str:
    """Return the type and the whole message of `error` on one line, without terminal colour codes."""
    message = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    return f"{type(error).__name__}: {' '.join(message.split())}"
