"""Time embedding against eager PyTorch and against the model's matrix products alone.

    python benchmarks/embed.py MODEL DATASET [--images 104] [--rounds 7] [--scored-identities 60]

MODEL is a run directory or a timm model's name. Every mode has a process of its own, with one thread. They
take turns embedding the same image files, and the median CPU time counts. Loading the model is timed apart.

    linear layers   only the matrix products of the model's linear layers, into preallocated outputs
    timm            the backbone's own forward pass, with torchvision's transforms and the default allocator
    eager           the unmodified model, with torchvision's transforms and casebench's allocator settings
    fp32, int8      casebench. Their mAP is on the test images of the first --scored-identities identities
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
import torch
from measure import describe_machine, get_peak_memory_gb
from PIL import Image
from torch.overrides import TorchFunctionMode
from torchvision import transforms

import casebench
from casebench.acceleration.allocator import disable_malloc_trim
from casebench.acceleration.int8 import find_quantizable_transformers
from casebench.core.progress import ignore_progress
from casebench.inference.base import InferenceConfig
from casebench.inference.loading import CPU_PIXELS_PER_BATCH, load_embedder
from casebench.inference.torch_backend import DEFAULT_BACKBONE_SIZE, load_matcher
from casebench.methods.nn.encoder import Encoder
from casebench.methods.run import read_finished_run

PRECISIONS = ("fp32", "int8")
TRANSFORMER_MODES = ("linear layers", "int8")


class LinearRecorder(TorchFunctionMode):
    """Record the row count and the weight of every linear layer that runs."""

    def __init__(self):
        super().__init__()
        self.products = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            self.products.append((args[0].shape[:-1].numel(), args[1].detach()))
        return function(*args, **(kwargs or {}))


def load_network(model):
    """Return the unmodified network and its input size."""
    if not Path(model).is_dir():
        return Encoder(model, "pretrained", DEFAULT_BACKBONE_SIZE).eval(), DEFAULT_BACKBONE_SIZE
    run = read_finished_run(Path(model))
    return load_matcher(run), run.settings.size


def embed_eagerly(network, size, batch_size, paths):
    transform = transforms.Compose([transforms.Resize(size[::-1]), transforms.ToTensor()])
    for start in range(0, len(paths), batch_size):
        images = [transform(Image.open(path).convert("RGB")) for path in paths[start : start + batch_size]]
        network(255 * torch.stack(images))


def build_product_replay(network, size, batch_size):
    """Return a function of paths that only multiplies the matrices that embedding them would."""
    with LinearRecorder() as recorder:
        network(torch.zeros(batch_size, 3, *size[::-1]))
    inputs = cache(torch.randn)
    outputs = cache(torch.empty)

    def replay_products(paths):
        for start in range(0, len(paths), batch_size):
            image_count = len(paths[start : start + batch_size])
            for batch_row_count, weight in recorder.products:
                rows = batch_row_count // batch_size * image_count
                torch.mm(inputs(rows, weight.shape[1]), weight.T, out=outputs(rows, len(weight)))

    return replay_products


@cache
def load_mode(mode, model):
    """Return this process's function of image paths."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if mode != "timm":
        disable_malloc_trim()
    if mode in PRECISIONS:
        embedder = load_embedder(model, InferenceConfig(device="cpu", precision=mode))
        return lambda paths: embedder.embed(paths, ignore_progress, False)
    network, size = load_network(model)
    batch_size = CPU_PIXELS_PER_BATCH // (size[0] * size[1])
    if mode == "linear layers":
        return build_product_replay(network, size, batch_size)
    if mode == "timm":
        encoder = getattr(network, "encoder", network)
        network = transforms.Compose([encoder.normalize_images, encoder.backbone])
    return partial(embed_eagerly, network, size, batch_size)


def run_mode(mode, model, paths):
    """Return the output for `paths`, its CPU seconds, and the process's peak memory in gigabytes."""
    start = time.process_time()
    output = load_mode(mode, model)(paths)
    return output, time.process_time() - start, get_peak_memory_gb()


def is_transformer(model):
    return bool(find_quantizable_transformers(load_network(model)[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("dataset")
    parser.add_argument("--images", type=int, default=104, help="in each timed round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scored-identities", type=int, default=60, help="0 skips scoring")
    options = parser.parse_args()

    print(describe_machine())
    dataset = casebench.load_dataset(options.dataset)
    timed_paths = [dataset.root / path for path in dataset.gallery["path"][: options.images]]
    identities = dataset.queries["identity"].unique().sort()[: options.scored_identities]
    splits = [
        split.filter(pl.col("identity").is_in(identities.implode()))
        for split in (dataset.queries, dataset.gallery)
    ]
    scored_paths = [dataset.root / path for split in splits for path in split["path"]]
    labels = [split[label].to_numpy() for label in ("identity", "camera") for split in splits]

    with ExitStack() as stack:
        pools = {
            mode: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for mode in ("linear layers", "timm", "eager", *PRECISIONS)
        }
        # In a worker, since a child process inherits its parent's peak memory.
        if not pools["linear layers"].submit(is_transformer, options.model).result():
            pools = {mode: pool for mode, pool in pools.items() if mode not in TRANSFORMER_MODES}

        def run_in_worker(mode, paths):
            return pools[mode].submit(run_mode, mode, options.model, paths).result()

        startup_seconds = {mode: run_in_worker(mode, timed_paths[:8])[1] for mode in pools}
        rounds = [{mode: run_in_worker(mode, timed_paths) for mode in pools} for _ in range(options.rounds)]
        for mode in pools:
            milliseconds = 1000 * statistics.median(row[mode][1] for row in rounds) / len(timed_paths)
            cells = [f"{mode:14}{milliseconds:6.1f} ms an image"]
            for peer in ("linear layers", "timm", "eager") if mode in PRECISIONS else ():
                if peer in pools:
                    ratio = statistics.median(row[mode][1] / row[peer][1] for row in rounds)
                    is_lower_bound = peer == "linear layers"
                    cells.append(
                        f"{ratio:.2f}x the time of {peer}" if is_lower_bound else f"{1 / ratio:.2f}x {peer}"
                    )
            cells += [f"startup {startup_seconds[mode]:.1f} s", f"peak {rounds[-1][mode][2]:.2f} GB"]
            print(", ".join(cells), flush=True)
        for mode in PRECISIONS:
            if mode in pools and scored_paths:
                embeddings = np.split(run_in_worker(mode, scored_paths)[0], [len(splits[0])])
                result = casebench.score_embeddings(*embeddings, *labels, metric="cosine")
                print(
                    f"{mode}: cosine mAP {100 * result.mAP:.2f} on {len(scored_paths):,} images", flush=True
                )


if __name__ == "__main__":
    main()
