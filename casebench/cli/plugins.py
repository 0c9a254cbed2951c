"""`casebench --plugin`: run a user's Python file, which registers methods."""

import runpy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from casebench.core.errors import CasebenchError, summarize_exception
from casebench.core.user_code import prepend_import_path
from casebench.methods.plugin_source import compute_source_digest, find_source_files
from casebench.methods.registry import METHODS

plugin_option = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.py",
    help="Run this file first, to register methods of your own. May be repeated.",
)


def load_plugins(paths: Iterable[Path]) -> None:
    """Run each of `paths`. A plugin can import the modules beside it until the current command ends."""
    for path in paths:
        source_files = find_source_files(path)
        click.get_current_context().with_resource(_enable_sibling_imports(path.resolve(), source_files))
        previous_specs = dict(METHODS)
        try:
            runpy.run_path(str(path))
        except Exception as error:  # a user's code may raise anything
            raise CasebenchError(
                f"{path} failed ({summarize_exception(error)}). Run it with python to see the traceback."
            ) from error
        for name, spec in METHODS.items():
            if spec is not previous_specs.get(name):  # the plugin may configure a method that it only imports
                all_files = tuple(sorted({*source_files, *spec.source_files}))
                digest = compute_source_digest(file.read_bytes() for file in all_files)
                METHODS[name] = spec._replace(source_files=all_files, source_digest=digest)


@contextmanager
def _enable_sibling_imports(plugin_path: Path, source_files: tuple[Path, ...]) -> Iterator[None]:
    """Put the directory of `plugin_path` on `sys.path`, and unload the modules imported from it on exit."""
    directory = plugin_path.parent
    sibling_files = {
        path.relative_to(directory).parts[0].removesuffix(".py"): path
        for path in source_files
        if path != plugin_path and path.is_relative_to(directory)
    }
    for name, path in sibling_files.items():
        loaded_file = getattr(sys.modules.get(name), "__file__", None)
        if loaded_file and not any(map(Path(loaded_file).resolve().is_relative_to, (directory / name, path))):
            raise CasebenchError(
                f"{plugin_path} imports {path}, but a module {name!r} is already loaded from {loaded_file}. "
                "Rename one of them."
            )
    new_names = sibling_files.keys() - sys.modules.keys()
    try:
        with prepend_import_path(directory):
            yield
    finally:
        for name in list(sys.modules):
            if name.partition(".")[0] in new_names:
                del sys.modules[name]
