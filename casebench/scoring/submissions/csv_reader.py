"""Read the submission formats that are tables (CSV or Parquet). The header identifies the format."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from casebench.core.csv_table import Header, Table, find_header, quote_names, read_table
from casebench.core.errors import CasebenchError
from casebench.core.table_writer import unescape_formulas
from casebench.datasets.dataset import FRAME_COLUMN, TRACKLET_COLUMN
from casebench.datasets.manifest import COLUMN_ALIASES
from casebench.datasets.name_index import IMAGE_SUFFIX_PATTERN, ImageNames
from casebench.scoring.config import METRICS
from casebench.scoring.retrieval.features import Features
from casebench.scoring.submissions.base import (
    EMBEDDING_ALIASES,
    MATRIX_TYPE_BY_ALIAS,
    EmbeddingSubmission,
    MatrixSubmission,
    PairSubmission,
    Submission,
)

# Column keys, in order of precedence.
_NAME_SUFFIXES = ("", "_image", "_path", "_name", "_img", "_file", "_filename", "_image_id", "_id")
QUERY_KEYS = tuple(prefix + suffix for suffix in _NAME_SUFFIXES for prefix in ("query", "probe"))
GALLERY_KEYS = tuple(
    prefix + suffix for suffix in _NAME_SUFFIXES for prefix in ("gallery", "database", "reference")
)
IMAGE_KEYS = ("image", *COLUMN_ALIASES["path"], "name", "img_path", "image_name", "image_id")
ITEM_KEYS = (*IMAGE_KEYS, TRACKLET_COLUMN)
RANKING_KEYS = ("ranking", "rankings", "ranked_list", "predictions", "matches", "images", "gallery_images")
PAIR_VALUE_KEYS = (*MATRIX_TYPE_BY_ALIAS, "rank")
EMBEDDING_KEYS = tuple(alias + plural for alias in EMBEDDING_ALIASES for plural in ("", "s"))
INDEX_KEYS = ("", "index", "level_0")
METADATA_KEYS = {
    *INDEX_KEYS,
    *ITEM_KEYS,
    FRAME_COLUMN,
    *("method", "metric", "id", "row_id", "label", "target", "class"),
    *(key for keys in COLUMN_ALIASES.values() for key in keys),
}
FEATURE_PREFIXES = ("", "f", "e", "d", "dim", *EMBEDDING_KEYS)
RANK_PREFIXES = ("rank", "top")

FORMATS_HINT = (
    "A submission's header is 'query,ranking', 'query,gallery,distance' (or score or rank), "
    "'image,f0,f1,...', 'image,embedding' or, for a matrix, 'query' and the gallery's names. "
    "`casebench evaluate --template` writes an example."
)
_NUMBER = re.compile(r"[+\-\u2212]?(nan|inf(inity)?|[\d.,]*\d[.,]?(e[+-]?\d+)?)", re.IGNORECASE)
_NUMBERED_KEY = re.compile(r"(.*?)[_.]?(\d+)")
_NUMBER_LIST = re.compile(r"(tensor\(|array\()?[\[(]+\s*(np\.|[+-]?\.?\d)")

SubmissionParser = Callable[[Table, str | None], Submission]


def read_table_submissions(path: Path) -> list[Submission]:
    """Return one submission for each method in the table at `path`."""
    header = find_header(path, _is_submission_header, _describe_missing_columns)
    table, parse_submission = _read_by_format(header)
    method_column = header.find_column("method")
    if method_column is None:
        return [parse_submission(table, None)]
    tables = table.partition_by(method_column)
    methods = unescape_formulas(pl.Series(list(tables)))
    return [parse_submission(rows, method) for method, rows in zip(methods, tables.values(), strict=True)]


def _is_submission_header(keys: list[str]) -> bool:
    named_keys = [key for key in keys if key]
    if any(key in QUERY_KEYS or key in ITEM_KEYS or key == "id" for key in keys):
        return len(named_keys) > 1
    other_keys = [key for key in named_keys if key not in METADATA_KEYS and key not in MATRIX_TYPE_BY_ALIAS]
    # A matrix's corner may declare its type, and pandas leaves the index, which holds the names, unnamed.
    if keys and keys[0] in MATRIX_TYPE_BY_ALIAS:
        return bool(other_keys) and not any(key in GALLERY_KEYS for key in keys)
    if len(other_keys) > 1 and all(map(_has_file_suffix, other_keys)):
        return any(key in INDEX_KEYS or key in MATRIX_TYPE_BY_ALIAS for key in keys)
    is_numbered = len(other_keys) > 1 and all(map(_NUMBERED_KEY.fullmatch, other_keys))
    has_list_column = any(key in EMBEDDING_KEYS or key in RANKING_KEYS for key in other_keys)
    return any(key in INDEX_KEYS for key in keys) and (is_numbered or has_list_column)


def _has_file_suffix(key: str) -> bool:
    return bool(re.search(r"\.[a-z]{3,4}$", key))


def _describe_missing_columns(keys: list[str]) -> str:
    if any(key in QUERY_KEYS or key in ITEM_KEYS for key in keys):
        return f"It lacks the columns that follow the image names. {FORMATS_HINT}"
    return f"It lacks a column of image names, such as 'query' or 'image'. {FORMATS_HINT}"


def _make_header_error(header: Header, reason: str) -> CasebenchError:
    return CasebenchError(f"{header.location}: {reason} The columns are {quote_names(header.column_names)}.")


def _read_by_format(header: Header) -> tuple[Table, SubmissionParser]:
    """Detect the format. Return the rows, read with that format's column types, and its parser."""
    name_column = _find_name_column(header)
    has_query_column = header.keys[name_column] in QUERY_KEYS
    if has_query_column and (gallery_column := header.find_column(*GALLERY_KEYS)) is not None:
        value_column = header.find_column(*PAIR_VALUE_KEYS)
        if value_column is None:
            raise _make_header_error(
                header, "pairs need a column named distance, score (higher is better) or rank."
            )
        parse_pairs = partial(_parse_pairs, name_column, gallery_column, value_column)
        return read_table(header, [value_column]), parse_pairs

    embedding_column = None if has_query_column else _find_embedding_column(header)
    if embedding_column is not None:
        parse_embeddings = partial(_parse_embedding_lists, name_column, embedding_column)
        return read_table(header, list_column=embedding_column), parse_embeddings
    if (ranking_column := header.find_column(*RANKING_KEYS)) is not None and (
        has_query_column or not _has_feature_prefix(header)
    ):
        parse_rankings = partial(_parse_ranking_lists, name_column, ranking_column)
        return read_table(header, list_column=ranking_column), parse_rankings

    value_columns = [
        index
        for index, key in enumerate(header.keys)
        if index != name_column and key not in (*INDEX_KEYS, "method", "row_id")
    ]
    if not value_columns:
        raise _make_header_error(header, f"there is no column besides the image names. {FORMATS_HINT}")
    has_gallery_keys = all(_has_file_suffix(header.keys[index]) for index in value_columns)
    is_numeric = has_gallery_keys or _is_mostly_numeric(header, value_columns)
    has_only_rank_keys = all(re.fullmatch(r"(rank|top)_?\d+", header.keys[index]) for index in value_columns)
    has_query_rows = (
        has_query_column
        or header.keys[name_column] in MATRIX_TYPE_BY_ALIAS
        or has_only_rank_keys
        or has_gallery_keys
        or (header.keys[name_column] in INDEX_KEYS and not is_numeric)
    )
    if not has_query_rows:
        feature_columns = _find_feature_columns(header)
        return read_table(header, feature_columns), partial(_parse_embeddings, name_column, feature_columns)
    if is_numeric and not has_only_rank_keys:
        _check_matrix_unambiguous(header, value_columns)
        return read_table(header, value_columns), partial(_parse_matrix, name_column, value_columns)
    return read_table(header), partial(_parse_rank_columns, name_column, _find_rank_columns(header))


def _find_name_column(header: Header) -> int:
    """Return the index of the column that names each row's image."""
    if (column := header.find_column(*QUERY_KEYS, *IMAGE_KEYS)) is not None:
        return column
    index_columns = [index for index, key in enumerate(header.keys) if key in INDEX_KEYS]
    for column in index_columns:
        cell = header.first_row[column]
        if cell and not cell.isdecimal():  # pandas' default index holds row numbers
            return column
    if (column := header.find_column("id", TRACKLET_COLUMN, *MATRIX_TYPE_BY_ALIAS)) is not None:
        return column
    if any(map(_has_file_suffix, header.keys)):
        return index_columns[0]
    raise _make_header_error(
        header,
        "the unnamed column may hold row numbers. If it holds image names, name it 'image' or 'query'.",
    )


def _is_mostly_numeric(header: Header, columns: list[int]) -> bool:
    cells = [header.first_row[index] for index in columns]
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > sum(map(bool, cells))


def _check_matrix_unambiguous(header: Header, columns: list[int]) -> None:
    """Reject integers under consecutively numbered columns, which may also be ranked lists of names."""
    keys = [header.keys[index] for index in columns]
    is_consecutive = any(keys == [str(start + offset) for offset in range(len(keys))] for start in (0, 1))
    if is_consecutive and all(header.first_row[index].isdecimal() for index in columns):
        raise CasebenchError(
            f"{header.location}: the numbered columns may be ranks or gallery names. For ranked lists, name "
            "them rank1, rank2 and so on. For a distance matrix, write distances with a decimal point."
        )


def _group_numbered_columns(header: Header) -> dict[str, list[int]]:
    """Return the indices of the columns whose keys end in a number, by the prefix before it."""
    groups = defaultdict(list)
    for index, key in enumerate(header.keys):
        if key not in METADATA_KEYS and (match := _NUMBERED_KEY.fullmatch(key)):
            groups[match[1]].append(index)
    return groups


def _has_feature_prefix(header: Header) -> bool:
    return any(prefix in FEATURE_PREFIXES for prefix in _group_numbered_columns(header))


def _find_rank_columns(header: Header) -> list[int]:
    """Return the columns that each hold one rank, best first. Others, such as a true match, are ignored."""
    groups = _group_numbered_columns(header)
    candidates = [groups[prefix] for prefix in RANK_PREFIXES if prefix in groups] or list(groups.values())
    if len(candidates) == 1:
        column_by_rank = {int(re.findall(r"\d{1,9}$", header.keys[i])[0]): i for i in candidates[0]}
        if len(column_by_rank) == len(candidates[0]):
            return [column_by_rank[rank] for rank in sorted(column_by_rank)]
    raise _make_header_error(
        header, "ranked lists need one column named 'ranking', or columns named rank1, rank2 and so on."
    )


def _find_embedding_column(header: Header) -> int | None:
    """Return the index of the column that holds a whole embedding in each cell, if there is one."""
    columns = [index for index, key in enumerate(header.keys) if key in EMBEDDING_KEYS]
    if len(columns) > 1 or (columns and _has_feature_prefix(header)):
        raise _make_header_error(header, "there are two sets of features. Keep one.")
    return columns[0] if columns else None


def _find_feature_columns(header: Header) -> list[int]:
    """Return the feature columns. A label among them would leak the ground truth, so reject ambiguity."""
    groups = {
        prefix: columns
        for prefix, columns in _group_numbered_columns(header).items()
        if prefix in FEATURE_PREFIXES or prefix not in METADATA_KEYS
    }
    prefix = max(groups, key=lambda prefix: len(groups[prefix]), default=None)
    if prefix is None or (len(groups[prefix]) == 1 and prefix not in FEATURE_PREFIXES):
        raise _make_header_error(
            header,
            "there are no feature columns. Name them f0, f1, ..., or name a column of lists 'embedding'.",
        )
    [(most_common_key, key_count)] = Counter(header.keys[index] for index in groups[prefix]).most_common(1)
    if key_count > 1:
        raise CasebenchError(
            f"{header.location}: {key_count} columns are named {most_common_key!r}, so one may be a label. "
            "Remove all but the feature."
        )
    feature_columns = set(groups[prefix])
    numbered_columns = {index for columns in groups.values() for index in columns}
    for index, (key, cell) in enumerate(zip(header.keys, header.first_row, strict=True)):
        if index in feature_columns or key in METADATA_KEYS:
            continue
        if index in numbered_columns or _NUMBER.fullmatch(cell) or _NUMBER_LIST.match(cell):
            raise CasebenchError(
                f"{header.location}: is the column {header.column_names[index]!r} part of the embedding? If "
                f"so, name it like {header.column_names[groups[prefix][0]]!r}. If not, remove it."
            )
    return groups[prefix]


def _parse_embeddings(name_column: int, columns: list[int], table: Table, method: str | None) -> Submission:
    # Methods that share a file may differ in feature_dim.
    feature_dim = len(columns)
    while method and feature_dim > 1 and not table.get_text(columns[feature_dim - 1], required=False).count():
        feature_dim -= 1
    return _build_embedding_submission(table, method, name_column, table.parse_numbers(columns[:feature_dim]))


def _parse_embedding_lists(name_column: int, column: int, table: Table, method: str | None) -> Submission:
    cells = table.get_values(column)
    lists = _split_number_lists(table, column) if cells.dtype == pl.String else _to_lists(table, column)
    lengths = lists.list.len()
    is_irregular = (lengths != lengths[0]) | (lengths == 0)
    if is_irregular.any():
        row = is_irregular.arg_true()[0]
        raise table.make_cell_error(row, column, f"has {lengths[row]} values, and the first row {lengths[0]}")
    elements = lists.explode()
    numbers = elements if elements.dtype.is_float() else elements.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        index = numbers.is_null().arg_true()[0]
        reason = f"holds {str(elements[index])[:40]!r}, not a number"
        raise table.make_cell_error(index // lengths[0], column, reason)
    return _build_embedding_submission(table, method, name_column, numbers.to_numpy().reshape(len(lists), -1))


def _split_number_lists(table: Table, column: int) -> pl.Series:
    """Split cells of numbers, as Python, NumPy, PyTorch or JSON prints them, into lists of strings."""
    cells = table.get_text(column)
    _check_not_abbreviated(table, column)
    cells = cells.str.replace_all(r"np\.\w+\(|^(tensor|array)\(|,\s*(dtype|device|\w*grad\w*)=(?s:.*)", "")
    has_decimal_commas = cells.str.contains(r"\d,\d") & cells.str.contains(r"\d,?[\s;]+[+-]?\d")
    if has_decimal_commas.any():
        reason = "has commas that may mark decimals or separate values"
        raise table.make_cell_error(has_decimal_commas.arg_true()[0], column, reason)
    return cells.str.extract_all(r"[^\s,;|\[\]()]+")


def _check_not_abbreviated(table: Table, column: int) -> None:
    is_abbreviated = table.get_text(column).str.contains(r"[\s,]\.\.\.([\s,\])]|$)")
    if is_abbreviated.any():
        raise CasebenchError(
            f"{table.format_location(is_abbreviated.arg_true()[0])}: the list in column "
            f"{table.header.column_names[column]!r} is abbreviated with '...', so values are missing. "
            "Convert arrays with .tolist() before writing."
        )


def _to_lists(table: Table, column: int) -> pl.Series:
    """Return a nested Parquet column as lists of scalars."""
    cells = table.get_values(column)
    dtype = cells.dtype
    if not isinstance(dtype, pl.List | pl.Array) or dtype.inner.is_nested():
        raise table.make_cell_error(0, column, f"has type {dtype}, not a flat list")
    return cells.cast(pl.List(dtype.inner))


def _build_embedding_submission(
    table: Table, method: str | None, name_column: int, values: np.ndarray
) -> Submission:
    metric = None
    if (metric_column := table.header.find_column("metric")) is not None:
        metrics = table.get_text(metric_column, required=False).str.to_lowercase()
        metric = metrics[0]
        is_invalid = metrics.ne_missing(metric) | ~metrics.is_in(METRICS)
        if is_invalid.any():
            raise CasebenchError(
                f"{table.format_location(is_invalid.arg_true()[0])}: the metric must be "
                f"{' or '.join(METRICS)}, and the same in all rows of a method."
            )
    names = _read_names(table, name_column)
    return EmbeddingSubmission(
        table.header.path, method, names, Features(values, table.format_location), metric
    )


def _parse_matrix(query_column: int, columns: list[int], table: Table, method: str | None) -> Submission:
    header = table.header
    gallery_names = unescape_formulas(pl.Series([header.column_names[index] for index in columns])).to_list()
    return MatrixSubmission(
        header.path,
        method,
        queries=_read_names(table, query_column),
        gallery=ImageNames(gallery_names, lambda index: f"{header.location}, column {columns[index] + 1}"),
        values=table.parse_numbers(columns),
        matrix_type=MATRIX_TYPE_BY_ALIAS.get(header.keys[query_column]),
    )


def _parse_pairs(
    query_column: int, gallery_column: int, value_column: int, table: Table, method: str | None
) -> Submission:
    value_key = table.header.keys[value_column]
    values = table.parse_numbers([value_column])[:, 0]
    if value_key == "rank" and len(invalid_rows := np.flatnonzero(values % 0.5)):  # averaged ties end in .5
        row = invalid_rows[0]
        raise CasebenchError(
            f"{table.format_location(row)}: {values[row]} is not a rank. Write ranks as integers."
        )
    queries, query_indices = _factorize_names(table.get_text(query_column), table.format_location)
    gallery, gallery_indices = _factorize_names(table.get_text(gallery_column), table.format_location)
    return PairSubmission(
        table.header.path,
        method,
        queries=queries,
        gallery=gallery,
        query_indices=query_indices,
        gallery_indices=gallery_indices,
        distances=-values if MATRIX_TYPE_BY_ALIAS.get(value_key) == "similarity" else values,
        format_pair_location=table.format_location,
        has_unique_queries=False,
        has_only_ranks=value_key == "rank",
    )


def _parse_ranking_lists(query_column: int, column: int, table: Table, method: str | None) -> Submission:
    if table.get_values(column).dtype == pl.String:
        rankings = _split_name_lists(table, column)
    else:
        rankings = _to_lists(table, column).cast(pl.List(pl.String)).list.eval(pl.element().fill_null("null"))
    return _build_ranking_submission(table, method, query_column, rankings)


def _split_name_lists(table: Table, column: int) -> pl.Series:
    """Split cells of image names, which are printed lists or joined by one delimiter, into lists."""
    cells = table.get_text(column)
    if cells.str.contains_any([",", ";", "|", "\t", "\n", "]", ")"]).any():
        _check_not_abbreviated(table, column)
        if cells.str.contains(r"(?s)^[\[(].*[\])]$").all():
            if cells.str.contains("""['"]""").any():
                quoted_names = cells.str.extract_all(r"""'[^']*'|"[^"]*\"""")
                return quoted_names.list.eval(pl.element().str.slice(1).str.head(-1))
            cells = cells.str.slice(1).str.head(-1)
        # Where names end in a suffix, a delimiter elsewhere is part of a name.
        has_suffixes = cells.str.contains(f"(?i){IMAGE_SUFFIX_PATTERN}").any()
        delimiter = rf"(?i)({IMAGE_SUFFIX_PATTERN if has_suffixes else ''})\s*[,;|\t\n]\s*"
        if has_suffixes and cells.str.contains(delimiter).any():
            return cells.str.replace_all(delimiter, "${1}\0").str.split("\0").list.filter(pl.element() != "")
        cells = cells.str.replace_all(delimiter, "${1} ")
    return cells.str.split(" ").list.filter(pl.element() != "")


def _parse_rank_columns(
    query_column: int, columns: list[int], table: Table, method: str | None
) -> Submission:
    cells = table.select_columns(columns)
    is_empty = cells.select(pl.all().is_null()).to_numpy()
    if len(gaps := np.argwhere(is_empty[:, :-1] & ~is_empty[:, 1:])):
        row, index = gaps[0]
        raise CasebenchError(
            f"{table.format_location(row)}: column {table.header.column_names[columns[index]]!r} is empty, "
            "but later ranks are not. Fill or close the gap."
        )
    rankings = cells.select(pl.concat_list(pl.all()).list.drop_nulls()).to_series()
    return _build_ranking_submission(table, method, query_column, rankings)


def _build_ranking_submission(
    table: Table, method: str | None, query_column: int, rankings: pl.Series
) -> Submission:
    lengths = rankings.list.len().to_numpy().astype(int)
    if not lengths.all():
        row = int(lengths.argmin())
        raise CasebenchError(
            f"{table.format_location(row)}: the ranking is empty. List at least one gallery image."
        )
    rows = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    ranks = (np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]).astype(np.float32)

    def format_pair_location(pair_index: int) -> str:
        return table.format_location(rows[pair_index])

    gallery, gallery_indices = _factorize_names(rankings.explode(), format_pair_location)
    return PairSubmission(
        table.header.path,
        method,
        queries=_read_names(table, query_column),
        gallery=gallery,
        query_indices=rows,
        gallery_indices=gallery_indices,
        distances=ranks,
        format_pair_location=format_pair_location,
        has_unique_queries=True,
        has_only_ranks=True,
    )


def _read_names(table: Table, column: int) -> ImageNames:
    return ImageNames(unescape_formulas(table.get_text(column)).to_list(), table.format_location)


def _factorize_names(
    names: pl.Series, format_location: Callable[[int], str]
) -> tuple[ImageNames, np.ndarray]:
    """Return the distinct `names`, so that each is resolved once, and every name's index among them."""
    distinct_names = names.unique(maintain_order=True)
    codes = names.cast(pl.Enum(distinct_names)).to_physical().to_numpy()

    def format_first_location(code: int) -> str:
        return format_location(int(np.argmax(codes == code)))

    return ImageNames(unescape_formulas(distinct_names).to_list(), format_first_location), codes
