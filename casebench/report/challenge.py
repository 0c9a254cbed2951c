"""`score_challenge`: one leaderboard of a directory of participants' submissions."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from casebench.core.errors import CasebenchError, summarize_exception
from casebench.core.files import StrPath, sanitize_filename
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import check_choice
from casebench.datasets.blind.constants import PARTS
from casebench.datasets.blind.reader import BlindKey
from casebench.datasets.dataset import Dataset
from casebench.datasets.layouts.listing import IGNORED_PREFIXES
from casebench.datasets.loading import load_dataset
from casebench.report.boards import Board, Standing
from casebench.report.scorecards import Scorecard
from casebench.scoring.comparisons import group_comparable_results
from casebench.scoring.config import ScoringConfig
from casebench.scoring.evaluation import EvaluationJob, run_evaluation_jobs
from casebench.scoring.ground_truth import GroundTruth, build_ground_truth
from casebench.scoring.protocols import find_protocol
from casebench.scoring.results import Result

MAX_PARTICIPANTS = 200  # every pair of rows is tested
_OMISSIONS = dict.fromkeys(("cameras", "galleries", "sample"), "a challenge publishes only scores")


@dataclass(frozen=True)
class ChallengeSummary:
    boards: list[Board]  # one for each protocol
    failures: dict[str, str]  # why a file was not scored, by participant


def score_challenge(
    directory: StrPath,
    dataset: StrPath | Dataset,
    *,
    part: str | None = None,
    protocol: str | Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> ChallengeSummary:
    """Score each file of `directory` under its own name. An invalid file is listed in `failures`.

    `part` is "public", "private" or "all". It defaults to "public" for a blind test that has a private part.
    """
    paths_by_participant = _list_participants(Path(directory))
    dataset = load_dataset(dataset)
    part = _resolve_part(dataset, part)
    # The organizer's own errors must not be reported as those of every participant.
    ground_truth = build_ground_truth(dataset)
    for name in [protocol] if isinstance(protocol, str) else protocol:
        find_protocol(name, ground_truth).select_images(ground_truth)

    results = []
    failures = {}
    for completed_count, (participant, path) in enumerate(paths_by_participant.items(), 1):
        try:
            results += [
                replace(result, method=participant) for result in _score_file(path, dataset, protocol)
            ]
        except Exception as error:  # one participant's file must not stop the others
            reason = str(error) if isinstance(error, CasebenchError) else summarize_exception(error)
            failures[participant] = reason.replace(str(path), sanitize_filename(path.name))
        progress("Scoring", completed_count, len(paths_by_participant))
    if isinstance(dataset, BlindKey) and part != "all":
        results = [_select_part(result, dataset, part, ground_truth) for result in results]

    notes = [f"Not scored: {participant}. {reason}" for participant, reason in failures.items()]
    boards = []
    for group in group_comparable_results(results):
        title = f"{dataset.name}{'' if part == 'all' else f', {part} part'}: {group[0].describe_protocol()}"
        standings = [
            Standing(result.method, [Scorecard(result, None, [], None, _OMISSIONS)]) for result in group
        ]
        boards.append(Board(title, None, standings, notes=notes))
    return ChallengeSummary(boards, failures)


def _list_participants(directory: Path) -> dict[str, Path]:
    """Return each file by its stem, or by its whole name if another file has that stem or name."""
    if not directory.is_dir():
        raise CasebenchError(
            f"{directory} is not a directory. Pass one that has a file for each participant."
        )
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith(IGNORED_PREFIXES))
    if not 1 <= len(paths) <= MAX_PARTICIPANTS:
        raise CasebenchError(f"{directory} has {len(paths):,} files, but needs 1 to {MAX_PARTICIPANTS}.")
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    name_counts = Counter(name for path, stem in zip(paths, stems, strict=True) for name in {stem, path.name})
    return {
        # Undecodable bytes are escaped, not replaced, so that two names stay distinct.
        (stem if name_counts[stem] == 1 else path.name).encode(errors="backslashreplace").decode(): path
        for path, stem in zip(paths, stems, strict=True)
    }


def _resolve_part(dataset: Dataset, part: str | None) -> str:
    has_parts = isinstance(dataset, BlindKey) and bool(dataset.private_identities)
    if part is None:
        return "public" if has_parts else "all"
    check_choice("part", part, PARTS)
    if part != "all" and not has_parts:
        raise CasebenchError(
            f"part (--part) is {part!r}, but the dataset is not the key of a blind test that was exported "
            "with --private. Omit it."
        )
    return part


def _score_file(path: Path, dataset: Dataset, protocol: str | Sequence[str]) -> list[Result]:
    """Return the file's result for each protocol."""
    if path.is_symlink():
        raise CasebenchError(f"{path} is a link, which could name another participant's file. Submit a copy.")
    method_names = set()

    def score_job(job: EvaluationJob) -> Result:
        method_names.add(job.submission.method)
        if len(method_names) > 1:
            raise CasebenchError(f"{path} holds several methods. Submit one.")
        if job.dataset is None:
            raise CasebenchError(f"{path} has its own labels in place of image names. Submit the names.")
        return job.compute_result()

    return run_evaluation_jobs(score_job, path, dataset, protocol, None, ScoringConfig())


def _select_part(result: Result, key: BlindKey, part: str, ground_truth: GroundTruth) -> Result:
    """Return `result` for the queries of `part`. Both parts search the whole gallery."""

    def is_in_part(identities: np.ndarray) -> np.ndarray:
        return np.isin(identities, key.private_identities) == (part == "private")

    outcomes = result.outcomes
    is_selected = is_in_part(outcomes.identities)
    if not is_selected.any():
        raise CasebenchError(f"The {part} part has no query under the {result.protocol} protocol.")
    values = {field.name: getattr(outcomes, field.name) for field in fields(outcomes)}
    arrays = {
        name: value[..., is_selected] for name, value in values.items() if isinstance(value, np.ndarray)
    }
    outcomes = replace(outcomes, names=np.array(outcomes.names)[is_selected].tolist(), **arrays)
    scores = outcomes.compute_scores()
    queries, _ = find_protocol(result.protocol, ground_truth).select_images(ground_truth)
    query_count = int(is_in_part(ground_truth.query_identities[queries.rows]).sum())
    skipped_count = min(query_count - len(outcomes.names), result.skipped)  # a trial may sample the queries
    return replace(
        result,
        edition=f"{result.edition}, {part} part",
        fingerprint=hashlib.sha256(f"{result.fingerprint} {sorted(outcomes.names)}".encode()).hexdigest()[
            :16
        ],
        queries=len(outcomes.names),
        skipped=skipped_count,
        unmatched=skipped_count,
        lower_bound=scores["mINP"] is None,
        best_case=None,
        cosine=None,
        outcomes=outcomes,
        **scores,
    )
