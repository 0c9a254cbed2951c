"""Resolve the image names in a submission to a dataset's files."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
import polars as pl

from casebench.core.csv_table import find_first_duplicate
from casebench.core.errors import CasebenchError
from casebench.datasets.blind.reader import BlindKey
from casebench.datasets.dataset import TRACKLET_COLUMN, Dataset, select_first_frames
from casebench.datasets.layouts import IMAGE_SUFFIXES
from casebench.datasets.tracklets import check_tracklets

IMAGE_SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_TRAILING_SUFFIXES = re.compile(f"{IMAGE_SUFFIX_PATTERN}{{1,2}}$")
_SUFFIX_IN_DIRECTORY = re.compile(f"{IMAGE_SUFFIX_PATTERN}(?![a-z0-9.])")
_LIST_DELIMITER = re.compile(r"""[\s,;|'"]""")


@dataclass(frozen=True)
class ImageNames:
    values: Sequence[str]
    format_location: Callable[[int], str]  # maps an index in `values` to its location, for error messages


def make_names_portable(paths: Iterable[str]) -> dict[str, str]:
    """Map each of `paths` to a machine-independent name: absolute paths lose their common directory."""
    names = {path: path for path in paths}
    absolute_paths = [path for path in names if path.startswith("/") or path[1:3] == ":/"]
    levels = zip(*{tuple(path.split("/")[:-1]) for path in absolute_paths}, strict=False)
    common_levels = takewhile(lambda directories: len(set(directories)) == 1, levels)
    prefix_length = sum(len(directories[0]) + 1 for directories in common_levels)
    return names | {path: path[prefix_length:] for path in absolute_paths}


class _PathSuffixIndex:
    """Maps every trailing sequence of path components to the indices of the paths that end in it."""

    def __init__(self, paths: Sequence[str], normalize: Callable[[str], str]):
        self._normalize = normalize
        self._components = [self._split_path(path) for path in paths]
        self._indices_by_suffix: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._components_by_depth = set()
        for index, components in enumerate(self._components):
            for depth in range(1, len(components) + 1):
                self._indices_by_suffix[components[-depth:]].append(index)
                self._components_by_depth.add((depth, components[-depth]))
        self._max_depth = max(map(len, self._components))

    def find_paths(self, name: str) -> list[int]:
        """Return the indices of the paths that share the longest suffix with `name`."""
        components = self._split_path(name)
        for depth in range(min(len(components), self._max_depth), 0, -1):
            if indices := self._indices_by_suffix.get(components[-depth:]):
                full_matches = [index for index in indices if len(self._components[index]) == depth]
                # A directory of the dataset is not an ignorable prefix: cam1/7/1.jpg is not cam2/7/1.jpg.
                is_in_other_directory = (
                    depth < len(components)
                    and (depth + 1, components[-depth - 1]) in self._components_by_depth
                )
                return full_matches or ([] if is_in_other_directory else indices)
        return []

    def _split_path(self, path: str) -> tuple[str, ...]:
        components = self._normalize(path).replace("\\", "/").split("/")
        return tuple([component for component in components if component not in ("", ".")])


class NameIndex:
    """Resolves image names to file ids, which index `paths`.

    If the dataset ranks tracklets, a tracklet's number or directory resolves to its first frame.
    """

    def __init__(self, dataset: Dataset):
        self.dataset = dataset
        self.paths = dataset.images["path"].unique(maintain_order=True).to_list()
        self._file_id_by_path = dict(zip(self.paths, range(len(self.paths)), strict=True))
        self.file_ids_by_split = {
            "query": self._get_file_ids(dataset.queries),
            "gallery": self._get_file_ids(dataset.gallery),
        }
        self.item_ids = np.arange(len(self.paths))  # for each file id, that of its item: see `query_items`
        self.item_ids_by_split = self.file_ids_by_split
        self._item_id_by_directory: dict[str, int] = {}
        if dataset.ranks_tracklets:
            self._index_tracklets()

    def resolve_names(self, names: ImageNames, split: str | None = None) -> np.ndarray:
        """Return the file id of each name, which must be in `split`. With no `split`, prefer test images."""
        is_expected = np.zeros(len(self.paths), bool)
        for expected_split in [split] if split else self.file_ids_by_split:
            is_expected[self.file_ids_by_split[expected_split]] = True
        file_ids = np.array([self._file_id_by_path.get(name, -1) for name in names.values], int)
        for index in np.flatnonzero(file_ids < 0).tolist():
            file_ids[index] = self._resolve_inexact_name(names, index, is_expected)
        if split and not is_expected[file_ids].all():
            index = int(is_expected[file_ids].argmin())
            raise CasebenchError(
                f"{names.format_location(index)}: {names.values[index]!r} is in {self.dataset.name}, but is "
                f"not a {split} image. Remove it, or check that queries and gallery are not swapped."
            )
        return file_ids

    def resolve_unique_names(self, names: ImageNames, split: str | None = None) -> np.ndarray:
        """Like `resolve_names`, but reject two names of one file."""
        file_ids = self.resolve_names(names, split)
        if duplicate := find_first_duplicate(file_ids):
            first_index, second_index = duplicate
            raise CasebenchError(
                f"{names.format_location(second_index)}: {names.values[second_index]!r} occurs twice (also "
                f"at {names.format_location(first_index)}). Keep one, or separate methods with a 'method' "
                "column."
            )
        return file_ids

    def resolve_item_names(self, names: ImageNames, split: str, is_unique: bool = True) -> np.ndarray:
        """Return the item id of each name. With `is_unique`, reject two names of one item."""
        file_ids = (self.resolve_unique_names if is_unique else self.resolve_names)(names, split)
        if not self.dataset.ranks_tracklets:
            return file_ids
        distinct_ids, name_indices = np.unique(file_ids, return_index=True)
        if duplicate := find_first_duplicate(self.item_ids[distinct_ids]):
            first_index, second_index = name_indices[list(duplicate)].tolist()
            raise CasebenchError(
                f"{names.format_location(second_index)}: {names.values[second_index]!r} and "
                f"{names.values[first_index]!r} are frames of one tracklet, and {self.dataset.name} ranks "
                "tracklets. Give each tracklet one name, or submit an embedding for every frame."
            )
        return self.item_ids[file_ids]

    def find_split_indices(self, file_ids: np.ndarray, split: str) -> np.ndarray:
        """Return, for each item of `split`, the index of one of its files in `file_ids`, or -1."""
        return self._invert_ids(self.item_ids[file_ids])[self.item_ids_by_split[split]]

    def find_frame_indices(self, file_ids: np.ndarray, split: str) -> np.ndarray:
        """Return, for each image of `split`, its index in `file_ids`, or -1 if it is absent."""
        return self._invert_ids(file_ids)[self.file_ids_by_split[split]]

    def _invert_ids(self, file_ids: np.ndarray) -> np.ndarray:
        indices = np.full(len(self.paths), -1)
        indices[file_ids] = np.arange(len(file_ids))
        return indices

    def _get_file_ids(self, images: pl.DataFrame) -> np.ndarray:
        return np.array([self._file_id_by_path[path] for path in images["path"].to_list()], int)

    def _index_tracklets(self) -> None:
        dataset = self.dataset
        check_tracklets(dataset)
        frames = pl.concat([dataset.queries, dataset.gallery])
        first_frames = select_first_frames(frames)
        item_ids = self._get_file_ids(first_frames)
        tracklet_indices = frames[TRACKLET_COLUMN].rank("dense").to_numpy() - 1
        self.item_ids[np.concatenate(list(self.file_ids_by_split.values()))] = item_ids[tracklet_indices]
        self.item_ids_by_split = {
            "query": self.item_ids[self._get_file_ids(dataset.query_items)],
            "gallery": self.item_ids[self._get_file_ids(dataset.gallery_items)],
        }
        numbers = first_frames[TRACKLET_COLUMN].cast(pl.String)
        for number, item_id in zip(numbers, item_ids.tolist(), strict=True):
            self._file_id_by_path.setdefault(number, item_id)
        directories = first_frames["path"].str.extract(r"^(.+)/[^/]*$")
        if not directories.has_nulls() and directories.is_unique().all():
            self._item_id_by_directory = dict(zip(directories, item_ids.tolist(), strict=True))

    @cached_property
    def _directory_index(self) -> tuple[_PathSuffixIndex, list[int]]:
        """The directories that each hold one tracklet, and their item ids."""
        return _PathSuffixIndex(list(self._item_id_by_directory), str), list(
            self._item_id_by_directory.values()
        )

    @cached_property
    def _strict_index(self) -> _PathSuffixIndex:
        return _PathSuffixIndex(self.paths, str)

    @cached_property
    def _loose_index(self) -> _PathSuffixIndex:
        """Ignores case, padding and image suffixes."""
        return _PathSuffixIndex(self.paths, lambda path: _TRAILING_SUFFIXES.sub("", path.strip().casefold()))

    def _resolve_inexact_name(self, names: ImageNames, index: int, is_expected: np.ndarray) -> int:
        name = names.values[index]
        if self._item_id_by_directory:
            directory_index, item_ids = self._directory_index
            if len(directory_indices := directory_index.find_paths(name)) == 1:
                return item_ids[directory_indices[0]]
        if self._is_name_list(name):
            raise CasebenchError(
                f"{names.format_location(index)}: {name[:200]!r} holds several image names where one is "
                "expected. Put a ranked list in a column named 'ranking', with one kind of delimiter "
                "throughout."
            )
        file_ids = self._strict_index.find_paths(name)
        if len(file_ids) != 1:  # if a directory's case differs, only the base name has matched
            loose_file_ids = self._loose_index.find_paths(name)
            file_ids = min(file_ids, loose_file_ids, key=lambda matches: len(matches) or np.inf)
        if len(file_ids) > 1:
            file_ids = [file_id for file_id in file_ids if is_expected[file_id]] or file_ids
        if len(file_ids) == 1:
            return file_ids[0]
        if file_ids:
            raise CasebenchError(
                f"{names.format_location(index)}: {name!r} matches {len(file_ids):,} images of "
                f"{self.dataset.name}, such as {self.paths[file_ids[0]]!r} and {self.paths[file_ids[1]]!r}. "
                "Include the directories in the names."
            )
        raise CasebenchError(
            f"{names.format_location(index)}: {name[:200]!r} is not in {self.dataset.name}. "
            f"{self._build_hint(name)}"
        )

    def _is_name_list(self, name: str) -> bool:
        """Return whether an image's name precedes a delimiter in what would be ignored as a directory."""
        parent, _, base_name = name.casefold().replace("\\", "/").rpartition("/")
        suffix = _SUFFIX_IN_DIRECTORY.search(parent)  # after a suffix, any punctuation is a delimiter
        if suffix and self._loose_index.find_paths(parent[: suffix.end()]):
            return True
        if not _LIST_DELIMITER.search(parent):
            return False
        prefixes = [
            directory[: delimiter.start()]
            for directory in parent.split("/")
            for delimiter in _LIST_DELIMITER.finditer(directory)
        ]
        if _TRAILING_SUFFIXES.search(base_name):  # then the list's other names would have a suffix too
            prefixes = list(filter(_TRAILING_SUFFIXES.search, prefixes))
        return any(map(self._loose_index.find_paths, prefixes))

    def _build_hint(self, name: str) -> str:
        dataset = self.dataset
        if isinstance(dataset, BlindKey):
            return "Every blind test has names of its own. Pass the key that was exported with these images."
        if dataset.is_generated:
            return (
                "Names depend on the dataset's seed and level of change, so the submission is probably for "
                f"another dataset. The one in {dataset.root} has the fingerprint {dataset.fingerprint}."
            )
        base_name = re.split(r"[\\/]", name)[-1][:200]
        paths_by_base_name = {path.rpartition("/")[2]: path for path in self.paths}
        candidates = [candidate for candidate in paths_by_base_name if candidate[:3] == base_name[:3]]
        if close_matches := difflib.get_close_matches(base_name, candidates[:2000], n=1, cutoff=0.8):
            return f"Did you mean {paths_by_base_name[close_matches[0]]!r}?"
        return f"Its names look like {self.paths[-1]!r}."
