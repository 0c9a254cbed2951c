"""Leaderboards. A `Board` ranks methods on one dataset under one protocol, and a `Standing` is one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import Dataset
from casebench.report.scorecards import Scorecard
from casebench.report.significance import (
    SIGNIFICANCE_LEVEL,
    assign_group_letters,
    compute_pairwise_p_values,
)
from casebench.scoring.comparisons import group_comparable_results
from casebench.scoring.results import SCORE_NAMES, Result
from casebench.scoring.statistics import compute_bootstrap_intervals

PRIMARY_SCORES = ("rank1", "mAP")  # reported with a standard deviation and a confidence interval
MAX_DETAILED_STANDINGS = 16  # over all boards, but at least one for each board
MAX_GROUPED_STANDINGS = 50  # with more, a row has dozens of group letters
_STD_COLUMNS = [f"{score}_sd" for score in PRIMARY_SCORES]
_INTERVAL_COLUMNS = [f"{score}_{bound}" for score in PRIMARY_SCORES for bound in ("low", "high")]
_SCHEMA = pl.Schema(
    {"seeds": pl.Int64}
    | dict.fromkeys([*SCORE_NAMES, *_STD_COLUMNS, *_INTERVAL_COLUMNS, "p_leader", "p_next"], pl.Float64)
    | {"group": pl.String}
)


@dataclass(frozen=True, eq=False)
class Standing:
    """One row of a leaderboard."""

    label: str
    cards: Sequence[Scorecard]  # one for each training seed
    details: Mapping[str, str | None] = field(default_factory=dict)  # extra columns, such as the backbone

    def __post_init__(self) -> None:
        if not self.cards:
            raise CasebenchError(f"Standing {self.label!r} has no scorecard. Pass at least one in `cards`.")
        if reserved_names := self.details.keys() & {"method", *_SCHEMA}:
            raise CasebenchError(
                f"{min(reserved_names)!r} is a reserved leaderboard column. Rename that key of `details`."
            )

    @property
    def is_lower_bound(self) -> bool:
        return any(scorecard.result.lower_bound for scorecard in self.cards)

    def get_seed_scores(self, score_name: str) -> np.ndarray:
        """Return each seed's value of `score_name`, with NaN where it is unknown."""
        return np.array([scorecard.result.scores[score_name] for scorecard in self.cards], float)

    def compute_query_scores(self, score_name: str) -> np.ndarray:
        """Return each query's value of `score_name`, averaged over seeds."""
        column_index = SCORE_NAMES.index(score_name)
        return np.mean(
            [scorecard.result.outcomes.values[:, column_index] for scorecard in self.cards], axis=0
        )


@dataclass(frozen=True, eq=False)
class Board:
    title: str
    dataset: Dataset | None  # needed for thumbnails and factor breakdowns, not for scores
    standings: Sequence[Standing]
    paper: tuple[int, str, str] | None = None  # table number, dataset and setting in the paper's results
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        groups = group_comparable_results(
            scorecard.result for standing in self.standings for scorecard in standing.cards
        )
        if len(groups) > 1:
            examples = " and ".join(
                f"{result.method!r} ({result.fingerprint}, {result.protocol})" for result, *_ in groups[:2]
            )
            raise CasebenchError(
                f"Board {self.title!r} mixes tests: {examples}. Score all of `standings` with the same "
                "queries, protocol and AP form."
            )

    @cached_property
    def ranked_standings(self) -> list[Standing]:
        """The standings in descending order of mAP."""
        return sorted(self.standings, key=lambda standing: -standing.get_seed_scores("mAP").mean())

    @property
    def reference_result(self) -> Result:
        """The first result, for the fields that all results share: dataset, protocol and queries."""
        return self.standings[0].cards[0].result

    @property
    def detail_names(self) -> list[str]:
        return list(dict.fromkeys(name for standing in self.standings for name in standing.details))

    @cached_property
    def _frame(self) -> pl.DataFrame:
        standings = self.ranked_standings
        text_frame = pl.DataFrame(
            [{"method": standing.label, **standing.details} for standing in standings],
            dict.fromkeys(["method", *self.detail_names], pl.String),
        )
        if not standings:
            return text_frame.hstack(_SCHEMA.to_frame())
        columns = (
            _compute_seed_statistics(standings)
            | _compute_intervals(standings, self.reference_result)
            | _compute_significance(standings, self.reference_result)
        )
        score_frame = pl.DataFrame({name: columns[name] for name in _SCHEMA}, _SCHEMA)
        return text_frame.hstack(score_frame.fill_nan(None))


def leaderboard(board: Board) -> pl.DataFrame:
    """Return one row for each standing of `board`, best mAP first. Scores are fractions, or null if unknown.

    The p-values are corrected for multiple comparisons, as `significance.METHODOLOGY` describes. A row whose
    mAP is a lower bound is not tested.
    """
    return board._frame.clone()


def select_detailed_standings(board: Board, all_boards: Sequence[Board]) -> list[Standing]:
    """Return the standings that get ranked galleries and t-SNE, which dominate a report's size and time."""
    return board.ranked_standings[: max(MAX_DETAILED_STANDINGS // len(all_boards), 1)]


def _compute_seed_statistics(standings: Sequence[Standing]) -> dict[str, Sequence]:
    columns: dict[str, Sequence] = {"seeds": [len(standing.cards) for standing in standings]}
    for score_name in SCORE_NAMES:
        seed_scores = [standing.get_seed_scores(score_name) for standing in standings]
        columns[score_name] = [values.mean() for values in seed_scores]
        columns[f"{score_name}_sd"] = [
            values.std(ddof=1) if len(values) > 1 else None for values in seed_scores
        ]
    return columns


def _compute_intervals(standings: Sequence[Standing], reference_result: Result) -> dict[str, Sequence]:
    query_scores = np.column_stack(
        [standing.compute_query_scores(name) for standing in standings for name in PRIMARY_SCORES]
    )
    outcomes = reference_result.outcomes
    bounds = compute_bootstrap_intervals(
        query_scores, outcomes.identities, reference_result.seed, outcomes.weights
    )
    return dict(zip(_INTERVAL_COLUMNS, bounds.reshape(len(standings), -1).T.tolist(), strict=True))


def _compute_significance(standings: Sequence[Standing], reference_result: Result) -> dict[str, Sequence]:
    tested_indices = [index for index, standing in enumerate(standings) if not standing.is_lower_bound]
    query_aps = np.column_stack([standing.compute_query_scores("mAP") for standing in standings])
    seed_maps = [standings[index].get_seed_scores("mAP").tolist() for index in tested_indices]
    tested_p_values = compute_pairwise_p_values(
        query_aps[:, tested_indices],
        reference_result.outcomes.identities,
        seed_maps,
        reference_result.seed,
        reference_result.outcomes.weights,
    )
    letters_by_index = {}
    if len(standings) <= MAX_GROUPED_STANDINGS:
        letters = assign_group_letters(tested_p_values < SIGNIFICANCE_LEVEL)
        letters_by_index = dict(zip(tested_indices, letters, strict=True))
    p_values = np.full((len(standings), len(standings)), np.nan)
    p_values[np.ix_(tested_indices, tested_indices)] = tested_p_values
    return {
        "p_leader": [None, *p_values[0, 1:].tolist()],
        "p_next": [*p_values.diagonal(1).tolist(), None],
        "group": [letters_by_index.get(index) for index in range(len(standings))],
    }
