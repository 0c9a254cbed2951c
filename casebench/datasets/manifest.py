"""A table of images as CSV: a generated dataset's manifest, or a user's own data."""

import re
from pathlib import Path

import polars as pl

from casebench.core.csv_table import Header, Table, find_first_duplicate, find_header, quote_names, read_table
from casebench.core.errors import CasebenchError
from casebench.datasets.constants import SPLIT_DIRECTORIES
from casebench.datasets.dataset import (
    FRAME_COLUMN,
    LABELS,
    SOURCE_CHECKSUM_COLUMN,
    SPLITS,
    TEST_SPLITS,
    TRACKLET_COLUMN,
)


def _expand_aliases(stems: str, suffixes: str) -> tuple[str, ...]:
    """Return each of the space-separated `stems`, alone and with each of `suffixes`."""
    endings = ["", *(joiner + suffix for suffix in suffixes.split() for joiner in ("_", ""))]
    return tuple(stem + ending for stem in stems.split() for ending in endings)


_LABEL_SUFFIXES = "id ids no num number idx index label name"
# Column keys, in order of precedence.
COLUMN_ALIASES = {
    "path": ("path", "image", "image_path", *_expand_aliases("file img image im", "name path file")),
    "split": ("split", "subset", "partition"),
    "identity": ("identity", "pid", "pids", *_expand_aliases("person identity subject", _LABEL_SUFFIXES)),
    "camera": _expand_aliases("camera cam cameras cams", _LABEL_SUFFIXES),
    "outfit": _expand_aliases("outfit clothes cloth clothing", _LABEL_SUFFIXES),
}
# These have other meanings too, so one counts only if it is the file's sole candidate.
_GENERIC_ALIASES = {
    "path": ("name", "fname", "image_id", "img_id"),
    "split": ("set", "mode", "phase"),
    "identity": ("id", "label", "target", "class", "class_id"),
}
_REQUIRED_COLUMNS = ("path", "split", "identity")
_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "probe": "query"} | {
    directory: split for split, directory in SPLIT_DIRECTORIES.items()
}
# Matches the key of a column that may hold the outfit label under a name that is not an alias.
OUTFIT_HINT = re.compile(
    r"cloth|outfit|garment|attire|apparel|costume|(^|_)(dress|suit|wear|look|c)_?id$|^(dress|suit|wear|look)$"
)
_SCIENTIFIC_NOTATION = r"^-?[0-9](?:\.(?P<decimals>[0-9]+))?[eE]\+(?P<exponent>[0-9]{1,3})$"
_PLACEHOLDER = r"^(nan|NaN|NA|<NA>|None|(?i:null|n/a|-?inf(inity)?)|#N/A|#.*[!?])$"


def read_manifest(path: Path, require_camera_column: bool = True) -> pl.DataFrame:
    """Return path, split, identity and every other named column, with numeric columns as numbers.

    With `require_camera_column`, a file that has unknown columns but no camera column is rejected.
    """
    header = find_header(path, lambda keys: not _list_missing_columns(keys), _describe_missing_columns)
    table = read_table(header)
    indices = _find_columns(table)
    extra_indices = {
        key: index for index, key in enumerate(header.keys) if key and index not in indices.values()
    }
    unknown_indices = [
        index
        for key, index in extra_indices.items()
        if not _is_known(key) and table.get_text(index, False).count()
    ]
    splits = _read_splits(table, indices["split"])
    if require_camera_column and "camera" not in indices:
        _reject_possible_camera(header, unknown_indices + _find_unnamed_label_columns(table, splits))
    if "outfit" not in indices:
        _reject_possible_outfit(header, unknown_indices)

    columns = {"path": _read_paths(table, indices["path"], splits), "split": splits}
    is_test = splits.is_in(TEST_SPLITS)
    for label in LABELS:
        if label not in indices:
            continue
        values = table.get_text(indices[label], required=False)
        if label == "identity" or values.count():
            is_missing = values.str.contains(_PLACEHOLDER).fill_null(True)
            for is_checked in (is_test, ~is_test & ~is_missing):  # only training rows may lack a label
                _check_labels(table.select_rows(is_checked.arg_true()), indices[label])
            columns[label] = normalize_labels(values.set(is_missing, None))
    if require_camera_column and "camera" in columns:
        _check_camera_spellings(path, columns["camera"].filter(is_test))
    for key, index in extra_indices.items():
        columns.setdefault(key, _infer_dtype(table.get_text(index, required=False)))
    return pl.DataFrame(columns)


def normalize_labels(values: pl.Series) -> pl.Series:
    """Return text labels as integers if all are integers, and otherwise with one spelling for each label.

    Labels that differ only in case, white space or leading zeros ("Cam 01", "cam 1") take the shortest of
    their spellings.
    """
    integers = _parse_integers(values)
    if integers.count() == values.count():
        return integers
    spellings = values.drop_nulls().unique()
    folded = spellings.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()
    # Zeros inside a label, such as a hexadecimal hash, are not padding.
    unpadded = folded.str.replace(r"^(\D*)0*(\d+)$", "${1}${2}")
    keys = _parse_integers(folded).cast(pl.String).fill_null(unpadded)
    spelling = pl.col("spelling")
    shortest = spelling.sort_by(spelling.str.len_chars(), spelling).first().over("key")
    canonical = pl.DataFrame({"spelling": spellings, "key": keys}).select(shortest).to_series()
    return values.replace(spellings, canonical)


def _list_missing_columns(keys: list[str]) -> list[str]:
    return [
        name
        for name in _REQUIRED_COLUMNS
        if {*COLUMN_ALIASES[name], *_GENERIC_ALIASES[name]}.isdisjoint(keys)
    ]


def _describe_missing_columns(keys: list[str]) -> str:
    return (
        f"Missing: {', '.join(_list_missing_columns(keys))}. A dataset's CSV needs the columns path, split "
        "and identity, and may have camera and outfit."
    )


def _is_known(key: str) -> bool:
    """Return whether the column `key` has a known meaning, so that it cannot be an unrecognized label."""
    is_alias = any(key in aliases for aliases in COLUMN_ALIASES.values())
    return is_alias or key.endswith("_path") or key in (SOURCE_CHECKSUM_COLUMN, TRACKLET_COLUMN, FRAME_COLUMN)


def _find_columns(table: Table) -> dict[str, int]:
    """Return the index of each column of COLUMN_ALIASES that `table` has."""
    header = table.header
    indices = {}
    for name, aliases in COLUMN_ALIASES.items():
        # An empty column declares that there is no such label, unless another alias has values.
        filled_keys = [
            key
            for key in aliases
            if key in header.keys and table.get_text(header.keys.index(key), required=False).count()
        ]
        index = header.find_column(*filled_keys, *aliases)
        if index is None and name in _REQUIRED_COLUMNS:
            index = _find_generic_column(header, name)
        if index is not None:
            indices[name] = index
    return indices


def _find_generic_column(header: Header, name: str) -> int:
    candidates = [index for index, key in enumerate(header.keys) if key in _GENERIC_ALIASES[name]]
    if len(candidates) > 1:
        raise CasebenchError(
            f"{header.location}: any of the columns {_quote_columns(header, candidates)} could be the "
            f"{name}. Rename the right one to {name!r}."
        )
    return candidates[0]


def _find_unnamed_label_columns(table: Table, splits: pl.Series) -> list[int]:
    """Return the unnamed columns with a value that repeats within a split, unlike pandas' row numbers."""
    return [
        index
        for index, key in enumerate(table.header.keys)
        if not key
        and pl.DataFrame([splits, table.get_text(index, required=False)]).drop_nulls().is_duplicated().any()
    ]


def _quote_columns(header: Header, indices: list[int]) -> str:
    return quote_names([header.column_names[index] for index in indices])


def _reject_possible_camera(header: Header, unknown_indices: list[int]) -> None:
    """An unrecognized camera column would disable the camera rule and inflate every score."""
    if unknown_indices:
        raise CasebenchError(
            f"{header.path} has no camera column, but has the unknown columns "
            f"{_quote_columns(header, unknown_indices)}. If one holds the camera, rename it to 'camera'. If "
            "the dataset has no cameras, add an empty 'camera' column, or score with `evaluate --no-cameras` "
            "(ignore_cameras=True)."
        )


def _reject_possible_outfit(header: Header, unknown_indices: list[int]) -> None:
    """An unrecognized outfit column would disable the clothes protocols."""
    candidates = [index for index in unknown_indices if OUTFIT_HINT.search(header.keys[index])]
    if candidates:
        raise CasebenchError(
            f"{header.path} has no outfit column, but has {_quote_columns(header, candidates)}. If that "
            "holds the outfit label, rename it to 'outfit'. Otherwise add an empty 'outfit' column."
        )


def _check_camera_spellings(path: Path, cameras: pl.Series) -> None:
    """Reject labels like "cam_1", "c1" and "1" side by side: as two cameras, they disable the camera rule."""
    if cameras.dtype != pl.String:
        return
    labels = cameras.unique().sort()
    keys = (
        labels.str.to_lowercase()
        .str.replace(r"^tensor\((\d+)\)$", "${1}")
        .str.replace_all(r"(^|\D)0+(\d)", "${1}${2}")
        .str.replace(r"^(?:camera|cam|c)[_ -]?(\d)", "${1}")
    )
    if duplicate := find_first_duplicate(keys.rank("dense").to_numpy()):
        raise CasebenchError(
            f"{path}: the cameras {labels[duplicate[0]]!r} and {labels[duplicate[1]]!r} may be one camera. "
            "If so, spell them alike. If not, rename one of them."
        )


def _read_splits(table: Table, column_index: int) -> pl.Series:
    splits = table.get_text(column_index).str.to_lowercase().replace(_SPLIT_ALIASES)
    invalid_rows = splits.is_in(SPLITS).not_().arg_true()
    if len(invalid_rows):
        row_index = invalid_rows[0]
        raise CasebenchError(
            f"{table.format_location(row_index)}: {splits[row_index]!r} is not a split. Use "
            f"{', '.join(SPLITS)}."
        )
    return splits


def _read_paths(table: Table, column_index: int, splits: pl.Series) -> pl.Series:
    paths = table.get_text(column_index).str.replace_all("\\", "/", literal=True).str.strip_prefix("./")
    if duplicate := find_first_duplicate((splits + "/" + paths).rank("dense").to_numpy()):
        row_index = duplicate[1]
        raise CasebenchError(
            f"{table.format_location(row_index)}: {paths[row_index]!r} is listed twice. Remove one row."
        )
    return paths


def _check_labels(table: Table, column_index: int) -> None:
    """Reject placeholders for a missing label: as text, each would count as one more identity or camera."""
    values = table.get_text(column_index)
    integers = _parse_integers(values)
    is_numeric_column = integers.count() >= max(min(0.9 * len(values), len(values) - 1), 3)
    is_outlier = (values.is_unique() & is_numeric_column) | values.str.contains(_SCIENTIFIC_NOTATION)
    invalid_rows = (integers.is_null() & (is_outlier | values.str.contains(_PLACEHOLDER))).arg_true()
    if len(invalid_rows):
        row_index = invalid_rows[0]
        raise CasebenchError(
            f"{table.format_location(row_index)}: {values[row_index]!r} is not a valid label in the column "
            f"{table.header.column_names[column_index]!r}. Fill in the image's label, or remove the row."
        )


def _parse_integers(values: pl.Series) -> pl.Series:
    """Parse 7, 007, 7.0 and 7.0e+00 alike, as spreadsheets and NumPy write them. Other text becomes null."""
    text = values.str.normalize("NFKC")
    integers = text.str.replace(r"[.,]0{1,2}$", "").cast(pl.Int64, strict=False)
    if integers.count() == text.count():
        return integers
    notation = text.str.extract_groups(_SCIENTIFIC_NOTATION).struct.unnest()
    # With fewer decimals than its exponent, as in 1.23E+11, a label may have lost digits.
    is_exact = notation["decimals"].str.len_chars().fill_null(0) >= notation["exponent"].cast(pl.Int64)
    numbers = text.cast(pl.Float64, strict=False)
    is_integer = is_exact & (numbers == numbers.floor()) & (numbers.abs() < 2**53)
    return integers.fill_null(numbers.cast(pl.Int64, strict=False).set(~is_integer.fill_null(False), None))


def _infer_dtype(values: pl.Series) -> pl.Series:
    """Return `values` as integers or floats if all of them parse, and otherwise unchanged."""
    for dtype in (pl.Int64, pl.Float64):
        numbers = values.cast(dtype, strict=False)
        if numbers.null_count() == values.null_count():
            return numbers
    return values
