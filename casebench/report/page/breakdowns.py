"""mAP by camera pair and by manifest column, as heat-map tables."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from casebench.report.boards import Board
from casebench.report.text_table import format_percent, split_label_suffix

MAX_LEVELS = 12
MAX_FLOAT_LEVELS = 8  # a float column with more distinct values is binned into quartiles
SHADE_COUNT = 10
_NON_FACTOR_PATTERN = r"(.*_)?(path|seed|checksum)|split|identity|source"


@dataclass(frozen=True, eq=False)
class Breakdown:
    title: str
    row_labels: list[str]
    column_labels: list[str]
    mAP: np.ndarray  # NaN where there is no query
    query_counts: np.ndarray  # for each column, or for each cell

    def format_rows(self, max_map: float) -> Iterator[tuple[str, list[tuple[str, int]]]]:
        """Yield each row's label and its cells as (text, shade index). `max_map` gets the darkest shade."""
        shades = (np.nan_to_num(self.mAP) / (max_map or 1) * SHADE_COUNT).clip(0, SHADE_COUNT - 1).astype(int)
        for label, values, row_shades in zip(
            self.row_labels, self.mAP.tolist(), shades.tolist(), strict=True
        ):
            texts = [format_percent(None if math.isnan(value) else value) for value in values]
            yield label, list(zip(texts, row_shades, strict=True))


def compute_max_map(breakdowns: list[Breakdown]) -> float:
    return max((float(np.nan_to_num(breakdown.mAP).max()) for breakdown in breakdowns), default=1)


def break_down_by_camera_pair(board: Board) -> list[Breakdown]:
    """Return one table for each standing of `board` that has camera-pair scores."""
    breakdowns = []
    for standing, label in zip(board.ranked_standings, _format_row_labels(board), strict=True):
        if seed_pairs := [scorecard.cameras for scorecard in standing.cards if scorecard.cameras]:
            breakdown = Breakdown(
                title=label,
                row_labels=seed_pairs[0].query_cameras,
                column_labels=seed_pairs[0].gallery_cameras,
                mAP=np.mean([pairs.mAP for pairs in seed_pairs], axis=0),
                query_counts=seed_pairs[0].queries,
            )
            breakdowns.append(breakdown)
    return breakdowns


def break_down_by_factor(board: Board, test_images: pl.DataFrame) -> list[Breakdown]:
    """Return one table for each column of `test_images` that groups the queries, strongest effect first."""
    outcomes = board.reference_result.outcomes
    query_names = pl.DataFrame({"path": outcomes.names})
    queries = query_names.join(test_images.filter(split="query"), "path", "left", maintain_order="left")
    query_aps = np.array([standing.compute_query_scores("mAP") for standing in board.ranked_standings])
    row_labels = _format_row_labels(board)
    identity_indices = np.unique_inverse(outcomes.identities)[1]
    effect_sizes = {}
    for factor in queries.select(pl.exclude(f"^({_NON_FACTOR_PATTERN})$")):
        level_labels, level_indices = _bin_factor(factor)
        if len(level_labels) < 2 or level_labels[0].startswith("#"):  # hex colours are unreadable as labels
            continue
        level_mask = level_indices[:, None] == np.arange(len(level_labels))
        query_counts = level_mask.sum(axis=0)
        level_weights = level_mask if outcomes.weights is None else level_mask * outcomes.weights[:, None]
        breakdown = Breakdown(
            title=factor.name,
            row_labels=row_labels,
            column_labels=level_labels,
            mAP=query_aps @ level_weights / level_weights.sum(axis=0),
            query_counts=query_counts,
        )
        effect_sizes[breakdown] = _compute_mean_squared_z_score(
            query_aps.mean(axis=0), level_mask, identity_indices
        )
    return sorted(effect_sizes, key=effect_sizes.__getitem__, reverse=True)


def _format_row_labels(board: Board) -> list[str]:
    """Return each standing's label, without its parenthesized suffix unless that disambiguates it."""
    names = [split_label_suffix(standing.label)[0] for standing in board.ranked_standings]
    labels = []
    for name, standing in zip(names, board.ranked_standings, strict=True):
        label = name if names.count(name) == 1 else standing.label
        labels.append(f"{label} (lower bounds)" if standing.is_lower_bound else label)
    return labels


def _bin_factor(factor: pl.Series) -> tuple[list[str], np.ndarray]:
    """Return the level labels of `factor` (none if it has too many), and each query's level index or -1."""
    if factor.dtype.is_float():
        factor = factor.fill_nan(None)
    known_values = factor.drop_nulls()
    max_levels = MAX_FLOAT_LEVELS if factor.dtype.is_float() else MAX_LEVELS
    use_quartiles = factor.dtype.is_numeric() and known_values.n_unique() > max_levels
    if use_quartiles and factor.name in ("camera", "outfit"):  # numeric, but not ordinal
        return [], np.empty(0)
    bins = (factor.rank("min") - 1) * 4 // len(known_values) if use_quartiles else factor
    level_indices = bins.rank("dense").cast(pl.Int64).fill_null(0).to_numpy() - 1
    if level_indices.max() >= MAX_LEVELS:
        return [], level_indices
    level_labels = []
    for index in range(level_indices.max() + 1):
        values = factor.filter(level_indices == index).to_list()
        level_labels.append(f"{min(values):.3g} to {max(values):.3g}" if use_quartiles else str(values[0]))
    return level_labels, level_indices


def _compute_mean_squared_z_score(
    query_aps: np.ndarray, level_mask: np.ndarray, identity_indices: np.ndarray
) -> float:
    """Return the mean squared z-score of the levels' mAP, with standard errors clustered by identity."""
    residuals = np.zeros((identity_indices.max() + 1, level_mask.shape[1]))
    np.add.at(residuals, identity_indices, (query_aps - query_aps.mean())[:, None] * level_mask)
    return float(np.mean(residuals.sum(axis=0) ** 2 / ((residuals**2).sum(axis=0) + 1e-12)))
