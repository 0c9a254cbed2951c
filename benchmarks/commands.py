"""Time every command at its default size and at ten times that, and print a Markdown table.

    python benchmarks/commands.py MARKET [--seed 11] [--only NAME...]

`cold` has an empty numba cache. `Python` is the function's second call in one process. A baseline is either
another library, or a minimal program that does only the job's unavoidable work, on all cores.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from measure import CASEBENCH, describe_machine, measure_command

import casebench

BASELINE_TEMPLATE = """
import cv2, glob, os, shutil
from concurrent.futures import ThreadPoolExecutor
files = glob.glob("dataset/query/*") + glob.glob("dataset/bounding_box_test/*")
os.mkdir(out := f"baseline-{{os.getpid()}}")
def process_file(file):
    {}
list(ThreadPoolExecutor(os.process_cpu_count()).map(process_file, files{}))
"""
DECODE_PROGRAM = BASELINE_TEMPLATE.format("cv2.imread(file)", "")
GREY_PROGRAM = BASELINE_TEMPLATE.format(
    "name = f'{out}/{hash(file)}.jpg'; "
    "shutil.copyfile(file, name) if 'train' in file else cv2.imwrite(name, cv2.imread(file, 0), \n"
    "    [cv2.IMWRITE_JPEG_QUALITY, 100])",
    " + glob.glob('dataset/bounding_box_train/*')",
)
COPY_PROGRAM = BASELINE_TEMPLATE.format("shutil.copyfile(file, f'{out}/{hash(file)}.jpg')", "")
SCIKIT_IMAGE_PROGRAM = """
import cv2, glob, joblib
from skimage.feature import hog
def process_file(file):
    return hog(cv2.resize(cv2.imread(file), (64, 128)), cells_per_block=(2, 2), channel_axis=2)
files = glob.glob("dataset/query/*") + glob.glob("dataset/bounding_box_test/*")
joblib.Parallel(-1)(map(joblib.delayed(process_file), files))
"""


UNSCALED_JOBS = ("--help", "export-onnx", "make-divmarket")


class Job(NamedTuple):
    arguments: str  # {} is replaced by a new output name, and IMAGE by the path of a query image
    api_call: Callable | None = None
    baseline: tuple[str, str] | None = None  # description and Python source


def build_jobs(market: Path, seed: int, scale: int) -> dict[str, Job]:
    identity_count = 100 * scale
    probe_identity_count = 200 * scale
    model = "resnet18.a1_in1k"
    return {
        "--help": Job("--help"),
        "render-smpl": Job(
            f"render-smpl --identities {identity_count} --seed {seed} --out {{}}",
            lambda: casebench.render_smpl("api-rendered", identities=identity_count, seed=seed),
        ),
        "make-divmarket": Job(
            f"make-divmarket --market {shlex.quote(str(market))} --seed {seed} --out {{}}",
            lambda: casebench.make_divmarket(market, "api-div", seed=seed),
        ),
        "make-divmarket, from renders": Job(
            f"make-divmarket --market dataset --identities {30 * scale} --images {3000 * scale} --out {{}}",
        ),
        "make-grey": Job(
            "make-grey --dataset dataset --grey both --out {}",
            lambda: casebench.make_grey("dataset", "api-grey", "both"),
            ("to copy or convert to grey", GREY_PROGRAM),
        ),
        "export-blind": Job(
            "export-blind --dataset dataset --out {}",
            lambda: casebench.export_blind("dataset", "api-blind"),
            ("to copy the files", COPY_PROGRAM),
        ),
        "show": Job("show dataset --out {}.jpg", lambda: casebench.load_dataset("dataset")),
        "export-mesh": Job("export-mesh IMAGE --out {}.glb"),
        "embed histogram": Job(
            "embed histogram --dataset dataset --out {}.npz",
            lambda: casebench.embed("histogram", "dataset", "api-features.npz"),
            ("to decode", DECODE_PROGRAM),
        ),
        "embed hog": Job(
            "embed hog --dataset dataset --out {}.npz",
            lambda: casebench.embed("hog", "dataset", "api-features.npz"),
            ("scikit-image", SCIKIT_IMAGE_PROGRAM),
        ),
        "embed, ResNet-18": Job(
            f"embed {model} --size 64x128 --dataset dataset --out {{}}.npz",
            lambda: casebench.embed(model, "dataset", "api-features.npz", size=(64, 128)),
        ),
        "evaluate": Job(
            "evaluate submission.npz --dataset dataset",
            lambda: casebench.evaluate("submission.npz", "dataset"),
        ),
        "evaluate --report": Job("evaluate submission.npz --dataset dataset --report {}.html"),
        "train, 10 steps": Job(
            "train bot --dataset dataset --steps 10 --out {}",
            lambda: casebench.train("bot", "dataset", "api-run", steps=10),
        ),
        "export-onnx": Job("export-onnx api-run --out {}.onnx"),
        "benchmark, histogram": Job("benchmark --dataset dataset --method histogram --out {}"),
        "probe, ResNet-18": Job(
            f"probe {model} --size 64x128 --identities {probe_identity_count} --seed {seed}",
            lambda: casebench.probe(model, size=(64, 128), seed=seed),
        ),
        "audit": Job("audit dataset", lambda: casebench.audit("dataset")),
    }


def run_job(job: Job, output_name: str, **popen_options) -> tuple[float, float]:
    arguments = job.arguments.replace("{}", output_name)
    if "IMAGE" in arguments:
        arguments = arguments.replace("IMAGE", min(Path("dataset/query").iterdir()).as_posix())
    return measure_command([*CASEBENCH, *shlex.split(arguments)], stderr=subprocess.DEVNULL, **popen_options)


def measure_row(name: str, default_job: Job, large_job: Job) -> list[str]:
    """Return the table cells of the job `name`. The output of render-smpl is the other jobs' input."""
    output_name = "dataset" if name == "render-smpl" else f"out-{time.time_ns()}"
    with chdir("default"):
        cold_environment = os.environ | {"NUMBA_CACHE_DIR": f"cache-{output_name}"}
        cold_seconds, _ = run_job(default_job, f"cold-{output_name}", env=cold_environment)
        warm_seconds, peak_mb = run_job(default_job, output_name)
        api_cell = f"{time_second_call(default_job.api_call):.2f}" if default_job.api_call else ""
    cells = [f"{cold_seconds:.1f}", f"{warm_seconds:.2f}", api_cell, f"{peak_mb:.0f}"]
    if name in UNSCALED_JOBS:
        return [*cells, "", "", ""]
    with chdir("large"):
        seconds, peak_mb = run_job(large_job, output_name)
        baseline_cell = ""
        if large_job.baseline:
            description, program = large_job.baseline
            baseline_seconds, _ = measure_command([sys.executable, "-c", program])
            baseline_cell = f"{baseline_seconds:.1f} s, {description}"
    return [*cells, f"{seconds:.1f}", f"{peak_mb:.0f}", baseline_cell]


def time_second_call(api_call: Callable) -> float:
    for _ in range(2):
        for previous_output in list(Path().glob("api-*")):
            previous_output.rename(f"{time.time_ns()}-{previous_output}")
        start = time.perf_counter()
        api_call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("market", type=Path)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the job names to run")
    parser.add_argument("--directory", type=Path, help="keep the datasets here, for another run")
    args = parser.parse_args()
    default_jobs = build_jobs(args.market.resolve(), args.seed, scale=1)
    large_jobs = build_jobs(args.market.resolve(), args.seed, scale=10)
    print(describe_machine())
    print("| job | cold | warm | Python | MB | at 10x | MB | baseline at 10x |")
    print("| --- " * 8 + "|")
    with TemporaryDirectory() as temporary_directory, chdir(args.directory or temporary_directory):
        for size in ("default", "large"):
            Path(size).mkdir(exist_ok=True)
        for name, job in default_jobs.items():
            is_missing_input = name == "render-smpl" and not Path("large/dataset").exists()
            if is_missing_input or name.startswith(tuple(args.only)):
                print("|", " | ".join([name, *measure_row(name, job, large_jobs[name])]), "|", flush=True)
            if name == "render-smpl":
                for size in ("default", "large"):
                    casebench.embed("histogram", f"{size}/dataset", f"{size}/submission.npz")


if __name__ == "__main__":
    main()
