"""Options and parameter types that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from casebench.core.config import parse_assignments
from casebench.core.validation import to_portrait_size
from casebench.inference.constants import INFERENCE_PRECISIONS
from casebench.methods.config import INPUT_RANGES, PRECISIONS, PRESETS, RESIZE_FILTERS
from casebench.scoring.config import METRICS

PATH = click.Path(path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)

workers_option = click.option(
    "--workers", type=int, help="Worker processes. The images do not depend on it.  [default: all cores]"
)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address, as in tcp://HOST:8786."
)

config_option = click.option(
    "--config", type=FILE, help="A TOML or JSON config. Flags and --set override it."
)
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda context, option, assignments: parse_assignments(assignments),
    help="Override one config key. May be repeated.",
)

device_option = click.option("--device", default="auto", help="cpu, cuda, cuda:N or mps; auto prefers a GPU.")
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="auto",
    help="auto uses bf16 if the hardware has it; fp32 also disables TF32.",
)

keypoints_option = click.option(
    "--keypoints",
    type=FILE,
    help="For fd-gan: a CSV of keypoints.  [default: a rendered dataset's labels]",
)


def combine_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that applies `options`, which keep their order in --help."""

    def apply_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def parse_size(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    """Return `text` as (width, height), taking the longer side as the height."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})\s*[xX,]\s*(\d{1,9})", text.strip())
    if not match:
        raise click.BadParameter(f"{text!r} is not WIDTHxHEIGHT, such as 128x256.")
    return to_portrait_size(map(int, match.groups()))


def make_training_options(preset: str) -> Callable[[Any], Any]:
    """Return a decorator that adds the shared options, with `preset` as the default preset."""
    default_hint = "  [default: the preset's]"
    return combine_options(
        click.option(
            "--preset",
            type=click.Choice(list(PRESETS)),
            help="The training budget. On two cores, casenet-plus takes about 7 minutes with quick and "
            f"45 with standard; paper needs a GPU.  [default: {preset}]",
        ),
        click.option("--steps", type=int, help="Number of training steps." + default_hint),
        click.option(
            "--epochs", type=int, help="Number of passes over the training images, in place of --steps."
        ),
        click.option("--backbone", metavar="NAME", help="A timm model name." + default_hint),
        click.option(
            "--weights",
            metavar="PATH",
            help="Initial backbone weights: a file, a run directory, a name from `casebench models`, or "
            "'random'.  [default: pretrained]",
        ),
        click.option("--size", callback=parse_size, metavar="WxH", help="Input size." + default_hint),
        click.option("--identities-per-batch", type=int, metavar="P", help="[default: the backbone's]"),
        click.option("--lr", type=float, help="The backbone's learning rate.  [default: the backbone's]"),
        config_option,
        set_option,
    )


asset_path_options = combine_options(
    click.option("--smpl", type=PATH, help="SMPL, SMPL-H or SMPL-X model file or directory, for bodies."),
    click.option("--amass", type=PATH, help="Directory of AMASS files, for walking motion."),
    click.option("--babel", type=PATH, help="Keep only the AMASS walks that these BABEL labels confirm."),
)


def parse_numbers(context: click.Context, option: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else list(map(float, text.replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers, such as 0.485,0.456,0.406.") from None


model_options = combine_options(
    click.option(
        "--size", callback=parse_size, metavar="WxH", help="Your model's input size, such as 128x256."
    ),
    click.option(
        "--range", type=click.Choice(INPUT_RANGES, case_sensitive=False), help="Your model's input range."
    ),
    click.option(
        "--mean", callback=parse_numbers, metavar="R,G,B", help="Subtracted from your model's 0-1 input."
    ),
    click.option("--std", callback=parse_numbers, metavar="R,G,B", help="Divides the input, after --mean."),
    click.option("--flip", is_flag=True, help="Average the embeddings of each image and its mirror image."),
    click.option(
        "--resize",
        type=click.Choice(RESIZE_FILTERS),
        default="bilinear",
        help="The resize filter used in training.",
    ),
    click.option(
        "--weights", type=PATH, help="A checkpoint or run, for a timm model.  [default: pretrained]"
    ),
    click.option("--metric", type=click.Choice(METRICS), help="[default: the model's own, else euclidean]"),
    click.option("--batch-size", type=int, help="Images per batch.  [default: depends on the device]"),
    device_option,
    click.option(
        "--precision",
        type=click.Choice(INFERENCE_PRECISIONS),
        default="auto",
        help="auto uses bf16 if the hardware has it; fp32 also disables TF32; int8 speeds up a ViT on a CPU.",
    ),
)
