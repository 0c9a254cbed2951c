"""Score finished runs on each level of `render-smpl --change`, and print CSV.

    python -m experiments.change_levels RUN... [--datasets runs/levels]

The levels share their training partition, so one run on the default SMPL-reID serves all four.
"""

import argparse
from pathlib import Path

import casebench
from casebench.methods.run import read_finished_run
from experiments.common import SCORE_COLUMNS, evaluate_run, format_scores

LEVELS = ("none", "colour", "clothes", "all")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--datasets", type=Path, default="runs/levels")
    args = parser.parse_args()
    print(f"method,steps,seed,change,{SCORE_COLUMNS}")
    for level in LEVELS:
        dataset_directory = args.datasets / level
        casebench.render_smpl(dataset_directory, change=level, train_identities=0, test_identities=50)
        for run_directory in args.runs:
            config = read_finished_run(run_directory).settings
            scores = format_scores(evaluate_run(run_directory, dataset_directory))
            print(config.method, config.steps, config.seed, level, scores, sep=",")


if __name__ == "__main__":
    main()
