"""Choose, name and order a table's rows and columns."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from casebench.core.errors import CasebenchError
from casebench.report.publication.records import ScoreRecord, TestSpec

MAX_LISTED_CHOICES = 30


class Column(NamedTuple):
    """A test, under headings that no other test has."""

    test: TestSpec
    dataset: str
    setting: str


def build_columns(records: Iterable[ScoreRecord]) -> list[Column]:
    """Return a column for each test of `records`, with the settings of one dataset side by side."""
    tests_by_fingerprint = defaultdict(list)
    for test in dict.fromkeys(record.test for record in records):
        tests_by_fingerprint[test.fingerprint].append(test)
    dataset_counts = Counter(tests[0].dataset_heading for tests in tests_by_fingerprint.values())
    columns = []
    for fingerprint, tests in tests_by_fingerprint.items():
        dataset = tests[0].dataset_heading
        if dataset_counts[dataset] > 1:
            dataset += f" ({fingerprint[:6]})"
        setting_counts = Counter(test.setting_heading for test in tests)
        for test in tests:
            is_unique = setting_counts[test.setting_heading] == 1
            setting = test.setting_heading if is_unique else ", ".join([test.protocol, *test.variants])
            columns.append(Column(test, dataset, setting))
    return columns


def find_columns(columns: Sequence[Column], pattern: str, origin: str) -> list[Column]:
    """Return the columns that DATASET or DATASET:SETTING matches, in any case. `origin` is for the error."""
    pattern_key = pattern.casefold()
    matches = []
    for column in columns:
        protocol = ", ".join([column.test.protocol, *column.test.variants])
        names = (
            dataset + setting
            for dataset in (column.dataset, column.test.dataset)
            for setting in ("", f":{column.setting}", f":{protocol}")
        )
        if any(_matches_pattern(name.casefold(), pattern_key) for name in names):
            matches.append(column)
    if not matches:
        choices = _format_choices(f"{column.dataset}:{column.setting}" for column in columns)
        raise CasebenchError(f"{origin}: {pattern!r} matches no column. Choose from: {choices}.")
    return matches


def group_rows(
    records: Sequence[ScoreRecord], patterns_by_name: Mapping[str, Sequence[str]]
) -> dict[str, list[ScoreRecord]]:
    """Return each row's records by its name. Without `patterns_by_name`, each method is a row."""
    records_by_method = defaultdict(list)
    for record in _qualify_methods(records):
        records_by_method[record.method].append(record)
    if not patterns_by_name:
        return dict(records_by_method)
    row_by_method: dict[str, str] = {}
    for name, patterns in patterns_by_name.items():
        for pattern in patterns:
            methods = [method for method in records_by_method if _matches_pattern(method, pattern)]
            if not methods:
                raise CasebenchError(
                    f"rows (--row): {pattern!r} matches no method. Choose from: "
                    f"{_format_choices(records_by_method)}."
                )
            for method in methods:
                if row_by_method.setdefault(method, name) != name:
                    raise CasebenchError(
                        f"rows (--row): the method {method!r} matches both {row_by_method[method]!r} and "
                        f"{name!r}. Narrow one of the patterns."
                    )
    rows: defaultdict[str, list[ScoreRecord]] = defaultdict(list)
    for method, name in row_by_method.items():
        rows[name] += records_by_method[method]
    return dict(rows)


def check_seeds_agree(row_name: str, records: Sequence[ScoreRecord]) -> None:
    """Raise if `records`, which are averaged in one cell, differ in more than their training seed."""
    for record in records[1:]:
        if keys := _find_differing_details([records[0], record]):
            raise CasebenchError(
                f"rows (--row): {row_name!r} would average {records[0].method!r} and {record.method!r} as "
                f"seeds, but they differ in {keys[0]}. Give each a row."
            )


def _qualify_methods(records: Sequence[ScoreRecord]) -> list[ScoreRecord]:
    """Return `records`, with each detail in which results of one name and test differ added to that name."""
    cells = defaultdict(list)
    for record in records:
        cells[record.method, record.test].append(record)
    keys_by_method: dict[str, dict[str, None]] = defaultdict(dict)
    for (method, _), cell_records in cells.items():
        keys_by_method[method] |= dict.fromkeys(_find_differing_details(cell_records))
    qualified_records = []
    for record in records:
        values = ", ".join(filter(None, map(record.details.get, keys_by_method[record.method])))
        qualified_records.append(replace(record, method=f"{record.method} ({values})") if values else record)
    return qualified_records


def _find_differing_details(records: Sequence[ScoreRecord]) -> list[str]:
    keys = dict.fromkeys(key for record in records for key in record.details)
    return [key for key in keys if len({record.details.get(key) for record in records}) > 1]


def _matches_pattern(name: str, pattern: str) -> bool:
    """Match with the wildcards * and ?. Brackets are literal, because method names contain them."""
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


def _format_choices(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    return ", ".join(quoted[:MAX_LISTED_CHOICES] + (["..."] if len(quoted) > MAX_LISTED_CHOICES else []))
