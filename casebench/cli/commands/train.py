"""`casebench train`."""

import os
import shlex
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import (
    PATH,
    device_option,
    keypoints_option,
    make_training_options,
    precision_option,
)
from casebench.methods.config import GENERATOR_INPUTS
from casebench.methods.registry import METHODS
from casebench.scoring.config import METRICS


@click.command()
@click.argument("method", type=str.lower, required=False)
@click.option("--dataset", type=PATH, help="A dataset directory or CSV.")
@click.option("--out", type=PATH, help="Run directory.  [default: runs/METHOD]")
@make_training_options(preset="standard")
@click.option(
    "--seed", type=int, help="Seeds the initial weights, the sampler and the augmentation.  [default: 0]"
)
@click.option(
    "--metric",
    type=click.Choice(METRICS),
    help="Match on the raw feature, or by cosine after batch norm.  [default: the method's]",
)
@click.option(
    "--without",
    multiple=True,
    type=click.Choice(list(dict.fromkeys(part for spec in METHODS.values() for part in spec.components))),
    help="Disable a component of casenet, casenet-plus or bot. May be repeated.",
)
@click.option(
    "--generator-input",
    type=click.Choice(GENERATOR_INPUTS),
    help="CASE-Net's generator takes the pooled feature or a 4x2 map.  [default: vector]",
)
@click.option(
    "--hold-out",
    type=int,
    metavar="N",
    help="Hold out N training identities for validation, in held-out.csv.",
)
@click.option("--val-dataset", type=PATH, help="Score this dataset during training, into validation.csv.")
@click.option(
    "--eval-every", type=int, metavar="N", help="Steps between validations.  [default: a quarter of the run]"
)
@keypoints_option
@device_option
@precision_option
@click.option("--force", is_flag=True, help="Train from step 0, replacing any run in --out.")
def train(**options: Any) -> None:
    """Train a METHOD, such as casenet.

    `casebench methods` lists the methods. Run the same command again to resume an interrupted run. With
    --config RUN/run.json, it repeats that run. For several GPUs, start it with torchrun.
    """
    from casebench.training.api import train as train_method

    if click.get_current_context().get_parameter_source("precision") is ParameterSource.DEFAULT:
        del options["precision"]  # so that a config's applies
    disable_malloc_trim()
    with open_progress_bar() as progress:
        run = train_method(**options, progress=progress, log=partial(echo, err=True))
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only the main process prints
        embed_args = [
            run.folder,
            "--dataset",
            options["dataset"] or run.inputs["dataset"],
            "--out",
            f"{run.name}.npz",
        ]
        echo(
            f"{run.folder}: {run.settings.method} on {run.settings.backbone}, {run.settings.steps:,} steps. "
            f"See {run.folder / 'curves.png'}. Next:\n  casebench embed {shlex.join(map(str, embed_args))}"
        )
