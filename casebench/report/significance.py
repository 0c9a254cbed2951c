"""Pairwise significance tests between the rows of a leaderboard."""

from collections.abc import Sequence
from string import ascii_letters

import numpy as np
from scipy import stats

from casebench.core.arrays import split_into_slices
from casebench.scoring.statistics import compute_sign_flip_p_values

SIGNIFICANCE_LEVEL = 0.05
PAIR_CHUNK_SIZE = 500
METHODOLOGY = (
    "Scores are percentages, averaged over training seeds; ± is the standard deviation over seeds. Intervals "
    "(95%) come from resampling test identities. Every pair of rows is tested on mAP, by a paired sign-flip "
    "test over identities and, where both rows have two or more seeds, by Welch's t-test over seeds. The "
    "larger p-value counts, and is then corrected for the number of pairs (Benjamini-Hochberg). Rows that "
    f"share a group letter do not differ significantly (p ≥ {SIGNIFICANCE_LEVEL}). With one seed, the test "
    "does not account for variance between training runs."
)


def compute_pairwise_p_values(
    query_aps: np.ndarray,
    identities: np.ndarray,
    seed_maps: Sequence[Sequence[float]],
    seed: int,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return a corrected p-value matrix from `query_aps` (queries, rows) and `seed_maps` (rows, seeds)."""
    row_count = len(seed_maps)
    p_values = np.ones((row_count, row_count))
    left, right = np.triu_indices(row_count, 1)
    if len(left):
        # Every chunk uses the same sign flips, so the p-values do not depend on the chunk size.
        chunks = split_into_slices(len(left), PAIR_CHUNK_SIZE)
        differences = (query_aps[:, left[chunk]] - query_aps[:, right[chunk]] for chunk in chunks)
        identity_p_values = np.concatenate(
            [compute_sign_flip_p_values(values, identities, seed, weights) for values in differences]
        )
        seed_p_values = _compute_welch_p_values(seed_maps, left, right)
        corrected = stats.false_discovery_control(np.maximum(identity_p_values, seed_p_values))
        p_values[left, right] = corrected
        p_values[right, left] = corrected
    return p_values


def assign_group_letters(is_different: np.ndarray) -> list[str]:
    """Return the compact letter display (Piepho, 2004): rows share a letter unless `is_different`."""
    row_indices = range(len(is_different))
    groups = {frozenset(row_indices)}
    for left, right in np.argwhere(np.triu(is_different)).tolist():
        conflicting_groups = {group for group in groups if {left, right} <= group}
        groups -= conflicting_groups
        subgroups = {group - {row} for group in conflicting_groups for row in (left, right)}
        groups |= {group for group in subgroups if not any(group < other for other in groups | subgroups)}
    letters = {}
    for index, group in enumerate(sorted(groups, key=sorted)):
        prime_count, letter_index = divmod(index, len(ascii_letters))
        letters[group] = ascii_letters[letter_index] + "'" * prime_count
    return ["".join(letter for group, letter in letters.items() if row in group) for row in row_indices]


def _compute_welch_p_values(
    seed_maps: Sequence[Sequence[float]], left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return Welch's p-value for each pair of rows, or 0 (so that the other test decides) for one seed."""
    statistics = np.array(
        [(np.mean(maps), np.std(maps, ddof=1) if len(maps) > 1 else np.nan, len(maps)) for maps in seed_maps]
    )
    with np.errstate(all="ignore"):
        result = stats.ttest_ind_from_stats(*statistics[left].T, *statistics[right].T, equal_var=False)
    return np.nan_to_num(result.pvalue, nan=0)
