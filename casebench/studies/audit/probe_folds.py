"""Sample the images of the learned probes, and split them into cross-validation folds."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.sampling import KeyedRng
from casebench.datasets.dataset import SOURCE_CHECKSUM_COLUMN, TRACKLET_COLUMN, Dataset

MAX_IDENTITIES = 200
MAX_IMAGES_PER_IDENTITY = 48
MAX_FOLD_COUNT = 16  # further cameras share folds


class Fold(NamedTuple):
    """Indices into `ProbePlan.rows`."""

    training: np.ndarray
    held_out: np.ndarray


class ProbePlan(NamedTuple):
    rows: np.ndarray  # ascending indices into the dataset's images
    identities: np.ndarray  # of each of `rows`, from 0
    items: np.ndarray  # of each of `rows`; the frames of a tracklet are one item
    fold_ids: np.ndarray  # of each of `rows`
    folds: list[Fold]
    held_out_by: list[str]  # the labels in which an identity's held-out and training images differ


def plan_probes(dataset: Dataset, is_eligible: pl.Series, separates_outfits: bool) -> ProbePlan:
    """Return the plan for those test images of `dataset` that `is_eligible` selects.

    With `separates_outfits`, an identity's held-out images are in other outfits than its training images.
    """
    has_cameras = "camera" in dataset.labels and dataset.images["camera"].filter(is_eligible).n_unique() > 1
    held_out_by = ["camera"] if has_cameras else []
    if separates_outfits:
        held_out_by.append("outfit")
    held_out_by = held_out_by or ["split"]
    table = _sample_images(_build_table(dataset, is_eligible, held_out_by)).with_row_index()
    folds = list(_iter_folds(table))
    if not folds:
        raise CasebenchError(
            f"`learned` (--learned) needs two identities with a query whose test images differ in "
            f"{' and '.join(held_out_by)}, and come from different source images or tracklets. "
            f"{dataset.name} has fewer. Omit the option."
        )
    columns = table.select("row", pl.col("identity").rank("dense") - 1, "item", "fold")
    rows, identities, items, fold_ids = columns.cast(pl.Int64).to_numpy().T
    return ProbePlan(rows, identities, items, fold_ids, folds, held_out_by)


def _build_table(dataset: Dataset, is_eligible: pl.Series, held_out_by: list[str]) -> pl.DataFrame:
    """Return a row for each eligible image of an identity that has a query and can be held out.

    The images of one `group` are near duplicates: the frames of a tracklet, or copies of a source image.
    """
    # In a user's CSV, `source` may mean anything.
    group_columns = [TRACKLET_COLUMN, SOURCE_CHECKSUM_COLUMN, *(["source"] if dataset.is_generated else [])]
    groups = [pl.col(name).cast(pl.String) for name in group_columns if name in dataset.images.columns]
    fold_index = pl.col(held_out_by[0]).rank("dense")
    if held_out_by[0] == "outfit":
        fold_index = fold_index.over("identity")
    has_query = pl.col("split").eq("query").any()
    can_hold_out = pl.all_horizontal(pl.col(held_out_by).n_unique() > 1)
    return (
        dataset.images.with_columns(row=pl.int_range(pl.len()))
        .filter(is_eligible)
        .filter((has_query & can_hold_out).over("identity"))
        .unique("path", keep="first", maintain_order=True)
        .select(
            "row",
            "path",
            "identity",
            fold=fold_index % MAX_FOLD_COUNT,
            outfit=pl.col("outfit") if "outfit" in held_out_by else pl.col("row"),
            group=pl.coalesce(*groups, "path"),
            item=pl.col(TRACKLET_COLUMN if dataset.ranks_tracklets else "row"),
        )
    )


def _sample_images(table: pl.DataFrame) -> pl.DataFrame:
    """Return a bounded random sample of `table`, spread evenly over each identity's folds and groups."""

    def draw_sort_keys(name: str) -> np.ndarray:
        hashes = np.array([zlib.crc32(str(value).encode()) for value in table[name]], np.int64)
        return KeyedRng("learned audit", hashes).uniform("order")

    index = pl.int_range(pl.len())
    return (
        table.with_columns(identity_key=draw_sort_keys("identity"), image_key=draw_sort_keys("path"))
        .filter(pl.struct("identity_key", "identity").rank("dense") <= MAX_IDENTITIES)
        .sort("image_key", "path")
        .with_columns(index_in_group=index.over("identity", "group"))
        .sort("index_in_group", index.over("identity", "fold", "index_in_group"), maintain_order=True)
        .filter(index.over("identity") < MAX_IMAGES_PER_IDENTITY)
        .sort("row")
    )


def _iter_folds(table: pl.DataFrame) -> Iterator[Fold]:
    """Yield each fold that has a held-out image and at least two identities to choose from."""
    is_exclusive = pl.col("fold").n_unique().over("identity", "outfit") == 1
    table = table.with_columns(is_exclusive=is_exclusive)
    for (fold_id,), fold_rows in table.sort("fold").group_by("fold", maintain_order=True):
        # Holding out an outfit that other folds have too costs training images, so at most one is held out.
        is_sampled_outfit = pl.col("outfit") == pl.col("outfit").sort_by("image_key").first()
        is_held_out = pl.when(pl.col("is_exclusive").any()).then("is_exclusive").otherwise(is_sampled_outfit)
        held_out = fold_rows.filter(is_held_out.over("identity"))
        training = table.remove(fold=fold_id)
        for column in ("outfit", "group"):
            training = training.join(held_out, ["identity", column], how="anti")
        held_out = held_out.join(training, "identity", how="semi")
        if len(held_out) and training["identity"].n_unique() > 1:
            yield Fold(training["index"].sort().to_numpy(), held_out["index"].sort().to_numpy())
