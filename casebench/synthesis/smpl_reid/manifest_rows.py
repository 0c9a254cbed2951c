"""Read and validate a user's edited manifest rows."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from casebench.core.csv_table import find_header, quote_names, read_table
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.sampling import Row
from casebench.datasets.constants import SPLIT_DIRECTORIES
from casebench.datasets.writer import select_path_columns
from casebench.synthesis.smpl_reid.config import LIMITS, MAX_IDENTITIES, SmplReidConfig
from casebench.synthesis.smpl_reid.factor_table import EFFECT_FACTORS, FACTORS, Factor
from casebench.synthesis.smpl_reid.factors import sample_factors
from casebench.synthesis.smpl_reid.sources import SOURCE_FACTORS, Sources

MAX_MANIFEST_BYTES = 500_000_000
MAX_ROW_COUNT = 1_000_000
LABEL_COLUMNS = {
    "split": Factor("choice", "split", choices=tuple(SPLIT_DIRECTORIES)),
    "identity": Factor("int", "identity label", limits=(1, MAX_IDENTITIES)),
    "camera": Factor("int", "camera label", limits=(1, 9999)),
    "outfit": Factor("int", "outfit label", limits=(0, 2**31 - 1), default=0),
    "pose": Factor("int", "pose label", limits=(0, MAX_ROW_COUNT - 1), default=0),
}
TRACKLET_COLUMNS = {  # all or none
    "tracklet": Factor("int", "tracklet label", limits=(0, 2**31 - 1)),
    "frame": Factor("int", "index within the tracklet", limits=(0, LIMITS["frames"][1] - 1)),
    "frame_count": Factor("int", "length of the walk", limits=LIMITS["frames"]),
}
_COLUMNS = LABEL_COLUMNS | TRACKLET_COLUMNS | FACTORS

type RowInput = StrPath | pl.DataFrame | Iterable[Row]


class ManifestRows(NamedTuple):
    table: pl.DataFrame  # valid, typed values, without path columns
    name: str  # of the input, for error messages
    format_location: Callable[[int], str]  # of a row index

    def compute_digest(self) -> str:
        """Return a digest of the values, which ignores the order of the columns and their formatting."""
        hasher = hashlib.sha256()
        for name in sorted(self.table.columns):
            hasher.update(repr((name, self.table[name].to_list())).encode())
        return hasher.hexdigest()[:16]

    def check_column_values(self, condition: pl.Expr, message: str) -> None:
        """Raise at the first row that fails `condition`. `message` is formatted with that row's values."""
        failed_rows = self.table.with_row_index().filter(~condition)
        if len(failed_rows):
            row = failed_rows.row(0, named=True)
            raise CasebenchError(f"{self.format_location(row['index'])}: {message.format(**row)}")

    def check_frames(self) -> None:
        """Raise unless every row has the columns of a frame, and lies within its tracklet."""
        if missing_names := [name for name in (*TRACKLET_COLUMNS, "cadence") if name not in self.table]:
            raise CasebenchError(
                f"{self.name} has columns of tracklets, but lacks {quote_names(missing_names)}. Restore them."
            )
        self.check_column_values(
            pl.col("frame") < pl.col("frame_count"),
            "frame is {frame}, but must be less than frame_count, {frame_count}.",
        )

    def check_sources(self, sources: Sources) -> None:
        """Raise unless the rows have exactly the factors that `sources` use, with values that they have."""
        sampled_names = sample_factors(SmplReidConfig(), sources, "test", range(1))
        required_names = [name for name in sampled_names if name in FACTORS and FACTORS[name].default is None]
        names = self.table.columns
        hint = "Set the --smpl, --amass, --shapes and --backgrounds that the rows were rendered with"
        if missing_names := [name for name in required_names if name not in names]:
            raise CasebenchError(
                f"{self.name} lacks the columns {quote_names(missing_names)}. {hint}, or restore the columns."
            )
        optional_names = [name for name, factor in FACTORS.items() if factor.default is not None]
        if unused_names := sorted(
            {*names} - {*required_names, *optional_names, *LABEL_COLUMNS, *TRACKLET_COLUMNS}
        ):
            raise CasebenchError(
                f"{self.name} has the columns {quote_names(unused_names)}, which no source uses. {hint}."
            )
        source_names = [name for name in SOURCE_FACTORS if name in names]
        distinct_rows = self.table.with_row_index().filter(pl.struct(source_names).is_first_distinct())
        for row in distinct_rows.select("index", *source_names).iter_rows(named=True):
            try:
                sources.check_row(row)
            except ValueError as error:
                raise CasebenchError(f"{self.format_location(row['index'])}: {error}.") from None


def read_manifest_rows(rows: RowInput) -> ManifestRows:
    """Return `rows`, a CSV or Parquet file or a table in memory, with every value checked and converted."""
    format_location: Callable[[int], str]
    if isinstance(rows, str | PathLike):
        name = str(rows)
        columns, format_location = _read_text_columns(Path(rows))
    else:
        name = "rows"
        columns = _to_text_columns(rows)
        format_location = "rows[{}]".format
    path_names = select_path_columns(columns)
    parsed_columns = {}
    for column_name, cells in columns.items():
        if len(cells) > MAX_ROW_COUNT:
            raise CasebenchError(f"{name} has {len(cells):,} rows; the limit is {MAX_ROW_COUNT:,}. Split it.")
        if column_name in _COLUMNS:
            parsed_columns[column_name] = _parse_column(column_name, cells, format_location)
        elif column_name not in path_names:
            (nearest_name,) = get_close_matches(column_name, _COLUMNS, n=1, cutoff=0)
            raise CasebenchError(
                f"{name}: the column {column_name!r} is not a factor. Did you mean {nearest_name!r}? Rename "
                "or remove it. `casebench factors` lists the factors."
            )
    if not parsed_columns:
        raise CasebenchError(f"{name} has no rows of factors. Pass rows of a rendered dataset's manifest.")
    optional_names = ["outfit", "pose"]
    for switches, modifiers in EFFECT_FACTORS.values():
        if parsed_columns.keys() & {*switches, *modifiers}:
            optional_names += [*switches, *modifiers]
    defaults = {key: pl.lit(_COLUMNS[key].default) for key in optional_names if key not in parsed_columns}
    table = pl.DataFrame(parsed_columns).with_columns(**defaults)
    manifest_rows = ManifestRows(table, name, format_location)
    if parsed_columns.keys() & {*TRACKLET_COLUMNS, "cadence"}:
        manifest_rows.check_frames()
    return manifest_rows


def _read_text_columns(path: Path) -> tuple[dict[str, pl.Series], Callable[[int], str]]:
    if path.is_file() and path.stat().st_size > MAX_MANIFEST_BYTES:
        raise CasebenchError(f"{path} is over the limit of {MAX_MANIFEST_BYTES / 1e6:.0f} MB. Split it.")
    header = find_header(
        path, lambda keys: "azimuth" in keys, "Pass a copy of a rendered dataset's manifest.csv."
    )
    table = read_table(header)
    columns = {}
    for index, key in enumerate(header.keys):
        if key and header.find_column(key) is not None:  # raises if the name is repeated
            cells = table.get_text(index, required=False)
            is_float = key in FACTORS and FACTORS[key].value_type == "float"
            # No factor has thousands, so in a semicolon-separated file a comma marks decimals.
            columns[key] = cells.str.replace(",", ".") if is_float and header.separator == ";" else cells
    return columns, table.format_location


def _to_text_columns(rows: pl.DataFrame | Iterable[Row]) -> dict[str, pl.Series]:
    records: Sequence[Row] = rows.to_dicts() if isinstance(rows, pl.DataFrame) else list(rows)
    if not all(hasattr(record, "keys") for record in records):
        raise CasebenchError("rows must be a file path, a Polars DataFrame, or a list of one dict per image.")
    return {
        str(key): pl.Series(
            [None if record.get(key) is None else str(record[key]) for record in records], dtype=pl.String
        )
        for key in dict.fromkeys(key for record in records for key in record)
    }


def _parse_column(name: str, cells: pl.Series, format_location: Callable[[int], str]) -> pl.Series:
    """Return `cells` as values of the column `name`. An empty cell of an optional factor has its default."""
    factor = _COLUMNS[name]
    value_by_text = {None: factor.default}
    for text in cells.unique(maintain_order=True):
        try:
            if text is not None or factor.default is None:
                value_by_text[text] = factor.parse_value(text or "")
        except ValueError as error:
            location = format_location(int(np.argmax(cells.eq_missing(text).to_numpy())))
            actual = "empty" if text is None else repr(text[:40])
            raise CasebenchError(f"{location}: {name} is {actual}, but must be {error}.") from None
    return pl.Series([value_by_text[text] for text in cells])
