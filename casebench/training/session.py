"""Start a run, or resume it from its checkpoint."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from casebench.acceleration.device import Runtime
from casebench.core.errors import CasebenchError
from casebench.core.progress import Progress, ignore_progress
from casebench.methods.base import load_method_class
from casebench.methods.config import RANDOM, TrainConfig
from casebench.methods.lineage import CHECKSUMS_KEY
from casebench.methods.registry import METHODS
from casebench.methods.run import RUN_METADATA_FILE, Run
from casebench.methods.run_files import open_tensors
from casebench.training.augmentation import BatchAugmenter
from casebench.training.batch_loader import BatchLoader
from casebench.training.distributed import DistributedContext, open_distributed_context
from casebench.training.event_log import open_event_log
from casebench.training.keypoints import read_keypoints
from casebench.training.loop import TrainingLoop
from casebench.training.run_recorder import RunRecorder, read_validation_rows
from casebench.training.run_setup import (
    RunInputs,
    add_provenance,
    check_repeated_inputs,
    describe_machine,
    describe_run,
    list_input_files,
)
from casebench.training.run_writer import (
    CHECKPOINT_FILE,
    HELD_OUT_FILE,
    lock_run_directory,
    reset_run_directory,
    write_run_file,
)
from casebench.training.split import TrainingSplit, build_training_split
from casebench.training.trainer import Trainer
from casebench.training.validation import Validator


def run_training(
    settings: TrainConfig,
    inputs: RunInputs,
    output_directory: Path,
    runtime: Runtime,
    *,
    force: bool,
    progress: Progress,
    log: Callable[[str], None],
) -> Run:
    """Train on this rank until the run in `output_directory` is finished, and return that run."""
    split = build_training_split(inputs.dataset, settings.hold_out)
    if METHODS[settings.method].needs_keypoints:
        keypoints = read_keypoints(inputs.dataset, split.images["path"], inputs.keypoints_path)
        split = replace(split, keypoints=keypoints)
    cuda_devices = [runtime.device] if runtime.device.type == "cuda" else []
    with ExitStack() as stack:
        stack.enter_context(runtime.activate())
        context = stack.enter_context(open_distributed_context(runtime))
        stack.enter_context(torch.random.fork_rng(cuda_devices))

        run = describe_run(output_directory, settings, inputs, split, context.world_size)
        stored_run = None
        validator = None
        image_checksums = np.empty(0, np.int64)
        if context.is_main_process:
            run, image_checksums = add_provenance(run, inputs.dataset, split)
            if inputs.repeated_run:
                check_repeated_inputs(run, inputs.repeated_run)
            if inputs.val_dataset:
                validator = Validator(
                    inputs.val_dataset, inputs.dataset, split, settings.size, weights=settings.weights
                )
                run = replace(run, dataset=run.dataset | {"validation_digest": validator.digest})
            input_files = list_input_files(settings, inputs, output_directory)
            stored_run = stack.enter_context(lock_run_directory(run, input_files, force))
        stored_run = context.broadcast_object(stored_run)
        if stored_run and stored_run.finished:
            if context.is_main_process:
                log(f"{output_directory} is already finished, so nothing was trained. --force retrains it.")
            return stored_run

        if stored_run:  # the initial weights may have been deleted since it started
            run = replace(
                run, digests=stored_run.digests | run.digests, lineage=stored_run.lineage or run.lineage
            )
        run = replace(run, machine=stored_run.machine if stored_run else describe_machine(runtime))
        checkpoint_path = output_directory / CHECKPOINT_FILE
        has_checkpoint = context.is_main_process and stored_run is not None and checkpoint_path.exists()
        trainer = _build_trainer(
            run.settings, split, runtime, context, load_weights=context.is_main_process and not has_checkpoint
        )
        validation_rows = []
        if has_checkpoint:
            with open_tensors(checkpoint_path) as tensors:
                trainer.load_state_dict(tensors)
                validation_rows = read_validation_rows(tensors)
                if CHECKSUMS_KEY in tensors:
                    image_checksums = np.union1d(image_checksums, tensors[CHECKSUMS_KEY].numpy())
        if context.world_size > 1:
            state = {key: tensor.cpu() for key, tensor in trainer.state_dict().items()}
            trainer.load_state_dict(context.broadcast_object(state))

        try:
            loader = BatchLoader(split, run.settings, trainer.method.needs, runtime.device)
            recorder = None
            # Only now that the networks and the loader are built, so that an invalid option deletes nothing.
            if context.is_main_process:
                _initialize_directory(run, split, is_new=stored_run is None)
                recorder = RunRecorder(
                    run=run,
                    trainer=trainer,
                    loader=loader,
                    validator=validator,
                    validation_rows=validation_rows,
                    event_log=stack.enter_context(
                        open_event_log(run.folder, trainer.completed_step_count, warn=log)
                    ),
                    image_checksums=torch.from_numpy(image_checksums),
                    forbids_display=split.forbids_display,
                    log=log,
                )
            flip_indices = split.keypoints.flip_indices if split.keypoints else []
            TrainingLoop(
                settings=run.settings,
                trainer=trainer,
                loader=loader,
                augmenter=BatchAugmenter(run.settings, trainer.method.needs, flip_indices, runtime.device),
                rank=context.rank,
                recorder=recorder,
                progress=progress if context.is_main_process else ignore_progress,
            ).run_steps()
            return context.broadcast_object(recorder.finish_run() if recorder else run)
        except torch.OutOfMemoryError as error:
            raise CasebenchError(
                f"{runtime.device} ran out of memory. Lower identities_per_batch (--identities-per-batch) or "
                "size (--size)."
            ) from error
        except FloatingPointError as error:
            checkpoint_hint = (
                f"The last good checkpoint is {checkpoint_path}. " if checkpoint_path.exists() else ""
            )
            raise CasebenchError(
                f"Training stopped at step {trainer.completed_step_count + 1:,}: {error}. {checkpoint_hint}"
                "Train again into another directory, with a lower lr (--lr) or with precision fp32 "
                "(--precision)."
            ) from error


def _build_trainer(
    settings: TrainConfig,
    split: TrainingSplit,
    runtime: Runtime,
    context: DistributedContext,
    load_weights: bool,
) -> Trainer:
    """Build the method. Without `load_weights`, its weights are random until a state is loaded."""
    torch.manual_seed(settings.seed)
    if not load_weights:
        settings = replace(settings, weights=RANDOM)
    return Trainer(load_method_class(settings)(settings, split.label_info), runtime, context)


def _initialize_directory(run: Run, split: TrainingSplit, is_new: bool) -> None:
    if is_new:
        reset_run_directory(run)
    else:
        write_run_file(run, RUN_METADATA_FILE, run.to_json())  # upgrades the metadata of an older format
    if not split.held_out.is_empty():
        content = split.held_out.write_csv().encode()
        path = run.folder / HELD_OUT_FILE
        if not path.exists() or path.read_bytes() != content:  # another program may have it open
            write_run_file(run, HELD_OUT_FILE, content)
