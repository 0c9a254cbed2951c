"""Per-query retrieval metrics, from the number of negatives ranked before each match."""

import numpy as np

METRICS_DTYPE = np.dtype([("first_match_rank", float), ("step", float), ("trapezoid", float), ("inp", float)])
"""The rank of the first match, step AP, trapezoid AP and INP. NaN where a partial ranking is insufficient."""


def compute_query_metrics(
    preceding_negative_counts: np.ndarray, retrieved_counts: np.ndarray, match_counts: np.ndarray
) -> np.ndarray:
    """Return one METRICS_DTYPE record per query.

    `preceding_negative_counts[query, i - 1]` is the number of negatives ranked before the i-th match. Of a
    query's `match_counts` matches, only the first `retrieved_counts` are ranked; the others add 0 to its AP.

    With matches at ranks r_1 < ... < r_P, step AP is the mean of i / r_i, trapezoid AP averages each of these
    precisions with the precision at rank r_i - 1, and INP is P / r_P.
    """
    query_count, column_count = preceding_negative_counts.shape
    hit_counts = np.arange(1, column_count + 1)
    is_retrieved = hit_counts <= retrieved_counts[:, None]
    ranks = (preceding_negative_counts + hit_counts).astype(float)
    # Unlike NumPy's pairwise sum, cumsum rounds identically for any amount of row padding.
    precision_sums = (hit_counts / ranks * is_retrieved).cumsum(axis=1)[:, -1]
    previous_precisions = np.where(ranks > 1, (hit_counts - 1) / np.maximum(ranks - 1, 1), 1)
    previous_precision_sums = (previous_precisions * is_retrieved).cumsum(axis=1)[:, -1]
    last_match_ranks = ranks[np.arange(query_count), match_counts - 1]

    metrics = np.empty(query_count, METRICS_DTYPE)
    metrics["first_match_rank"] = np.where(retrieved_counts > 0, ranks[:, 0], np.nan)
    metrics["step"] = precision_sums / np.maximum(match_counts, 1)
    metrics["trapezoid"] = (precision_sums + previous_precision_sums) / 2 / np.maximum(match_counts, 1)
    metrics["inp"] = np.where(retrieved_counts == match_counts, match_counts / last_match_ranks, np.nan)
    return metrics
