"""Time a repeated search against loading its model.

    python benchmarks/search.py [--model casebench-synthetic] [--images 10000] [--rounds 3]

The gallery is distinct 64x128 JPEGs of noise. Its index is filled with random vectors of the model's
dimension, in a temporary cache directory: the timed searches read them as they would real embeddings.
Each job is a new process with one thread. The jobs take turns, and the minimum CPU time counts.

    load model   import casebench, load the model and exit
    new query    `casebench search` with a query that is not in the index
    same query   the same command again, which loads no model
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measure import CASEBENCH, describe_machine

from casebench.core.files import compute_checksum
from casebench.datasets.images import encode_jpeg
from casebench.inference.api import embed_images
from casebench.inference.base import InferenceConfig
from casebench.inference.model_digest import compute_model_digest
from casebench.studies.search.constants import DEFAULT_MODEL
from casebench.studies.search.store import EmbeddingStore

LOAD_CODE = """
import sys
from casebench.inference.loading import InferenceConfig, load_embedder
load_embedder(sys.argv[1], InferenceConfig())
"""


def write_images(directory: Path, count: int, rng: np.random.Generator) -> list[Path]:
    directory.mkdir()
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for path in paths:
        path.write_bytes(encode_jpeg(rng.integers(256, size=(128, 64, 3), dtype=np.uint8)))
    return paths


def fill_index(model: str, paths: list[Path], rng: np.random.Generator) -> None:
    rows = rng.standard_normal((len(paths), embed_images(model, paths[:1]).shape[1]))
    store = EmbeddingStore(compute_model_digest(model, InferenceConfig(precision="fp32"), None), sys.exit)
    store.write_embeddings(dict(zip(map(compute_checksum, paths), rows, strict=True)), "cosine")


def measure_cpu_time(command: list) -> tuple[float, bytes]:
    """Run `command`, and return its CPU time in seconds and its output."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    times: dict[str, list[float]] = {"load model": [], "new query": [], "same query": []}
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ.setdefault("HF_HOME", str(Path(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
        os.environ |= {"XDG_CACHE_HOME": str(directory / "cache"), "OMP_NUM_THREADS": "1"}
        fill_index(args.model, write_images(directory / "gallery", args.images, rng), rng)
        for query in write_images(directory / "queries", args.rounds, rng):
            times["load model"].append(measure_cpu_time([sys.executable, "-c", LOAD_CODE, args.model])[0])
            command = [*CASEBENCH, "search", query, directory / "gallery", "--model", args.model, "--json"]
            for job, expected_count in (("new query", 1), ("same query", 0)):
                seconds, output = measure_cpu_time(command)
                assert json.loads(output)["embedded_count"] == expected_count
                times[job].append(seconds)
    print(describe_machine())
    for job, seconds in times.items():
        all_times = " ".join(f"{value:.2f}" for value in seconds)
        print(
            f"{job:<11} {min(seconds):5.2f} s  {min(seconds) / min(times['load model']):.2f}x  ({all_times})"
        )


if __name__ == "__main__":
    main()
