"""Write submissions."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from casebench.core.arrays import Array, validate_embeddings
from casebench.core.csv_table import has_suffix
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.output_paths import check_output_paths
from casebench.core.table_writer import check_table_suffix, escape_formulas, write_table
from casebench.core.validation import check_choice
from casebench.datasets.blind.reader import BlindDirectory
from casebench.datasets.dataset import Dataset
from casebench.scoring.config import METRICS, TEMPLATE_FORMATS
from casebench.scoring.ground_truth import build_ground_truth
from casebench.scoring.retrieval.features import Features
from casebench.scoring.submissions.array_reader import FORMAT_VERSION

TEMPLATE_RANK_COUNT = 30
TEMPLATE_FEATURE_DIM = 8
MAX_TEMPLATE_CELLS = 100_000_000


def check_submission_suffix(path: StrPath) -> None:
    """Reject a `path` whose suffix names a format that `write_embeddings` does not write."""
    check_table_suffix(Path(path), other_suffixes=[".npz"])


def write_embeddings(
    path: StrPath,
    names: Iterable[StrPath],
    embeddings: Array,
    metric: str | None = None,
    method: str | None = None,
) -> None:
    """Write one row of `embeddings` for each of `names`, replacing any file at `path`.

    The suffix of `path` selects the format: .npz, .csv, .csv.gz, .tsv or .parquet. `metric` records the
    distance that the embeddings are meant for, and `method` their name in tables.
    """
    path = Path(path)
    image_names = [str(name) for name in names]
    check_submission_suffix(path)
    check_output_paths(files=[path], inputs=image_names, force=True)
    values = validate_embeddings(embeddings, "The embeddings", len(image_names))
    features = Features(values, lambda row: repr(image_names[row]))
    if metric is not None:
        check_choice("metric", metric, METRICS)
    metadata = {key: value for key, value in {"method": method, "metric": metric}.items() if value}
    if has_suffix(path, ".npz"):
        arrays = {"format_version": FORMAT_VERSION, "image": image_names, "embedding": values, **metadata}
        with atomic_write(path) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        return
    frame = pl.DataFrame({"image": image_names}).with_columns(
        **{key: pl.lit(value) for key, value in metadata.items()}
    )
    feature_names = [f"f{index}" for index in range(values.shape[1])]
    feature_frame = pl.DataFrame(values.astype(features.dtype, copy=False), feature_names, orient="row")
    write_table(path, frame.hstack(feature_frame))


def write_template(path: Path, dataset: Dataset, submission_format: str = "ranking") -> None:
    """Write a valid submission of random values for the images of `dataset`, replacing any file at `path`."""
    check_choice("submission_format", submission_format, TEMPLATE_FORMATS)
    check_output_paths(files=[path], inputs=dataset.list_input_files(), force=True)
    if not isinstance(dataset, BlindDirectory):
        build_ground_truth(dataset)  # rejects a dataset that cannot be scored
    rng = np.random.default_rng(0)
    queries = dataset.query_items["path"].alias("query")
    gallery = dataset.gallery_items["path"].alias("gallery")
    if submission_format == "embeddings":
        names = pl.concat([queries, gallery]).unique(maintain_order=True)
        write_embeddings(path, names, rng.standard_normal((len(names), TEMPLATE_FEATURE_DIM)).round(3))
    elif submission_format == "matrix":
        write_table(path, _build_matrix_template(queries, gallery, rng))
    elif submission_format == "pairs":
        write_table(path, _build_pairs_template(queries, gallery, rng))
    else:
        write_table(path, _build_ranking_template(queries, gallery, rng))


def _build_matrix_template(queries: pl.Series, gallery: pl.Series, rng: np.random.Generator) -> pl.DataFrame:
    if len(queries) * len(gallery) > MAX_TEMPLATE_CELLS:
        raise CasebenchError(
            f"A matrix of {len(queries):,} x {len(gallery):,} is too large for CSV. Use --form embeddings."
        )
    matrix = rng.random((len(queries), len(gallery)), np.float32).round(3)
    return pl.DataFrame(matrix, escape_formulas(gallery).to_list(), orient="row").insert_column(0, queries)


def _build_pairs_template(queries: pl.Series, gallery: pl.Series, rng: np.random.Generator) -> pl.DataFrame:
    gallery_indices = _sample_rankings(len(queries), len(gallery), rng)
    query_indices = np.arange(gallery_indices.size) // gallery_indices.shape[1]
    distances = np.sort(rng.random(gallery_indices.shape)).round(4).ravel()
    pairs = pl.DataFrame([queries[query_indices], gallery[gallery_indices.ravel()]])
    return pairs.with_columns(distance=distances)


def _build_ranking_template(queries: pl.Series, gallery: pl.Series, rng: np.random.Generator) -> pl.DataFrame:
    gallery_indices = _sample_rankings(len(queries), len(gallery), rng)
    rank_columns = {f"rank{rank}": gallery[indices] for rank, indices in enumerate(gallery_indices.T, 1)}
    frame = pl.DataFrame({"query": queries} | rank_columns)
    if gallery.str.contains(r"""[\s,;|]|^['\[(]""").any():  # such names cannot share a cell unambiguously
        return frame
    return frame.select("query", ranking=pl.concat_str(pl.exclude("query"), separator=" "))


def _sample_rankings(query_count: int, gallery_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (query_count, rank_count) gallery indices, distinct within each row."""
    rank_count = min(TEMPLATE_RANK_COUNT, gallery_count)
    return np.array([rng.choice(gallery_count, rank_count, replace=False) for _ in range(query_count)])
