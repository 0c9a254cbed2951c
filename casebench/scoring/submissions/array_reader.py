"""Read the submission formats that are arrays: npz, MATLAB and npy files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from casebench.core.arrays import validate_embeddings, validate_matrix
from casebench.core.csv_table import (
    MAX_FILE_BYTES,
    TABLE_SUFFIXES,
    find_header,
    has_suffix,
    quote_names,
    read_table,
)
from casebench.core.errors import CasebenchError
from casebench.core.serialization import check_format_version, open_npz, translate_numpy_errors
from casebench.datasets.dataset import TRACKLET_COLUMN, Dataset
from casebench.datasets.manifest import COLUMN_ALIASES, OUTFIT_HINT
from casebench.datasets.matlab import read_mat
from casebench.datasets.name_index import ImageNames
from casebench.scoring.config import METRICS
from casebench.scoring.ground_truth import (
    GroundTruth,
    attribute_to_dataset,
    build_ground_truth_from_labels,
    convert_to_strings,
    validate_labels,
)
from casebench.scoring.retrieval.features import Features
from casebench.scoring.submissions.base import (
    EMBEDDING_ALIASES,
    MATRIX_TYPE_BY_ALIAS,
    AlignedSubmission,
    EmbeddingSubmission,
    MatrixSubmission,
    SplitEmbeddingSubmission,
    Submission,
    align_embeddings,
    check_feature_dims,
)
from casebench.scoring.submissions.csv_reader import IMAGE_KEYS

FORMAT_VERSION = 1
_SPLITS = ("query", "gallery")
_LABEL_ALIASES = {
    "identity": ("label", "id", *COLUMN_ALIASES["identity"]),
    "camera": COLUMN_ALIASES["camera"],
    "outfit": COLUMN_ALIASES["outfit"],
}


def _add_split_prefix(split: str, aliases: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{prefix}_{alias}" for alias in aliases for prefix in (split, split[0]))


# The array names of each role. Case and a plural "s" are ignored, and the first name overrides the others.
ARRAY_ALIASES: dict[str, tuple[str, ...]] = {
    "format_version": ("format_version",),
    "method": ("method",),
    "metric": ("metric",),
    "image": IMAGE_KEYS,
    TRACKLET_COLUMN: (TRACKLET_COLUMN,),
    "embedding": EMBEDDING_ALIASES,
    "distance": tuple(alias for alias, value in MATRIX_TYPE_BY_ALIAS.items() if value == "distance"),
    "similarity": tuple(alias for alias, value in MATRIX_TYPE_BY_ALIAS.items() if value == "similarity"),
    "matrix": ("matrix",),
    "query": ("query", "queries", *_add_split_prefix("query", IMAGE_KEYS)),
    "gallery": ("gallery", *_add_split_prefix("gallery", IMAGE_KEYS)),
    **{
        f"{split}_embedding": (*_add_split_prefix(split, ("f", *EMBEDDING_ALIASES)), f"{split[0]}f")
        for split in _SPLITS
    },
    **{
        f"{split}_{label}": _add_split_prefix(split, aliases)
        for split in _SPLITS
        for label, aliases in _LABEL_ALIASES.items()
    },
}
_NUMPY_HINT = "Write it with numpy.savez: names as numpy.array(names, dtype=str), and numbers as floats."


@dataclass(frozen=True, eq=False)
class LabelledEmbeddings:
    """Embeddings with labels in place of image names, as in Person_reID_baseline_pytorch's .mat file."""

    path: Path
    method: str | None
    arrays: dict[str, np.ndarray]  # by role
    unknown_names: list[str]  # the file's other arrays

    def align_with_labels(
        self, method: str, dataset: Dataset | None, ignore_cameras: bool
    ) -> tuple[AlignedSubmission, GroundTruth]:
        """Return the aligned submission and its ground truth, which must be that of `dataset` if given."""
        identities, cameras, outfits = (
            (self.arrays.get(f"query_{label}"), self.arrays.get(f"gallery_{label}"))
            for label in _LABEL_ALIASES
        )
        name = f"labels in {self.path.name}"
        with _prefix_errors(self.path):
            query_labels, gallery_labels = validate_labels(
                identities, (None, None) if ignore_cameras else cameras, outfits
            )
            if "camera" not in query_labels and self.unknown_names and not ignore_cameras:
                raise CasebenchError(
                    f"it has no query_cam and gallery_cam, but has {quote_names(self.unknown_names)}. If "
                    "those are the cameras, rename them. If not, set --no-cameras (ignore_cameras=True)."
                )
            outfit_names = [name for name in self.unknown_names if OUTFIT_HINT.search(name.lower())]
            if "outfit" not in query_labels and outfit_names:
                raise CasebenchError(
                    f"it has no query_outfit and gallery_outfit, but has {quote_names(outfit_names)}. If "
                    "those are the outfit labels, rename them. If not, remove them."
                )
            if dataset is None:
                ground_truth = build_ground_truth_from_labels(name, query_labels, gallery_labels)
            else:
                ground_truth = attribute_to_dataset(
                    name, query_labels, gallery_labels, dataset, ignore_cameras
                )
            queries, gallery = (np.ascontiguousarray(self.arrays[f"{split}_embedding"]) for split in _SPLITS)
            submission = align_embeddings(method, queries, gallery, ground_truth)
        return (
            replace(submission, metric=_get_metric(self.path, self.arrays)),
            replace(ground_truth, ignores_cameras=ignore_cameras),
        )


def read_array_file(path: Path) -> Submission | LabelledEmbeddings:
    """Read an npz or MATLAB file. The names of its arrays identify the format."""
    is_matlab = has_suffix(path, ".mat")
    if is_matlab:
        variables = read_mat(path)
        array_names = list(variables)
        arrays = _select_arrays(path, variables)
    else:
        with open_npz(path, _NUMPY_HINT, MAX_FILE_BYTES) as archive:
            array_names = list(archive)
            arrays = _select_arrays(path, archive)
    if (version := _get_scalar(path, arrays, "format_version")) is not None:
        check_format_version(path, version, FORMAT_VERSION)
    method = _get_scalar(path, arrays, "method")
    has_split_embeddings = {"query_embedding", "gallery_embedding"} <= arrays.keys()
    has_split_names = {"query", "gallery"} <= arrays.keys()
    has_labels = {"query_identity", "gallery_identity"} <= arrays.keys()
    name_role = "image" if "image" in arrays else TRACKLET_COLUMN
    if {name_role, "embedding"} <= arrays.keys():
        names = _convert_to_names(path, arrays[name_role], name_role)
        features = _build_features(path, arrays["embedding"], names, "embedding")
        return EmbeddingSubmission(path, method, names, features, _get_metric(path, arrays))
    for role, matrix_type in (("distance", "distance"), ("similarity", "similarity"), ("matrix", None)):
        if has_split_names and role in arrays:
            queries, gallery = (_convert_to_names(path, arrays[split], split) for split in _SPLITS)
            values = validate_matrix(
                arrays[role], f"{path}: the matrix", len(queries.values), len(gallery.values)
            )
            return MatrixSubmission(
                path, method, queries=queries, gallery=gallery, values=values, matrix_type=matrix_type
            )
    if has_split_embeddings and has_labels and (is_matlab or not has_split_names):
        known_names = {_normalize_name(alias) for aliases in ARRAY_ALIASES.values() for alias in aliases}
        unknown_names = [name for name in array_names if _normalize_name(name) not in known_names]
        return LabelledEmbeddings(path, method, arrays, unknown_names)
    if has_split_embeddings and has_split_names:
        return _build_split_embeddings(path, method, arrays)
    actual = f"the arrays {quote_names(array_names)}" if array_names else "no arrays"
    raise CasebenchError(f"{path} has {actual}, and {_describe_missing_arrays(arrays)}.")


def read_npy_submission(path: Path, names_path: Path | None) -> Submission:
    """Read embeddings with one row per name, or a matrix whose names are the queries and then the gallery."""
    if names_path is None:
        raise CasebenchError(
            f"{path} holds no image names. Set --names (names=) to a file that lists them, one per line."
        )
    values = _load_npy(path)
    names = _read_name_list(names_path)
    name_count = len(names.values)
    if values.ndim == 2 and values.size and sum(values.shape) == name_count:
        query_count, gallery_count = values.shape
        return MatrixSubmission(
            path,
            None,
            queries=ImageNames(names.values[:query_count], names.format_location),
            gallery=ImageNames(
                names.values[query_count:], lambda index: names.format_location(query_count + index)
            ),
            values=validate_matrix(values, f"{path}: the matrix", query_count, gallery_count),
            matrix_type=None,
        )
    features = _build_features(path, values, names, "row")
    if values.shape == (name_count, name_count) and np.allclose(values[0], values[:, 0], atol=1e-3):
        raise CasebenchError(
            f"{path} is square and symmetric, so it may hold embeddings or all pairwise distances. Save an "
            "npz with the arrays 'image' and 'embedding', or 'query', 'gallery' and 'distance'."
        )
    return EmbeddingSubmission(path, None, names, features, None)


def _load_npy(path: Path) -> np.ndarray:
    hint = "Write it with numpy.save: names as numpy.array(names, dtype=str), and numbers as floats."
    with translate_numpy_errors(path, hint), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_name_list(path: Path) -> ImageNames:
    """Read image names from an npy file, a table with a column of them, or text with one per line."""
    if has_suffix(path, ".npy"):
        return _convert_to_names(path, _load_npy(path), "names")
    if has_suffix(path, *TABLE_SUFFIXES):
        hint = "Name the column of image names 'image', or list them in a .txt file."
        header = find_header(path, lambda keys: any(key in IMAGE_KEYS for key in keys), hint)
        table = read_table(header)
        column = header.find_column(*IMAGE_KEYS)
        assert column is not None
        return ImageNames(table.get_text(column).to_list(), table.format_location)
    with translate_numpy_errors(path, "Save the names as UTF-8 text, one per line."):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    line_indices = [index for index, line in enumerate(lines) if line.strip()]
    return ImageNames(
        [lines[index].strip() for index in line_indices],
        lambda index: f"{path}, line {line_indices[index] + 1}",
    )


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CasebenchError as error:
        raise CasebenchError(f"{path}: {error}") from error


def _normalize_name(name: str) -> str:
    return name.lower().removesuffix("s")


def _select_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the `arrays` that have a role, by role. No other array is loaded."""
    selected = {}
    for role, aliases in ARRAY_ALIASES.items():
        keys = [_normalize_name(alias) for alias in aliases]
        names = [name for name in arrays if _normalize_name(name) == keys[0]]
        names = names or [name for name in arrays if _normalize_name(name) in keys]
        if len(names) > 1:
            raise CasebenchError(
                f"{path}: each of the arrays {quote_names(names)} may be {aliases[0]!r}. Keep one."
            )
        if names:
            selected[role] = np.asarray(arrays[names[0]])
    return selected


def _describe_missing_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    if "embedding" in arrays:
        return "lacks 'image', which names the image of each row"
    if arrays.keys() & {"distance", "similarity", "matrix"}:
        return "lacks 'query' or 'gallery', which name the images of the rows and columns"
    if {"query_embedding", "gallery_embedding"} <= arrays.keys():
        return "lacks the labels 'query_label' and 'gallery_label', or the image names 'query' and 'gallery'"
    return (
        "needs the arrays 'image' and 'embedding'; or 'query', 'gallery' and 'distance' (or 'similarity'); "
        "or 'query_f', 'gallery_f', 'query_label' and 'gallery_label'"
    )


def _get_scalar(path: Path, arrays: Mapping[str, np.ndarray], role: str) -> str | None:
    values = set(convert_to_strings(arrays[role])) if role in arrays else {None}
    if len(values) != 1:
        raise CasebenchError(f"{path}: {role!r} must be one value. Write one file for each.")
    return values.pop()


def _get_metric(path: Path, arrays: Mapping[str, np.ndarray]) -> str | None:
    metric = _get_scalar(path, arrays, "metric")
    if metric is not None and (metric := metric.lower()) not in METRICS:
        raise CasebenchError(f"{path}: the metric {metric!r} is unknown. Record {' or '.join(METRICS)}.")
    return metric


def _convert_to_names(path: Path, array: np.ndarray, role: str) -> ImageNames:
    if array.dtype.kind not in "USiu" or not 0 < array.size == max(array.shape, default=1):
        raise CasebenchError(
            f"{path}: {role!r} is {array.dtype} of shape {array.shape}. Expected a list of image names."
        )
    return ImageNames(convert_to_strings(array), lambda index: f"{path}, {role}[{index}]")


def _build_features(path: Path, array: np.ndarray, names: ImageNames, role: str) -> Features:
    values = validate_embeddings(array, f"{path}: the embeddings", len(names.values))
    return Features(values, lambda row: f"{path}, {role}[{row}] ({names.values[row]!r})")


def _build_split_embeddings(path: Path, method: str | None, arrays: Mapping[str, np.ndarray]) -> Submission:
    queries, gallery = (_convert_to_names(path, arrays[split], split) for split in _SPLITS)
    query_features = _build_features(path, arrays["query_embedding"], queries, "query embedding")
    gallery_features = _build_features(path, arrays["gallery_embedding"], gallery, "gallery embedding")
    with _prefix_errors(path):
        check_feature_dims(query_features.values, gallery_features.values)
    return SplitEmbeddingSubmission(
        path,
        method,
        queries=queries,
        gallery=gallery,
        query_features=query_features,
        gallery_features=gallery_features,
        metric=_get_metric(path, arrays),
    )
