"""The benchmark suites, one for each of the paper's five tables."""

from collections.abc import Sequence
from typing import NamedTuple

from casebench.datasets.constants import GREY_SPLITS, format_grey_label
from casebench.methods.registry import METHODS

# Values of `Dataset.paper_name`.
SMPL_REID = "SMPL-reID"
DIV_MARKET = "Div-Market"
MARKET = "Market-1501"
DUKE = "DukeMTMC-reID"
SYSU = "SYSU-MM01"

UNTRAINED = "untrained"  # the method name of the backbone alone
ABLATION_SEPARATOR = "-without-"


class TaskSpec(NamedTuple):
    """One test of a suite, with datasets by their names in the paper."""

    test_dataset_name: str
    train_dataset_name: str
    grey: str | None = None

    @property
    def title(self) -> str:
        return (
            f"{self.test_dataset_name}, {format_grey_label(self.grey)}"
            if self.grey
            else self.test_dataset_name
        )


class Suite(NamedTuple):
    table_number: int
    task_specs: Sequence[TaskSpec]
    methods: Sequence[str] = ()  # empty for all


def _list_grey_specs(dataset_name: str) -> list[TaskSpec]:
    return [TaskSpec(dataset_name, dataset_name, grey) for grey in (None, *GREY_SPLITS)]


_CLOTHES_CHANGE_SPECS = [TaskSpec(SMPL_REID, SMPL_REID), TaskSpec(DIV_MARKET, MARKET)]
DEFAULT_SUITE = "clothes-change"
SUITES = {
    DEFAULT_SUITE: Suite(1, _CLOTHES_CHANGE_SPECS),
    "market-grey": Suite(2, _list_grey_specs(MARKET)),
    "duke-grey": Suite(3, _list_grey_specs(DUKE)),
    "sysu": Suite(
        4,
        [TaskSpec(SYSU, SYSU)],
        ["hog", "lomo", "one-stream", "two-stream", "zero-padding", "cmgan", "aligngan", "casenet", "bot"],
    ),
    "ablation": Suite(
        5,
        _CLOTHES_CHANGE_SPECS,
        ["casenet", *(f"casenet{ABLATION_SEPARATOR}{part}" for part in METHODS["casenet"].components)],
    ),
}
