"""`evaluate`: score submission files."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from casebench.core.csv_table import TABLE_SUFFIXES, has_suffix
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, sanitize_filename
from casebench.datasets.blind.reader import BlindKey
from casebench.datasets.dataset import Dataset
from casebench.datasets.leakage import check_disjoint_splits
from casebench.datasets.loading import DATA_DIRECTORY, find_datasets, load_dataset
from casebench.datasets.name_index import NameIndex, make_names_portable
from casebench.scoring.config import Reranking, ScoringConfig
from casebench.scoring.ground_truth import GroundTruth, build_ground_truth
from casebench.scoring.protocols import Protocol, find_protocol, get_default_protocols
from casebench.scoring.results import Result
from casebench.scoring.scorer import NoMatchError, RetrievalCallback, score_submission
from casebench.scoring.submissions.array_reader import (
    LabelledEmbeddings,
    read_array_file,
    read_npy_submission,
)
from casebench.scoring.submissions.base import AlignedSubmission, MatrixSubmission, Submission
from casebench.scoring.submissions.csv_reader import read_table_submissions
from casebench.scoring.trials import SPLIT_FILE_NAME, SplitFile

SUBMISSION_SUFFIXES = (".npz", *TABLE_SUFFIXES)  # the formats that hold their own image names
PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")


def evaluate(
    submissions: StrPath | Sequence[StrPath],
    dataset: StrPath | Dataset | None = None,
    *,
    protocol: str | Sequence[str] | None = None,
    metric: str | None = None,
    ap: str = "step",
    unmatched: str = "skip",
    rerank: Reranking | bool = False,
    subtract_camera_mean: bool = False,
    trials: StrPath | None = None,
    seed: int = 0,
    matrix_type: str | None = None,
    ignore_cameras: bool = False,
    names: StrPath | None = None,
    verification: Sequence[float] | bool = False,
) -> list[Result]:
    """Return one result for each method in the `submissions` files and each protocol.

    Args:
        dataset: By default, the one dataset under ./data that contains a submission's image names.
        protocol: By default, the dataset's published protocols.
        subtract_camera_mean: Subtract each camera's mean from its embeddings. The results are labelled.
        trials: The file of SYSU-MM01's official trials.
        matrix_type: "distance" or "similarity", for a matrix whose file does not declare it.
        ignore_cameras: Score without the camera rule. The protocol's name then ends in "-no-cameras".
        names: A file that lists the images of a .npy submission.
        verification: Fill `Result.verification`, at these false accept rates, or if True at the defaults.
    """
    config = ScoringConfig(
        metric=metric,
        ap=ap,
        unmatched=unmatched,
        rerank=rerank,
        subtract_camera_mean=subtract_camera_mean,
        seed=seed,
        matrix_type=matrix_type,
        ignore_cameras=ignore_cameras,
        names=names,
        verification=verification,
    )
    return run_evaluation_jobs(EvaluationJob.compute_result, submissions, dataset, protocol, trials, config)


@dataclass(frozen=True, eq=False)
class EvaluationJob:
    """One method under one protocol, ready to be scored."""

    submission: AlignedSubmission
    ground_truth: GroundTruth
    dataset: Dataset | None  # None if the submission has labels in place of image names
    protocol: Protocol
    config: ScoringConfig
    split_file: SplitFile | None

    def compute_result(self, on_ranked: RetrievalCallback | None = None) -> Result:
        return score_submission(
            self.submission, self.ground_truth, self.protocol, self.config, self.split_file, on_ranked
        )


def run_evaluation_jobs[T](
    run_job: Callable[[EvaluationJob], T],
    submissions: StrPath | Sequence[StrPath],
    dataset: StrPath | Dataset | None,
    protocol: str | Sequence[str] | None,
    trials: StrPath | None,
    config: ScoringConfig,
) -> list[T]:
    """Call `run_job` for each method and protocol, with one file in memory at a time."""
    is_single_path = isinstance(submissions, str | os.PathLike)
    paths = list(map(Path, [submissions] if is_single_path else submissions))  # type: ignore[arg-type]
    if config.names is not None and not any(has_suffix(path, ".npy") for path in paths):
        raise CasebenchError("--names (names=) applies only to .npy submissions, and there is none. Omit it.")
    protocol_names = [protocol] if isinstance(protocol, str) else list(dict.fromkeys(protocol or ()))
    resolver = _DatasetResolver(dataset, config.ignore_cameras)
    open_split_file = cache(SplitFile)
    results = []
    for submission, ground_truth, matched_dataset in _iterate_aligned_submissions(paths, resolver, config):
        split_path = Path(trials) if trials else find_split_file(matched_dataset)
        split_file = open_split_file(split_path) if split_path else None
        protocols = [find_protocol(name, ground_truth) for name in protocol_names] or get_default_protocols(
            ground_truth, split_file is not None
        )
        errors = []
        for job_protocol in protocols:
            job = EvaluationJob(submission, ground_truth, matched_dataset, job_protocol, config, split_file)
            try:
                results.append(run_job(job))
            except NoMatchError as error:  # a subset may leave one default protocol empty
                errors.append(error)
        if errors and (protocol_names or len(errors) == len(protocols)):
            raise errors[0]
    return results


def read_submissions(path: Path) -> list[Submission]:
    """Return the submissions in `path`, which must name their images."""
    submissions = []
    for submission in _read_file(path, names_path=None):
        if isinstance(submission, LabelledEmbeddings):
            raise CasebenchError(f"{path} has labels but no image names. Add the array 'image'.")
        submissions.append(submission)
    return submissions


def find_split_file(dataset: Dataset | None) -> Path | None:
    """Return the path of SYSU-MM01's official trials in the directory of `dataset`, if they are there."""
    root = dataset.source_root if isinstance(dataset, BlindKey) else dataset and dataset.root
    directories = (root, root / "exp") if root else ()
    return next(filter(Path.is_file, (directory / SPLIT_FILE_NAME for directory in directories)), None)


class _DatasetResolver:
    """Finds the dataset that a submission is for. Datasets are loaded on first use."""

    def __init__(self, dataset: StrPath | Dataset | None, ignore_cameras: bool):
        self._dataset_argument = dataset
        self._ignore_cameras = ignore_cameras
        self._load_errors: list[str] = []

    @cached_property
    def explicit_dataset(self) -> Dataset | None:
        """The dataset that the caller named, if any."""
        if isinstance(self._dataset_argument, Dataset):
            check_disjoint_splits(self._dataset_argument)
        if self._dataset_argument is None:
            return None
        return load_dataset(self._dataset_argument, require_camera_column=not self._ignore_cameras)

    def align_submission(
        self, submission: Submission, method: str
    ) -> tuple[AlignedSubmission, GroundTruth, Dataset]:
        """Align `submission` with the one candidate dataset that contains its image names."""
        matches = []
        errors = []
        for name_index, ground_truth in self._candidates:
            try:
                matches.append((submission.align(name_index, method), ground_truth, name_index.dataset))
            except CasebenchError as error:
                if len(self._candidates) == 1 and not self._load_errors:
                    raise
                errors.append(f"{name_index.dataset.root}: {error}")
        if len(matches) == 1:
            return matches[0]
        if matches:
            roots = ", ".join(str(dataset.root) for *_, dataset in matches)
            raise CasebenchError(
                f"The names in {submission.path} match several datasets: {roots}. Choose one with --dataset "
                "(dataset=)."
            )
        reasons = "".join(f"\n  {reason}" for reason in errors + self._load_errors)
        raise CasebenchError(
            f"No dataset under ./{DATA_DIRECTORY} matches {submission.path}. Pass its directory or CSV as "
            f"--dataset (dataset=).{reasons}"
        )

    @cached_property
    def _candidates(self) -> list[tuple[NameIndex, GroundTruth]]:
        if self.explicit_dataset is not None:
            return [self._index_dataset(self.explicit_dataset)]
        if not DATA_DIRECTORY.is_dir():
            return []
        candidates = []
        for dataset in find_datasets(
            DATA_DIRECTORY, self._load_errors, require_camera_column=not self._ignore_cameras
        ):
            try:
                candidates.append(self._index_dataset(dataset))
            except CasebenchError as error:
                self._load_errors.append(str(error))
        return candidates

    def _index_dataset(self, dataset: Dataset) -> tuple[NameIndex, GroundTruth]:
        return NameIndex(dataset), build_ground_truth(dataset, self._ignore_cameras)


def _iterate_aligned_submissions(
    paths: list[Path], resolver: _DatasetResolver, config: ScoringConfig
) -> Iterator[tuple[AlignedSubmission, GroundTruth, Dataset | None]]:
    """Read one file at a time, and yield each method under a distinct name."""
    stems = [(path.with_suffix("") if has_suffix(path, ".gz") else path).stem for path in paths]
    portable_paths = make_names_portable(path.as_posix() for path in paths)
    names_path = None if config.names is None else Path(config.names)
    used_names: set[str] = set()
    for path, stem in zip(paths, stems, strict=True):
        file_label = sanitize_filename(stem if stems.count(stem) == 1 else portable_paths[path.as_posix()])
        for submission in _read_file(path, names_path):
            method = _choose_unique_name(submission.method or file_label, file_label, used_names)
            used_names.add(method)
            if isinstance(submission, LabelledEmbeddings):
                dataset = resolver.explicit_dataset
                yield *submission.align_with_labels(method, dataset, config.ignore_cameras), None
                continue
            if config.matrix_type and isinstance(submission, MatrixSubmission):
                submission = submission.declare_type(config.matrix_type)
            yield resolver.align_submission(submission, method)


def _choose_unique_name(method: str, file_label: str, used_names: set[str]) -> str:
    """Return `method`, qualified by `file_label` and then by a number until it is not in `used_names`."""
    base_name = f"{method} ({file_label})" if method in used_names and method != file_label else method
    name = base_name
    number = 1
    while name in used_names:
        number += 1
        name = f"{base_name} ({number})"
    return name


def _read_file(path: Path, names_path: Path | None) -> Sequence[Submission | LabelledEmbeddings]:
    if not path.is_file():
        reason = "is not a regular file" if path.exists() else "does not exist"
        raise CasebenchError(f"{path} {reason}. Pass a submission's CSV, Parquet, npz, npy or mat file.")
    if has_suffix(path, *PICKLE_SUFFIXES):
        raise CasebenchError(
            f"{path} is a pickle, which could run code when loaded. Save the submission as CSV, or as npz "
            "with its image names."
        )
    if has_suffix(path, ".npy"):
        return [read_npy_submission(path, names_path)]
    if has_suffix(path, ".npz", ".mat"):
        return [read_array_file(path)]
    return read_table_submissions(path)
