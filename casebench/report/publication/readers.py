"""Read stored scores: the output of `evaluate --json` or `benchmark --results`, and a user's cited scores."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import polars as pl
from pydantic import BaseModel, Field, ValidationError

from casebench.core.csv_table import TABLE_SUFFIXES, Table, find_header, has_suffix, read_table
from casebench.core.errors import CasebenchError
from casebench.core.serialization import open_versioned_json
from casebench.core.table_writer import unescape_formulas
from casebench.datasets.constants import format_grey_label
from casebench.report.publication.records import ScoreRecord, TestSpec, build_record, split_grey_label
from casebench.scoring.exports import FORMAT_VERSION
from casebench.scoring.results import SCORE_NAMES

MAX_FILE_BYTES = 100 * 10**6
_BENCHMARK_KEYS = ("test", "fingerprint", "protocol", "method", "seed", "rank1", "map", "minp")
_BENCHMARK_DETAILS = ("backbone", "trained_on", "input")
_MISSING_SCORE_PATTERN = r"^([-\u2013\u2014]+|(?i:n/?a|nan|null|none))$"

type _Fraction = Annotated[float, Field(ge=0, le=1)]


class _StoredReranking(BaseModel):
    k1: int
    k2: int
    blend: float


class _StoredResult(BaseModel):
    """The keys of `Result.to_dict` that a table needs. Those with a default are missing in older files."""

    method: str
    dataset: str
    edition: str | None
    fingerprint: str
    protocol: str
    distance: str
    reranking: _StoredReranking | None
    ap: str
    skipped: int
    unmatched: int
    rank1: _Fraction | None
    rank5: _Fraction | None
    rank10: _Fraction | None
    rank20: _Fraction | None
    mAP: _Fraction
    mINP: _Fraction | None
    changes_clothes: bool = False
    camera_centred: bool = False


class CitedRow(NamedTuple):
    method: str
    column: str  # DATASET or DATASET:SETTING
    scores: dict[str, float | None]  # fractions
    location: str


def read_records(paths: Sequence[Path]) -> list[ScoreRecord]:
    """Return the records in `paths`. A file or a benchmark's seed that is given twice counts once."""
    records = []
    scores_by_key: dict[tuple[object, ...], object] = {}
    for path in {path.resolve(): path for path in paths}.values():
        _check_file(path)
        if not has_suffix(path, *TABLE_SUFFIXES):
            records += _read_evaluation(path)
            continue
        for record in _read_benchmark(path):
            key = (record.method, record.test, record.seed, *record.details.values())
            if key not in scores_by_key:
                scores_by_key[key] = record.scores
                records.append(record)
            elif scores_by_key[key] != record.scores:
                raise CasebenchError(
                    f"{path}: {record.method!r} on {record.test.dataset!r}, seed {record.seed}, was read "
                    "before with other scores. Keep one of the results, or rename one of the methods."
                )
    return records


def read_cited_rows(path: Path) -> list[CitedRow]:
    """Return the rows of a table of method, dataset, optionally setting, and scores in percent."""
    _check_file(path)
    header = find_header(
        path,
        lambda keys: {"method", "dataset"} <= set(keys) and any(map(_get_score_name, keys)),
        "Cited scores need the columns method, dataset and a score such as rank1, and may have setting.",
    )
    table = read_table(header)
    methods, datasets, settings = (
        _read_text(table, key, key != "setting") for key in ("method", "dataset", "setting")
    )
    scores = _read_scores(table, scale=100)
    if max(value or 0 for row in scores for value in row.values()) <= 0.01:
        raise CasebenchError(f"{path}: no score is above 1. Write cited scores in percent, such as 55.2.")
    return [
        CitedRow(method, f"{dataset}:{setting}" if setting else dataset, row, table.format_location(index))
        for index, (method, dataset, setting, row) in enumerate(
            zip(methods, datasets, settings, scores, strict=True)
        )
    ]


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise CasebenchError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    if has_suffix(path, ".npz", ".npy", ".mat"):
        raise CasebenchError(
            f"{path} holds no scores. Pass the output of `casebench evaluate {path} --json`."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CasebenchError(
            f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB for a file of scores."
        )


def _read_evaluation(path: Path) -> list[ScoreRecord]:
    hint = "save the output of `casebench evaluate --json` again"
    with open_versioned_json(path, FORMAT_VERSION, hint) as stored:
        try:
            results = [_StoredResult.model_validate(fields) for fields in stored["results"]]
        except ValidationError as error:
            detail = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}") from error
    return [build_record(result, result.method) for result in results]


def _read_benchmark(path: Path) -> Iterator[ScoreRecord]:
    header = find_header(
        path,
        lambda keys: set(_BENCHMARK_KEYS) <= set(keys),
        "Pass the file of `benchmark --results`, or the output of `evaluate --json`.",
    )
    table = read_table(header)
    columns = {key: _read_text(table, key, required=True) for key in _BENCHMARK_KEYS[:4]}
    columns |= {key: _read_text(table, key) for key in (*_BENCHMARK_DETAILS, "protocol_description")}
    seeds = _read_numbers(table, header.keys.index("seed"))
    rows = pl.DataFrame(columns).iter_rows(named=True)
    for row, seed, scores in zip(rows, seeds, _read_scores(table, scale=1), strict=True):
        dataset, grey = split_grey_label(re.sub(r"^Table \d: ", "", row["test"]))
        test = TestSpec(
            fingerprint=row["fingerprint"],
            protocol=row["protocol"],
            variants=(format_grey_label(grey),) if grey else (),
            dataset=dataset,
            changes_clothes=(row["protocol_description"] or "").startswith("clothes change"),
        )
        details = {key: row[key] for key in _BENCHMARK_DETAILS}
        yield ScoreRecord(row["method"], test, scores, details, None if seed is None else int(seed))


def _read_text(table: Table, key: str, required: bool = False) -> pl.Series:
    index = table.header.find_column(key)
    if index is None:
        return pl.repeat(None, len(table.frame), dtype=pl.String, eager=True)
    # Names that were copied from a PDF or a web page may differ only in accent encoding or in spaces.
    text = table.get_text(index, required).str.normalize("NFC").str.replace_all("\u00a0", " ")
    return unescape_formulas(text)


def _read_scores(table: Table, scale: int) -> list[dict[str, float | None]]:
    """Return each row's scores as fractions. In `table`, a perfect score is `scale`."""
    rows: list[dict[str, float | None]] = [dict.fromkeys(SCORE_NAMES) for _ in range(len(table.frame))]
    names = list(map(_get_score_name, table.header.keys))
    for column_index, name in enumerate(names):
        if name is None:
            continue
        if names.count(name) > 1:
            raise CasebenchError(f"{table.header.location}: two columns hold {name}. Remove one.")
        for row_index, value in enumerate(_read_numbers(table, column_index)):
            if value is not None and not 0 <= value <= scale:
                raise table.make_cell_error(row_index, column_index, f"holds {value:g}, not 0 to {scale}")
            rows[row_index][name] = None if value is None else value / scale
    return rows


def _read_numbers(table: Table, column_index: int) -> list[float | None]:
    """Return a column, with None for an empty cell or a dash."""
    is_missing = (
        table.get_text(column_index, required=False).str.contains(_MISSING_SCORE_PATTERN).fill_null(True)
    )
    row_indices = (~is_missing).arg_true()
    values = table.select_rows(row_indices).parse_numbers([column_index])[:, 0].tolist()
    values_by_row = dict(zip(row_indices, values, strict=True))
    return [values_by_row.get(index) for index in range(len(is_missing))]


def _get_score_name(key: str) -> str | None:
    """Return the score that a column's `key` names, in any usual spelling: rank_1, r1, top1 or "map_(%)"."""
    spelling = re.sub(r"^(r|top)(?=\d)", "rank", re.sub(r"[^a-z0-9]", "", key))
    return next((name for name in SCORE_NAMES if name.lower() == spelling), None)
