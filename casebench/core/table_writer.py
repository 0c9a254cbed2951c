"""Write tables that are safe to open in a spreadsheet."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import polars as pl

from casebench.core.csv_table import TABLE_SUFFIXES, has_suffix
from casebench.core.errors import CasebenchError
from casebench.core.files import atomic_write

# The apostrophes make escaping reversible: text that already looks escaped gets one more.
_FORMULA_PATTERN = r"('*[=+\-@\t\r](?s:.))"


def escape_formulas(text: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each value of `text` that a spreadsheet would run as a formula."""
    return text.str.replace(f"^{_FORMULA_PATTERN}", "'$1")


def unescape_formulas(text: pl.Series) -> pl.Series:
    """Invert `escape_formulas`."""
    return text.str.replace(f"^'{_FORMULA_PATTERN}", "$1")


def check_table_suffix(path: Path, other_suffixes: Sequence[str] = ()) -> None:
    """Reject `path` unless its suffix is one that `write_table` writes, or one of `other_suffixes`."""
    suffixes = (*other_suffixes, *TABLE_SUFFIXES)
    if path.suffix and not has_suffix(path, ".txt", *suffixes):
        raise CasebenchError(
            f"{path}: cannot write the {path.suffix} format. Use one of the suffixes {', '.join(suffixes)}."
        )


def write_table(path: Path, frame: pl.DataFrame) -> None:
    """Write `frame` in the format of `path`'s suffix, by default CSV. Text formats have formulas escaped."""
    check_table_suffix(path)
    with atomic_write(path) as file:
        if has_suffix(path, ".parquet"):
            buffer = BytesIO()  # Polars would turn a full disk's OSError into a ComputeError
            frame.write_parquet(buffer)
            file.write(buffer.getbuffer())
            return
        frame = frame.clone()
        for index, dtype in enumerate(frame.dtypes):
            if dtype == pl.String:
                frame.replace_column(index, escape_formulas(frame.to_series(index)))
        frame.write_csv(
            file,
            separator="\t" if has_suffix(path, ".tsv") else ",",
            compression="gzip" if has_suffix(path, ".gz") else "uncompressed",
        )
