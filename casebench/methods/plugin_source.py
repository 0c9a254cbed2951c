"""The source files of a plugin, and their digest. This module imports nothing heavy."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path


def find_source_files(path: Path) -> tuple[Path, ...]:
    """Return `path` and every file that it imports from its directory or package, directly or indirectly.

    Imports are read from the source, so those inside functions count, and `importlib` calls do not.
    """
    path = path.resolve()
    import_root = path.parent
    while (import_root / "__init__.py").is_file() and import_root != import_root.parent:
        import_root = import_root.parent
    source_files: set[Path] = set()
    pending_files = [path]
    while pending_files:
        source_file = pending_files.pop()
        if source_file not in source_files and source_file.is_file():
            source_files.add(source_file)
            pending_files += _list_import_candidates(source_file, {path.parent, import_root})
    return tuple(sorted(source_files))


def compute_source_digest(sources: Iterable[bytes]) -> str:
    """Return a digest of the contents of `sources`, whatever their order and line endings."""
    checksums = sorted(hashlib.sha256(source.replace(b"\r\n", b"\n")).digest() for source in sources)
    return hashlib.sha256(b"".join(checksums)).hexdigest()[:16]


def _list_import_candidates(source_file: Path, import_roots: set[Path]) -> Iterator[Path]:
    """Yield the paths at which the import statements of `source_file` could find a module."""
    try:
        tree = ast.parse(source_file.read_bytes())
    except SyntaxError, ValueError:  # such a file cannot be imported, so it imports nothing
        return
    for node in ast.walk(tree):
        directories = import_roots
        if isinstance(node, ast.Import):
            module_names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            if node.level:
                directories = set(source_file.parents[node.level - 1 : node.level])
        else:
            continue
        for module_name in module_names:
            components = module_name.strip(".").split(".")
            if components[0] == "casebench":  # a plugin may lie beside a checkout
                continue
            for directory in directories:
                for component in components:
                    yield directory / f"{component}.py"
                    directory /= component
                    yield directory / "__init__.py"
