"""Scorecards: a result with the diagnostics that a page needs, so that the submission can be deleted."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.serialization import check_format_version, open_npz
from casebench.datasets.blind.reader import BlindKey
from casebench.datasets.dataset import Dataset
from casebench.datasets.name_index import make_names_portable
from casebench.report.output_paths import check_suffix
from casebench.report.scorecards.diagnostics import (
    CameraPairs,
    RankedGallery,
    average_camera_pair_aps,
    compute_camera_pair_aps,
    rank_example_galleries,
)
from casebench.report.scorecards.tsne import Sample, sample_embeddings
from casebench.scoring.config import Reranking, ScoringConfig
from casebench.scoring.evaluation import EvaluationJob, run_evaluation_jobs
from casebench.scoring.results import Outcomes, Result
from casebench.scoring.retrieval.embedding_distances import EmbeddingDistances
from casebench.scoring.retrieval.ranking import RetrievalTask
from casebench.scoring.retrieval.roc import OperatingPoint
from casebench.scoring.verification import Verification

FORMAT_VERSION = 2  # in version 1, `Result` lacks `camera_rule`, `changes_clothes` and `camera_centred`
MAX_FILE_BYTES = 4 * 10**9
MAX_CAMERAS = 24


@dataclass(frozen=True, eq=False)
class Scorecard:
    """One method under one protocol."""

    result: Result
    cameras: CameraPairs | None
    galleries: list[RankedGallery]
    sample: Sample | None
    left_out: dict[str, str]  # the reason for each omitted diagnostic, by field name


# The file stores these keys and the classes' field names, so changing a field needs a new FORMAT_VERSION.
_CLASSES_BY_STORED_NAME = {
    "Scorecard": Scorecard,
    "Result": Result,
    "Outcomes": Outcomes,
    "Reranking": Reranking,
    "CameraPairs": CameraPairs,
    "RankedGallery": RankedGallery,
    "Sample": Sample,
    "Verification": Verification,
    "OperatingPoint": OperatingPoint,
}
_STORED_NAMES_BY_CLASS = {cls: name for name, cls in _CLASSES_BY_STORED_NAME.items()}


def scorecards(
    submissions: StrPath | Sequence[StrPath], dataset: StrPath | Dataset | None = None, **options: Any
) -> list[Scorecard]:
    """Score `submissions` with the `options` of `evaluate`. Return one scorecard per method and protocol."""
    return [scorecard for scorecard, _ in score_with_datasets(submissions, dataset, **options)]


def score_with_datasets(
    submissions: StrPath | Sequence[StrPath],
    dataset: StrPath | Dataset | None = None,
    *,
    protocol: str | Sequence[str] | None = None,
    trials: StrPath | None = None,
    **options: Any,
) -> list[tuple[Scorecard, Dataset | None]]:
    """Return each scorecard of `scorecards` with the dataset that it was scored on."""

    def score_job(job: EvaluationJob) -> tuple[Scorecard, Dataset | None]:
        return _build_scorecard(job), job.dataset

    return run_evaluation_jobs(score_job, submissions, dataset, protocol, trials, ScoringConfig(**options))


def write_scorecards(path: StrPath, cards: Sequence[Scorecard]) -> None:
    """Write `cards` to the npz file `path`, as arrays and JSON that refers to them.

    An existing file is replaced only if it contains scorecards.
    """
    path = Path(path)
    check_suffix(path, (".npz",))
    if path.exists() and not _is_scorecard_file(path):
        raise CasebenchError(
            f"{path} exists and is not a scorecard file, so it is not overwritten. Choose another `path`."
        )
    arrays: dict[str, Any] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            name = f"array{len(arrays)}"
            arrays[name] = value.astype(str) if value.dtype == object else value
            return {"array": name}
        if isinstance(value, np.generic):
            return value.item()
        assert is_dataclass(value)
        values = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"kind": _STORED_NAMES_BY_CLASS[type(value)], **values}

    document = json.dumps(list(cards), default=encode_value).encode()
    with atomic_write(path) as file:
        np.savez_compressed(
            file, format_version=FORMAT_VERSION, cards=np.frombuffer(document, np.uint8), **arrays
        )


def read_scorecards(path: StrPath) -> list[Scorecard]:
    """Return the scorecards that `write_scorecards` wrote to `path`."""
    hint = "Pass a scorecard file, or score the method again."
    with open_npz(Path(path), hint, MAX_FILE_BYTES) as archive:
        check_format_version(path, int(archive["format_version"]), FORMAT_VERSION)

        def decode_object(stored: dict[str, Any]) -> Any:
            if "array" in stored:
                return archive[stored["array"]]
            return _CLASSES_BY_STORED_NAME[stored.pop("kind")](**stored) if "kind" in stored else stored

        cards = json.loads(archive["cards"].tobytes(), object_hook=decode_object)
        if not all(isinstance(scorecard, Scorecard) for scorecard in cards):
            raise ValueError("it contains something other than scorecards")
        return cards


def _is_scorecard_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "cards.npy" in archive.namelist()
    except OSError, zipfile.BadZipFile:
        return False


def _build_scorecard(job: EvaluationJob) -> Scorecard:
    omissions = _find_omissions(job)
    first_trial_tasks = []
    pair_aps = []

    def collect_diagnostics(task: RetrievalTask) -> None:
        if "cameras" not in omissions:
            pair_aps.append(compute_camera_pair_aps(task, job.config.ap))
        if task.trial == 0:
            first_trial_tasks.append(replace(task, matches=[]))

    result = job.compute_result(collect_diagnostics)
    query_names = job.ground_truth.query_names or result.outcomes.names
    display_names = make_names_portable([*query_names, *(job.ground_truth.gallery_names or ())])
    cameras = None
    if "cameras" not in omissions:
        cameras = average_camera_pair_aps(np.vstack(pair_aps), job, result.trials)
    galleries = []
    if "galleries" not in omissions:
        galleries = rank_example_galleries(first_trial_tasks, result.outcomes, job, display_names)
    sample = None if "sample" in omissions else sample_embeddings(first_trial_tasks, job, result.distance)
    if sample is None:
        omissions.setdefault("sample", "the test has too few images")
    return Scorecard(
        result=_rename_queries(result, display_names),
        cameras=cameras,
        galleries=galleries,
        sample=sample,
        left_out=omissions,
    )


def _find_omissions(job: EvaluationJob) -> dict[str, str]:
    """Return the reason for each diagnostic that `job` cannot have, by `Scorecard` field name."""
    ground_truth = job.ground_truth
    omissions = {}
    if "camera" not in ground_truth.label_names:
        omissions["cameras"] = "the dataset has no camera labels"
    elif len(np.union1d(ground_truth.queries.camera, ground_truth.gallery.camera)) > MAX_CAMERAS:
        omissions["cameras"] = f"the dataset has more than {MAX_CAMERAS} cameras"
    if job.dataset is None:
        omissions["galleries"] = "the submission has no image names"
    elif isinstance(job.dataset, BlindKey):
        omissions["galleries"] = "they would reveal the labels of a blind test"
    if not isinstance(job.submission.distances, EmbeddingDistances):
        omissions["sample"] = "the submission contains no embeddings"
    return omissions


def _rename_queries(result: Result, display_names: dict[str, str]) -> Result:
    outcomes = replace(result.outcomes, names=[display_names[name] for name in result.outcomes.names])
    cosine = result.cosine and _rename_queries(result.cosine, display_names)
    return replace(result, outcomes=outcomes, cosine=cosine)
