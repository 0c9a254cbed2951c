"""`make_probe`: render the dataset of image pairs that differ in one factor."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from casebench.core.files import StrPath
from casebench.core.process_pool import open_pool
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import check_int_range
from casebench.synthesis.probe.config import (
    DEFAULT_IDENTITY_COUNT,
    MAX_IDENTITY_COUNT,
)
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.summary import GenerationSummary

if TYPE_CHECKING:
    pass

MIN_IDENTITIES_PER_WORKER = 10


def make_probe(
    out: StrPath,
    *,
    identities: int = DEFAULT_IDENTITY_COUNT,
    seed: int = 0,
    labels: Iterable[str] = (),
    workers: int | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> GenerationSummary:
    """Render the probe dataset into `out`, or resume it there. `labels` are as for `render_smpl`."""
    identity_count = check_int_range("identities", identities, 2, MAX_IDENTITY_COUNT)
    config = SmplReidConfig(
        train_identities=0, test_identities=identity_count, seed=seed, labels=tuple(labels)
    )
    with open_pool(
        "casebench.synthesis.probe.outputs", identity_count, MIN_IDENTITIES_PER_WORKER, workers
    ) as pool:
        # Imported after the pool has started, so that this process and the workers import concurrently.
        from threadpoolctl import threadpool_limits

        from casebench.synthesis.probe.plan import ProbePlan
        from casebench.synthesis.runner import run_plan
        from casebench.synthesis.smpl_reid.sources import AssetPaths, open_sources

        with threadpool_limits(1):
            sources, _ = open_sources(config, AssetPaths(), pool)
            return run_plan(ProbePlan(config, sources), Path(out), pool, force, progress)
