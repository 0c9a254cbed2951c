"""`search`: rank a directory of unlabelled images by their distance to each query image."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import check_choice, check_int_range
from casebench.datasets.image_directory import ImageDirectory, scan_image_directory
from casebench.inference.base import InferenceConfig
from casebench.inference.loading import ModelSource, classify_source, list_model_files, load_embedder
from casebench.inference.model_digest import compute_model_digest
from casebench.scoring.config import METRICS
from casebench.scoring.retrieval.embedding_distances import EmbeddingDistances
from casebench.scoring.retrieval.features import Features
from casebench.studies.search.constants import DEFAULT_MODEL, DEFAULT_TOP_K
from casebench.studies.search.indexing import ImageIndex
from casebench.studies.search.results import Match, QueryResult, Search, SkippedFile
from casebench.studies.search.sheet import check_sheet_suffix, write_sheet
from casebench.studies.search.store import EmbeddingStore
from casebench.studies.search.threshold import choose_threshold

MAX_TOP_K = 10_000_000


def search(
    query: StrPath,
    gallery: StrPath,
    *,
    model: ModelSource = DEFAULT_MODEL,
    top_k: int = DEFAULT_TOP_K,
    threshold: float | None = None,
    false_accept_rate: float | None = None,
    report: StrPath | None = None,
    cache: bool = True,
    metric: str | None = None,
    weights: StrPath | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
    log: Callable[[str], None] = lambda message: None,
    **options: Any,
) -> Search:
    """Return the `top_k` images under `gallery` that are nearest to the image `query`, or to each under it.

    The parameters are the command's options. Unreadable files are listed in `skipped`.
    """
    top_k = check_int_range("top_k", top_k, 1, MAX_TOP_K)
    if metric is not None:
        check_choice("metric", metric, METRICS)
    if report is not None:
        check_sheet_suffix(Path(report))
    config = InferenceConfig(**options)
    # "auto" could put both bf16 and fp32 embeddings in one index. An ONNX file has its own precision.
    if config.precision == "auto" and classify_source(model) != "onnx":
        config = replace(config, precision="fp32")
    threshold, false_accept_rate = choose_threshold(model, config, metric, threshold, false_accept_rate)
    query_files = _list_queries(Path(query))
    gallery_files = _list_directory("gallery", Path(gallery))
    input_files = chain(
        list_model_files(model, weights), query_files.list_input_files(), gallery_files.list_input_files()
    )
    check_output_paths(files=[report], inputs=input_files, force=force)

    store = EmbeddingStore(compute_model_digest(model, config, weights) if cache else None, log)
    index = ImageIndex(store, partial(load_embedder, model, config, weights))
    query_paths = _add_readable_files(index, "query", query_files, progress)
    gallery_paths = _add_readable_files(index, "gallery", gallery_files, progress)
    index.embed_pending_files(progress)
    metric = metric or index.metric
    result = Search(
        model=getattr(model, "__name__", type(model).__name__) if callable(model) else str(model),
        metric=metric,
        threshold=threshold,
        false_accept_rate=false_accept_rate,
        gallery_count=len(gallery_paths),
        embedded_count=index.embedded_count,
        skipped=[SkippedFile(path, reason) for path, reason in sorted(index.errors.items())],
        results=list(_rank_gallery(index, query_paths, gallery_paths, metric, top_k, threshold)),
    )
    if report is not None:
        write_sheet(Path(report), result)
    return result


def _list_queries(path: Path) -> ImageDirectory:
    if path.is_file():
        return ImageDirectory(path.parent, [path.name], {})
    if not path.is_dir():
        raise CasebenchError(f"query is {path}, which is neither an image file nor a directory.")
    return _list_directory("query", path)


def _list_directory(parameter: str, path: Path) -> ImageDirectory:
    if not path.is_dir():
        raise CasebenchError(f"{parameter} is {path}, which is not a directory. Pass a directory of images.")
    directory = scan_image_directory(path)
    if not directory.names and not directory.errors:
        raise CasebenchError(f"{parameter} is {path}, which contains no JPEG, PNG, BMP, WebP or TIFF file.")
    return directory


def _add_readable_files(
    index: ImageIndex, parameter: str, directory: ImageDirectory, progress: Progress
) -> list[str]:
    """Add the files of `directory` to `index`, and return the readable ones. Raise if there is none."""
    paths = directory.list_input_files()
    index.errors |= directory.errors
    if readable_paths := index.add_files(paths, progress):
        return readable_paths
    first_error = index.errors[next(chain(paths, directory.errors))]
    raise CasebenchError(f"No {parameter} image is readable. {first_error}")


def _rank_gallery(
    index: ImageIndex,
    query_paths: list[str],
    gallery_paths: list[str],
    metric: str,
    top_k: int,
    threshold: float | None,
) -> Iterator[QueryResult]:
    """Yield each query's `top_k` nearest images. Ties are in the order of `gallery_paths`."""
    query_features = Features(index.get_embeddings(query_paths), query_paths.__getitem__)
    gallery_features = Features(index.get_embeddings(gallery_paths), gallery_paths.__getitem__)
    distances = EmbeddingDistances(query_features, gallery_features, metric, force_float64=True)
    # A matrix product may round equal columns differently, and copies of an image must tie.
    gallery_rows = np.arange(len(gallery_paths))
    duplicates, originals = gallery_features.find_duplicates(gallery_rows)
    last_rank = min(top_k, len(gallery_paths)) - 1
    remaining_queries = iter(query_paths)
    for block in distances.iter_blocks(np.arange(len(query_paths)), gallery_rows):
        assert block.offsets is not None
        for row, offset in zip(block.read_rows(slice(block.query_count)), block.offsets, strict=True):
            row[duplicates] = row[originals]
            candidates = np.flatnonzero(row <= np.partition(row, last_rank)[last_rank])
            columns = candidates[row[candidates].argsort(stable=True)[:top_k]]
            values = distances.convert_to_metric_units(np.maximum(row[columns] + offset, 0)).tolist()
            matches = [
                Match(gallery_paths[column], value, None if threshold is None else value < threshold)
                for column, value in zip(columns, values, strict=True)
            ]
            yield QueryResult(next(remaining_queries), matches)
