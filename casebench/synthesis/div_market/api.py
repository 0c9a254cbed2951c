"""`make_divmarket`: build Div-Market."""

from dataclasses import replace
from pathlib import Path

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_directory import check_output_directory
from casebench.core.progress import Progress, ignore_progress
from casebench.datasets.constants import METADATA_FILE
from casebench.datasets.metadata import read_metadata
from casebench.synthesis.dask_pool import open_local_or_dask_pool
from casebench.synthesis.div_market.config import EDITION, RETIRED_EDITIONS, DivMarketConfig
from casebench.synthesis.summary import GenerationSummary

MIN_IMAGES_PER_WORKER = 1500  # fewer take less time than starting a process


def make_divmarket(
    market: StrPath | None = None,
    out: StrPath | None = None,
    *,
    identities: int = DivMarketConfig.identities,
    images: int | None = None,
    seed: int = DivMarketConfig.seed,
    masks: StrPath | None = None,
    mask_labels: str = "casebench",
    control: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> GenerationSummary:
    """Write Div-Market to `out`, or resume it. The arguments are the command's options."""
    config = DivMarketConfig.from_options(identities, images, seed, control)
    default_directory = "data/div-market-control" if config.control else "data/div-market"
    output_directory = Path(default_directory if out is None else out)
    with open_local_or_dask_pool(
        workers, scheduler, "casebench.synthesis.div_market.outputs", config.images, MIN_IMAGES_PER_WORKER
    ) as pool:
        # Imported only now, so that the workers start up concurrently.
        from casebench.synthesis.derived import check_source_preserved
        from casebench.synthesis.div_market.masks import UserMasks
        from casebench.synthesis.div_market.plan import DivMarketPlan
        from casebench.synthesis.div_market.source import open_source
        from casebench.synthesis.runner import run_plan

        source = open_source(None if market is None else Path(market))
        if scheduler:  # the workers have working directories of their own
            source = replace(source, root=source.root.absolute())
            masks = masks and Path(masks).absolute()
        user_masks = None if masks is None else UserMasks(Path(masks), mask_labels)
        check_source_preserved(source, [output_directory], user_masks.directory if user_masks else None)
        if not force:
            _reject_retired_edition(output_directory)
        plan = DivMarketPlan(config, source, user_masks, pool, progress)
        return run_plan(plan, output_directory, pool, force, progress)


def _reject_retired_edition(directory: Path) -> None:
    """Raise if `directory` holds an earlier edition, since replacing that cannot be undone."""
    if not check_output_directory(directory, METADATA_FILE):
        return
    edition = read_metadata(directory).edition
    if edition.startswith(RETIRED_EDITIONS):
        raise CasebenchError(
            f"{directory} holds edition {edition}, which casebench still loads and scores but can no longer "
            f"generate or resume. Set --out to another directory for {EDITION}. --force (force=True) would "
            "delete the stored edition."
        )
