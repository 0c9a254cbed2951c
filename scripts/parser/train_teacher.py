"""Step 2 of training the parser: fit the teacher, then pseudo-label Market-1501's training crops.

    python -m scripts.parser.train_teacher INITIAL_WEIGHTS WORK

The teacher is an ensemble of a head on DINOv2 features and the initial parser, whose errors differ.
CCP shows hardly any backpacks, bicycles or hair from behind. `parser_boxes.csv` fills that gap with
model-labelled boxes, each inside one region of a Market-1501 training crop.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import avg_pool2d, cross_entropy

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.acceleration.cpu_convolutions import patch_cpu_convolutions
from scripts.parser.data import compute_iou
from scripts.parser.models import (
    Parser,
    TeacherHead,
    build_optimizer,
    compute_soft_labels,
    load_parser,
    predict_labels,
    predict_parser_logits,
    run_optimizer_step,
    to_input_tensor,
)

STEP_COUNT = 900
LABELLED_BATCH_SIZE = 11
BOXED_BATCH_SIZE = 3
MARKET_BATCH_SIZE = 2
BOX_WEIGHT = 2.5  # loss weight of a pixel inside a box; other pixels have weight 1
MIN_CONFIDENCE = 0.8
Crops = dict[str, Tensor]


def load_shards(work_directory: Path, *prefixes: str) -> Crops:
    paths = [path for prefix in prefixes for path in sorted(work_directory.glob(f"{prefix}-*.safetensors"))]
    shards = list(map(load_file, paths))
    return {key: torch.cat([shard[key] for shard in shards]) for key in shards[0]}


def compute_head_logits(head: TeacherHead, images: Tensor, features: Tensor, flip: bool = False) -> Tensor:
    if flip:
        return compute_head_logits(head, images.flip(2), features.flip(2)).flip(3)
    return head(to_input_tensor(images.numpy()), features.float())


@torch.no_grad()
def predict_head_logits(head: TeacherHead, crops: Crops) -> Tensor:
    batches = zip(crops["images"].split(32), crops["features"].split(32), strict=True)
    return torch.cat([compute_head_logits(head.eval(), *batch) for batch in batches])


def predict_initial_logits(initial_parser: Parser, crops: Crops) -> Tensor:
    """Return the logits of all `crops`, averaged over a horizontal flip."""
    logits = predict_parser_logits(initial_parser, crops["images"].numpy())
    flipped_logits = predict_parser_logits(initial_parser, crops["images"].flip(2).numpy())
    return (logits + flipped_logits.flip(3)) / 2


def apply_boxes(probabilities: Tensor, box_masks: Tensor, box_weight: float = 1) -> Tensor:
    """Replace `probabilities` inside each box with that box's region."""
    box_labels = avg_pool2d(box_masks.float(), 2)
    return box_weight * box_labels + probabilities * (1 - box_labels.amax(1, keepdim=True))


def fit_head(head: TeacherHead, *sources: tuple[Crops, int]) -> None:
    """Train `head`. Each of `sources` is a pair of crops and how many of them go into a batch."""
    optimizer, scheduler = build_optimizer(head.train(), 4e-3, STEP_COUNT)
    for step in range(STEP_COUNT):
        selections = [(crops, torch.randint(len(crops["images"]), (count,))) for crops, count in sources]
        images, features, targets = (
            torch.cat([crops[key][rows] for crops, rows in selections])
            for key in ("images", "features", "targets")
        )
        logits = compute_head_logits(head, images, features, flip=step % 2 == 1)
        run_optimizer_step(cross_entropy(logits, targets), optimizer, scheduler)


def main(initial_weights: Path, work_directory: Path) -> None:
    torch.manual_seed(0)
    labelled = load_shards(work_directory, "ccp", "crowd", "render")
    boxed, market, validation = (load_shards(work_directory, name) for name in ("boxed", "market", "tune"))
    initial_parser = load_parser(initial_weights)
    for crops in (boxed, market, validation):
        crops["initial_logits"] = predict_initial_logits(initial_parser, crops)
    labelled["targets"] = compute_soft_labels(labelled["regions"])
    boxed["targets"] = apply_boxes(boxed["initial_logits"].softmax(1), boxed["box_masks"], BOX_WEIGHT)
    # Only the initial parser's confident pixels are labelled, so that the head does not copy its errors.
    probabilities = market["initial_logits"].softmax(1)
    market["targets"] = probabilities * (probabilities > MIN_CONFIDENCE)

    head = TeacherHead(labelled["features"].shape[-1]).to(memory_format=torch.channels_last)
    patch_cpu_convolutions(head, bf16=False)
    fit_head(head, (labelled, LABELLED_BATCH_SIZE), (boxed, BOXED_BATCH_SIZE), (market, MARKET_BATCH_SIZE))
    for crops in (boxed, market, validation):
        crops["head_logits"] = predict_head_logits(head, crops)
        crops["teacher_logits"] = (crops["head_logits"] + crops["initial_logits"]) / 2
    for key in ("initial_logits", "head_logits", "teacher_logits"):
        ious = compute_iou(predict_labels(validation[key]), validation["regions"].numpy())
        print(f"IoU of {key} on CCP's tuning split: {ious}")

    teacher_probabilities = [
        apply_boxes(boxed["teacher_logits"].softmax(1), boxed["box_masks"]),
        market["teacher_logits"].softmax(1),
    ]
    pseudo_labels = {
        "images": torch.cat([boxed["images"], market["images"]]),
        "probabilities": torch.cat(teacher_probabilities).half().contiguous(),
    }
    save_file(pseudo_labels, work_directory / "pseudo_labels.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("initial_weights", "work_directory"):
        parser.add_argument(name, type=Path)
    disable_malloc_trim()
    main(**vars(parser.parse_args()))
