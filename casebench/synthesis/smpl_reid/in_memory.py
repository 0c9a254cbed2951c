"""`sample_rows` and `render_rows`: SMPL-reID without files."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from casebench.core.files import StrPath
from casebench.core.validation import to_portrait_size
from casebench.synthesis.smpl_reid.config import SmplReidConfig, choose_default_shapes
from casebench.synthesis.smpl_reid.config_resolution import resolve_config
from casebench.synthesis.smpl_reid.manifest_rows import RowInput, read_manifest_rows
from casebench.synthesis.smpl_reid.plan import SmplPlan
from casebench.synthesis.smpl_reid.scenes import build_scenes
from casebench.synthesis.smpl_reid.sources import AssetPaths, open_local_sources


def sample_rows(
    overrides: Mapping[str, Any] | None = None,
    *,
    config: StrPath | None = None,
    smpl: StrPath | None = None,
    amass: StrPath | None = None,
    babel: StrPath | None = None,
    backgrounds: StrPath | None = None,
    textures: StrPath | None = None,
) -> pl.DataFrame:
    """Return the manifest that `render_smpl` would write. `overrides` holds config keys and factors."""
    asset_paths = AssetPaths(smpl, amass, babel, backgrounds, textures)
    resolved = resolve_config(config, {}, overrides, choose_default_shapes(smpl, amass))
    sources = open_local_sources(resolved.require_sampled_config(), asset_paths)
    sources.check_stored_sources(resolved.stored_sources)
    return pl.concat(SmplPlan(resolved.config, sources).iter_manifest_chunks())


def render_rows(
    rows: RowInput,
    size: tuple[int, int] = (SmplReidConfig.width, SmplReidConfig.height),
    *,
    smpl: StrPath | None = None,
    amass: StrPath | None = None,
    babel: StrPath | None = None,
    backgrounds: StrPath | None = None,
    textures: StrPath | None = None,
) -> np.ndarray:
    """Return the images of manifest `rows`, in order, as uint8 RGB shaped (len(rows), height, width, 3).

    `rows` is a Polars DataFrame, a list of dicts, or a CSV or Parquet file.
    """
    manifest_rows = read_manifest_rows(rows)
    table = manifest_rows.table
    width, height = to_portrait_size(size)
    config = SmplReidConfig(
        width=width,
        height=height,
        shapes="subjects" if "subject" in table.columns else "sampled",
        manifest_digest=manifest_rows.compute_digest(),
    )
    sources = open_local_sources(config, AssetPaths(smpl, amass, babel, backgrounds, textures))
    manifest_rows.check_sources(sources)
    images = np.empty((len(table), height, width, 3), np.uint8)
    with threadpool_limits(1):  # the same summation order as in `render_smpl`
        for scene in build_scenes(table.with_row_index().iter_rows(named=True), config, sources):
            images[scene.row["index"]] = scene.render_image()[..., :3]
    return images
