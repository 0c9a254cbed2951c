"""`casebench render-smpl`."""

from typing import Any

import click
from click.core import ParameterSource

from casebench.cli.console import open_progress_bar, print_generation_summary
from casebench.cli.options import (
    FILE,
    PATH,
    asset_path_options,
    config_option,
    parse_size,
    scheduler_option,
    set_option,
    workers_option,
)
from casebench.synthesis.smpl_reid.config import (
    CHANGES,
    LABELS,
    PRESETS,
    REALISM,
    RENDERERS,
    SHAPES,
    VARIATIONS,
    SmplReidConfig,
)


@click.command("render-smpl")
@click.option("--out", type=PATH, default="data/smpl-reid", help="Output directory.")
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS), case_sensitive=False),
    default="paper",
    help="paper is the benchmark, with the defaults below; pretrain is for transfer to real images; "
    "video has tracklets.",
)
@click.option("--identities", type=int, help="Total identities, split evenly.  [default: 100]")
@click.option("--train-identities", type=int, help="Training identities.  [default: 50]")
@click.option("--test-identities", type=int, help="Test identities.  [default: 50]")
@click.option("--views", default=SmplReidConfig.views, help="Cameras around each identity.")
@click.option("--poses", default=SmplReidConfig.poses, help="Poses over one stride; every fifth is a query.")
@click.option(
    "--frames", default=SmplReidConfig.frames, help="Consecutive frames from each pose on: a tracklet."
)
@click.option(
    "--size",
    default="128x256",
    callback=parse_size,
    metavar="WxH",
    help="Image size; the longer side is the height.",
)
@click.option(
    "--seed", default=SmplReidConfig.seed, help="Another seed gives other identities, as for validation."
)
@click.option(
    "--change",
    type=click.Choice(CHANGES, case_sensitive=False),
    default=SmplReidConfig.change,
    help="What differs between a test identity's views: nothing; colours and patterns; the garments too; "
    "or everything but body shape.",
)
@click.option("--train-outfits", default=SmplReidConfig.train_outfits, help="Outfits per training identity.")
@click.option(
    "--labels",
    default="",
    metavar="LIST",
    help=f"Labels to write, or to add in place: any of {','.join(LABELS)}.",
)
@click.option(
    "--realism",
    default="",
    metavar="LIST",
    help=f"Surveillance camera effects: any of {', '.join(REALISM)}; or all.",
)
@click.option(
    "--variation",
    default="",
    metavar="LIST",
    help=f"Changes to the scenes and the population: any of {', '.join(VARIATIONS)}; or all.",
)
@config_option
@set_option
@click.option("--from-manifest", type=FILE, help="Render these rows: an edited copy of a manifest.csv.")
@asset_path_options
@click.option(
    "--shapes",
    type=click.Choice(SHAPES, case_sensitive=False),
    help="Source of SMPL body shapes.  [default: subjects with --smpl and --amass, else sampled]",
)
@click.option(
    "--renderer",
    type=click.Choice(RENDERERS, case_sensitive=False),
    default=SmplReidConfig.renderer,
    help="pyrender renders through OpenGL, as the paper did.",
)
@click.option("--backgrounds", type=PATH, metavar="DIR", help="Directory of background images.")
@click.option("--textures", type=PATH, metavar="DIR", help="Directory of garment images to dress people in.")
@click.option(
    "--backdrop-per-identity",
    is_flag=True,
    help="Use one background per identity, as the paper does. Models can then match on backgrounds.",
)
@workers_option
@scheduler_option
@click.option(
    "--force",
    is_flag=True,
    help="Replace another dataset in --out, or restore a modified one. Modified files are backed up.",
)
def render_smpl(**options: Any) -> None:
    """Render SMPL-reID: synthetic pedestrians who change clothes.

    Needs no download. Run the same command again to resume an interrupted run.

    --set takes a config key or a factor from `casebench factors`. A factor's value is a constant (pitch=45),
    a range (pitch=0:60) or a list (top=tee,coat). --config also takes a dataset's dataset.json.
    """
    from casebench.synthesis.smpl_reid import api

    # A flag's default must not override --config.
    get_source = click.get_current_context().get_parameter_source
    explicit_options = {
        name: value for name, value in options.items() if get_source(name) is not ParameterSource.DEFAULT
    }
    with open_progress_bar() as progress:
        summary = api.render_smpl(**explicit_options, progress=progress)
    print_generation_summary(summary)
