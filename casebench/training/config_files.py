"""Read a training config from a user's TOML or JSON file, or from a run's run.json."""

from pathlib import Path
from typing import Any

from casebench.core.config import read_config_file
from casebench.methods.run import Run, read_run_file

# Keys that a config may have besides those of `TrainConfig`. run.json stores them under "inputs".
INPUT_KEYS = ("dataset", "val_dataset", "keypoints", "precision")


def read_train_config(path: Path) -> tuple[dict[str, Any], Run | None]:
    """Return the values in `path` by config key, and the run if `path` is a run.json."""
    values = read_config_file(path)
    if "format_version" not in values:
        return values, None
    run = read_run_file(path)
    values = run.settings.to_flat_dict() | run.inputs
    if values["epochs"]:  # the step count was derived from it
        del values["steps"]
    return values, run
