"""`casebench demo`."""

import shlex
from pathlib import Path

import click

from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import PATH

EXPLANATION = """\
A colour histogram describes clothes. These identities change clothes between cameras, so it scores little
more than chance (1.7% rank-1). The images are in {dataset}; start with preview.jpg.
"""
NEXT_STEPS = """\
The histogram's embeddings are in {submission}. Next:
  Score your own model: write its embeddings in that format (image,f0,f1,...), then
    casebench evaluate yours.csv --dataset {dataset}
  See what the histogram scores when nobody changes clothes:
    casebench render-smpl --change none --out data/same-clothes
    casebench demo --dataset data/same-clothes
  Render a validation dataset, for tuning hyperparameters:
    casebench render-smpl --seed 1 --out data/validation"""


@click.command()
@click.option("--dataset", type=PATH, help="Use this dataset instead of rendering one.")
def demo(dataset: Path | None) -> None:
    """Render SMPL-reID and score a colour histogram on it.

    Writes data/smpl-reid and submissions.csv in the current directory, and overwrites nothing.
    """
    from casebench.cli.tables import print_results
    from casebench.studies.demo import run_demo

    with open_progress_bar() as progress:
        result = run_demo(dataset, progress)
    print_results(result.results)
    template = NEXT_STEPS if dataset else f"{EXPLANATION}\n{NEXT_STEPS}"
    quoted_path = shlex.quote(result.dataset_path.as_posix())
    echo("\n" + template.format(dataset=quoted_path, submission=result.submission_path))
