"""Readers of the published colour image datasets that have a layout of their own."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import sanitize_filename
from casebench.datasets.dataset import SUBSET_COLUMN, TEST_SPLITS, Dataset
from casebench.datasets.layouts.listing import (
    build_dataset,
    build_listing,
    list_images,
    parse_labels,
    read_list,
    read_optional_text,
)
from casebench.datasets.matlab import get_integer_table, read_mat

_CELEB_PATTERN = r"/(?P<identity>\d{1,9})_(?P<number>\d{1,9})_\d+\.\w+$"
_LAST_TEST_NAME = re.compile(r"/\d+(_\d+){5}\.\w+$")
_DEEPCHANGE_LIST = re.compile(r"(train-set|(val|test)-set-(query|gallery))-bbox\.txt")
_CHIRLA_SCENARIOS = ("long_term", "multi_camera", "multi_camera_long_term", "reappearance")
_CHIRLA_UNKNOWN_OFFSET = -1000  # its identity -1 is an unknown query, not junk


def read_msmt17(root: Path) -> Dataset | None:
    """Read MSMT17 from its lists, since its directories do not separate queries from gallery images."""
    if not (root / "list_query.txt").is_file():
        return None
    partitions = {"train": "train", "val": "train", "query": "test", "gallery": "test"}
    list_paths = {split: root / f"list_{split}.txt" for split in partitions}
    paths_by_split = {}
    for split, partition in partitions.items():
        v2_directory = f"mask_{partition}_v2"
        directory = v2_directory if (root / v2_directory).is_dir() else partition
        lines = read_optional_text(list_paths[split]).splitlines()
        paths_by_split[split] = [f"{directory}/{line.split()[0]}" for line in lines if line.strip()]
    pattern = r"/(?P<identity>\d{1,9})_\d+_(?P<camera>\d\d)_[^/]+$"
    images = parse_labels(root, build_listing(paths_by_split), pattern, "0000_009_01_0303morning_0019_2.jpg")
    return build_dataset("msmt17", root, images, list(list_paths.values()))


def read_prcc(root: Path) -> Dataset | None:
    prefix = "rgb/" if (root / "rgb").is_dir() else ""
    test_paths = {
        "query": [path for camera in "BC" for path in list_images(root, f"{prefix}test/{camera}")],
        "gallery": list(list_images(root, f"{prefix}test/A")),
    }
    if not any(test_paths.values()):
        return None
    training_paths = {split: list(list_images(root, prefix + split)) for split in ("train", "val")}
    training_images = parse_labels(
        root,
        build_listing(training_paths),
        pattern=r"/(?P<identity>\d{1,9})/(?P<camera>[ABC])[^/]+$",
        example="train/092/A_cropped_rgb010.jpg",
    )
    test_images = parse_labels(
        root,
        build_listing(test_paths),
        pattern=r"/(?P<camera>[ABC])/(?P<identity>\d{1,9})/[^/]+$",
        example="test/C/001/cropped_rgb010.jpg",
    )
    images = pl.concat([training_images, test_images]).with_columns(outfit=1 + pl.col("camera") // 3)
    return build_dataset("prcc", root, images)


def read_celeb_reid(root: Path) -> Dataset | None:
    paths_by_split = {split: list(list_images(root, split, 0, 0)) for split in TEST_SPLITS}
    if not any(re.search(_CELEB_PATTERN, path) for path in paths_by_split["query"]):
        return None
    listing = build_listing({"train": list(list_images(root, "train", 0, 0))} | paths_by_split)
    images = parse_labels(root, listing, _CELEB_PATTERN, "1_12_0.jpg")
    dataset = build_dataset("celeb-reid", root, images.drop("number"))
    repeats = images.filter(pl.struct("split", "identity", "number").is_duplicated())
    if dataset.is_custom and len(repeats):
        raise CasebenchError(
            f"{root}: the second field of names like {repeats['path'][0]!r} repeats within an identity, so "
            "it may be a camera and not Celeb-reID's image number. Write a camera like c1, or list the "
            "images in a CSV with the columns path, split, identity and camera."
        )
    return dataset


def read_last(root: Path) -> Dataset | None:
    """Read LaST from its root or its test/ directory, or its validation split from val/."""

    def has_queries(directory: str) -> bool:
        return any(map(_LAST_TEST_NAME.search, list_images(root, directory, 0, 0)))

    if has_queries("test/query"):
        layout = "last"
        directories = {"train": "train", "val": "val", "query": "test/query", "gallery": "test/gallery"}
    elif root.resolve().name == "val" and has_queries("query"):
        layout = "last-validation"
        directories = {"query": "query", "gallery": "gallery"}
    elif root.resolve().name == "test" and has_queries("query"):
        return read_last(root.resolve().parent)
    else:
        return None
    listing = build_listing(
        {split: list(list_images(root, name, 0, 2)) for split, name in directories.items()}
    )
    images = parse_labels(root, listing, r"/(?P<identity>\d{1,9})_[^/]+$", "010903_012_01066_1075_01_000.jpg")
    outfit = pl.col("path").str.extract(r"_([0-9]{1,9})\.\w+$").cast(pl.Int64)
    return build_dataset(layout, root, images.with_columns(outfit=pl.when(split="train").then(outfit)))


def read_deepchange(root: Path, partition: str = "test") -> Dataset | None:
    """Read DeepChange with the queries and gallery of `partition`, which is "test" or "val"."""
    if not (root / f"{partition}-set-query-bbox.txt").is_file():
        return None
    directories = [(split, f"{partition}-set-{split}") for split in TEST_SPLITS]
    if partition == "test":
        directories += [("train", "train-set"), ("val", "val-set-query"), ("val", "val-set-gallery")]
    list_paths = [root / f"{directory}-bbox.txt" for _, directory in directories]
    line_pattern = r"(?P<name>[^,]+?)\s*,\s*(?P<tracklet>-?\d{1,18})\s*(?:,.*)?"
    listing = pl.concat(
        read_list(path, line_pattern, "P0001_C01_D0101_0001.jpg,17", split in TEST_SPLITS).select(
            path=f"{directory}/" + pl.col("name"),
            split=pl.lit(split),
            tracklet=pl.col("tracklet").cast(pl.Int64),
        )
        for (split, directory), path in zip(directories, list_paths, strict=True)
    )
    pattern = r"/[A-Za-z](?P<identity>\d{1,9})_[A-Za-z](?P<camera>\d{1,9})_[^/]+$"
    images = parse_labels(root, listing.sort("path"), pattern, "P0001_C01_D0101_0001.jpg")
    date = pl.col("path").str.extract(r"/[^_/]+_[^_/]+_([^_./]+)[^/]*$")  # stands in for the outfit
    images = images.with_columns(outfit=pl.when(split="train").then(date))
    layout = "deepchange" if partition == "test" else "deepchange-validation"
    return build_dataset(layout, root, images, list_paths)


def read_deepchange_list(path: Path) -> Dataset | None:
    """Read the dataset that the list `path` belongs to. A validation list selects the validation split."""
    match = _DEEPCHANGE_LIST.fullmatch(path.name)
    return read_deepchange(path.parent, match[2] or "test") if match else None


def read_chirla(root: Path) -> Dataset | None:
    """Read one scenario's directory. Its paths hold everything that the published lists do."""
    for parent in ("benchmark/reid", "reid"):
        scenarios = [name for name in _CHIRLA_SCENARIOS if (root / parent / name / "test").is_dir()]
        if scenarios:
            raise CasebenchError(
                f"{root} contains CHIRLA, whose scenarios are scored apart. Pass one scenario's directory, "
                f"such as {root / parent / scenarios[0]}."
            )
    if not any(root.glob("test/test_[0-9]*/seq_*/imgs")):
        return None
    paths = [path for partition in ("train", "test") for path in list_images(root, partition, 0, 6)]
    images = parse_labels(
        root,
        build_listing({"": paths}),
        pattern=r"^\w+/[a-z]+_(?P<subset>\d{1,9})/[^/]+/imgs/"
        r"camera_(?P<camera>\d{1,9})_[^/]+/(?P<identity>-?\d{1,9})/[^/]+$",
        example="test/test_2/seq_026/imgs/camera_3_2023-12-05-12:12:13/10/frame_5912.png",
    )
    is_development = pl.col("subset") == 0
    split = (
        pl.when(pl.col("path").str.starts_with("train/"))
        .then(pl.when(is_development).then(pl.lit("train")).otherwise(pl.lit("gallery")))
        .otherwise(pl.when(is_development).then(pl.lit("val")).otherwise(pl.lit("query")))
    )
    identity = pl.col("identity") + _CHIRLA_UNKNOWN_OFFSET * (pl.col("identity") < 0)
    images = images.with_columns(identity, split=split).rename({"subset": SUBSET_COLUMN})
    return build_dataset("chirla", root, images, variant=sanitize_filename(root.resolve().name))


def read_cuhk03(root: Path) -> Dataset | None:
    """Read torchreid's images_detected/ or images_labeled/, with the split file beside that directory."""
    match = re.fullmatch("images_(detected|labeled)", root.resolve().name)
    split_path = root.resolve().parent / f"cuhk03_new_protocol_config_{match and match[1]}.mat"
    if not match or not split_path.is_file():
        return None
    variables = read_mat(split_path)
    identities, cameras = (
        get_integer_table(split_path, variables, name, 1)[:, 0] for name in ("labels", "camId")
    )
    names = [str(np.squeeze(cell)) for cell in variables.get("filelist", np.empty(0)).ravel()]
    indices_by_split = {
        split: get_integer_table(split_path, variables, f"{split}_idx", 1)[:, 0] - 1
        for split in ("train", *TEST_SPLITS)
    }
    is_listed = np.isin(np.concatenate(list(indices_by_split.values())), range(len(names)))
    if not len(names) == len(identities) == len(cameras) or not is_listed.all():
        raise CasebenchError(
            f"{split_path}: its arrays do not match its 'filelist'. Use the file as published."
        )
    files = pl.DataFrame({"path": names, "identity": identities, "camera": cameras})
    images = pl.concat(
        files[indices].insert_column(1, pl.lit(split).alias("split"))
        for split, indices in indices_by_split.items()
    )
    return build_dataset(f"cuhk03-{match[1]}", root, images, [split_path])
