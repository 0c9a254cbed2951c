"""`make_validation`: a dataset in which clothes change, from held-out training identities."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.process_pool import Pool, open_pool
from casebench.core.progress import Progress, ignore_progress
from casebench.core.sampling import KeyedRng, Row
from casebench.core.validation import check_int_range
from casebench.datasets.dataset import LABELS, SOURCE_CHECKSUM_COLUMN, Dataset
from casebench.datasets.hold_out import select_held_out, select_training_rows
from casebench.datasets.loading import load_dataset
from casebench.datasets.metadata import DatasetMetadata
from casebench.recolour.palette import sample_outfits
from casebench.synthesis.derived import check_source_preserved, compute_rows_digest
from casebench.synthesis.div_market.assignment import IdentitySources
from casebench.synthesis.div_market.config import EDITION as DIV_MARKET_EDITION
from casebench.synthesis.div_market.config import OUTFIT_COUNT
from casebench.synthesis.div_market.outputs import make_files
from casebench.synthesis.div_market.quality_filter import run_quality_filter
from casebench.synthesis.div_market.source import list_source_images
from casebench.synthesis.runner import FileGenerator, build_market_stem, run_plan
from casebench.synthesis.smpl_reid.config import MAX_IDENTITIES
from casebench.synthesis.summary import GenerationSummary

EDITION = "validation-v1"
IMAGES_PER_IDENTITY = 20  # when recolouring; two source images suffice for this many
PALETTE_SEED = 1  # not Div-Market's, so that tuning never sees its outfits
MIN_IDENTITIES = 2
MIN_IMAGES_PER_WORKER = 1500
PREVIEW_SHAPE = (4, 12)  # identities, and images of each


def make_validation(
    dataset: StrPath | Dataset,
    out: StrPath,
    *,
    hold_out: int,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> GenerationSummary:
    """Write a validation dataset of the identities that `train(hold_out=hold_out)` leaves out, or resume it.

    It uses their real outfits if at least half of them have several, and otherwise recolours their garments.
    """
    hold_out = check_int_range("hold_out", hold_out, MIN_IDENTITIES, MAX_IDENTITIES)
    source = load_dataset(dataset)
    rows = select_training_rows(source).filter(select_held_out(source, hold_out))
    check_source_preserved(source, [Path(out)])
    with open_pool(__name__, len(rows), MIN_IMAGES_PER_WORKER) as pool:
        plan = ValidationPlan(source, rows, pool, progress)
        summary = run_plan(plan, Path(out), pool, force, progress)
    return summary._replace(notes=(*summary.notes, plan.description))


class ValidationPlan:
    generate_files: FileGenerator

    def __init__(self, source: Dataset, held_out_rows: pl.DataFrame, pool: Pool, progress: Progress) -> None:
        hold_out = held_out_rows["identity"].n_unique()
        candidates = _list_candidates(source, held_out_rows)
        rows = _plan_real_outfits(candidates)
        is_recoloured = rows["identity"].n_unique() < max(hold_out / 2, MIN_IDENTITIES)
        if is_recoloured:
            is_usable = run_quality_filter(source.root, candidates["source"].to_list(), None, pool, progress)
            rows = _plan_recoloured_outfits(candidates.filter(is_usable))
            palette = sample_outfits(OUTFIT_COUNT, PALETTE_SEED)
            self.generate_files = partial(make_files, source.root, None, palette)
        else:
            self.generate_files = partial(_copy_files, source.root)
        identity_count = rows["identity"].n_unique()
        if identity_count < MIN_IDENTITIES:
            raise CasebenchError(
                f"`hold_out` (--hold-out) is {hold_out:,}, and {identity_count} of these identities of "
                f"{source.root} can change clothes, but validation needs {MIN_IDENTITIES}. An identity needs "
                "images from two cameras, in different outfits or with garments that the clothes parser "
                "finds with confidence. Hold more out."
            )
        self.description = (
            f"{identity_count:,} of the {hold_out:,} held-out identities are usable, "
            f"{'with recoloured garments' if is_recoloured else 'in their own outfits'}."
        )
        recolouring = DIV_MARKET_EDITION if is_recoloured else False
        fingerprint = compute_rows_digest(
            rows.select("split", *LABELS, "checksum", edition=pl.lit(f"{EDITION} {recolouring}"))
        )
        self.metadata = DatasetMetadata(
            name=f"{source.name}-validation",
            edition=EDITION,
            fingerprint=fingerprint,
            seed=PALETTE_SEED,
            recipe={"hold_out": hold_out, "recoloured": is_recoloured},
            sources={"held-out images": f"checksum {compute_rows_digest(candidates.select('checksum'))}"},
            protocols=["clothes-changing"],
        )
        self._manifest = _assign_paths(rows, fingerprint, keep_suffix=not is_recoloured)
        self._forbids_display = source.forbids_display
        self.image_count = len(rows)

    def iter_manifest_chunks(self) -> Iterator[pl.DataFrame]:
        # "./" keeps a spreadsheet from running a name such as =1+1.jpg as a formula.
        yield self._manifest.with_columns(pl.col("source").str.replace(r"^([^\w./])", "./$1"))

    def list_preview_paths(self) -> list[list[str]]:
        if self._forbids_display:
            return []
        row_count, column_count = PREVIEW_SHAPE
        groups = self._manifest.group_by("identity", maintain_order=True).agg("path").head(row_count)
        return [paths[:: -(-len(paths) // column_count)] for paths in groups["path"].to_list()]

    def format_data_card(self) -> str:
        hold_out = self.metadata.recipe["hold_out"]
        return f"""\
# A validation dataset

`casebench make-validation --hold-out {hold_out}` made this dataset from the training split of another, whose
terms apply to these images too. {self.description}

![One identity in each row](preview.jpg)

Train on the source with `--hold-out {hold_out} --val-dataset DIRECTORY`. Scores follow the clothes-changing
protocol. They are for model selection, and are not comparable with scores on a test split.
`manifest.csv` lists each image's labels and source image. The fingerprint is `{self.metadata.fingerprint}`.
"""


def _list_candidates(source: Dataset, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the colour images of `rows`, without duplicates. An unknown camera is null."""
    if source.infrared_cameras:
        rows = rows.remove(pl.col("camera").is_in(source.infrared_cameras))
    rows = rows.drop(label for label in source.labels if rows[label].has_nulls())
    candidates = list_source_images(replace(source, images=rows.with_columns(split=pl.lit("query"))))
    if "camera" not in rows.columns:
        candidates = candidates.with_columns(camera=pl.lit(None, pl.Int64))
    is_new_frame = pl.col("frame").is_null() | pl.struct("identity", "frame").is_first_distinct()
    return candidates.filter(pl.col("checksum").is_first_distinct(), is_new_frame)


def _assign_splits(rows: pl.DataFrame, *group_labels: str) -> pl.DataFrame:
    """Make a query of the first image in each group of several, or else of the identity's first image."""
    rows = rows.with_columns(
        is_query=(pl.int_range(pl.len()) == 0).and_(pl.len() > 1).over("identity", *group_labels)
    )
    is_fallback = pl.col("identity").is_first_distinct() & ~pl.col("is_query").any().over("identity")
    is_query = pl.col("is_query") | is_fallback
    return rows.with_columns(
        split=pl.when(is_query).then(pl.lit("query")).otherwise(pl.lit("gallery")),
        # Chosen so that the camera rule has no effect.
        camera=pl.col("camera").fill_null(2 - is_query.cast(pl.Int64)),
    ).drop("is_query")


def _plan_real_outfits(candidates: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of the identities for which a query has a match in another camera and outfit."""
    rows = _assign_splits(candidates, "camera", "outfit")
    queries, gallery = (rows.filter(split=split).select(LABELS).unique() for split in ("query", "gallery"))
    matches = queries.join(gallery, "identity").filter(
        pl.col("camera") != pl.col("camera_right"), pl.col("outfit") != pl.col("outfit_right")
    )
    return rows.filter(pl.col("identity").is_in(matches["identity"].implode()))


def _plan_recoloured_outfits(candidates: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each recoloured image of every identity that has enough source images."""
    rows = _assign_splits(candidates, "camera").drop("outfit").with_row_index()
    assignments = []
    for (identity,), group in rows.group_by("identity", maintain_order=True):
        queries, gallery = (
            dict(group.filter(split=split).select("index", "camera").iter_rows())
            for split in ("query", "gallery")
        )
        outfits = KeyedRng("validation outfits", identity, np.arange(OUTFIT_COUNT)).uniform("order").argsort()
        sources = IdentitySources(identity, queries, gallery)
        assignments += sources.assign_outfits(IMAGES_PER_IDENTITY, (outfits + 1).tolist()) or []
    table = pl.DataFrame(assignments, {"index": pl.UInt32, "outfit": pl.Int64}, orient="row")
    return table.join(rows, "index", maintain_order="left")


def _assign_paths(rows: pl.DataFrame, fingerprint: str, keep_suffix: bool) -> pl.DataFrame:
    rows = rows.sort("identity", "camera", "source", "outfit")
    serial_numbers = rows.select(pl.int_range(pl.len()).over("identity", "camera")).to_series().to_numpy()
    suffix = pl.lit(".jpg")
    if keep_suffix:
        suffix = pl.col("source").str.extract(r"(\.[A-Za-z0-9]{1,5})$").str.to_lowercase().fill_null(suffix)
    path = build_market_stem(rows, serial_numbers, fingerprint) + suffix
    return rows.select(path.alias("path"), "split", *LABELS, "source", SOURCE_CHECKSUM_COLUMN)


def _copy_files(root: Path, rows: list[Row]) -> dict[str, bytes]:
    return {row["path"]: (root / row["source"]).read_bytes() for row in rows}
