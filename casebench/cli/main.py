"""The `casebench` command. Commands import the library only when they run, which keeps `--help` fast."""

import atexit
import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import click

from casebench.cli.commands.audit import audit
from casebench.cli.commands.benchmark import benchmark
from casebench.cli.commands.demo import demo
from casebench.cli.commands.embed import embed
from casebench.cli.commands.evaluate import evaluate
from casebench.cli.commands.explain import explain
from casebench.cli.commands.export_blind import export_blind
from casebench.cli.commands.export_dataset import export_dataset
from casebench.cli.commands.export_mesh import export_mesh
from casebench.cli.commands.export_onnx import export_onnx
from casebench.cli.commands.factors import factors
from casebench.cli.commands.leaderboard import leaderboard
from casebench.cli.commands.make_divmarket import make_divmarket
from casebench.cli.commands.make_grey import make_grey
from casebench.cli.commands.make_validation import make_validation
from casebench.cli.commands.methods import methods
from casebench.cli.commands.models import models
from casebench.cli.commands.probe import probe
from casebench.cli.commands.render_smpl import render_smpl
from casebench.cli.commands.search import search
from casebench.cli.commands.show import show
from casebench.cli.commands.table import table
from casebench.cli.commands.train import train
from casebench.cli.plugins import load_plugins, plugin_option
from casebench.core.errors import CasebenchError, escape_control_characters


class CommandGroup(click.Group):
    """Reports user errors as one message with exit status 1, and lists commands with complete summaries."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _translate_errors():
                return super().invoke(ctx)
        except click.ClickException as error:
            error.message = escape_control_characters(error.message)  # type: ignore[misc]
            raise

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # click truncates each summary to one line; write_dl wraps it instead.
        rows = [
            (name, self.commands[name].get_short_help_str(sys.maxsize)) for name in self.list_commands(ctx)
        ]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except CasebenchError as error:
        raise click.ClickException(str(error)) from error
    except MemoryError as error:
        raise click.ClickException("Out of memory. Use smaller or fewer input files.") from error
    except BrokenPipeError:
        raise  # click exits without a message when the reader has closed the pipe
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        hint = "Check the path, its permissions and the free space on its disk."
        raise click.ClickException(f"{location}{error.strerror or error}. {hint}") from error


def _skip_final_garbage_collection() -> None:
    """Save the 0.2 s that collecting numba's objects takes at exit."""
    if "triton" not in sys.modules:  # Triton, which PyTorch imports, would report its objects as leaks
        gc.freeze()


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="casebench")
@plugin_option
def main(plugins: tuple[Path, ...]) -> None:
    """Build and score clothes-changing person re-identification benchmarks.

    Implements SMPL-reID, Div-Market and CASE-Net from the paper "Learning Shape Representations for Clothing
    Variations in Person Re-Identification".
    """
    atexit.register(_skip_final_garbage_collection)
    for stream in (sys.stdout, sys.stderr):  # a file name may not be encodable on the terminal
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # read_image enforces its own, higher limit on the pixel count.
    warnings.filterwarnings("ignore", message=".*decompression bomb", module="PIL")
    load_plugins(plugins)


main.add_command(demo)
main.add_command(render_smpl)
main.add_command(factors)
main.add_command(make_divmarket)
main.add_command(make_grey)
main.add_command(make_validation)
main.add_command(train)
main.add_command(embed)
main.add_command(search)
main.add_command(models)
main.add_command(evaluate)
main.add_command(methods)
main.add_command(benchmark)
main.add_command(probe)
main.add_command(explain)
main.add_command(audit)
main.add_command(show)
main.add_command(table)
main.add_command(export_blind)
main.add_command(leaderboard)
main.add_command(export_dataset)
main.add_command(export_mesh)
main.add_command(export_onnx)
