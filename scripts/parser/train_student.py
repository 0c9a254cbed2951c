"""Step 3 of training the parser: fine-tune it on CCP, renders and pseudo-labels, and write OUTPUT.

    python -m scripts.parser.train_student CCP RENDERS INITIAL_WEIGHTS WORK OUTPUT [--seed N]

It saves checkpoints in WORK, so the same command resumes an interrupted run.
"""

import argparse
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import affine_grid, cross_entropy, grid_sample

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.acceleration.cpu_convolutions import patch_cpu_convolutions
from casebench.core.files import atomic_write
from casebench.recolour.parser import build_network_input
from casebench.recolour.regions import Region
from scripts.parser.augmentation import paste_sharp_print, randomize_appearance
from scripts.parser.data import (
    LabelledImage,
    compute_iou,
    jitter_colour,
    read_ccp,
    read_renders,
    sample_surveillance_crop,
)
from scripts.parser.models import (
    Parser,
    build_optimizer,
    compute_soft_labels,
    export_parser,
    load_parser,
    predict_labels,
    predict_parser_logits,
    run_optimizer_step,
    unfold_batch_norms,
)


class Stage(NamedTuple):
    step_count: int
    lr: float
    sharp_print_probability: float


STAGES = (Stage(2250, 7e-4, 0), Stage(500, 3e-4, 0.25))
CHECKPOINT_INTERVAL = 250
CCP_BATCH_SIZE = 9
RENDER_BATCH_SIZE = 7
MARKET_BATCH_SIZE = 16
# Skin and bags are small, so an unweighted loss gives their ambiguous pixels to the garments.
CLASS_WEIGHTS = torch.tensor([1.4 if region in (Region.SKIN, Region.BAG) else 1.0 for region in Region])


class TrainingData(NamedTuple):
    ccp: list[LabelledImage]
    renders: list[LabelledImage]
    market: list[LabelledImage]
    market_probabilities: Tensor
    validation: dict[str, Tensor]


def load_training_data(ccp_directory: Path, render_directory: Path, work_directory: Path) -> TrainingData:
    pseudo_labels = load_file(work_directory / "pseudo_labels.safetensors")
    probabilities = pseudo_labels["probabilities"]
    regions = np.concatenate([predict_labels(batch) for batch in probabilities.split(64)])
    return TrainingData(
        read_ccp(ccp_directory, "train"),
        read_renders(render_directory),
        list(map(LabelledImage, pseudo_labels["images"].numpy(), regions, strict=True)),
        probabilities,
        load_file(work_directory / "tune-00.safetensors"),
    )


def build_inputs(crops: list[LabelledImage], stage: Stage, rng: np.random.Generator) -> Tensor:
    """Return the network's input. Sharp prints are pasted here, after all blur and loss of contrast."""
    images = np.stack([crop.image for crop in crops])
    if stage.sharp_print_probability:
        for index in np.flatnonzero(rng.random(len(crops)) < stage.sharp_print_probability):
            mask = (crops[index].regions == Region.UPPER).view(np.uint8)
            images[index] = paste_sharp_print(images[index], mask, rng)
    return torch.from_numpy(build_network_input(images))


def sample_labelled_batch(
    samples: list[LabelledImage], batch_size: int, stage: Stage, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    crops = [
        sample_surveillance_crop(
            samples[index]._replace(image=randomize_appearance(samples[index], rng)),
            rng,
            samples[neighbour_index] if rng.random() < 0.15 else None,
        )
        for index, neighbour_index in rng.integers(len(samples), size=(batch_size, 2))
    ]
    regions = np.stack([crop.regions for crop in crops])
    return build_inputs(crops, stage, rng), compute_soft_labels(torch.from_numpy(regions))


def sample_pseudo_labelled_batch(
    samples: list[LabelledImage], probabilities: Tensor, stage: Stage, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    rows = rng.integers(len(samples), size=MARKET_BATCH_SIZE)
    crops = [
        samples[row]._replace(image=jitter_colour(randomize_appearance(samples[row], rng), rng, 0.5))
        for row in rows
    ]
    inputs = build_inputs(crops, stage, rng)
    affine_matrices = np.eye(2, 3) + rng.normal(
        0, [[0.07, 0.04, 0.08], [0.02, 0.05, 0.04]], (MARKET_BATCH_SIZE, 2, 3)
    )
    affine_matrices[:, 0] *= rng.choice([-1, 1], (MARKET_BATCH_SIZE, 1))

    def apply_affine(maps: Tensor) -> Tensor:
        grid = affine_grid(torch.from_numpy(affine_matrices).float(), list(maps.shape), align_corners=False)
        return grid_sample(maps, grid, padding_mode="border", align_corners=False)

    inputs[:, :3] = apply_affine(inputs[:, :3])
    return inputs, apply_affine(probabilities[rows].float())


def run_stage(model: Parser, data: TrainingData, stage_index: int, seed: int, checkpoint_path: Path) -> None:
    """Train `model`, which `load_parser` returned."""
    stage = STAGES[stage_index]
    unfold_batch_norms(model, np.stack([sample.image for sample in data.market[:128]]))
    patch_cpu_convolutions(model, bf16=False)
    optimizer, scheduler = build_optimizer(model, stage.lr, stage.step_count)
    if checkpoint_path.exists():
        model_state, optimizer_state, scheduler_state = torch.load(checkpoint_path, weights_only=True)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
        scheduler.load_state_dict(scheduler_state)
    for step in range(scheduler.last_epoch, stage.step_count):
        rng = np.random.default_rng([seed, step, stage_index])
        batches = [
            sample_labelled_batch(data.ccp, CCP_BATCH_SIZE, stage, rng),
            sample_labelled_batch(data.renders, RENDER_BATCH_SIZE, stage, rng),
            sample_pseudo_labelled_batch(data.market, data.market_probabilities, stage, rng),
        ]
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        logits = model.train()(inputs.to(memory_format=torch.channels_last))
        run_optimizer_step(cross_entropy(logits.contiguous(), targets, CLASS_WEIGHTS), optimizer, scheduler)
        if (step + 1) % CHECKPOINT_INTERVAL == 0:
            with atomic_write(checkpoint_path) as file:
                torch.save([model.state_dict(), optimizer.state_dict(), scheduler.state_dict()], file)
            predicted = predict_labels(predict_parser_logits(model, data.validation["images"].numpy()))
            ious = compute_iou(predicted, data.validation["regions"].numpy())
            print(f"stage {stage_index}, step {step + 1}: {ious}", flush=True)


def main(
    ccp_directory: Path,
    render_directory: Path,
    initial_weights: Path,
    work_directory: Path,
    output_path: Path,
    seed: int,
) -> None:
    data = load_training_data(ccp_directory, render_directory, work_directory)
    weights_path = initial_weights
    for stage_index in range(len(STAGES)):
        model = load_parser(weights_path)
        weights_path = work_directory / f"seed-{seed}-stage-{stage_index}.onnx"
        run_stage(model, data, stage_index, seed, weights_path.with_suffix(".pt"))
        export_parser(model, weights_path)
    shutil.copyfile(weights_path, output_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("ccp_directory", "render_directory", "initial_weights", "work_directory", "output_path"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    disable_malloc_trim()
    main(**vars(parser.parse_args()))
