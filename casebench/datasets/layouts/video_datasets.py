"""Readers of the published video datasets. Each has one row for each frame."""

from pathlib import Path

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import FRAME_COLUMN, LABELS, TEST_SPLITS, TRACKLET_COLUMN, Dataset
from casebench.datasets.layouts.listing import build_dataset, list_images, read_list
from casebench.datasets.matlab import get_integer_table, read_mat

_CCVID_SESSION3_OFFSET = 12  # of the camera: sessions 1 and 2 share their camera numbers
_INDEX = r"-?\d{1,9}(?:\.\d+)?(?:[eE]\+?0?\d)?"  # MEVID writes its integers as floats


def read_ccvid(root: Path) -> Dataset | None:
    if not (root / "query.txt").is_file() or not any(root.glob("session[123]")):
        return None
    list_paths = {split: root / f"{split}.txt" for split in ("train", *TEST_SPLITS)}
    pattern = (
        r"(?P<directory>session\d/[^\s_/]+_(?P<camera>\d{1,9}))/?\s+(?P<identity>\d{1,9})\s+(?P<outfit>\S+)"
    )
    tracklets = pl.concat(
        read_list(path, pattern, "session3/001_01 001 u0_l0_s0_c0_a0", split != "train").with_columns(
            split=pl.lit(split)
        )
        for split, path in list_paths.items()
    ).cast({"identity": pl.Int64, "camera": pl.Int64})
    paths = [sorted(list_images(root, directory, 0, 0)) for directory in tracklets["directory"]]
    if not all(paths):
        directory = tracklets["directory"][paths.index([])]
        raise CasebenchError(f"{root / directory} has no frames. Restore it, or remove it from the lists.")
    images = tracklets.select(
        pl.Series("path", paths, pl.List(pl.String)),
        "split",
        "identity",
        pl.col("camera") + _CCVID_SESSION3_OFFSET * pl.col("directory").str.starts_with("session3"),
        "outfit",
        # The test tracklets come first, so their numbers do not depend on train.txt.
        pl.struct(pl.col("split") == "train", "directory")
        .rank("dense")
        .cast(pl.Int64)
        .alias(TRACKLET_COLUMN),
    )
    images = images.with_columns(pl.int_ranges(pl.col("path").list.len()).alias(FRAME_COLUMN))
    return build_dataset("ccvid", root, images.explode("path", FRAME_COLUMN), list(list_paths.values()))


def read_mevid(root: Path) -> Dataset | None:
    if not (root / "track_test_info.txt").is_file():
        return None
    columns = ("first", "last", "identity", "outfit", "camera")
    track_paths = {partition: root / f"track_{partition}_info.txt" for partition in ("test", "train")}
    tracklets = {
        partition: _read_integers(path, columns, "0 9 103 20 424")
        for partition, path in track_paths.items()
        if path.is_file()
    }
    query_path = root / "query_IDX.txt"
    query_numbers = _read_integers(query_path, ("row",), "17")["row"]
    images = _list_frames(root, tracklets, query_path, query_numbers, first_number=0)
    name_paths = sorted(root.glob("t*_name.txt"))
    return build_dataset("mevid", root, images, [*track_paths.values(), *name_paths, query_path])


def read_mars(root: Path) -> Dataset | None:
    """Read MARS. As in its evaluation kit, the gallery includes the queries."""
    info_directory = root / "info"
    if not (info_directory / "tracks_test_info.mat").is_file():
        return None
    columns = ("first", "last", "identity", "camera")
    tracklets = {}
    for partition in ("test", "train"):
        if (path := info_directory / f"tracks_{partition}_info.mat").is_file():
            table = get_integer_table(path, read_mat(path), f"track_{partition}_info", len(columns))
            tracklets[partition] = pl.DataFrame(table, columns, orient="row")
    query_path = info_directory / "query_IDX.mat"
    if not query_path.is_file():
        raise CasebenchError(f"{query_path} is missing. Copy it from the MARS evaluation kit.")
    query_numbers = pl.Series(get_integer_table(query_path, read_mat(query_path), "query_IDX", 1)[:, 0])
    images = _list_frames(info_directory, tracklets, query_path, query_numbers, first_number=1)
    images = pl.concat([images, images.filter(split="query").with_columns(split=pl.lit("gallery"))])
    return build_dataset("mars", root, images, sorted(info_directory.iterdir()))


def _read_integers(path: Path, columns: tuple[str, ...], example: str) -> pl.DataFrame:
    pattern = r"\s+".join(f"(?P<{column}>{_INDEX})" for column in columns)
    numbers = read_list(path, pattern, example).cast(pl.Float64)
    fractions = numbers.filter(pl.any_horizontal(pl.all() != pl.all().floor()))
    if len(fractions):
        raise CasebenchError(f"{path}: the row {fractions.row(0)} should hold only integers. Correct it.")
    return numbers.cast(pl.Int64)


def _list_frames(
    name_directory: Path,
    tracklets_by_partition: dict[str, pl.DataFrame],
    query_path: Path,
    query_numbers: pl.Series,
    first_number: int,
) -> pl.DataFrame:
    """Return the frames of tracklets that are ranges of lines, from "first" to "last", in the name files.

    Lines and tracklets count from `first_number`. The training tracklets' numbers follow the test ones'.
    """
    test_count = len(tracklets_by_partition["test"])
    is_valid = query_numbers.is_between(first_number, first_number + test_count - 1)
    if not is_valid.all():
        raise CasebenchError(
            f"{query_path}: {query_numbers.filter(~is_valid)[0]} is not the number of one of the "
            f"{test_count:,} test tracklets, which count from {first_number}. Use the lists as published."
        )
    tables = []
    for partition, tracklets in tracklets_by_partition.items():
        number = pl.int_range(pl.len()) + first_number + (test_count if partition == "train" else 0)
        test_split = (
            pl.when(number.is_in(query_numbers.implode())).then(pl.lit("query")).otherwise(pl.lit("gallery"))
        )
        tracklets = tracklets.with_columns(
            pl.col("first", "last") - first_number,
            number.alias(TRACKLET_COLUMN),
            split=test_split if partition == "test" else pl.lit("train"),
        )
        tables.append(
            _expand_tracklets(name_directory / f"{partition}_name.txt", f"bbox_{partition}", tracklets)
        )
    return pl.concat(tables)


def _expand_tracklets(name_path: Path, directory: str, tracklets: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each frame of `tracklets`, whose "first" and "last" index the names in `name_path`."""
    names = read_list(name_path, r"(?P<name>[0-9-]{4}[^\s/]+)", "0001C1T0001F001.jpg")["name"]
    tracklets = tracklets.filter(pl.col("first") <= pl.col("last"))  # the references skip empty tracklets
    error = CasebenchError(
        f"{name_path}: its {len(names):,} names do not match the lines that the tracklets give. Use both "
        "lists as published."
    )
    is_in_range = (tracklets["first"] >= 0) & (tracklets["last"] < len(names))
    if not is_in_range.all() or (tracklets["last"] - tracklets["first"] + 1).sum() > 2 * len(names):
        raise error
    frames = tracklets.with_columns(line=pl.int_ranges("first", pl.col("last") + 1)).explode("line")
    frames = frames.with_columns(name=names.gather(frames["line"]))
    subdirectory = pl.col("name").str.head(4)  # the identity
    if frames.select((subdirectory != subdirectory.first().over(TRACKLET_COLUMN)).any()).item():
        raise error
    return frames.select(
        (f"{directory}/" + subdirectory + "/" + pl.col("name")).alias("path"),
        "split",
        *(label for label in LABELS if label in frames.columns),
        TRACKLET_COLUMN,
        (pl.col("line") - pl.col("first")).alias(FRAME_COLUMN),
    )
