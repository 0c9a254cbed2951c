"""Time make-divmarket against a baseline, in one run.

    python benchmarks/div_market.py MARKET [--repeats 3] [--variants] [--reference EXECUTABLE]

The baseline is a lower bound. It decodes and encodes the same test images and copies the training images, on
all cores, without parsing or recolouring. --reference times another version of casebench instead.
"""

import argparse
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from subprocess import DEVNULL
from tempfile import TemporaryDirectory

from measure import CASEBENCH, build_default_environment, measure_command

API_PROGRAM = "import sys, casebench; casebench.make_divmarket(*sys.argv[1:])"
BASELINE_PROGRAM = """
import csv, cv2, os, shutil, sys
from concurrent.futures import ThreadPoolExecutor
market, manifest_path, output_directory = sys.argv[1:]
os.mkdir(output_directory)
def write_image(row):
    source_path = f"{market}/{row['source']}"
    output_path = f"{output_directory}/{row['path'].replace('/', '-')}"
    if row["split"] == "train":
        shutil.copyfile(source_path, output_path)
    else:
        cv2.imwrite(output_path, cv2.imread(source_path))
list(ThreadPoolExecutor(os.process_cpu_count()).map(write_image, csv.DictReader(open(manifest_path))))
"""


def build_commands(args: argparse.Namespace, directory: Path) -> dict[str, list]:
    market = args.market
    worker_args = ["--workers", args.workers] if args.workers else []
    cli = [*CASEBENCH, "make-divmarket", *worker_args, "--market", market, "--out"]
    manifest_path = directory / "dataset/manifest.csv"
    commands = {
        "make-divmarket": [*cli, directory / "dataset"],
        "baseline": [sys.executable, "-c", BASELINE_PROGRAM, market, manifest_path, directory / "baseline"],
    }
    if args.reference:
        del commands["baseline"]
        commands["reference"] = [args.reference, *cli[len(CASEBENCH) :], directory / "reference"]
    if args.variants:
        commands |= {
            "make_divmarket()": [sys.executable, "-c", API_PROGRAM, market, directory / "api"],
            "--workers 1": [*cli, directory / "serial", "--workers", 1],
            "--identities 10": [*cli, directory / "small", "--identities", 10],
            "--control": [*cli, directory / "control", "--control"],
            "finished output": commands["make-divmarket"],
            "--help": [*CASEBENCH, "make-divmarket", "--help"],
        }
    return commands


def get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("market", type=Path, help="the directory that contains query/")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--variants", action="store_true", help="also time the Python API and other options")
    parser.add_argument("--reference", type=Path, help="the casebench executable of another environment")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    measurements = defaultdict(list)
    for _ in range(args.repeats):
        with TemporaryDirectory() as directory:
            for name, command in build_commands(args, Path(directory)).items():
                os.sync()  # otherwise the previous command's files are flushed during this one
                start_cpu_seconds = get_child_cpu_seconds()
                seconds, peak_mb = measure_command(command, stderr=DEVNULL, env=build_default_environment())
                measurements[name].append((seconds, get_child_cpu_seconds() - start_cpu_seconds, peak_mb))
    reference_seconds = median(seconds for seconds, *_ in measurements["make-divmarket"])
    for name, samples in measurements.items():
        seconds, cpu_seconds, peak_mb = map(median, zip(*samples, strict=True))
        relative_time = seconds / reference_seconds
        print(f"{name:18} {seconds:6.2f} s {relative_time:5.2f}x  CPU {cpu_seconds:6.2f} s {peak_mb:4.0f} MB")


if __name__ == "__main__":
    main()
