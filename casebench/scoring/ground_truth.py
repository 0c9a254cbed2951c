"""Ground truth: a test set's labels, encoded as integers that queries and gallery share."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from casebench.core.arrays import Array, to_numpy
from casebench.core.errors import CasebenchError
from casebench.datasets.blind.reader import SOURCE_PATH_COLUMN, BlindKey
from casebench.datasets.dataset import JUNK_IDENTITY, SUBSET_COLUMN, TRACKLET_COLUMN, Dataset
from casebench.datasets.manifest import normalize_labels
from casebench.datasets.tracklets import Tracklets, check_tracklets
from casebench.scoring.retrieval.labels import Labels

LabelArrays = Mapping[str, np.ndarray]
"""One split's labels by name: "identity" and, where known, "camera" and "outfit"."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GroundTruth:
    """The rows of `queries` and `gallery` index the dataset's `query_items` and `gallery_items`."""

    name: str
    fingerprint: str
    queries: Labels
    gallery: Labels  # without the junk identity; `rows` index the whole gallery
    gallery_count: int  # including the junk identity
    label_names: tuple[str, ...]  # the names of the available labels
    query_identities: np.ndarray  # before encoding
    edition: str | None = None
    layout: str | None = None  # selects the published protocols
    default_protocol_names: tuple[str, ...] = ()  # where the dataset names its own
    changes_clothes: bool = False  # the camera rule leaves only matches in another outfit
    ignores_cameras: bool = False  # the caller discarded the camera labels
    has_camera_rule: bool  # matches from the query's camera are junk
    ranks_tracklets: bool = False
    query_names: Sequence[str] | None = None
    gallery_names: Sequence[str] | None = None
    published_gallery_names: Sequence[str] | None = None  # trials are sampled by these, also in a blind test
    published_query_names: Sequence[str] | None = None
    query_tracklets: Tracklets | None = None  # the frames of each item, if `ranks_tracklets`
    gallery_tracklets: Tracklets | None = None


def build_ground_truth(dataset: Dataset, ignore_cameras: bool = False) -> GroundTruth:
    """Return the ground truth of `dataset`. With `ignore_cameras`, discard its camera labels."""
    for split, images in (("query", dataset.queries), ("gallery", dataset.gallery)):
        if images.is_empty():
            raise CasebenchError(
                f"{dataset.name} ({dataset.root}) has no {split} images, so nothing can be scored."
            )
    if dataset.ranks_tracklets:
        check_tracklets(dataset)
    label_names = tuple(
        label
        for label in dataset.labels
        # LaST and DeepChange have outfits in their training rows only.
        if not dataset.queries[label].is_null().all() and (label != "camera" or not ignore_cameras)
    )
    # Without cameras, the path is the camera, so that a query never matches its own file in the gallery.
    columns = {"camera": "path"} | {label: label for label in label_names}
    if dataset.junk_column != "camera" and not ignore_cameras:
        columns["group"] = dataset.junk_column
    if dataset.pairs_subsets:
        columns["subset"] = SUBSET_COLUMN
    query_labels, gallery_labels = (
        {label: images[column].to_numpy() for label, column in columns.items()}
        for images in (dataset.query_items, dataset.gallery_items)
    )
    queries, gallery = _encode_labels(query_labels, gallery_labels)
    published_column = SOURCE_PATH_COLUMN if isinstance(dataset, BlindKey) else "path"
    return GroundTruth(
        name=dataset.name,
        fingerprint=dataset.fingerprint,
        queries=queries,
        gallery=gallery,
        gallery_count=len(dataset.gallery_items),
        label_names=label_names,
        query_identities=query_labels["identity"],
        edition=dataset.edition,
        layout=None if ignore_cameras else dataset.layout,  # published protocols select images by camera
        default_protocol_names=dataset.protocols,
        changes_clothes=dataset.changes_clothes and not ignore_cameras,
        ignores_cameras=ignore_cameras,
        has_camera_rule="camera" in label_names and dataset.junk_column not in ("path", TRACKLET_COLUMN),
        ranks_tracklets=dataset.ranks_tracklets,
        query_names=dataset.query_items["path"].to_list(),
        gallery_names=dataset.gallery_items["path"].to_list(),
        published_gallery_names=dataset.gallery_items[published_column].to_list(),
        published_query_names=dataset.query_items[published_column].to_list(),
        query_tracklets=Tracklets(dataset.queries) if dataset.ranks_tracklets else None,
        gallery_tracklets=Tracklets(dataset.gallery) if dataset.ranks_tracklets else None,
    )


def build_ground_truth_from_labels(
    name: str, query_labels: LabelArrays, gallery_labels: LabelArrays
) -> GroundTruth:
    """Return the ground truth for labels that `normalize_label_arrays` returned."""
    queries, gallery = _encode_labels(query_labels, gallery_labels)
    hasher = hashlib.sha256()
    for labels in (queries, gallery):
        combined = (labels.identity * 1_000_003 + labels.camera) * 1_000_003 + labels.outfit
        hasher.update(np.sort(combined).astype("<i8").tobytes() + b"|")
    return GroundTruth(
        name=name,
        fingerprint=hasher.hexdigest()[:12],
        queries=queries,
        gallery=gallery,
        gallery_count=len(gallery_labels["identity"]),
        label_names=tuple(query_labels),
        has_camera_rule="camera" in query_labels,
        query_identities=query_labels["identity"],
    )


def normalize_label_arrays(query_values: np.ndarray, gallery_values: np.ndarray) -> list[np.ndarray]:
    """Return both arrays with one spelling for each label, by the rule of dataset CSVs."""
    if query_values.dtype.kind in "iufb" and gallery_values.dtype.kind in "iufb":
        return [query_values, gallery_values]
    text = pl.Series(convert_to_strings(query_values) + convert_to_strings(gallery_values))
    return np.split(normalize_labels(text).to_numpy(), [len(query_values)])


def convert_to_strings(array: np.ndarray) -> list[str]:
    """Return the elements of `array` as strings. Bytes are decoded as UTF-8."""
    return [
        (value if isinstance(value, bytes) else str(value).encode(errors="replace")).decode(errors="replace")
        for value in array.ravel().tolist()
    ]


def attribute_to_dataset(
    name: str, query_labels: LabelArrays, gallery_labels: LabelArrays, dataset: Dataset, ignore_cameras: bool
) -> GroundTruth:
    """Return the ground truth of the labels under the name of `dataset`, whose labels they must be."""
    expected = build_ground_truth(dataset, ignore_cameras)
    if expected.queries.group is not None or expected.queries.subset is not None:
        raise CasebenchError(
            f"the protocol of {dataset.name} needs image names, and this file has only labels. Submit "
            "embeddings with names, or omit --dataset to score the file by its own labels."
        )
    if ("camera" in query_labels) != ("camera" in expected.label_names):
        raise CasebenchError(
            f"only one of this file and {dataset.name} has cameras. Set --no-cameras (ignore_cameras=True) "
            "to score without the camera rule."
        )
    shared_names = [label for label in expected.label_names if label in query_labels]
    for split, labels, images in (
        ("query", query_labels, dataset.query_items),
        ("gallery", gallery_labels, dataset.gallery_items),
    ):
        pairs = [normalize_label_arrays(labels[label], images[label].to_numpy()) for label in shared_names]
        actual_counts, expected_counts = (_count_labels(columns) for columns in zip(*pairs, strict=True))
        if difference := (actual_counts - expected_counts) or (expected_counts - actual_counts):
            example = next(iter(difference))
            raise CasebenchError(
                f"its {split} labels are not those of {dataset.name}: it has {actual_counts[example]:,} "
                f"images with ({', '.join(shared_names)}) = {example}, and the dataset has "
                f"{expected_counts[example]:,}. Omit --dataset to score the file by its own labels."
            )
    actual = build_ground_truth_from_labels(name, query_labels, gallery_labels)
    # The file names no images, so its rows cannot be mapped to the dataset's.
    return replace(
        actual,
        name=expected.name,
        fingerprint=expected.fingerprint,
        edition=expected.edition,
        layout=expected.layout,
        default_protocol_names=expected.default_protocol_names,
        changes_clothes=expected.changes_clothes,
        ranks_tracklets=expected.ranks_tracklets,
    )


def _count_labels(columns: Sequence[np.ndarray]) -> Counter[tuple[object, ...]]:
    """Count the rows of `columns`, whose first is the identity. Junk is excluded."""
    is_counted = ~_is_junk(columns[0])
    return Counter(zip(*(column[is_counted].tolist() for column in columns), strict=True))


def _is_junk(identities: np.ndarray) -> np.ndarray:
    return identities == (JUNK_IDENTITY if identities.dtype.kind in "iufb" else str(JUNK_IDENTITY))


def _encode_labels(query_labels: LabelArrays, gallery_labels: LabelArrays) -> tuple[Labels, Labels]:
    """Return integer labels for the queries, and for the gallery without the junk identity."""
    query_count = len(query_labels["identity"])
    gallery_count = len(gallery_labels["identity"])
    split_ids = np.repeat([0, 1], [query_count, gallery_count])
    codes = {"camera": split_ids, "outfit": np.zeros_like(split_ids)}
    for label in query_labels:
        values = np.concatenate([query_labels[label], gallery_labels[label]])
        if values.dtype.kind not in "iufb":
            values = values.astype(str)
        # Protocols select cameras by number, so integers keep their values.
        codes[label] = values.astype(np.int64) if values.dtype.kind in "iu" else np.unique_inverse(values)[1]
        if label == "identity":
            is_junk = _is_junk(values)
    rows = np.r_[:query_count, :gallery_count]
    labels = Labels(
        rows, codes["identity"], codes["camera"], codes["outfit"], codes.get("group"), codes.get("subset")
    )
    return labels[:query_count], labels[(split_ids == 1) & ~is_junk]


def build_ground_truth_from_arrays(
    name: str,
    identities: tuple[Array, Array],
    cameras: tuple[Array, Array],
    outfits: tuple[Array, Array] = (None, None),
) -> GroundTruth:
    """Return the ground truth for (query, gallery) pairs of label arrays."""
    return build_ground_truth_from_labels(name, *validate_labels(identities, cameras, outfits))


def validate_labels(
    identities: tuple[Array, Array], cameras: tuple[Array, Array], outfits: tuple[Array, Array]
) -> tuple[LabelArrays, LabelArrays]:
    """Validate and normalize (query, gallery) pairs of label arrays. Return the labels of each split."""
    query_labels: dict[str, np.ndarray] = {}
    gallery_labels: dict[str, np.ndarray] = {}
    for label, (query_array, gallery_array) in (
        ("identity", identities),
        ("camera", cameras),
        ("outfit", outfits),
    ):
        if label != "identity" and query_array is None and gallery_array is None:
            continue
        query_labels[label], gallery_labels[label] = normalize_label_arrays(
            _validate_label_array(query_array, "query", label, query_labels.get("identity")),
            _validate_label_array(gallery_array, "gallery", label, gallery_labels.get("identity")),
        )
    return query_labels, gallery_labels


def _validate_label_array(array: Array, split: str, label: str, identities: np.ndarray | None) -> np.ndarray:
    """Return `array` flattened. It must be as long as `identities`, where those are given."""
    description = f"The {split} {label} labels"
    if array is None:
        raise CasebenchError(f"{description} are missing. Pass them for both queries and gallery.")
    values = to_numpy(array, description)
    expected_size = values.size if identities is None else len(identities)
    if not 0 < values.size == expected_size == max(values.shape, default=1):
        raise CasebenchError(f"{description} have shape {values.shape}. Expected one for each {split} image.")
    values = values.ravel()
    if values.dtype.kind == "V" or (values.dtype.kind == "O" and any(map(np.ndim, values))):
        raise CasebenchError(f"{description} hold cells or records. Expected one number or string per image.")
    if values.dtype.kind in "fO" and any(value is None or value != value for value in values.tolist()):
        raise CasebenchError(f"{description} hold NaN or None. Every image needs a label.")
    return values
