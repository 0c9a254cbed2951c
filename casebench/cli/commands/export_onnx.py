"""`casebench export-onnx`."""

from pathlib import Path

import click

from casebench.cli.console import echo
from casebench.cli.options import FILE, PATH
from casebench.core.output_paths import check_output_paths


@click.command("export-onnx")
@click.argument("run", type=PATH)
@click.option("--out", type=FILE, default="encoder.onnx", help="The .onnx file to write.")
@click.option("--force", is_flag=True, help="Replace --out if it exists.")
def export_onnx(run: Path, out: Path, force: bool) -> None:
    """Export a run's encoder to ONNX.

    RUN is a run directory, or a name from `casebench models`. The file takes RGB values from 0 to 255.
    """
    check_output_paths(files=[out], force=force)  # the library function checks `out` against the inputs
    from casebench.inference import onnx_export

    relative_error = onnx_export.export_onnx(run, out)
    echo(f"Wrote {out}. Its outputs match PyTorch's within {relative_error:.0e} of the largest value.")
