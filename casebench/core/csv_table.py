"""Read CSV, gzipped CSV and Parquet tables."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError

SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 100
MAX_FILE_BYTES = 64 * 10**9  # a million embeddings of 2,048 values take 25 GB as CSV
MAX_QUOTED_NAMES = 8
TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".parquet")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
NOT_UTF8 = "is not UTF-8 text. Save it as 'CSV UTF-8'"


@dataclass(frozen=True)
class Header:
    path: Path
    column_names: list[str]  # the column names, as written
    first_row: list[str]  # one cell for each column name
    line_number: int = 0  # 0 for Parquet, which has no lines
    separator: str = ","
    line_terminator: str = "\n"

    @cached_property
    def keys(self) -> list[str]:
        return [normalize_column_name(name) for name in self.column_names]

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}" if self.line_number else str(self.path)

    def find_column(self, *keys: str) -> int | None:
        """Return the index of the column named by the first of `keys` that is in the header."""
        key = next((key for key in keys if key in self.keys), None)
        if key is None:
            return None
        if self.keys.count(key) > 1:
            raise CasebenchError(f"{self.location}: two columns are named {key!r}. Remove one.")
        return self.keys.index(key)


@dataclass(frozen=True)
class Table:
    """The data rows of a file. Columns are addressed by their index in the header."""

    header: Header
    frame: pl.DataFrame
    line_numbers: np.ndarray  # each row's line number, or for Parquet its row number

    def format_location(self, row: int) -> str:
        """Return the file and line of `row`, for error messages."""
        return f"{self.header.path}, {'line' if self.header.line_number else 'row'} {self.line_numbers[row]}"

    def get_text(self, column: int, required: bool = True) -> pl.Series:
        """Return a column of scalars. If `required`, reject empty cells."""
        values = self.get_values(column, required)
        if values.dtype.is_nested():
            raise self.make_cell_error(0, column, f"has type {values.dtype}, not text or a number")
        return values

    def get_values(self, column: int, required: bool = True) -> pl.Series:
        """Return a column, which in Parquet may have a nested type. If `required`, reject empty cells."""
        values = self.frame.to_series(column)
        if required and values.has_nulls():
            raise self.make_cell_error(values.is_null().arg_true()[0], column)
        return values

    def select_columns(self, columns: Sequence[int]) -> pl.DataFrame:
        return pl.DataFrame([self.get_text(column, required=False) for column in columns])

    def select_rows(self, rows: pl.Series) -> Table:
        if len(rows) == len(self.frame):
            return self
        return Table(self.header, self.frame[rows], self.line_numbers[rows.to_numpy()])

    def parse_numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Return `columns` as a (row_count, len(columns)) float64 array. Reject non-finite values."""
        cells = self.select_columns(columns)
        numbers = cells if cells.dtypes[0] == pl.Float64 else self._parse_numbers(cells, columns)
        values = numbers.to_numpy(order="c")
        with np.errstate(all="ignore"):
            suspect_rows = np.flatnonzero(~np.isfinite(values @ np.ones(len(columns))))
        for row in suspect_rows.tolist():
            is_finite = np.isfinite(values[row])
            if not is_finite.all():  # otherwise only the row's sum overflowed
                index = int(is_finite.argmin())
                cell = cells[row, index]
                reason = None if cell is None else f"holds {str(cell)[:40]!r}, not a finite number"
                raise self.make_cell_error(row, columns[index], reason)
        return values

    def partition_by(self, column: int) -> dict[str, Table]:
        """Split the rows by the text in `column`, in order of first appearance."""
        groups = (
            self.get_text(column).to_frame("key").with_row_index().group_by("key", maintain_order=True).all()
        )
        return {key: self.select_rows(rows) for key, rows in zip(groups["key"], groups["index"], strict=True)}

    def make_cell_error(self, row: int, column: int, reason: str | None = None) -> CasebenchError:
        """Return the error for an invalid cell. With no `reason`, the cell is empty."""
        prefix = f"{self.format_location(row)}: column {self.header.column_names[column]!r}"
        if reason is None:
            return CasebenchError(f"{prefix} is empty. Fill it in: the row may be truncated.")
        return CasebenchError(f"{prefix} {reason}. Correct the value.")

    def _parse_numbers(self, cells: pl.DataFrame, columns: Sequence[int]) -> pl.DataFrame:
        """Parse text with decimal points or commas. Reject a comma that may be a thousands separator."""

        def find_cell(pattern: str) -> tuple[int, int] | None:
            matches = np.argwhere(cells.select(pl.all().str.contains(pattern).fill_null(False)).to_numpy())
            return (int(matches[0, 0]), int(matches[0, 1])) if len(matches) else None

        if comma_cell := find_cell(r"\d,\d"):
            is_decimal_comma = self.header.separator == ";" or find_cell(
                r"^[+-]?(0|\d{4,}),|,(\d\d?|\d{4,})(\D|$)"
            )
            if find_cell(r"\d\.\d") or not is_decimal_comma:
                row, index = comma_cell
                raise CasebenchError(
                    f"{self.format_location(row)}: the comma in {cells[row, index][:40]!r} (column "
                    f"{self.header.column_names[columns[index]]!r}) may mark decimals or thousands. Write "
                    "all numbers with a decimal point and no thousands separator."
                )
        normalized = pl.all().str.replace(",", ".", literal=True).str.replace("\u2212", "-", literal=True)
        return cells.select(normalized.cast(pl.Float64, strict=False))


def normalize_column_name(name: str) -> str:
    """Return a column `name` in snake case. The names that pandas generates for an index become empty."""
    key = re.sub(r"[\s-]+", "_", name.strip().lower())
    return "" if re.fullmatch(r"unnamed:_\d+(\.\d+)?|__index_level_\d+__", key) else key


def has_suffix(path: Path, *suffixes: str) -> bool:
    return path.name.lower().endswith(suffixes)


def quote_names(names: Sequence[str]) -> str:
    """Return the first few `names`, quoted and truncated for an error message."""
    quoted = ", ".join(repr(name[:40]) for name in names[:MAX_QUOTED_NAMES])
    return quoted if len(names) <= MAX_QUOTED_NAMES else f"{quoted}, ... ({len(names):,} in all)"


def find_header(
    path: Path, is_header: Callable[[list[str]], bool], expected: str | Callable[[list[str]], str]
) -> Header:
    """Return the first line of `path`, or its Parquet schema, whose column keys satisfy `is_header`.

    `expected` ends the error message if there is none. A function receives the keys of the header found.
    """
    if has_suffix(path, *ARCHIVE_SUFFIXES):
        raise CasebenchError(f"{path} is an archive. Unpack it, and pass the unpacked file or directory.")
    if has_suffix(path, *WORKBOOK_SUFFIXES):
        raise CasebenchError(f"{path} is a workbook. Save the sheet as 'CSV UTF-8'.")
    with _translate_read_errors(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CasebenchError(
                f"{path} is over the limit of {MAX_FILE_BYTES / 1e9:.0f} GB. Split it, or use npz."
            )
        if has_suffix(path, ".parquet"):
            header = _read_parquet_header(path)
            names = header.column_names
            if is_header(header.keys):
                return header
        else:
            names = []
            with _open_file(path, "rt", encoding="utf-8-sig") as file:
                for line_number, line in enumerate(islice(file, MAX_HEADER_LINE), 1):
                    for separator in sorted(SEPARATORS, key=line.count, reverse=True):
                        cells = _split_cells(line, separator)
                        if is_header([normalize_column_name(cell) for cell in cells]):
                            return _read_csv_header(path, file, cells, line_number, separator)
                        if any(cells) and len(cells) > len(names):  # a title has fewer cells than the header
                            names = cells
    if not names:
        raise CasebenchError(f"{path} is empty, so it has no header. Write it again.")
    hint = (
        expected if isinstance(expected, str) else expected([normalize_column_name(name) for name in names])
    )
    raise CasebenchError(
        f"{path} has no header with the required columns. Its columns are {quote_names(names)}. {hint}"
    )


def read_table(header: Header, numeric_columns: Sequence[int] = (), list_column: int | None = None) -> Table:
    """Read the rows below `header`. Strip text, and drop empty rows and repeated headers.

    `numeric_columns` are read as float64 if all of them parse, and all other scalars as text. The cells of
    `list_column` may span several lines, as NumPy prints arrays.
    """
    with _translate_read_errors(header.path):
        frame = (_read_csv if header.line_number else _read_parquet)(header, numeric_columns)
    # Column by column where possible: planning a query on thousands of columns is slow.
    text_columns = [index for index, dtype in enumerate(frame.dtypes) if dtype == pl.String]
    line_numbers = np.arange(len(frame)) + header.line_number + 1
    if header.line_number and list_column is not None:
        newline_counts = frame.to_series(list_column).str.count_matches("\n", literal=True).fill_null(0)
        line_numbers[1:] += newline_counts.cum_sum().to_numpy()[:-1]
    for index in text_columns:  # in place, to avoid a second copy of the frame
        frame.replace_column(index, frame.to_series(index).str.strip_chars().replace("", None))
    is_dropped = frame[:, :3].select(pl.all_horizontal(pl.all().is_null())).to_series()
    if is_dropped.any():
        is_dropped = frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
    named_columns = [index for index, name in enumerate(header.column_names) if name][:3]
    if set(named_columns) <= set(text_columns):
        equals_header = (pl.nth(index).eq_missing(header.column_names[index]) for index in named_columns)
        is_dropped |= frame.select(pl.all_horizontal(equals_header)).to_series()
    if is_dropped.all():
        raise CasebenchError(f"{header.path} has no rows below its header. Check its line endings.")
    return Table(header, frame, line_numbers).select_rows((~is_dropped).arg_true())


def find_first_duplicate(values: np.ndarray) -> tuple[int, int] | None:
    """Return the indices of the first two occurrences of the first duplicate in `values`, or None."""
    sorted_values = np.sort(values)
    if not (sorted_values[1:] == sorted_values[:-1]).any():
        return None
    second_index = pl.Series(values).is_first_distinct().not_().arg_true()[0]
    return int(np.argmax(values == values[second_index])), second_index


def _open_file(path: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    open_file: Callable[..., IO[Any]] = gzip.open if has_suffix(path, ".gz") else open
    return open_file(path, mode, encoding=encoding)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise CasebenchError(f"{path} {NOT_UTF8}.") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise CasebenchError(f"{path} is not a valid gzip file ({error}). Compress it again.") from error
    except OSError as error:
        raise CasebenchError(f"{path}: cannot read: {error.strerror or error}. Check the path.") from error
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]
        raise CasebenchError(f"{path} is not a valid table ({reason}). Write it again.") from error


def _split_cells(record: str, separator: str) -> list[str]:
    """Split one CSV `record`. The csv module limits a cell's size, and one cell may hold a whole ranking."""
    if '"' not in record:
        return [cell.strip() for cell in record.split(separator)]
    pattern = rf'(?:^|[{separator}]) *+(?:"((?:[^"]++|"")*+)"?)?([^{separator}]*+)'
    cells = re.findall(pattern, f" {record}")  # the space keeps an empty first cell
    return [(quoted.replace('""', '"') + unquoted).strip() for quoted, unquoted in cells]


def _iterate_records(lines: Iterable[str]) -> Iterator[str]:
    """Yield `lines`, joining those of a quoted list that spans several."""
    record = ""
    for line in lines:
        record += line
        is_open_list = record.count('"') % 2 and record.count("[") > record.count("]")
        if not is_open_list or record.count("\n") >= 1000:  # NumPy prints at most 1,000 values
            yield record
            record = ""
    if record:
        yield record


def _read_csv_header(path: Path, file: Any, names: list[str], line_number: int, separator: str) -> Header:
    """Return the header with `names`. `file` is a text file positioned on the line below them."""
    rows = (_split_cells(record, separator) for record in _iterate_records(file))
    first_row = next(filter(any, rows), None)
    if first_row is None:
        raise CasebenchError(f"{path} has a header but no rows. Write it again.")
    return Header(
        path,
        names,
        first_row=(first_row + [""] * len(names))[: len(names)],
        line_number=line_number,
        separator=separator,
        line_terminator="\r" if file.newlines == "\r" else "\n",
    )


def _read_parquet_header(path: Path) -> Header:
    with path.open("rb") as file:
        frame = pl.read_parquet(file, n_rows=1)
    if frame.is_empty():
        raise CasebenchError(f"{path} has a header but no rows. Write it again.")
    values = (column.to_list()[0] if not column.dtype.is_temporal() else "date" for column in frame)
    return Header(path, frame.columns, ["" if value is None else str(value) for value in values])


def _read_parquet(header: Header, numeric_columns: Sequence[int]) -> pl.DataFrame:
    with header.path.open("rb") as file:
        columns = pl.read_parquet(file).get_columns()
    all_numeric = all(columns[index].dtype.is_numeric() for index in numeric_columns)
    float_columns = set(numeric_columns) if all_numeric else set()
    for index, column in enumerate(columns):
        if index in float_columns:
            column = column.cast(pl.Float64)
        elif not column.dtype.is_nested():
            column = column.cast(pl.String, strict=False)
        columns[index] = column.alias(str(index))
    return pl.DataFrame(columns)


def _read_csv(header: Header, numeric_columns: Sequence[int]) -> pl.DataFrame:
    source = _decompress_file(header.path) if has_suffix(header.path, ".gz") else None

    def read_frame(schema: dict[str, type[pl.DataType]], decimal_comma: bool = False) -> pl.DataFrame:
        with header.path.open("rb") as file:  # Polars rejects a path that is not UTF-8, and expands ~ and *
            return pl.read_csv(
                source or file,
                has_header=False,
                skip_lines=header.line_number,
                separator=header.separator,
                eol_char=header.line_terminator,
                schema=schema,
                decimal_comma=decimal_comma,
                missing_columns="insert",
            )

    text_schema: dict[str, type[pl.DataType]] = {
        str(index): pl.String for index in range(len(header.column_names))
    }
    has_decimal_point = any("." in header.first_row[index] for index in numeric_columns)
    try:
        return read_frame(
            text_schema | {str(index): pl.Float64 for index in numeric_columns},
            decimal_comma=header.separator == ";" and not has_decimal_point,
        )
    except pl.exceptions.PolarsError:
        try:  # as text, so that `Table.parse_numbers` can parse or report each irregular cell
            frame = read_frame(text_schema | {"extra": pl.String})
        except pl.exceptions.PolarsError as error:
            raise _diagnose_csv_error(header, str(error)) from error
    if frame.drop_in_place("extra").str.strip_chars().ne("").any():  # a trailing separator is allowed
        raise _diagnose_csv_error(header, "a row is too long")
    return frame


def _decompress_file(path: Path) -> bytes:
    chunks = []
    byte_count = 0
    with gzip.open(path) as file:
        while chunk := file.read(1 << 24):
            chunks.append(chunk)
            byte_count += len(chunk)
            if byte_count > MAX_FILE_BYTES:
                raise CasebenchError(f"{path} unpacks to more than {MAX_FILE_BYTES / 1e9:.0f} GB. Split it.")
    return b"".join(chunks)


def _diagnose_csv_error(header: Header, reason: str) -> CasebenchError:
    """Return an error that names the line that Polars rejected. Its own message, `reason`, does not."""
    line_number = header.line_number + 1
    with _open_file(header.path, "rb") as file:
        lines = (line.decode(errors="surrogateescape") for line in islice(file, header.line_number, None))
        for record in _iterate_records(lines):
            location = f"{header.path}, line {line_number}"
            line_number += record.count("\n")
            if re.search("[\udc80-\udcff]", record):
                return CasebenchError(f"{location} {NOT_UTF8}.")
            if record.count('"') % 2:
                return CasebenchError(f"{location}: a quotation mark is not closed. Close or remove it.")
            cells = _split_cells(record.strip("\r\n ").removesuffix(header.separator), header.separator)
            if len(cells) > len(header.column_names):
                return CasebenchError(
                    f"{location} has {len(cells)} cells, and the header has {len(header.column_names)}. Make "
                    f"them agree, and put quotation marks around any cell that contains {header.separator!r}."
                )
    return CasebenchError(f"{header.path} is not valid CSV ({reason.splitlines()[0]}). Write it again.")
