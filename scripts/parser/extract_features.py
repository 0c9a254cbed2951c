"""Step 1 of training the parser: extract DINOv2 features for the teacher. See docs/parser.md.

    python -m scripts.parser.extract_features CCP RENDERS MARKET INITIAL_WEIGHTS WORK

Each shard is saved as it is finished, so the same command resumes an interrupted run.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import interpolate, layer_norm

from casebench.acceleration.allocator import disable_malloc_trim
from casebench.acceleration.int8 import quantize_transformers
from casebench.datasets.images import read_image
from scripts.parser.augmentation import randomize_appearance
from scripts.parser.data import (
    list_market_images,
    read_box_masks,
    read_ccp,
    read_renders,
    sample_surveillance_crop,
)
from scripts.parser.models import load_parser, predict_parser_logits

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
GRID_SHAPE = (20, 9)
PATCH_SIZE = 14
INPUT_SIZE = tuple(PATCH_SIZE * count for count in GRID_SHAPE)
SHARD_SIZE = 250
MARKET_IMAGE_COUNT = 2500
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
Arrays = dict[str, np.ndarray]


def generate_labelled_crops(ccp_directory: Path, render_directory: Path) -> Iterator[tuple[str, Arrays]]:
    rng = np.random.default_rng(0)
    training_samples = read_ccp(ccp_directory, "train")
    for name, samples in (
        ("tune", read_ccp(ccp_directory, "tune") * 3),
        ("ccp", training_samples),
        ("crowd", training_samples[::2]),
        ("render", read_renders(render_directory)[::7]),
    ):
        crops = []
        for sample in samples:
            if name != "tune":
                sample = sample._replace(image=randomize_appearance(sample, rng))
            neighbour = samples[rng.integers(len(samples))] if name == "crowd" else None
            crops.append(sample_surveillance_crop(sample, rng, neighbour))
        images, regions = map(np.stack, zip(*crops, strict=True))
        yield name, {"images": images, "regions": regions}


def generate_market_crops(market_directory: Path, initial_weights: Path) -> Iterator[tuple[str, Arrays]]:
    """Yield the crops that have boxes, then a sample of the others that favours the uncertain ones."""
    paths = list_market_images(market_directory)
    box_masks = read_box_masks(paths)
    boxed_images = np.stack(list(map(read_image, box_masks)))
    yield "boxed", {"images": boxed_images, "box_masks": np.stack(list(box_masks.values()))}
    images = np.stack([read_image(path) for path in paths[::2] if path not in box_masks])
    probabilities = predict_parser_logits(load_parser(initial_weights), images).softmax(1)
    weights = (1 - probabilities.amax(1)).mean((1, 2)).double().numpy() ** 2
    rng = np.random.default_rng(0)
    yield "market", {"images": rng.choice(images, MARKET_IMAGE_COUNT, False, weights / weights.sum())}


@torch.inference_mode()
def extract_features(backbone: Any, images: Tensor) -> Tensor:
    """Convert (N, 128, 64, 3) uint8 images to (N, 20, 9, channels) features of the last two blocks."""
    resized = interpolate(images.permute(0, 3, 1, 2) / 255, INPUT_SIZE, mode="bicubic")
    tokens = backbone._pos_embed(backbone.patch_embed((resized - MEAN) / STD))
    states = [tokens := block(tokens) for block in backbone.blocks]
    patches = [layer_norm(state[:, 1:], state.shape[-1:]) for state in states[-2:]]
    return torch.cat(patches, -1).unflatten(1, GRID_SHAPE).half()


def main(
    ccp_directory: Path,
    render_directory: Path,
    market_directory: Path,
    initial_weights: Path,
    work_directory: Path,
) -> None:
    crops = dict(generate_labelled_crops(ccp_directory, render_directory))
    crops |= generate_market_crops(market_directory, initial_weights)
    calibration_images = torch.from_numpy(np.concatenate([arrays["images"][:3] for arrays in crops.values()]))
    backbone = quantize_transformers(
        timm.create_model(BACKBONE, pretrained=True, num_classes=0, img_size=INPUT_SIZE).eval(),
        lambda network: extract_features(network, calibration_images),
    )
    work_directory.mkdir(exist_ok=True)
    for name, arrays in crops.items():
        for index, start in enumerate(range(0, len(arrays["images"]), SHARD_SIZE)):
            if not (path := work_directory / f"{name}-{index:02}.safetensors").exists():
                shard = {
                    key: torch.tensor(array[start : start + SHARD_SIZE]) for key, array in arrays.items()
                }
                shard["features"] = torch.cat(
                    [extract_features(backbone, batch) for batch in shard["images"].split(4)]
                )
                save_file(shard, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in (
        "ccp_directory",
        "render_directory",
        "market_directory",
        "initial_weights",
        "work_directory",
    ):
        parser.add_argument(name, type=Path)
    disable_malloc_trim()
    main(**vars(parser.parse_args()))
