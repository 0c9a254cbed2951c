"""`train`: fit a method to a dataset."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from casebench.core.config import convert_value
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import require_extras
from casebench.datasets.dataset import Dataset
from casebench.datasets.loading import load_dataset
from casebench.methods.config import Size
from casebench.methods.registry import find_method
from casebench.methods.run import Run
from casebench.training.config_files import INPUT_KEYS, read_train_config
from casebench.training.split import measure_image_height


def train(
    method: str | None = None,
    dataset: StrPath | Dataset | None = None,
    out: StrPath | None = None,
    *,
    preset: str | None = None,
    config: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    backbone: str | None = None,
    weights: StrPath | None = None,
    size: Size | None = None,
    identities_per_batch: int | None = None,
    lr: float | None = None,
    metric: str | None = None,
    without: str | Iterable[str] = (),
    generator_input: str | None = None,
    hold_out: int | None = None,
    val_dataset: StrPath | Dataset | None = None,
    eval_every: int | None = None,
    keypoints: StrPath | None = None,
    device: str = "auto",
    precision: str | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
    log: Callable[[str], None] = lambda message: None,
) -> Run:
    """Train `method` into the run directory `out`, and return the finished run.

    The parameters are the options of `casebench train`; `overrides` is `--set`. None keeps the value of
    `config`, else the default. If `out` holds the same run, it is resumed, or returned if it is finished.
    `force` always trains from step 0. `log` receives status messages.
    """
    arguments = {
        "method": method,
        "dataset": dataset,
        "preset": preset,
        "steps": steps,
        "epochs": epochs,
        "seed": seed,
        "backbone": backbone,
        "weights": weights,
        "size": size,
        "identities_per_batch": identities_per_batch,
        "lr": lr,
        "metric": metric,
        "without": (without,) if isinstance(without, str) else tuple(without) or None,
        "generator_input": generator_input,
        "hold_out": hold_out,
        "val_dataset": val_dataset,
        "eval_every": eval_every,
        "keypoints": keypoints,
        "precision": precision,
    }
    flag_values = merge_overrides(arguments, overrides or {})
    file_values, repeated_run = read_train_config(Path(config)) if config else ({}, None)
    if flag_values.keys() & {"dataset", "hold_out", "keypoints"}:
        repeated_run = None  # the user has chosen other training data
    inputs = _pop_inputs(file_values) | _pop_inputs(flag_values)
    for key, option in (("method", "METHOD"), ("dataset", "--dataset")):
        if key not in inputs:
            raise CasebenchError(f"{key} ({option}) is missing. Pass it, or a config (--config) that has it.")
    method_name = inputs["method"].lower()
    if not find_method(method_name).needs_keypoints and "keypoints" in inputs:
        raise CasebenchError(f"{method_name} does not train with keypoints. Omit `keypoints` (--keypoints).")
    require_extras("torch")
    from casebench.acceleration.device import choose_runtime
    from casebench.training.config_resolution import resolve_train_config
    from casebench.training.run_setup import RunInputs
    from casebench.training.session import run_training

    train_dataset = load_dataset(inputs["dataset"])
    settings = resolve_train_config(
        method_name,
        inputs.get("preset", "standard"),
        file_values,
        flag_values,
        image_height=measure_image_height(train_dataset),
    )
    if settings.eval_every and "val_dataset" not in inputs:
        raise CasebenchError("eval_every (--eval-every) needs a val_dataset (--val-dataset).")
    run_inputs = RunInputs(
        dataset=train_dataset,
        val_dataset=load_dataset(inputs["val_dataset"]) if "val_dataset" in inputs else None,
        keypoints_path=Path(inputs["keypoints"]) if "keypoints" in inputs else None,
        precision=inputs.get("precision", "auto"),
        config_path=Path(config) if config else None,
        repeated_run=repeated_run,
    )
    return run_training(
        settings,
        run_inputs,
        output_directory=Path("runs", method_name) if out is None else Path(out),
        runtime=choose_runtime(device, run_inputs.precision),
        force=force,
        progress=progress,
        log=log,
    )


def merge_overrides(arguments: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return those `arguments` that are not None, with `overrides`. Raise if both set one key."""
    values = {key: value for key, value in arguments.items() if value is not None}
    if repeated_keys := sorted(values.keys() & overrides.keys()):
        raise CasebenchError(
            f"{repeated_keys[0]} is set twice, by its own option and in overrides (--set). Keep one."
        )
    return values | dict(overrides)


def _pop_inputs(values: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the entries of `values` that select the method, the preset and the input files."""
    inputs = {key: values.pop(key) for key in ("method", "preset", *INPUT_KEYS) if key in values}
    return {
        key: value if isinstance(value, Dataset | Path) else convert_value(key, value, str)
        for key, value in inputs.items()
    }
