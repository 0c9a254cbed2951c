"""`make_grey`: a copy of a dataset, with its queries, its gallery or both in grey."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.process_pool import open_pool
from casebench.core.progress import Progress, ignore_progress
from casebench.core.sampling import Row
from casebench.core.validation import check_choice
from casebench.datasets.constants import GREY_SPLITS, SPLIT_DIRECTORIES, format_grey_label
from casebench.datasets.contact_sheet import sample_preview_rows
from casebench.datasets.dataset import FRAME_COLUMN, SOURCE_CHECKSUM_COLUMN, TRACKLET_COLUMN, Dataset
from casebench.datasets.images import encode_jpeg, encode_lossless, read_image, read_image_with_alpha, to_grey
from casebench.datasets.leakage import get_inherited_config
from casebench.datasets.loading import load_dataset
from casebench.datasets.metadata import DatasetMetadata
from casebench.synthesis.derived import add_checksums, check_source_preserved, compute_rows_digest
from casebench.synthesis.runner import run_plan
from casebench.synthesis.summary import GenerationSummary

JPEG_QUALITY = 100  # re-encoding then changes a pixel by at most one level
LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".webp")
MIN_IMAGES_PER_WORKER = 5000
PREVIEW_IDENTITY_COUNT = 4


def make_grey(
    dataset: StrPath | Dataset,
    out: StrPath,
    grey: str,
    *,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> GenerationSummary:
    """Write a grey copy of `dataset` to `out`, or resume it. `grey` is "query", "gallery" or "both"."""
    (summary,) = make_grey_copies(dataset, {grey: Path(out)}, force, progress)
    return summary


def make_grey_copies(
    dataset: StrPath | Dataset, directory_by_setting: dict[str, Path], force: bool, progress: Progress
) -> list[GenerationSummary]:
    """Write a copy for each grey setting, with one pass of checksums and one process pool."""
    for setting in directory_by_setting:
        check_choice("grey setting", setting, GREY_SPLITS)
    source = load_dataset(dataset)
    _check_market_directories(source)
    check_source_preserved(source, directory_by_setting.values())
    summaries = []
    with open_pool(__name__, len(source.images), MIN_IMAGES_PER_WORKER) as pool:
        tracklet_columns = (TRACKLET_COLUMN, FRAME_COLUMN) if source.ranks_tracklets else ()
        rows = add_checksums(source.images, source.root).select(
            "path", "split", *source.labels, *tracklet_columns, SOURCE_CHECKSUM_COLUMN, "checksum"
        )
        for setting, directory in directory_by_setting.items():
            plan = GreyPlan(source, rows, setting)
            summaries.append(
                run_plan(plan, directory, pool, force, partial(_report_progress, progress, setting))
            )
    return summaries


class GreyPlan:
    """File names are unchanged, so any loader that reads the source reads the copy."""

    def __init__(self, source: Dataset, rows: pl.DataFrame, setting: str) -> None:
        self._source = source
        self._manifest = rows.drop("checksum")
        self._label = format_grey_label(setting)
        self.image_count = len(rows)
        self.generate_files = partial(_encode_files, source.root, GREY_SPLITS[setting])
        self.metadata = DatasetMetadata(
            name=source.name,
            edition=", ".join(filter(None, [source.edition, self._label])),
            fingerprint=hashlib.sha256(f"{source.fingerprint} {setting}".encode()).hexdigest()[:16],
            seed=0,
            recipe={"grey": setting} | get_inherited_config(source),
            sources={
                "data set": f"fingerprint {source.fingerprint}",
                "photos": f"checksum {compute_rows_digest(rows)}",
            },
            protocols=list(source.protocols),
        )

    def iter_manifest_chunks(self) -> Iterator[pl.DataFrame]:
        yield self._manifest

    def list_preview_paths(self) -> list[list[str]]:
        if self._source.forbids_display:
            return []
        rows = sample_preview_rows(self._source, PREVIEW_IDENTITY_COUNT, seed=0)
        return [[path.relative_to(self._source.root).as_posix() for path in row] for row in rows]

    def format_data_card(self) -> str:
        return f"""\
# A dataset with {self._label}

`casebench make-grey` copied these images from the dataset with fingerprint `{self._source.fingerprint}`,
whose terms apply to them too. Grey is 0.299 R + 0.587 G + 0.114 B. The other images are the source's own,
and all names and labels are unchanged. This copy's fingerprint is `{self.metadata.fingerprint}`.

![One test identity in each row](preview.jpg)

Score with `casebench evaluate submissions.csv --dataset DIRECTORY`.
"""


def _check_market_directories(source: Dataset) -> None:
    is_in_place = pl.col("path").str.extract(r"^(\w+)/[\w-][\w.-]*$") == pl.col("split").replace(
        SPLIT_DIRECTORIES
    )
    if not source.images.select(is_in_place.fill_null(False).all()).item():
        raise CasebenchError(
            f"{source.root} does not have Market-1501's directories "
            f"({', '.join(SPLIT_DIRECTORIES.values())}), which make-grey copies. `casebench embed --grey` "
            "works on any dataset."
        )


def _report_progress(progress: Progress, setting: str, task: str, completed: int, total: int) -> None:
    progress(f"{task} ({format_grey_label(setting)})", completed, total)


def _encode_files(root: Path, grey_splits: tuple[str, ...], rows: list[Row]) -> dict[str, bytes]:
    files = {}
    for row in rows:
        path = root / row["path"]
        files[row["path"]] = _encode_grey(path) if row["split"] in grey_splits else path.read_bytes()
    return files


def _encode_grey(path: Path) -> bytes:
    """Return the image in grey, in the format of its suffix and with its alpha channel."""
    suffix = path.suffix.lower()
    if suffix not in LOSSLESS_SUFFIXES:
        return encode_jpeg(to_grey(read_image(path)), JPEG_QUALITY)
    pixels = read_image_with_alpha(path)
    return encode_lossless(np.dstack([to_grey(pixels[..., :3]), pixels[..., 3:]]), suffix)
