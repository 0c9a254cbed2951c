"""Pretrain on many rendered identities that change clothes, then fine-tune on real images. Prints CSV.

    python -m experiments.pretraining --test SMPL_REID MARKET DIV_MARKET [--then MARKET] [--realism all]

Finished datasets and runs under --out are reused. The last column is the time spent training in this call.
"""

import argparse
import time
from pathlib import Path

import casebench
from experiments.common import SCORE_COLUMNS, evaluate_run, format_scores

RENDER_OPTIONS = {"seed": 7, "size": (64, 128), "poses": 2, "train_outfits": 6, "test_identities": 2}
# Explicit, so that the stored results do not depend on the presets.
MODEL_OPTIONS = {"preset": "quick", "backbone": "resnet18.a1_in1k", "size": (64, 128)}
FINE_TUNING_STEP_COUNT = 600


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--test", nargs="+", type=Path, required=True)
    parser.add_argument("--then", type=Path, help="a dataset to fine-tune on")
    parser.add_argument("--realism", default="")
    parser.add_argument("--identities", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="the training seed")
    parser.add_argument("--out", type=Path, default="runs/pretraining")
    args = parser.parse_args()
    realism_name = args.realism or "plain"
    directory = args.out / realism_name
    rendered_dataset = directory / "dataset"
    casebench.render_smpl(
        rendered_dataset, train_identities=args.identities, realism=args.realism, **RENDER_OPTIONS
    )
    pretraining_run = directory / f"rendered-seed{args.seed}"
    stages = [(pretraining_run, rendered_dataset, {"steps": args.steps, "without": "repaint"})]
    if args.then:
        fine_tuning_run = directory / f"then-{args.then.name}-seed{args.seed}"
        stages.append(
            (fine_tuning_run, args.then, {"steps": FINE_TUNING_STEP_COUNT, "weights": pretraining_run})
        )
    print(f"realism,run,tested_on,{SCORE_COLUMNS},seconds")
    for run_directory, train_dataset, options in stages:
        start = time.perf_counter()
        casebench.train(
            "casenet-plus", train_dataset, run_directory, seed=args.seed, **MODEL_OPTIONS, **options
        )
        seconds = round(time.perf_counter() - start)
        for test_dataset in args.test:
            scores = format_scores(evaluate_run(run_directory, test_dataset))
            row = [realism_name.replace(",", " "), run_directory.name, test_dataset.name, scores, seconds]
            print(*row, sep=",", flush=True)


if __name__ == "__main__":
    main()
