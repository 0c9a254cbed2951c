"""Time a training step, each against a baseline with the same networks and batches.

python benchmarks/train.py DATASET [--steps 12]

CASE-Net's baseline follows the paper's update order literally, in fp32. casenet-plus's baseline fine-tunes
every weight of the default backbone. Each case has its own process, for its peak memory, and the cases take
their steps in turn.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple

import torch
from measure import get_peak_memory_gb
from torch.nn.functional import cross_entropy, interpolate, l1_loss

from casebench import load_dataset
from casebench.acceleration.allocator import disable_malloc_trim
from casebench.acceleration.device import choose_runtime
from casebench.methods.base import load_method_class
from casebench.methods.nn.encoder import global_average_pool
from casebench.methods.nn.losses import batch_all_triplet_loss, gan_bce_loss
from casebench.methods.nn.transforms import grey
from casebench.methods.optimizers import get_trainable_parameters
from casebench.training.augmentation import BatchAugmenter
from casebench.training.batch_loader import BatchLoader
from casebench.training.config_resolution import resolve_train_config
from casebench.training.distributed import DistributedContext
from casebench.training.split import build_training_split
from casebench.training.trainer import Trainer

WARMUP_STEP_COUNT = 3
PAPER_MARGIN = 2.0
PAPER_IMAGE_ADVERSARY_WEIGHT = 0.1


class Case(NamedTuple):
    method: str
    precision: str = "auto"
    overrides: tuple = ()  # (key, value) pairs
    is_literal: bool = False


RESNET = (("backbone", "resnet18"), ("weights", "random"))
# The first case of each method is its baseline.
CASES = {
    "casenet, literal": Case("casenet", "fp32", RESNET, is_literal=True),
    "casenet, fp32": Case("casenet", "fp32", RESNET),
    "casenet": Case("casenet", overrides=RESNET),
    "casenet-plus, every weight": Case("casenet-plus", "fp32", (("lora_rank", 0), ("frozen_blocks", 0))),
    "casenet-plus": Case("casenet-plus"),
}


def build_literal_step(method, device):
    """Return Algorithm 1 as a function: one forward pass, then five updates with a backward pass each."""
    shape_encoder = method.to(device).matcher.encoder
    feature_discriminator = method.feature_judge
    image_discriminator = method.image_judge

    def build_adam(*networks):
        return torch.optim.Adam(get_trainable_parameters(*networks), 2e-4)

    encoder_optimizer = build_adam(method.matcher, method.classifier)
    generator_optimizer = build_adam(method.colour_encoder, method.generator)
    feature_optimizer = build_adam(feature_discriminator)
    image_optimizer = build_adam(image_discriminator)

    def run_step(batch):
        images = batch.images.contiguous()
        small_images = interpolate(
            images, method.settings.generator_size[::-1], mode="bilinear", antialias=True
        )
        targets = small_images / 127.5 - 1
        colour_features = shape_encoder(images)
        grey_maps = shape_encoder.forward_features(grey(images).contiguous())
        grey_features = global_average_pool(grey_maps)
        generated = method.generator(grey_maps, method.colour_encoder(small_images[batch.positive_indices]))

        matching_loss = sum(
            cross_entropy(method.logits(features), batch.identities)
            + batch_all_triplet_loss(features, batch.identities, PAPER_MARGIN)
            for features in (colour_features, grey_features)
        )
        confusion_loss = compute_gan_loss(feature_discriminator, grey_features, colour_features)
        image_adversary_loss = gan_bce_loss(image_discriminator(generated), True)
        generator_loss = l1_loss(generated, targets) + PAPER_IMAGE_ADVERSARY_WEIGHT * image_adversary_loss
        feature_loss = compute_gan_loss(
            feature_discriminator, colour_features.detach(), grey_features.detach()
        )
        image_loss = compute_gan_loss(image_discriminator, targets, generated.detach())
        apply_updates(
            [
                (matching_loss, [encoder_optimizer]),
                (confusion_loss, [encoder_optimizer]),
                (generator_loss, [encoder_optimizer, generator_optimizer]),
                (feature_loss, [feature_optimizer]),
                (image_loss, [image_optimizer]),
            ]
        )

    return run_step


def compute_gan_loss(discriminator, positives, negatives):
    return gan_bce_loss(discriminator(positives), True) + gan_bce_loss(discriminator(negatives), False)


def apply_updates(updates):
    """Apply each (loss, optimizers) in order. A step changes weights in place, so gradients come first."""
    gradient_tables = []
    for loss, optimizers in updates:
        parameters = [p for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        gradient_tables.append(dict(zip(parameters, gradients, strict=True)))
    for (loss, optimizers), gradient_by_parameter in zip(updates, gradient_tables, strict=True):
        for parameter, gradient in gradient_by_parameter.items():
            parameter.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
        loss.item()


@cache
def prepare_case(case, dataset):
    """Return the runtime, a function from a seed to an augmented batch, and the step function."""
    disable_malloc_trim()  # for the baselines too, or they would be timed on page faults
    settings = resolve_train_config(case.method, "quick", dict(case.overrides))
    split = build_training_split(load_dataset(dataset))
    method = load_method_class(settings)(settings, split.label_info)
    runtime = choose_runtime(precision=case.precision)
    loader = BatchLoader(split, settings, method.needs)
    augmenter = BatchAugmenter(settings, method.needs, [], runtime.device)
    if case.is_literal:
        run_step = build_literal_step(method, runtime.device)
    else:
        run_step = partial(Trainer(method, runtime, DistributedContext()).step, lr_factor=0.1)
    return runtime, lambda seed: augmenter(loader.sample_batch(seed).to(runtime.device)), run_step


def measure_step(case, dataset, seed):
    """Return the runtime's name, the seconds of one step and of its loading, and the peak memory."""
    runtime, load_batch, run_step = prepare_case(case, dataset)
    start = time.perf_counter()
    batch = load_batch(seed)
    loading_seconds = time.perf_counter() - start
    run_step(batch)
    return str(runtime), time.perf_counter() - start, loading_seconds, get_peak_memory_gb()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    measurements = {name: [] for name in CASES}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("fork"))) for name in CASES}
        for seed in range(WARMUP_STEP_COUNT + options.steps):
            for name, case in CASES.items():
                measurements[name].append(
                    pools[name].submit(measure_step, case, options.dataset, seed).result()
                )
    baseline_seconds = {}
    for name, case in CASES.items():
        runtimes, step_times, loading_times, peaks = zip(*measurements[name][WARMUP_STEP_COUNT:], strict=True)
        seconds = median(step_times)
        speedup = baseline_seconds.setdefault(case.method, seconds) / seconds
        print(
            f"{name:28} {runtimes[0]}: {seconds:.3f} s per step, {speedup:.2f}x, "
            f"loading {median(loading_times) / seconds:.1%}, peak {max(peaks):.2f} GB"
        )


if __name__ == "__main__":
    main()
