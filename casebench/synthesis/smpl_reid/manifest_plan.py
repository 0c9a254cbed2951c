"""The plan of a dataset that is rendered from a user's manifest rows."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from casebench.core.csv_table import quote_names
from casebench.core.errors import CasebenchError
from casebench.datasets.metadata import DatasetMetadata
from casebench.synthesis.runner import build_market_stem
from casebench.synthesis.smpl_reid.config import DATASET_NAME, SmplReidConfig
from casebench.synthesis.smpl_reid.data_card import format_manifest_data_card
from casebench.synthesis.smpl_reid.manifest_rows import LABEL_COLUMNS, ManifestRows, read_manifest_rows
from casebench.synthesis.smpl_reid.outfit_labels import OUTFIT_FACTORS, relabel_outfits
from casebench.synthesis.smpl_reid.outputs import add_path_columns, render_files
from casebench.synthesis.smpl_reid.plan import CUSTOM_EDITION, PREVIEW_IDENTITY_COUNT, ROWS_PER_CHUNK
from casebench.synthesis.smpl_reid.sources import Sources

PREVIEW_COLUMN_COUNT = 12


def read_labelled_rows(path: Path) -> ManifestRows:
    """Return the rows in `path`, with the labels first, and `outfit` labels that agree with the clothes."""
    rows = read_manifest_rows(path)
    table = rows.table
    required_names = [*LABEL_COLUMNS, *sorted(name for name in OUTFIT_FACTORS if "texture" not in name)]
    if missing_names := [name for name in required_names if name not in table.columns]:
        raise CasebenchError(f"{rows.name} lacks the columns {quote_names(missing_names)}. Restore them.")
    is_train = pl.col("split") == "train"
    rows.check_column_values(
        is_train == is_train.first().over("identity"),
        "identity {identity} is in both the training and the test splits, which would inflate every score. "
        "Change its split or identity.",
    )
    table = table.with_columns(outfit=pl.Series(relabel_outfits(table.iter_rows(named=True))))
    rows = rows._replace(table=table.select(*LABEL_COLUMNS, pl.exclude(LABEL_COLUMNS)))
    if "tracklet" in table:
        labels = pl.struct("split", "identity", "camera", "outfit")
        rows.check_column_values(
            labels == labels.first().over("tracklet"),
            "the frames of tracklet {tracklet} differ in split, identity, camera or clothes. Edit all of "
            "them alike, or change this row's tracklet.",
        )
        rows.check_column_values(
            pl.struct("tracklet", "frame").is_first_distinct(),
            "tracklet {tracklet} already has a frame {frame}. Change this row's tracklet or frame.",
        )
    return rows


def read_stored_rows(path: Path, config: SmplReidConfig) -> ManifestRows:
    """Return the rows in `path`. Raise unless they are those that `config` was stored with."""
    rows = read_labelled_rows(path)
    if rows.compute_digest() != config.manifest_digest:
        raise CasebenchError(
            f"{path} has been edited since its dataset was rendered. To render the edited rows, pass it as "
            "--from-manifest."
        )
    return rows


class ManifestPlan:
    def __init__(self, config: SmplReidConfig, sources: Sources, rows: ManifestRows) -> None:
        """`rows` is a result of `read_labelled_rows`, and `config.manifest_digest` is its digest."""
        rows.check_sources(sources)
        self._config = config
        self.image_count = len(rows.table)
        self.generate_files = partial(render_files, config, sources)
        source_names = sources.describe_sources()
        hashed_values = CUSTOM_EDITION, config.manifest_digest, config.width, config.height, config.renderer
        self.metadata = DatasetMetadata(
            name=DATASET_NAME,
            edition=CUSTOM_EDITION,
            fingerprint=hashlib.sha256(repr((hashed_values, source_names)).encode()).hexdigest()[:16],
            seed=config.seed,
            recipe=config.to_dict(),
            sources=source_names,
            protocols=["market"],
        )
        self._table = add_path_columns(rows.table, self._build_stems(rows.table), config.labels)

    def iter_manifest_chunks(self) -> Iterator[pl.DataFrame]:
        return self._table.iter_slices(ROWS_PER_CHUNK)

    def list_preview_paths(self) -> list[list[str]]:
        groups = self._table.group_by("identity", maintain_order=True).agg("path")
        paths_by_identity = groups["path"].head(PREVIEW_IDENTITY_COUNT).to_list()
        return [paths[:: -(-len(paths) // PREVIEW_COLUMN_COUNT)] for paths in paths_by_identity]

    def format_data_card(self) -> str:
        return format_manifest_data_card(self._config, self.metadata, self._table)

    def _build_stems(self, table: pl.DataFrame) -> pl.Expr:
        """Return the paths without a suffix. `pose` numbers a view's images, unless it is repeated."""
        has_unique_poses = table.select("identity", "camera", "pose").is_unique().all()
        image_index = (
            pl.col("pose") if has_unique_poses else pl.int_range(pl.len()).over("identity", "camera")
        )
        labels = table.select("split", "identity", "camera", image_index=image_index).with_row_index()
        stems = []
        for _, group in labels.group_by("split"):
            stem = build_market_stem(group, group["image_index"].to_numpy(), self.metadata.fingerprint)
            stems.append(group.select("index", stem=stem))
        return pl.lit(pl.concat(stems).sort("index")["stem"])
