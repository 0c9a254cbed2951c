"""Helpers for the tests of rendered datasets."""

from functools import cache

import numpy as np
import polars as pl

from casebench.core.process_pool import ProcessPool
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.plan import SmplPlan
from casebench.synthesis.smpl_reid.scenes import build_scenes
from casebench.synthesis.smpl_reid.sources import AssetPaths, open_sources


@cache
def get_built_in_sources():
    return open_sources(SmplReidConfig(), AssetPaths(), ProcessPool(1, ""))[0]


def build_plan_table(**config_fields):
    return pl.concat(SmplPlan(SmplReidConfig(**config_fields), get_built_in_sources()).iter_manifest_chunks())


def build_table_scenes(table, config, sources=None):
    for _, identity_rows in table.group_by("identity", maintain_order=True):
        yield from build_scenes(identity_rows.to_dicts(), config, sources or get_built_in_sources())


def read_directory_contents(directory):
    """Return the bytes of every file under `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def compute_psnr(actual, expected):
    return 10 * np.log10(255**2 / max(np.mean((actual.astype(float) - expected) ** 2), 1e-9))
