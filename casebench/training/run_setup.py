"""Describe a run before it starts: its inputs, their digests and its lineage."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from casebench.acceleration.device import Runtime
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_directory import describe_differences
from casebench.datasets.dataset import Dataset
from casebench.methods.config import PRETRAINED, RANDOM, TrainConfig
from casebench.methods.lineage import compute_image_checksums, compute_weights_digest, read_lineage
from casebench.methods.registry import METHODS
from casebench.methods.run import RUN_METADATA_FILE, WEIGHTS_FILE, Run
from casebench.training.split import TrainingSplit


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    dataset: Dataset
    val_dataset: Dataset | None
    keypoints_path: Path | None
    precision: str
    config_path: Path | None
    repeated_run: Run | None  # the run whose run.json chose the training data

    def to_stored(self) -> dict[str, str]:
        """Return the values that repeat this run, by config key."""
        paths = {
            "dataset": self.dataset.location,
            "val_dataset": self.val_dataset and self.val_dataset.location,
            "keypoints": self.keypoints_path,
        }
        return {key: str(path.resolve()) for key, path in paths.items() if path} | {
            "precision": self.precision
        }


def describe_run(
    directory: Path, settings: TrainConfig, inputs: RunInputs, split: TrainingSplit, world_size: int
) -> Run:
    """Return the unstarted run, with `epochs` converted to steps."""
    if settings.steps is None and settings.epochs:
        global_batch_size = settings.identities_per_batch * settings.instances_per_identity * world_size
        settings = replace(settings, steps=-(-settings.epochs * len(split.images) // global_batch_size))
    dataset_metadata = {
        "name": inputs.dataset.name,
        "edition": inputs.dataset.edition,
        "fingerprint": inputs.dataset.fingerprint,
        "training_digest": split.digest,
        "identities": split.identity_count,
        "images": len(split.images),
    }
    if split.keypoints:
        dataset_metadata["keypoints"] = split.keypoints.digest
    return Run(directory, settings, dataset_metadata, processes=world_size, inputs=inputs.to_stored())


def add_provenance(run: Run, dataset: Dataset, split: TrainingSplit) -> tuple[Run, np.ndarray]:
    """Return `run` with its digests and lineage, and the checksums of its own and its ancestors' images."""
    training_rows = split.images.select("path").join(
        dataset.images.unique("path", keep="first"), on="path", maintain_order="left"
    )
    checksums = compute_image_checksums(dataset, training_rows)
    digests = {
        "images": hashlib.sha256(checksums[:, 0].astype("<i8").tobytes()).hexdigest()[:16],
        "weights": compute_weights_digest(run.settings.weights),
        "plugin": METHODS[run.settings.method].source_digest,
    }
    run = replace(run, digests={name: digest for name, digest in digests.items() if digest})
    if lineage := read_lineage(run.settings.weights):
        return replace(run, lineage=lineage.runs), np.union1d(checksums, lineage.image_checksums)
    return run, np.unique(checksums)


def check_repeated_inputs(run: Run, repeated_run: Run) -> None:
    """Raise if a file that `run` takes from the run.json of `repeated_run` has changed since that run."""
    names = {"images", "weights"} if run.settings.weights == repeated_run.settings.weights else {"images"}
    names &= run.digests.keys() & repeated_run.digests.keys()
    expected, actual = (
        {"the digest of the labels": compared_run.dataset["training_digest"]}
        | {f"the digest of the {name}": compared_run.digests[name] for name in sorted(names)}
        for compared_run in (repeated_run, run)
    )
    if reason := describe_differences(actual, expected):
        raise CasebenchError(
            f"The inputs of {repeated_run.folder} have changed since it was trained ({reason}). To train on "
            "them anyway, pass dataset (--dataset) too."
        )


def list_input_files(settings: TrainConfig, inputs: RunInputs, directory: Path) -> Iterator[StrPath | None]:
    """Yield every file that the run in `directory` reads, and so must not overwrite."""
    if settings.weights not in (PRETRAINED, RANDOM):
        weights_path = Path(settings.weights)
        if weights_path.is_dir():
            yield weights_path / WEIGHTS_FILE
            yield weights_path / RUN_METADATA_FILE
        else:
            yield weights_path
    # A run's own run.json may be its config: that resumes it.
    if inputs.config_path and inputs.config_path.resolve() != (directory / RUN_METADATA_FILE).resolve():
        yield inputs.config_path
    yield inputs.keypoints_path
    yield from METHODS[settings.method].source_files
    yield from inputs.dataset.list_input_files()
    if inputs.val_dataset:
        yield from inputs.val_dataset.list_input_files()


def describe_machine(runtime: Runtime) -> dict[str, str]:
    machine = {"device": str(runtime)} | {name: version(name) for name in ("casebench", "torch", "timm")}
    if runtime.device.type == "cuda":
        machine["card"] = torch.cuda.get_device_name(runtime.device)
    return machine
