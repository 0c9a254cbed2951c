"""`casebench embed`."""

import shlex
from pathlib import Path
from typing import Any

import click

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import FILE, PATH, model_options
from casebench.core.output_paths import check_output_paths
from casebench.datasets.constants import GREY_SPLITS


@click.command()
@click.argument("model")
@click.option(
    "--dataset",
    "dataset_path",
    type=PATH,
    required=True,
    help="A dataset's directory or CSV, or a directory of images.",
)
@click.option("--out", type=FILE, default="submissions.csv", help="CSV, or the smaller and faster .npz.")
@click.option("--grey", type=click.Choice(list(GREY_SPLITS)), help="Convert these images to grey first.")
@click.option("--name", help="The method's name in tables.  [default: the model's]")
@model_options
@click.option("--force", is_flag=True, help="Replace --out if it exists.")
def embed(model: str, dataset_path: Path, out: Path, force: bool, **options: Any) -> None:
    """Write a submission from MODEL.

    MODEL is a name from `casebench models`, a run directory, histogram, hog, lomo, a timm model's name, a
    Hugging Face model's id or directory, an ONNX file, or your own code as module:callable or
    file.py:callable. Your own model needs --size, and either --range or --mean and --std.
    """
    check_output_paths(files=[out], force=force)  # the library function checks `out` against the inputs
    from casebench.datasets.blind.reader import BlindDirectory
    from casebench.datasets.image_directory import ImageDirectory
    from casebench.inference import api as inference
    from casebench.inference.loading import is_descriptor
    from casebench.synthesis.probe.config import is_probe_dataset

    if not is_descriptor(model):
        disable_malloc_trim()
    dataset = inference.load_dataset_or_images(dataset_path)
    with open_progress_bar() as progress:
        inference.embed(model, dataset, out, **options, progress=progress)
    if isinstance(dataset, ImageDirectory):
        echo(f"Wrote {out}: {len(dataset.names):,} images without labels, as {dataset_path} is no dataset.")
    elif isinstance(dataset, BlindDirectory):
        echo(f"Wrote {out}. Send it to the organiser of the blind test, who has the labels.")
    else:
        command = "probe" if is_probe_dataset(dataset) else "evaluate"
        arguments = shlex.join([str(out), "--dataset", str(dataset_path)])
        echo(f"Wrote {out}. Next:\n  casebench {command} {arguments}")
