"""Layouts with one directory for each split, and the labels in the names of files or subdirectories."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.constants import SPLIT_DIRECTORIES
from casebench.datasets.dataset import TEST_SPLITS, Dataset
from casebench.datasets.layouts.listing import build_dataset, build_listing, list_images, parse_labels
from casebench.datasets.manifest import normalize_labels

SPLIT_DIRECTORY_ALIASES = {
    "train": ("bounding_box_train", "train"),
    "query": ("query",),
    "gallery": ("bounding_box_test", "gallery", "test"),
}
_CAMERA_TOKEN = r"(?i)(?:^|[_ -])(?:c|cam(?:era)?[_ -]?)([0-9]{1,3})(?:s[0-9]+)?(?:[_ .-]|$)"
_MARS_CAMERA_TOKEN = r"^[0-9-]{4}C([0-9])T[0-9]{4}F[0-9]+\."  # as in 0001C1T0001F001.jpg
_POSSIBLE_CAMERA_TOKEN = r"(?i)(?:^|[_ -])(?:cam(?:era)?[_ -]?[a-h]|view[_ -]?[0-9]{1,3})[_ .-]"
_CSV_HINT = "list the images in a CSV with the columns path, split, identity and camera"


@dataclass(frozen=True)
class FilenameLayout:
    """One directory for each split, and the labels in each file name."""

    key: str  # of PUBLISHED_DATASETS, or "directory"
    directories: dict[str, str]  # the published ones, which take precedence over their aliases
    pattern: str
    example: str


MARKET_LAYOUT = FilenameLayout(
    key="market",
    directories=SPLIT_DIRECTORIES,
    pattern=r"/(?P<identity>-1|\d{1,9})_c(?P<camera>\d{1,9})s\d+_\d+_\d+(?:\.\w+)+$",
    example="0001_c1s1_001051_00.jpg",
)
PUBLISHED_FILENAME_LAYOUTS = (
    MARKET_LAYOUT,
    FilenameLayout(
        key="duke",
        directories=SPLIT_DIRECTORIES,
        pattern=r"/(?P<identity>\d{1,9})_c(?P<camera>\d{1,9})_f\d+\.\w+$",
        example="0005_c2_f0046985.jpg",
    ),
    FilenameLayout(
        key="ltcc",
        directories={"train": "train", "query": "query", "gallery": "test"},
        pattern=r"/(?P<identity>\d{1,9})_(?P<outfit>\d{1,9})_c(?P<camera>\d{1,9})_\d+\.\w+$",
        example="001_1_c4_015855.png",
    ),
    FilenameLayout(
        key="vc-clothes",
        directories={"train": "train", "query": "query", "gallery": "gallery"},
        pattern=r"/(?P<identity>\d{1,9})-(?P<camera>\d{1,9})-(?P<outfit>\d{1,9})-\d+\.\w+$",
        example="0001-02-03-04.jpg",
    ),
    FilenameLayout(
        key="nkup",
        directories=SPLIT_DIRECTORIES,
        pattern=r"/(?P<identity>-1|\d{1,9})_D\d+_C(?P<camera>\d{1,9})S\d+_[^/]+$",
        example="0005_D0912_C03S01_00151.jpg",
    ),
)
SHORT_NAME_LAYOUT = FilenameLayout(
    key="directory",
    directories={},
    pattern=r"/(?P<identity>-1|\d{1,9})_[cC](?P<camera>\d{1,9})(?:s\d+)?[_.-][^/]*$",
    example="0001_c1_0001.jpg",
)


class SplitDirectories:
    """Read the split directories under `root`, listing each at most once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._has_query_directory = (root / "query").is_dir()
        self._list_directory = cache(self._walk_directory)

    def matches_layout(self, layout: FilenameLayout) -> bool:
        """Return whether any test image is named as in `layout`."""
        if self._has_query_directory:
            directories = [name for split in TEST_SPLITS for name in SPLIT_DIRECTORY_ALIASES[split]]
        else:
            directories = [layout.directories["gallery"]] if layout.directories else []
        pattern = re.compile(layout.pattern)
        return any(pattern.search(path) for name in directories for path in self._list_directory(name))

    def read_by_filename(self, layout: FilenameLayout) -> Dataset | None:
        """Return the dataset if it matches `layout`."""
        if not self.matches_layout(layout):
            return None
        images = parse_labels(
            self.root, self._list_splits(layout.directories), layout.pattern, layout.example
        )
        self._check_subdirectories(images)
        return build_dataset(layout.key, self.root, images)

    def read_by_subdirectory(self, require_cameras: bool) -> Dataset | None:
        """Return the dataset if its queries lie in a subdirectory for each identity.

        With `require_cameras`, reject file names that may hold a camera in an unrecognized form.
        """
        if not any(path.count("/") > 1 for path in self._list_directory("query")):
            return None
        images = self._list_splits({})
        paths = images["path"]
        identities = _extract_subdirectories(paths)
        is_misplaced = identities.is_null() | identities.str.contains(
            r"(?i)^(cam(era)?[_ -]?([0-9]+|[a-h])|c[0-9]{1,2})$"
        )
        if is_misplaced.any():
            raise CasebenchError(
                f"{self.root}: {paths.filter(is_misplaced)[0]!r} is not in a subdirectory for its identity, "
                f"like query/0001/a.jpg. Move it, or {_CSV_HINT}."
            )
        images = images.with_columns(identity=normalize_labels(identities))
        names = paths.str.extract(r"([^/]*)$")
        cameras = (
            names.str.extract(_CAMERA_TOKEN).fill_null(names.str.extract(_MARS_CAMERA_TOKEN)).cast(pl.Int64)
        )
        if cameras.count() and cameras.has_nulls():
            raise CasebenchError(
                f"{self.root}: {paths.filter(cameras.is_not_null())[0]!r} has a camera in its name, but "
                f"{paths.filter(cameras.is_null())[0]!r} has none. Name all images alike, or {_CSV_HINT}."
            )
        if cameras.count():
            images = images.with_columns(camera=cameras)
        elif require_cameras and names.str.contains(_POSSIBLE_CAMERA_TOKEN).all():
            raise CasebenchError(
                f"{self.root}: file names like {paths[0]!r} may hold a camera. If so, write it like c1, or "
                f"{_CSV_HINT}. If not, leave that CSV's camera column empty, or score with `evaluate "
                "--no-cameras` (ignore_cameras=True)."
            )
        return build_dataset("directory", self.root, images)

    def _walk_directory(self, directory: str) -> list[str]:
        """Return the images under `directory`, including those one level too deep, which are rejected."""
        max_depth = 2 if self._has_query_directory else 0
        return list(list_images(self.root, directory, min_depth=0, max_depth=max_depth))

    def _list_splits(self, preferred_directories: dict[str, str]) -> pl.DataFrame:
        paths_by_split = {}
        for split, aliases in SPLIT_DIRECTORY_ALIASES.items():
            preferred = preferred_directories.get(split)
            if preferred and self._list_directory(preferred):
                directories = [preferred]
            else:
                directories = [name for name in aliases if self._list_directory(name)]
            if len(directories) > 1:
                raise CasebenchError(
                    f"{self.root}: both {directories[0]}/ and {directories[1]}/ could be the {split} split. "
                    f"Rename one of them, or {_CSV_HINT}."
                )
            paths_by_split[split] = self._list_directory(directories[0]) if directories else []
        return build_listing(paths_by_split)

    def _check_subdirectories(self, images: pl.DataFrame) -> None:
        """Raise unless each subdirectory holds one identity, and each identity has one subdirectory."""
        nested = images.with_columns(subdirectory=_extract_subdirectories(images["path"])).filter(
            pl.col("path").str.count_matches("/", literal=True) > 1
        )
        if nested.is_empty():
            return
        nested = nested.with_columns(
            normalize_labels(nested["subdirectory"]), is_test=pl.col("split") != "train"
        )
        has_loose_images = pl.col("split").is_in(
            images.join(nested, on="path", how="anti")["split"].implode()
        )
        conflicts = nested.filter(
            pl.col("subdirectory").is_null()
            | has_loose_images
            | (pl.col("identity").n_unique().over("is_test", "subdirectory") > 1)
            | (pl.col("subdirectory").n_unique().over("is_test", "identity") > 1)
        )
        if len(conflicts):
            raise CasebenchError(
                f"{self.root}: the subdirectory of {conflicts['path'][0]!r} does not correspond to the "
                "identities in the file names. Use no subdirectories or exactly one for each identity, or "
                f"{_CSV_HINT}."
            )


def _extract_subdirectories(paths: pl.Series) -> pl.Series:
    """Return the middle part of each SPLIT/SUBDIRECTORY/FILE, and null for a path of another depth."""
    return paths.str.extract(r"^[^/]+/([^/]+)/[^/]+$")
