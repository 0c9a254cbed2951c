"""`casebench make-divmarket`."""

from typing import Any

import click

from casebench.cli.console import open_progress_bar, print_generation_summary
from casebench.cli.options import PATH, scheduler_option, workers_option
from casebench.recolour.regions import LABEL_SCHEMES
from casebench.synthesis.div_market.config import DivMarketConfig


@click.command("make-divmarket")
@click.option(
    "--market", type=PATH, help="Market-1501 as unpacked, or another dataset.  [default: in ./data]"
)
@click.option("--out", type=PATH, help="Output directory.  [default: data/div-market]")
@click.option("--identities", default=DivMarketConfig.identities, help="Number of test identities.")
@click.option(
    "--images", type=int, help="Query and gallery images in all.  [default: 24732 for 200 identities]"
)
@click.option(
    "--seed", default=DivMarketConfig.seed, help="Seed for the identities, source images and outfits."
)
@click.option(
    "--masks", type=PATH, metavar="DIR", help="Use your own parsing: a PNG label map for each image."
)
@click.option(
    "--mask-labels",
    type=click.Choice(list(LABEL_SCHEMES), case_sensitive=False),
    default="casebench",
    help="The label scheme of --masks.",
)
@click.option(
    "--control", is_flag=True, help="Write the same plan without recolouring, to data/div-market-control."
)
@workers_option
@scheduler_option
@click.option(
    "--force", is_flag=True, help="Replace a different dataset in --out. Only its files are deleted."
)
def make_divmarket(**options: Any) -> None:
    """Make Div-Market: Market-1501's test identities in recoloured clothes.

    Market-1501 is only read. Run the same command again to resume an interrupted run.
    """
    from casebench.synthesis.div_market import api

    with open_progress_bar() as progress:
        summary = api.make_divmarket(**options, progress=progress)
    print_generation_summary(summary)
