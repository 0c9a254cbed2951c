"""The end-to-end demo: render a dataset, embed it, write a submission and score it."""

import filecmp
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.progress import Progress, ignore_progress
from casebench.datasets.loading import load_dataset
from casebench.inference.handcrafted_backend import extract_features
from casebench.scoring.evaluation import evaluate
from casebench.scoring.results import Result
from casebench.scoring.submissions.writer import write_embeddings
from casebench.synthesis.smpl_reid.api import render_smpl

DEFAULT_DATASET_PATH = Path("data/smpl-reid")


class DemoResult(NamedTuple):
    dataset_path: Path
    submission_path: Path
    results: list[Result]


def run_demo(dataset_path: StrPath | None = None, progress: Progress = ignore_progress) -> DemoResult:
    """Score a colour histogram on `dataset_path`. The default is SMPL-reID, rendered if it is missing."""
    if dataset_path is None:
        dataset_path = DEFAULT_DATASET_PATH
        try:
            render_smpl(dataset_path, progress=progress)
        except CasebenchError as error:
            raise CasebenchError(
                f"The demo could not run `casebench render-smpl`: {error}\nTo use an existing dataset, run "
                "`casebench demo --dataset PATH`."
            ) from error
    dataset = load_dataset(Path(dataset_path))
    image_names = list(dict.fromkeys([*dataset.queries["path"], *dataset.gallery["path"]]))
    if not image_names:
        raise CasebenchError(
            f"{dataset_path} has no query or gallery images. Set --dataset to one with a test partition."
        )
    embeddings = extract_features("histogram", [dataset.root / name for name in image_names], progress)
    submission_path = _write_submission(image_names, embeddings)
    return DemoResult(Path(dataset_path), submission_path, evaluate(submission_path, dataset))


def _write_submission(image_names: list[str], embeddings: np.ndarray) -> Path:
    """Return the first of submissions.csv, submissions-2.csv, ... that has this content or was unused."""
    with TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, "submissions.csv")
        write_embeddings(temporary_path, image_names, embeddings.round(4), "euclidean", "colour histogram")
        path = Path(temporary_path.name)
        suffix_numbers = count(2)
        while path.exists(follow_symlinks=False):
            if path.is_file() and filecmp.cmp(path, temporary_path, shallow=False):
                return path
            path = Path(f"submissions-{next(suffix_numbers)}.csv")
        with atomic_write(path) as file:
            file.write(temporary_path.read_bytes())
    return path
