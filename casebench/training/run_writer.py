"""Write a run directory. Every write is atomic, and no file can contain code."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from safetensors.torch import save
from torch import Tensor, contiguous_format

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.output_directory import (
    TEMPORARY_DIRECTORY,
    check_output_directory,
    describe_differences,
    lock_directory,
)
from casebench.core.output_paths import check_output_paths
from casebench.methods.run import RUN_METADATA_FILE, WEIGHTS_FILE, Run, read_run
from casebench.training.event_log import list_event_files

CHECKPOINT_FILE = "checkpoint.safetensors"
HELD_OUT_FILE = "held-out.csv"
LOSSES_FILE = "losses.csv"
VALIDATION_FILE = "validation.csv"
CURVES_FILE = "curves.png"
SAMPLES_FILE = "generator.png"
# Users open these logs during training, and Windows cannot replace an open file. Each has a second name.
FALLBACK_NAMES = {
    LOSSES_FILE: "losses.final.csv",
    VALIDATION_FILE: "validation.final.csv",
    CURVES_FILE: "curves.final.png",
    SAMPLES_FILE: "generator.final.png",
}
LOG_FILES = (*FALLBACK_NAMES, *FALLBACK_NAMES.values())
RUN_FILES = (RUN_METADATA_FILE, WEIGHTS_FILE, CHECKPOINT_FILE, HELD_OUT_FILE, *LOG_FILES)


@contextmanager
def lock_run_directory(run: Run, inputs: Iterable[StrPath | None], force: bool) -> Iterator[Run | None]:
    """Lock `run.folder`, and yield the stored run to continue, or None if `run` starts from step 0."""
    # Checked before locking too, so that a rejected directory is left untouched.
    existing_files = [path for name in RUN_FILES if (path := run.folder / name).exists()]
    check_output_paths(files=[*existing_files, *list_event_files(run.folder)], inputs=inputs, force=True)
    _find_matching_run(run, force)
    with lock_directory(run.folder):
        yield _find_matching_run(run, force)


def reset_run_directory(run: Run) -> None:
    """Replace any stored run by `run`. Files that `train` does not write are kept."""
    # In this order, an interruption never leaves metadata that describes another run's tensors.
    for name in (HELD_OUT_FILE, CHECKPOINT_FILE, WEIGHTS_FILE):
        (run.folder / name).unlink(missing_ok=True)
    write_run_file(run, RUN_METADATA_FILE, run.to_json())
    for path in [*(run.folder / name for name in LOG_FILES), *list_event_files(run.folder)]:
        with suppress(OSError):
            path.unlink()


def write_run_file(run: Run, name: str, content: bytes) -> None:
    with atomic_write(run.folder / name, run.folder / TEMPORARY_DIRECTORY) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # a power failure could otherwise lose both the old and the new checkpoint


def write_log_files(run: Run, contents: dict[str, bytes], warn: Callable[[str], None] | None = None) -> None:
    """Write `contents` by file name, and skip any file that cannot be replaced.

    The final write passes `warn`. It then reports such a file, and writes it under its fallback name.
    """
    for name, content in contents.items():
        try:
            write_run_file(run, name, content)
        except CasebenchError:
            if warn:
                warn(
                    f"{run.folder / name} cannot be replaced, and is out of date. See {FALLBACK_NAMES[name]}."
                )
                with suppress(CasebenchError):
                    write_run_file(run, FALLBACK_NAMES[name], content)


def write_tensors(run: Run, name: str, tensors: dict[str, Tensor]) -> None:
    # Copied, because safetensors rejects tensors that share memory.
    copies = {
        key: tensor.to("cpu", copy=True, memory_format=contiguous_format) for key, tensor in tensors.items()
    }
    write_run_file(run, name, save(copies))


def _find_matching_run(run: Run, force: bool) -> Run | None:
    """Return the run in `run.folder`, or None if there is none or `force` is set. Raise if it differs."""
    if not check_output_directory(run.folder, RUN_METADATA_FILE):
        return None
    stored_run = read_run(run.folder)  # even with `force`: another program's run.json must not be replaced
    if force:
        return None
    # Formats 1 and 2 lack digests and hyperparameters, and the initial weights may have been deleted.
    digest_names = sorted(stored_run.digests.keys() & run.digests.keys())
    hyperparameter_names = stored_run.settings.hyperparameters.keys() & run.settings.hyperparameters.keys()
    stored_key = _build_run_key(stored_run, digest_names, hyperparameter_names)
    if reason := describe_differences(stored_key, _build_run_key(run, digest_names, hyperparameter_names)):
        raise CasebenchError(
            f"{run.folder} already holds another run ({reason}). Choose another `out` (--out), or replace "
            "that run with --force (force=True)."
        )
    if stored_run.finished and not (run.folder / WEIGHTS_FILE).is_file():
        raise CasebenchError(
            f"{run.folder / WEIGHTS_FILE} is missing. Restore it, or train again with --force (force=True)."
        )
    return stored_run


def _build_run_key(run: Run, digest_names: list[str], hyperparameter_names: set[str]) -> dict[str, Any]:
    """Return the values that must be equal for two runs to be the same run."""
    dataset_key = {f"the dataset's {key}": value for key, value in run.dataset.items() if key != "name"}
    content_key = {f"the digest of the {name}": run.digests[name] for name in digest_names}
    config_key = json.loads(json.dumps(run.settings.to_flat_dict()))  # a stored tuple is a list
    for name in run.settings.hyperparameters.keys() - hyperparameter_names:
        del config_key[name]
    return config_key | dataset_key | {"processes": run.processes} | content_key
