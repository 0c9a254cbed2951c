"""Time the report on a generated dataset, such as Div-Market.

    python benchmarks/report.py data/div-market

The methods are seeded random embeddings with an identity component and an outfit component.
"""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
from measure import CASEBENCH, describe_machine

import casebench
from casebench.report.boards import Board, Standing
from casebench.report.page import write_report
from casebench.report.scorecards import read_scorecards, scorecards, write_scorecards

METHOD_COUNT = 10
LEADERBOARD_COUNT = 12
ROW_COUNT = 16
SEED_COUNT = 3


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and its finished children."""
    return sum(os.times()[:4])


@contextmanager
def print_timing(label: str, output_path: Path | None = None):
    wall_start = time.perf_counter()
    cpu_start = get_cpu_seconds()
    yield
    wall_seconds = time.perf_counter() - wall_start
    size = f", {output_path.stat().st_size / 1e6:.2f} MB" if output_path else ""
    print(f"{label}: {wall_seconds:.1f} s ({get_cpu_seconds() - cpu_start:.1f} s of CPU){size}", flush=True)


def write_random_submission(path: Path, dataset: casebench.Dataset, feature_dim: int, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    images = pl.concat([dataset.queries, dataset.gallery])
    features = rng.standard_normal((len(images), feature_dim), np.float32)
    for label, weight in (("identity", 1.1 + 0.05 * seed), ("outfit", 1.4)):
        classes = np.unique_inverse(images[label].to_numpy())[1]
        centres = rng.standard_normal((classes.max() + 1, feature_dim), np.float32)
        features += centres[classes] * weight / feature_dim**0.25
    name = f"Method {seed} (random, {feature_dim}-d)"
    casebench.write_embeddings(path, images["path"], features, "cosine", name)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--feature-dim", type=int, default=512)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the HTML reports")
    args = parser.parse_args()
    dataset = casebench.load_dataset(args.dataset)
    print(f"{describe_machine()}; {len(dataset.queries):,} queries, gallery of {len(dataset.gallery):,}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        report_directory = args.keep or directory
        submission_paths = [
            write_random_submission(directory / f"{seed}.npz", dataset, args.feature_dim, seed)
            for seed in range(METHOD_COUNT)
        ]
        command = [*CASEBENCH, "evaluate", *submission_paths, "--dataset", args.dataset]
        with print_timing(f"evaluate, {METHOD_COUNT} methods"):
            subprocess.run(command, check=True, capture_output=True)
        with print_timing("with --report --photos", report_path := report_directory / "evaluate.html"):
            subprocess.run(
                [*command, "--report", report_path, "--photos", "--force"], check=True, capture_output=True
            )

        with print_timing("one method's scores"):
            casebench.evaluate(submission_paths[0], dataset)
        with print_timing("its scorecard", scorecard_path := directory / "scorecards.npz"):
            write_scorecards(scorecard_path, scorecards(submission_paths[0], dataset))

        write_scorecards(scorecard_path, scorecards(submission_paths, dataset))
        leaderboards = []
        for index in range(LEADERBOARD_COUNT):
            method_scorecards = read_scorecards(scorecard_path)  # reloaded, to discard the cached t-SNE
            rows = [
                Standing(
                    f"Method {row} (reimplemented, 500 steps)",
                    [method_scorecards[(row + seed) % METHOD_COUNT] for seed in range(SEED_COUNT)],
                    {"backbone": "resnet18", "trained on": "Market-1501"},
                )
                for row in range(ROW_COUNT)
            ]
            leaderboards.append(
                Board(f"Leaderboard {index + 1}", dataset, rows, (1, "Div-Market", "clothes_changing"))
            )
        with print_timing(
            f"{LEADERBOARD_COUNT} leaderboards x {ROW_COUNT} methods x {SEED_COUNT} seeds",
            report_path := report_directory / "benchmark.html",
        ):
            write_report(report_path, leaderboards, photos=True)


if __name__ == "__main__":
    main()
