"""A benchmark's tasks, from suites and datasets, and the method variants that run on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from casebench.core.errors import CasebenchError
from casebench.core.files import sanitize_filename
from casebench.core.validation import check_choice
from casebench.datasets.constants import format_grey_label
from casebench.datasets.dataset import Dataset
from casebench.datasets.loading import DATA_DIRECTORY, find_datasets
from casebench.methods.config import PRETRAINED, RANDOM, TrainConfig, normalize_components
from casebench.methods.registry import DESCRIPTORS, METHODS, find_method, list_methods
from casebench.studies.benchmark.suites import (
    ABLATION_SEPARATOR,
    DEFAULT_SUITE,
    DIV_MARKET,
    DUKE,
    MARKET,
    SMPL_REID,
    SUITES,
    SYSU,
    UNTRAINED,
)

MISSING_DATASET_HINTS = {
    SMPL_REID: "Generate it with `casebench render-smpl --labels keypoints`",
    DIV_MARKET: "Generate it from Market-1501 with `casebench make-divmarket`",
    MARKET: "Get Market-1501-v15.09.15.zip from its authors (Zheng et al., ICCV 2015) and unpack it",
    DUKE: "Its authors have withdrawn it, so this needs a copy that you already have the right to use",
    SYSU: "Ask its authors for it (Wu et al., ICCV 2017), with their evaluation kit's rand_perm_cam.mat",
}


class MethodVariant(NamedTuple):
    method: str  # a registered method, or UNTRAINED
    without: tuple[str, ...] = ()  # the ablated parts

    @property
    def name(self) -> str:
        return ABLATION_SEPARATOR.join([self.method, *self.without])

    @property
    def directory_name(self) -> str:
        """The name with the method's revision, so that a revised method never reuses older results."""
        revision = 1 if self.method == UNTRAINED else list_methods()[self.method].revision
        return f"{self.name}.r{revision}" if revision > 1 else self.name

    @property
    def is_trained(self) -> bool:
        return self.method in METHODS

    @property
    def has_backbone(self) -> bool:
        return self.method not in DESCRIPTORS

    @property
    def uses_keypoints(self) -> bool:
        return self.is_trained and METHODS[self.method].needs_keypoints

    def format_label(self, settings: TrainConfig | None, sweep_label: str = "") -> str:
        """Return the row label, such as "PCB, lr=0.001 (reimplemented, 600 steps)"."""
        suffix = f", {sanitize_filename(sweep_label)}" if sweep_label else ""
        if settings is None:
            duration = "no training"
        elif self.method == UNTRAINED:
            if settings.weights in (PRETRAINED, RANDOM):
                return f"backbone{suffix} (no re-ID training)"
            # What a third-party checkpoint was trained on is unknown.
            return f"backbone{suffix} ({sanitize_filename(Path(settings.weights).name)}, not fine-tuned)"
        else:
            count, unit = (settings.steps, "step") if settings.steps else (settings.epochs, "epoch")
            duration = f"1 {unit}" if count == 1 else f"{count:,} {unit}s"
        method_spec = list_methods()[self.method]
        title = " without ".join([method_spec.title, *self.without])
        return f"{title}{suffix} ({method_spec.origin}, {duration})"


def parse_variants(names: Sequence[str]) -> list[MethodVariant]:
    """Parse `names` such as "pcb" and "casenet-without-triplet". If it is empty, return every method."""
    variants = []
    for name in map(str.lower, names or [*list_methods(), UNTRAINED]):
        if name in (*DESCRIPTORS, UNTRAINED):
            variants.append(MethodVariant(name))
        else:
            method, *without = name.split(ABLATION_SEPARATOR)
            find_method(method)
            variants.append(MethodVariant(method, normalize_components(method, without)))
    return list(dict.fromkeys(variants))


@dataclass(frozen=True, eq=False)
class BenchmarkTask:
    """One test dataset and grey setting, with the methods to score and the dataset that they train on."""

    title: str
    test_dataset: Dataset
    train_dataset: Dataset
    variants: Sequence[MethodVariant]
    grey: str | None = None
    table_number: int | None = None  # in the paper; None outside a suite


def plan_tasks(
    suite_names: Sequence[str], datasets: Sequence[Dataset], methods: Sequence[str]
) -> tuple[list[BenchmarkTask], list[str]]:
    """Return the tasks whose datasets are available, and a note for each missing dataset."""
    if datasets and not suite_names:
        variants = parse_variants(methods)
        return [
            BenchmarkTask(_format_title(dataset, datasets), dataset, dataset, variants)
            for dataset in datasets
        ], []
    for name in suite_names:
        check_choice("suite", name, SUITES)
    suites = [SUITES[name] for name in dict.fromkeys(suite_names or [DEFAULT_SUITE])]
    specs = [spec for suite in suites for spec in suite.task_specs]
    required_names = list(
        dict.fromkeys(name for spec in specs for name in (spec.test_dataset_name, spec.train_dataset_name))
    )
    datasets_by_name, search_errors = _resolve_datasets(required_names, datasets)
    tasks = [
        BenchmarkTask(
            title=f"Table {suite.table_number}: {spec.title}",
            test_dataset=datasets_by_name[spec.test_dataset_name],
            train_dataset=datasets_by_name[spec.train_dataset_name],
            variants=parse_variants(methods or suite.methods),
            grey=spec.grey,
            table_number=suite.table_number,
        )
        for suite in suites
        for spec in suite.task_specs
        if spec.test_dataset_name in datasets_by_name and spec.train_dataset_name in datasets_by_name
    ]
    notes = [
        f"{name} is absent. {MISSING_DATASET_HINTS[name]}. Put it under ./{DATA_DIRECTORY}, or name it with "
        "--dataset."
        for name in required_names
        if name not in datasets_by_name
    ]
    if notes:
        notes += search_errors
    if not tasks:
        raise CasebenchError("\n".join(notes))
    return tasks, notes


def _format_title(dataset: Dataset, all_datasets: Sequence[Dataset]) -> str:
    """Return the directory of `dataset`, and its name too if another of `all_datasets` has that directory."""
    if sum(other.root == dataset.root for other in all_datasets) > 1:
        return sanitize_filename(dataset.root / dataset.name)
    return sanitize_filename(dataset.location if dataset.location.is_dir() else dataset.root)


def _resolve_datasets(
    required_names: list[str], explicit_datasets: Sequence[Dataset]
) -> tuple[dict[str, Dataset], list[str]]:
    """Find each of `required_names` in `explicit_datasets`, else under ./data. Also return search errors."""
    for dataset in explicit_datasets:
        reason = _describe_derived_dataset(dataset)
        if not reason and dataset.paper_name not in required_names:
            name = dataset.paper_name or "a custom dataset"
            reason = f"{dataset.root} is {name}, and the suites use only {', '.join(required_names)}"
        if reason:
            raise CasebenchError(
                f"{reason}. Remove it from datasets (--dataset), or name no suite to train and test on it."
            )
    candidates = list(explicit_datasets)
    search_errors: list[str] = []
    missing_names = set(required_names) - {dataset.paper_name for dataset in explicit_datasets}
    if missing_names and DATA_DIRECTORY.is_dir():
        for dataset in find_datasets(DATA_DIRECTORY, search_errors):
            if dataset.paper_name not in missing_names:
                continue
            if reason := _describe_derived_dataset(dataset):
                search_errors.append(f"{reason}.")
            else:
                candidates.append(dataset)
    datasets_by_name = {}
    for name in required_names:
        matches = [dataset for dataset in candidates if dataset.paper_name == name]
        if len(matches) > 1:
            roots = ", ".join(str(dataset.root) for dataset in matches)
            raise CasebenchError(
                f"Several datasets could be {name}: {roots}. Name one of them in datasets (--dataset)."
            )
        if matches:
            datasets_by_name[name] = matches[0]
    return datasets_by_name, search_errors


def _describe_derived_dataset(dataset: Dataset) -> str | None:
    """Return why `dataset` is not the paper's dataset of the same name, or None if it is."""
    if dataset.is_control:
        description = "a control in which clothes do not change"
    elif dataset.grey:
        description = f"a copy with {format_grey_label(dataset.grey)}"
    else:
        return None
    return f"{dataset.root} is {description}, so no suite uses it as {dataset.paper_name or dataset.name}"
