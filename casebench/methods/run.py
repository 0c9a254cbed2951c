"""`run.json`, the metadata of a training run."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from casebench.core.errors import CasebenchError
from casebench.core.files import sanitize_filename
from casebench.core.serialization import open_versioned_json
from casebench.methods.config import TrainConfig

FORMAT_VERSION = 3
RUN_METADATA_FILE = "run.json"
WEIGHTS_FILE = "weights.safetensors"
# Formats 1 and 2 store no hyperparameters. These are their values where a default has changed since.
FORMAT_2_HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "aligngan": {"triplets": "batch-all-euclidean", "wrong_identity_pairs": False},
    "cal": {"label_smoothing": 0.0},
    "dg-net": {"swap_identity_weight": 0.0, "cycle_weight": 0.0, "code_reconstruction_weight": 0.0},
    "casenet-plus": {
        "contrastive_weight": 0.0,
        "triplet_weight": 1.0,
        "close_up_weight": 1.0,
        "close_up_height": 0.25,
        "close_up_width": 0.75,
    },
}


@dataclass(frozen=True)
class Run:
    """A training run. Every field but `folder` is a key of run.json."""

    folder: Path
    settings: TrainConfig
    dataset: dict[str, Any]  # its name, edition and fingerprint, and the training split's digests and counts
    processes: int = 1  # the world size; each process samples its own batch
    finished: bool = False
    measures: dict[str, float] = field(default_factory=dict)  # the generator's metrics on training images
    machine: dict[str, str] = field(default_factory=dict)
    # Of the contents of "images", "weights" and "plugin". Formats 1 and 2 have none.
    digests: dict[str, str] = field(default_factory=dict)
    # The method and dataset of each run that the initial weights descend from, newest first.
    lineage: list[dict[str, Any]] = field(default_factory=list)
    # The paths and the precision that `train --config run.json` repeats.
    inputs: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of the run in tables."""
        return sanitize_filename(self.folder.resolve().name)

    def to_json(self) -> bytes:
        fields = {key: value for key, value in asdict(self).items() if key != "folder"}
        fields["settings"] = self.settings.to_stored()
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2).encode() + b"\n"


def read_run(directory: Path) -> Run:
    """Return the run in `directory`, finished or not."""
    return read_run_file(directory / RUN_METADATA_FILE)


def read_run_file(path: Path) -> Run:
    """Return the run that the run.json at `path` describes."""
    with open_versioned_json(path, FORMAT_VERSION, "train again into an empty directory") as fields:
        settings = TrainConfig.from_stored(fields["settings"])
        if fields["format_version"] == 1 and settings.method == "casenet-plus":
            settings = replace(settings, without=(*settings.without, "view-statistics"))
        if fields["format_version"] < 3:
            fields |= {"digests": {}, "lineage": [], "inputs": {}}
            settings = replace(settings, hyperparameters=FORMAT_2_HYPERPARAMETERS.get(settings.method, {}))
        return Run(
            folder=path.parent,
            settings=settings,
            dataset=dict(fields["dataset"]),
            processes=int(fields["processes"]),
            finished=bool(fields["finished"]),
            measures=dict(fields["measures"]),
            machine=dict(fields["machine"]),
            inputs=dict(fields["inputs"]),
            digests=dict(fields["digests"]),
            lineage=[{"method": run["method"], "dataset": dict(run["dataset"])} for run in fields["lineage"]],
        )


def read_finished_run(directory: Path) -> Run:
    """Return the run in `directory`, and raise if there is none or it is unfinished."""
    if not (directory / RUN_METADATA_FILE).is_file():
        raise CasebenchError(
            f"{directory} is not a run directory: it has no {RUN_METADATA_FILE}. Use the output directory of "
            "`train`."
        )
    run = read_run(directory)
    if not run.finished:
        raise CasebenchError(f"{directory} is unfinished. Run the same `train` command again to resume it.")
    return run
