"""The one dataset type: a table of images, with typed facts about it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import polars as pl

from casebench.core.files import compute_checksum

SPLITS = ("train", "val", "query", "gallery")
TEST_SPLITS = ("query", "gallery")
LABELS = ("identity", "camera", "outfit")
TRACKLET_COLUMN = "tracklet"  # an integer that is unique over the dataset
FRAME_COLUMN = "frame"  # an integer that orders the frames of a tracklet
SUBSET_COLUMN = "subset_pair"  # an integer that a subset of the queries shares with its own gallery
SOURCE_CHECKSUM_COLUMN = "source_checksum"  # of a derived image: identifies the file that it was made from
JUNK_IDENTITY = -1  # Market-1501's label for a detection that counts neither for nor against a method


@dataclass(frozen=True, eq=False)
class Dataset:
    """`images` has the columns path, split and identity, then camera, outfit and others where known."""

    name: str
    root: Path  # the directory that the paths are relative to
    images: pl.DataFrame
    layout: str  # "generated", "csv", "directory", or a public layout such as "market"
    protocols: tuple[str, ...] = ()  # the defaults, where the dataset names its own
    edition: str | None = None  # for display; test the fields below instead
    recorded_fingerprint: str | None = None
    _: KW_ONLY
    metadata_paths: tuple[Path, ...] = ()  # the files that `images` was read from
    is_selected_by_list: bool = False  # `metadata_paths[0]` selects this trial or partition of `root`
    paper_name: str | None = None  # "SMPL-reID", "Div-Market" or a public dataset's name; None for user data
    is_generated: bool = False  # written by casebench
    is_published: bool = False  # a public dataset, in its published layout
    is_validation: bool = False  # the queries and gallery are a public dataset's validation split
    is_rendered: bool = False  # made only of casebench's own bodies, motion and backgrounds
    is_custom: bool = False  # not the default edition or not the published size
    is_control: bool = False  # SMPL-reID with change="none", or Div-Market with control=True
    changes_clothes: bool = False  # under Market-1501's junk rule, every true match wears another outfit
    shares_outfits: bool = False  # an outfit label means the same clothes on every identity
    grey: str | None = None  # the key of GREY_SPLITS, in a copy that make_grey wrote
    infrared_cameras: tuple[int, ...] = ()
    training_splits: tuple[str, ...] = ("train",)  # the splits that published methods train on
    restarts_identities: bool = False  # one label names different identities in the training and test splits
    shares_identities: bool = False  # by design, the training split shows the test identities
    junk_column: str = "camera"  # images of the query's identity that share this value with it are junk
    pairs_subsets: bool = False  # scores are means over the values of SUBSET_COLUMN
    ranks_tracklets: bool = False  # a query or gallery item is a tracklet, not an image
    redistribution: Literal["allowed", "forbidden", "unknown"] = "unknown"  # by the terms of the images
    licence: str | None = None  # of a public dataset that allows redistribution
    forbids_display: bool = False  # the terms forbid showing the images, as in a contact sheet or a report

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the label columns that `images` has."""
        return tuple(label for label in LABELS if label in self.images.columns)

    @property
    def rule_columns(self) -> tuple[str, ...]:
        """The columns besides `labels` and the path that affect a score."""
        is_used = {
            TRACKLET_COLUMN: self.ranks_tracklets,
            SUBSET_COLUMN: self.pairs_subsets,
            self.junk_column: self.junk_column not in ("camera", "path"),
        }
        return tuple(column for column in is_used if is_used[column])

    @property
    def owns_root(self) -> bool:
        """Whether `root` belongs to the dataset. A CSV may be anywhere, such as in the working directory."""
        return self.layout != "csv"

    @property
    def location(self) -> Path:
        """The file or the directory from which `load_dataset` reads this dataset."""
        is_file = self.layout == "csv" or self.is_selected_by_list
        return self.metadata_paths[0] if is_file and self.metadata_paths else self.root

    @cached_property
    def queries(self) -> pl.DataFrame:
        return self.images.filter(pl.col("split") == "query")

    @cached_property
    def gallery(self) -> pl.DataFrame:
        return self.images.filter(pl.col("split") == "gallery")

    @cached_property
    def query_items(self) -> pl.DataFrame:
        """One row for each query: its image, or its tracklet's first frame."""
        return select_first_frames(self.queries) if self.ranks_tracklets else self.queries

    @cached_property
    def gallery_items(self) -> pl.DataFrame:
        """One row for each item of the gallery, as in `query_items`."""
        return select_first_frames(self.gallery) if self.ranks_tracklets else self.gallery

    @cached_property
    def fingerprint(self) -> str:
        return self.recorded_fingerprint or compute_labels_digest(self.images.lazy(), self.rule_columns)

    def compute_content_digest(self, images: pl.DataFrame | None = None) -> str:
        """Return a digest of the paths and file contents of `images` (default: all rows), in any order."""
        paths = (self.images if images is None else images)["path"].unique().sort()
        root = os.fspath(self.root)
        hasher = hashlib.sha256()
        for path in paths:
            file_checksum = compute_checksum(os.path.join(root, path))  # noqa: PTH118 (a Path per file is slower)
            hasher.update(f"{path}\0{file_checksum}\0".encode())
        return hasher.hexdigest()[:16]

    def list_input_files(self) -> Iterator[str]:
        """Yield the path of every metadata, image and label file, for the check of output paths."""
        yield from map(os.fspath, self.metadata_paths)
        root = os.fspath(self.root)
        for column in self.images.select(pl.col(pl.String)):
            if column.name == "path" or (self.is_generated and column.name.endswith("_path")):
                yield from (os.path.join(root, path) for path in column.drop_nulls())  # noqa: PTH118

    def count_splits(self) -> pl.DataFrame:
        """Return each split's number of images, junk images, identities, cameras, outfits and tracklets."""
        label_counts = {"identities": pl.col("identity")}
        if "camera" in self.images.columns:
            label_counts["cameras"] = pl.col("camera")
        if "outfit" in self.images.columns:
            label_counts["outfits"] = pl.when(pl.col("outfit").is_not_null()).then(
                pl.struct("identity", "outfit")
            )
        if self.ranks_tracklets:
            label_counts["tracklets"] = pl.col(TRACKLET_COLUMN)
        counts = self.images.group_by("split").agg(
            images=pl.len(),
            junk=is_junk().sum(),
            **{
                name: values.filter(~is_junk()).drop_nulls().n_unique()
                for name, values in label_counts.items()
            },
        )
        return counts.sort(pl.col("split").cast(pl.Enum(SPLITS)))


def select_first_frames(frames: pl.DataFrame) -> pl.DataFrame:
    """Return the first frame of each tracklet of `frames`, in ascending order of tracklets."""
    return frames.sort(TRACKLET_COLUMN, FRAME_COLUMN, "path").filter(
        pl.col(TRACKLET_COLUMN).is_first_distinct()
    )


def compute_labels_digest(images: pl.LazyFrame, extra_columns: Sequence[str] = (TRACKLET_COLUMN,)) -> str:
    """Return a digest of the test rows' paths, labels and `extra_columns`, ignoring row order and junk."""
    labels = dict.fromkeys([*LABELS, *extra_columns])
    columns = ["split", "path", *(label for label in labels if label in images.collect_schema())]
    test_rows = images.filter(pl.col("split").is_in(TEST_SPLITS), ~is_junk()).select(columns)
    text = test_rows.sort(columns).collect(engine="streaming").write_csv()
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def is_junk() -> pl.Expr:
    """Return an expression that selects the rows of JUNK_IDENTITY."""
    return pl.col("identity").cast(pl.String) == str(JUNK_IDENTITY)
