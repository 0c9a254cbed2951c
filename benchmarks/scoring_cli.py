"""Time whole runs of `casebench evaluate`, start-up included, on files of each format.

    python benchmarks/scoring_cli.py small:npz small:csv market:csv market:ranking market:pairs market:matrix

The baseline for a CSV is a program that only parses it with Polars and, for embeddings, multiplies.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
from measure import describe_machine, measure_best_times
from scoring_inputs import make_case

from casebench import write_embeddings

TOP_K = 1000  # gallery images per query, in the ranking and pairs formats

BASELINE_PROGRAM = """
import sys, numpy as np, polars as pl
path, format_name = sys.argv[1:3]
query_count = int(sys.argv[3])
column_names = open(path).readline().strip().split(",")
text_columns = ("image", "query", "gallery", "ranking")
schema = {name: pl.String if name in text_columns else pl.Float32 for name in column_names}
frame = pl.read_csv(path, schema=schema)
if format_name == "csv":
    features = frame.drop("image").to_numpy()
    features[:query_count] @ features[query_count:].T
"""


def write_inputs(directory: Path, size: str, format_name: str, normalize: bool) -> tuple[Path, int]:
    case = make_case(size, "good")
    query_count = len(case.queries)
    splits = pl.Series(["query"] * query_count + ["gallery"] * len(case.gallery))
    names = pl.Series([f"{split}/{row:07}_c1s1_000000_00.jpg" for row, split in enumerate(splits)])
    labels = {"identity": np.concatenate(case.labels[:2]), "camera": np.concatenate(case.labels[2:])}
    pl.DataFrame({"path": names, "split": splits, **labels}).write_csv(directory / "labels.csv")
    path = directory / ("method.npz" if format_name == "npz" else "method.csv")
    if format_name in ("npz", "csv"):
        features = np.concatenate([case.queries, case.gallery])
        if not normalize:
            features *= np.random.default_rng(0).uniform(0.9, 1.1, (len(names), 1)).astype(np.float32)
        write_embeddings(path, names, features)
        return path, query_count
    distances = 1 - case.queries @ case.gallery.T
    queries = names[:query_count].alias("query")
    gallery = names[query_count:].alias("gallery")
    nearest = distances.argsort(axis=1)[:, :TOP_K]
    frame = pl.DataFrame([queries[np.arange(nearest.size) // TOP_K], gallery[nearest.ravel()]])
    if format_name == "pairs":
        frame = frame.with_columns(distance=np.take_along_axis(distances, nearest, axis=1).ravel())
    elif format_name == "ranking":
        frame = frame.group_by("query").agg(ranking=pl.col("gallery").str.join(" "))
    else:
        frame = pl.DataFrame(distances, gallery.to_list(), orient="row").insert_column(0, queries)
    frame.write_csv(path)
    return path, query_count


def run_python(*command: object) -> float:
    """Run Python with the arguments in `command`, and return its peak RSS in GB."""
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} exited with status {os.waitstatus_to_exitcode(status)}.")
    return usage.ru_maxrss * 1024 / 1e9


def measure_case(directory: Path, size: str, format_name: str, args: argparse.Namespace) -> str:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a child inherits its parent's peak RSS
        path, query_count = pool.submit(
            write_inputs, directory, size, format_name, not args.unnormalised
        ).result()
    command = ["-m", "casebench", "evaluate", path, "--dataset", directory / "labels.csv"]
    if args.rerank:
        command.append("--rerank")
    peak_gb = run_python(*command)
    jobs = {"casebench": lambda: run_python(*command)}
    if format_name != "npz":
        jobs["baseline"] = lambda: run_python("-c", BASELINE_PROGRAM, path, format_name, query_count)
    times = measure_best_times(jobs, args.repeats)
    file_mb = path.stat().st_size / 1e6
    report = f"{size}:{format_name}, {file_mb:.0f} MB: {times['casebench']:.2f} s, peak {peak_gb:.2f} GB"
    if "baseline" in times:
        report += f", {times['casebench'] / times['baseline']:.2f}x the baseline ({times['baseline']:.2f} s)"
    return report


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases", nargs="+", help="SIZE:FORMAT, where FORMAT is npz, csv, ranking, pairs or matrix"
    )
    parser.add_argument(
        "--unnormalised", action="store_true", help="vary the norms, so both metrics are scored"
    )
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(describe_machine())
    for name in args.cases:
        with tempfile.TemporaryDirectory() as directory:
            print(measure_case(Path(directory), *name.split(":"), args), flush=True)


if __name__ == "__main__":
    main()
