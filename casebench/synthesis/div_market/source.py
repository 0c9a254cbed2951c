"""Find the dataset that Div-Market is made from, and list its images."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.constants import MANIFEST_FILE, METADATA_FILE
from casebench.datasets.dataset import SOURCE_CHECKSUM_COLUMN, Dataset, is_junk
from casebench.datasets.layouts import MARKET_LAYOUT, SplitDirectories
from casebench.datasets.loading import DATA_DIRECTORY, list_subdirectories, load_dataset
from casebench.synthesis.derived import add_checksums

DOWNLOAD_HINT = (
    "Market-1501 is for research only, so casebench does not ship or fetch it. Get Market-1501-v15.09.15.zip "
    "from its authors (Zheng et al., 'Scalable Person Re-identification: A Benchmark', ICCV 2015) and unpack "
    "it into ./data, or set market (--market) to its directory."
)
# Camera and video frame, in the file names of Market-1501, DukeMTMC-reID and LTCC.
FRAME_PATTERN = r"_(c\d+s\d+_\d+|c\d+_f?\d+)[_.][^/]*$"


def open_source(path: Path | None) -> Dataset:
    """Return the Market-1501 in or under `path` (default: ./data), or else any other dataset at `path`."""
    if path is not None and not path.exists():
        raise CasebenchError(f"{path}: no such file or directory. {DOWNLOAD_HINT}")
    directory = path or DATA_DIRECTORY
    market_roots = list(_find_market_roots(directory, max_depth=2)) if directory.is_dir() else []
    if len(market_roots) > 1:
        raise CasebenchError(
            f"{directory} contains Market-1501 several times: {', '.join(map(str, market_roots))}. Set "
            "market (--market) to one of them."
        )
    if market_roots:
        return load_dataset(market_roots[0])
    if path is None:
        raise CasebenchError(f"There is no Market-1501 under ./{DATA_DIRECTORY}. {DOWNLOAD_HINT}")
    return load_dataset(path)


def list_source_images(source: Dataset) -> pl.DataFrame:
    """Return the training images and the test images of queried identities, with integer labels."""
    images = source.images.filter(pl.col("split") != "val", ~is_junk())  # this drops unlabelled rows too
    if "camera" not in images.columns:
        images = images.with_columns(camera=1 + (pl.col("split") == "gallery").cast(pl.Int64))
    if "outfit" not in images.columns:
        images = images.with_columns(outfit=0)
    queried_identities = pl.col("identity").filter(pl.col("split") == "query").implode()
    used_images = images.filter((pl.col("split") == "train") | pl.col("identity").is_in(queried_identities))
    return add_checksums(used_images, source.root).select(
        "split",
        _encode_labels(images["identity"], default=1),
        _encode_labels(images["camera"], default=1),
        _encode_labels(images["outfit"], default=0),
        SOURCE_CHECKSUM_COLUMN,
        "checksum",
        source="path",
        frame=pl.lit(None, pl.String) if source.is_generated else pl.col("path").str.extract(FRAME_PATTERN),
    )


def _find_market_roots(directory: Path, max_depth: int) -> Iterator[Path]:
    if (directory / METADATA_FILE).exists() or (directory / MANIFEST_FILE).exists():
        return  # a generated or listed dataset only imitates Market-1501's file names
    if SplitDirectories(directory).matches_layout(MARKET_LAYOUT):
        yield directory
    elif max_depth:
        for child in list_subdirectories(directory):
            yield from _find_market_roots(child, max_depth - 1)


def _encode_labels(labels: pl.Series, default: int) -> pl.Expr:
    """Keep integers that fit in a file name, and replace any other labels by their sorted rank."""
    fits_filename = labels.dtype.is_integer() and labels.is_between(0, 10**9 - 1).all()
    column = pl.col(labels.name)
    return (column if fits_filename else column.rank("dense")).cast(pl.Int64).fill_null(default)
