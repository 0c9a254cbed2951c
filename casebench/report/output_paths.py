"""Checks of a report's output paths. The CLI imports this module for `--help`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths

if TYPE_CHECKING:
    from casebench.report.boards import Board


PAGE_SUFFIXES = (".html", ".htm")
TABLE_SUFFIXES = (".md", ".csv", ".tex")
PLOT_SUFFIXES = (".pdf", ".svg", ".png")
NAME_PLACEHOLDER = "{name}"  # in the name of the plots' file, it selects one file for each plot


def to_paths(paths: StrPath | Sequence[StrPath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))


def check_suffix(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise CasebenchError(f"Output {path} needs a name that ends in {' or '.join(suffixes)}.")


def check_suffixes(page_path: Path | None, table_paths: Sequence[Path], plots_path: Path | None) -> None:
    if page_path:
        check_suffix(page_path, PAGE_SUFFIXES)
    for path in table_paths:
        check_suffix(path, TABLE_SUFFIXES)
    if plots_path:
        check_plots_path(plots_path)


def check_plots_path(path: Path) -> None:
    check_suffix(path, PLOT_SUFFIXES)
    if path.suffix.lower() != ".pdf" and NAME_PLACEHOLDER not in path.name:
        example = path.with_stem(f"{path.stem}-{NAME_PLACEHOLDER}")
        raise CasebenchError(
            f"plots (--plots) is {path}, but that format holds one plot. Put {NAME_PLACEHOLDER} in the file "
            f"name, as in '{example}'."
        )


def check_report_path(path: Path, suffixes: Sequence[str], boards: Sequence[Board]) -> None:
    """Raise unless `path` ends in one of `suffixes` and is not a file of a dataset of `boards`."""
    check_suffix(path, suffixes)
    check_output_paths(files=[path], inputs=list_dataset_files(boards), force=True)


def list_dataset_files(boards: Iterable[Board]) -> Iterator[StrPath]:
    datasets = dict.fromkeys(board.dataset for board in boards)
    return chain.from_iterable(dataset.list_input_files() for dataset in datasets if dataset)
