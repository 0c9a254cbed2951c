"""`make_table`: combine stored scores into one table for a publication."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.output_paths import check_output_paths
from casebench.core.validation import check_choice, check_int_range
from casebench.report.boards import Board
from casebench.report.output_paths import check_suffix, to_paths
from casebench.report.publication.latex import format_latex
from casebench.report.publication.layout import PublicationTable, TableOptions, build_table, derive_label
from casebench.report.publication.readers import read_cited_rows, read_records
from casebench.report.publication.records import build_record, iterate_board_records
from casebench.report.publication.text import format_markdown
from casebench.scoring.results import SCORE_NAMES, Result

MAX_DECIMALS = 3


def make_table(
    results: StrPath | Sequence[StrPath | Result | Board],
    out: StrPath | Sequence[StrPath] = (),
    *,
    rows: Mapping[str, str | Sequence[str]] | None = None,
    columns: str | Sequence[str] = (),
    scores: str | Sequence[str] = ("rank1", "mAP"),
    headings: Mapping[str, str] | None = None,
    cited: StrPath | None = None,
    caption: str | None = None,
    label: str | None = None,
    latex_names: bool = False,
    decimals: int = 1,
    force: bool = False,
) -> PublicationTable:
    """Write one table of `results` to each .tex or .md file of `out`, and return it.

    Args:
        results: Files with the output of `evaluate --json` or of `benchmark --results`; or the objects that
            `evaluate` and `benchmark` return: results and boards.
        rows: By row name, the patterns of its methods. Several results on one test are averaged as seeds.
        columns: Patterns of the form DATASET or DATASET:SETTING, in order. By default, all tests.
        headings: New headings of datasets and settings, by their default ones.
        cited: A CSV of scores from other publications, in percent.
        label: By default, "tab:" and the stem of the output file.
        latex_names: Do not escape the row names, `headings` and `caption` in LaTeX.
    """
    sources = [results] if isinstance(results, str | PathLike) else list(results)
    result_paths = [Path(source) for source in sources if not isinstance(source, Result | Board)]
    cited_paths = to_paths(cited or ())
    output_paths = to_paths(out)
    for path in output_paths:
        check_suffix(path, (".tex", ".md"))
    check_output_paths(files=output_paths, inputs=[*result_paths, *cited_paths], force=force)
    score_names = _to_unique_list(scores)
    for name in score_names or [""]:
        check_choice("score", name, SCORE_NAMES)
    if label is not None and not re.fullmatch(r"[\w:./+-]+", label, re.ASCII):
        raise CasebenchError(f"label (--label) is {label!r}. Use ASCII letters, digits and : . / + - _.")
    options = TableOptions(
        rows={name: _to_unique_list(patterns) for name, patterns in (rows or {}).items()},
        columns=_to_unique_list(columns),
        scores=score_names,
        headings=headings or {},
        caption=caption,
        latex_names=latex_names,
        decimals=check_int_range("decimals", decimals, 0, MAX_DECIMALS),
    )
    records = [
        *read_records(result_paths),
        *(build_record(source, source.method) for source in sources if isinstance(source, Result)),
        *iterate_board_records([source for source in sources if isinstance(source, Board)]),
    ]
    if not records:
        raise CasebenchError("`results` holds no score. Pass the output of `evaluate --json`.")
    table = build_table(records, options, [row for path in cited_paths for row in read_cited_rows(path)])
    for path in output_paths:
        if path.suffix.lower() == ".tex":
            text = format_latex([replace(table, label=label or derive_label(path))])
        else:
            text = format_markdown(table)
        with atomic_write(path) as file:
            file.write(text.encode())
    return table


def _to_unique_list(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(dict.fromkeys(values))
