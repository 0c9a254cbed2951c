"""Scoring code that the experiments share."""

from pathlib import Path
from tempfile import TemporaryDirectory

import casebench

SCORE_COLUMNS = "rank1,rank1_low,rank1_high,mAP,mAP_low,mAP_high"


def format_scores(result: casebench.Result) -> str:
    """Return the CSV fields of `result` that SCORE_COLUMNS names, in percent."""
    values = [result.rank1, *result.intervals["rank1"], result.mAP, *result.intervals["mAP"]]
    return ",".join(f"{100 * value:.1f}" for value in values)


def evaluate_run(run_directory: Path, dataset_directory: Path) -> casebench.Result:
    with TemporaryDirectory() as directory:
        submission_path = casebench.embed(run_directory, dataset_directory, f"{directory}/run.npz")
        return casebench.evaluate(submission_path, dataset_directory)[0]
