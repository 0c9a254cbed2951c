"""Readers of the published visible-infrared datasets."""

import re
from pathlib import Path

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import TEST_SPLITS, Dataset
from casebench.datasets.layouts.listing import (
    build_dataset,
    build_listing,
    list_images,
    parse_labels,
    read_list,
    read_optional_text,
)
from casebench.datasets.published import (
    LLCM_INFRARED_OFFSET,
    LLCM_LOCATION_COLUMN,
    REGDB_CAMERAS,
    SYSU_INFRARED,
)

_REGDB_LIST = re.compile(r"(?:train|test)_(?:visible|thermal)_([0-9]{1,9})\.txt")


def read_sysu(root: Path) -> Dataset | None:
    paths = [path for camera in range(1, 7) for path in list_images(root, f"cam{camera}")]
    pattern = r"^cam(?P<camera>\d)/(?P<identity>\d{1,9})/\d{1,9}\.\w+$"
    if not any(re.search(pattern, path) for path in paths):
        return None
    if not (root / "exp/test_id.txt").is_file():
        raise CasebenchError(f"{root} looks like SYSU-MM01, but exp/test_id.txt is missing. Copy it there.")
    partition_by_identity = {
        int(identity): partition
        for partition in ("train", "val", "test")
        for identity in re.findall(r"\d{1,9}", read_optional_text(root / f"exp/{partition}_id.txt"))
    }
    partition = pl.col("identity").replace_strict(partition_by_identity, default=None, return_dtype=pl.String)
    test_split = (
        pl.when(pl.col("camera").is_in(SYSU_INFRARED)).then(pl.lit("query")).otherwise(pl.lit("gallery"))
    )
    images = parse_labels(root, build_listing({"": paths}), pattern, "cam3/0006/0001.jpg")
    images = images.filter(partition.is_not_null()).with_columns(
        split=pl.when(partition != "test").then(partition).otherwise(test_split)
    )
    return build_dataset("sysu", root, images, sorted(root.glob("exp/*")))


def read_regdb(root: Path) -> Dataset | None:
    """Read RegDB if `root` has the lists of one trial only. Each trial has other training identities."""
    list_paths = sorted(
        path for path in root.glob("idx/test_visible_*.txt") if _REGDB_LIST.fullmatch(path.name)
    )
    if len(list_paths) > 1:
        raise CasebenchError(
            f"{root} is RegDB, whose {len(list_paths)} trials each have their own training and test "
            f"identities. Pass one trial's list as the dataset, such as {list_paths[0]}."
        )
    return read_regdb_list(list_paths[0]) if list_paths else None


def read_regdb_list(path: Path) -> Dataset | None:
    """Read the trial that the list `path` belongs to."""
    if not (match := _REGDB_LIST.fullmatch(path.name)):
        return None
    list_paths = []
    tables = []
    for partition, splits in (("test", TEST_SPLITS), ("train", ("train",))):
        for modality, camera in REGDB_CAMERAS.items():
            list_paths.append(path.with_name(f"{partition}_{modality}_{match[1]}.txt"))
            images = _read_labelled_paths(list_paths[-1], is_required=partition == "test")
            tables += [_assign_split(images, split, pl.lit(camera)) for split in splits]
    root = path.absolute().parents[1] if len(path.parts) < 3 else path.parents[1]
    return build_dataset("regdb", root, pl.concat(tables), list_paths, variant=f"trial {int(match[1])}")


def read_llcm(root: Path) -> Dataset | None:
    identities_path = root / "idx/test_id.txt"
    if not (root / "test_vis").is_dir() or not (root / "test_nir").is_dir():
        return None
    lines = read_list(identities_path, r"(?P<line>(?:\d{1,9}(?:\s*,\s*|\s+|$))+)", "1,4,17")["line"]
    test_identities = lines.str.extract_all("[0-9]+").explode().cast(pl.Int64)
    list_paths = []
    tables = []
    for modality, offset in (("vis", 0), ("nir", LLCM_INFRARED_OFFSET)):
        list_paths.append(root / f"idx/train_{modality}.txt")
        camera = pl.col("path").str.extract(r"_c0?([1-9])_[^/]*$").cast(pl.Int64).fill_null(0)
        tables.append(
            _assign_split(_read_labelled_paths(list_paths[-1], is_required=False), "train", camera + offset)
        )
        images = parse_labels(
            root,
            build_listing({"": list(list_images(root, f"test_{modality}", 0, 2))}),
            pattern=r"^\w+/cam(?P<camera>[1-9])/(?P<identity>\d{1,9})/[^/]+$",
            example="test_nir/cam6/0351/0351_c06_s200656_f4830_nir.jpg",
        ).filter(pl.col("identity").is_in(test_identities.implode()))
        tables += [_assign_split(images, split, pl.col("camera") + offset) for split in TEST_SPLITS]
    location = (pl.col("camera") % LLCM_INFRARED_OFFSET).alias(LLCM_LOCATION_COLUMN)
    return build_dataset(
        "llcm", root, pl.concat(tables).with_columns(location), [identities_path, *list_paths]
    )


def _read_labelled_paths(path: Path, is_required: bool) -> pl.DataFrame:
    pattern = r"(?P<path>\S+)\s+(?P<identity>\d{1,9})"
    images = read_list(path, pattern, "directory/image.jpg 0", is_required)
    return images.cast({"identity": pl.Int64}).sort("path")


def _assign_split(images: pl.DataFrame, split: str, camera: pl.Expr) -> pl.DataFrame:
    images = images.with_columns(split=pl.lit(split), camera=camera.cast(pl.Int64))
    return images.select("path", "split", "identity", "camera")
