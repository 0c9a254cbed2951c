"""The scores printed in the paper. They were measured on other data, so they never join a leaderboard."""

from functools import cache
from importlib.resources import files

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.constants import GREY_SPLITS
from casebench.datasets.dataset import Dataset
from casebench.report.text_table import TableCell, TextTable, format_percent
from casebench.scoring.results import SCORE_LABELS, SCORE_NAMES

PaperTable = tuple[int, str, str]  # table number, dataset, setting
PAPER_TITLE = "Learning Shape Representations for Clothing Variations in Person Re-Identification"


def _format_grey_setting(grey: str | None) -> str:
    grey_splits = GREY_SPLITS[grey] if grey else ()
    return "_".join(f"{split}_{'gray' if split in grey_splits else 'rgb'}" for split in ("query", "gallery"))


# (dataset, protocol, grey setting) -> {table number: setting}
_PAPER_SETTINGS: dict[tuple[str | None, str, str | None], dict[int, str]] = {
    ("SMPL-reID", "market", None): {1: "clothes_changing"},
    ("Div-Market", "market", None): {1: "clothes_changing", 5: "ablation"},
    **{
        (dataset_name, "market", grey): {table_number: _format_grey_setting(grey)}
        for table_number, dataset_name in ((2, "Market-1501"), (3, "DukeMTMC-reID"))
        for grey in (None, *GREY_SPLITS)
    },
    **{
        ("SYSU-MM01", f"{search}-{shot}-shot{suffix}", None): {4: f"{search}_search_{shot}_shot"}
        for search in ("all", "indoor")
        for shot in ("single", "multi")
        for suffix in ("", "-seeded")
    },
}


def find_paper_table(
    dataset: Dataset | None, protocol: str, *, grey: str | None = None, table_number: int | None = None
) -> PaperTable | None:
    """Return the paper's table for `dataset` under `protocol`, or None if the paper has no such test.

    `grey` is the grey setting, by default that of `dataset`. `table_number` selects among several tables of
    one test; by default the first is returned.
    """
    if dataset is None or dataset.paper_name is None or dataset.is_control:
        return None
    settings = _PAPER_SETTINGS.get((dataset.paper_name, protocol, grey or dataset.grey), {})
    for number, setting in settings.items():
        if table_number in (None, number):
            return number, dataset.paper_name, setting
    return None


def load_paper_scores(paper_table: PaperTable) -> pl.DataFrame:
    """Return one row for each method of `paper_table`, in the paper's order, with scores as fractions."""
    table_number, dataset_name, setting = paper_table
    rows = _read_paper_results().filter(table=table_number, dataset=dataset_name, setting=setting)
    if rows.is_empty():
        raise CasebenchError(
            f"The paper's table {table_number} has no dataset {dataset_name!r} with setting {setting!r}."
        )
    fractions = rows.with_columns((pl.col("value") / 100).round(4))
    scores = fractions.pivot("metric", index="method", values="value")
    return scores.select("method", *(name for name in SCORE_NAMES if name in scores.columns))


def build_paper_table(paper_table: PaperTable) -> TextTable:
    scores = load_paper_scores(paper_table)
    rows = [
        [TableCell(method), *(TableCell(format_percent(value), value) for value in values)]
        for method, *values in scores.rows()
    ]
    return TextTable(["method", *(SCORE_LABELS[name] for name in scores.columns[1:])], rows)


def format_paper_caption(paper_table: PaperTable) -> str:
    table_number, dataset_name, setting = paper_table
    if dataset_name in ("SMPL-reID", "Div-Market"):
        image_source = "other images than these"
    else:
        image_source = "other images, unless this is the whole published dataset"
    return (
        f'As printed in Table {table_number} of "{PAPER_TITLE}" '
        f"({dataset_name}, {setting.replace('_', ' ')}). Not measured here: these are from other training "
        f"runs and from {image_source}. Compare the order of methods, not the values."
    )


@cache
def _read_paper_results() -> pl.DataFrame:
    return pl.read_csv(files("casebench_assets").joinpath("paper_results.csv").read_bytes())
