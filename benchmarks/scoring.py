"""Time the Python API against the bare matrix product, `argsort` and, if given, fast-reid's scorer.

    python benchmarks/scoring.py market:good market:chance [--peer DIRECTORY]

Each case runs in a new process. Peak memory is that process's RSS, including the features.
"""

import argparse
import importlib
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from measure import describe_machine, get_peak_memory_gb, measure_best_times
from scoring_inputs import MODELS, SIZES, make_case

from casebench import score_distances, score_embeddings

MAX_SORTED_ELEMENT_COUNT = 100_000_000


def measure_case(size: str, model: str, args: argparse.Namespace) -> str:
    case = make_case(size, model, args.seed)

    def run_casebench():
        return score_embeddings(case.queries, case.gallery, *case.labels, metric=args.metric)

    result = run_casebench()
    report = f"{size}:{model} (mAP {100 * result.mAP:.1f}), peak {get_peak_memory_gb():.2f} GB"
    # The product writes to memory that is already mapped, so that only its arithmetic is timed.
    product = np.ones((len(case.queries), len(case.gallery)), np.float32)
    jobs = {
        "casebench": run_casebench,
        "product": lambda: np.matmul(case.queries, case.gallery.T, out=product),
    }
    if args.peer:
        sys.path.append(args.peer)
        evaluate_cy = importlib.import_module("rank_cy").evaluate_cy

        def run_peer(distances):
            return evaluate_cy(distances, *case.labels, 50)

        def run_peer_on_features():
            distances = jobs["product"]()
            return run_peer(np.negative(distances, out=distances))  # the cosine order, as norms are equal

        jobs["peer"] = run_peer_on_features
    times = measure_best_times(jobs, args.repeats)
    ratio = times["casebench"] / times["product"]
    report += f"\n  features: {times['casebench']:.3f} s, {ratio:.2f}x the product ({times['product']:.3f} s)"
    if args.peer:
        report += f", {format_speedup(times, 'peer')}, whose peak is {get_peak_memory_gb():.1f} GB"

    if len(case.queries) * len(case.gallery) <= MAX_SORTED_ELEMENT_COUNT:
        matrix = 1 - case.queries @ case.gallery.T
        jobs = {
            "casebench": lambda: score_distances(matrix, *case.labels),
            "argsort": lambda: matrix.argsort(axis=1),
        }
        if args.peer:
            jobs["peer"] = lambda: run_peer(matrix)
        times = measure_best_times(jobs, args.repeats)
        speedups = ", ".join(format_speedup(times, name) for name in times if name != "casebench")
        report += f"\n  matrix: {times['casebench']:.3f} s, {speedups}"
    return report


def format_speedup(times: dict[str, float], baseline: str) -> str:
    return f"{times[baseline] / times['casebench']:.1f}x faster than {baseline} ({times[baseline]:.3f} s)"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases", nargs="+", help=f"SIZE:MODEL, from {', '.join(SIZES)} and {', '.join(MODELS)}"
    )
    parser.add_argument("--peer", help="a directory that contains fast-reid's compiled module rank_cy")
    parser.add_argument("--metric", default="euclidean")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(describe_machine())
    for name in args.cases:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            print(pool.submit(measure_case, *name.split(":"), args).result(), flush=True)


if __name__ == "__main__":
    main()
