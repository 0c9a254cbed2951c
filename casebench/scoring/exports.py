"""Convert results to JSON documents and tables."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import polars as pl

from casebench.scoring.comparisons import compare_with_first
from casebench.scoring.results import Result

FORMAT_VERSION = 1


def build_results_document(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "results": [result.to_dict() for result in results],
        "comparisons": [asdict(comparison) for comparison in compare_with_first(results)],
    }


def build_per_query_table(results: Sequence[Result]) -> pl.DataFrame:
    return _concatenate_tables(results, Result.per_query)


def build_cmc_table(results: Sequence[Result]) -> pl.DataFrame:
    def build_curve(result: Result) -> pl.DataFrame:
        return pl.DataFrame({"cmc": result.cmc}, nan_to_null=True).with_row_index("rank", 1).drop_nulls()

    return _concatenate_tables(results, build_curve)


def build_roc_table(results: Sequence[Result]) -> pl.DataFrame:
    def build_curve(result: Result) -> pl.DataFrame:
        assert result.verification is not None
        return pl.DataFrame(result.verification.roc, ["threshold", "FAR", "TAR"], orient="row")

    return _concatenate_tables(results, build_curve)


def _concatenate_tables(
    results: Sequence[Result], build_table: Callable[[Result], pl.DataFrame]
) -> pl.DataFrame:
    """Concatenate `build_table(result)` for all `results`, with leading columns that identify each."""
    tables = []
    for result in results:
        identifiers = (
            pl.lit(getattr(result, name)).alias(name) for name in ("method", "dataset", "protocol")
        )
        tables.append(build_table(result).select(*identifiers, pl.all()))
    return pl.concat(tables, how="vertical_relaxed")
