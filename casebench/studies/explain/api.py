"""`explain`: which pixels and regions of a query support its match."""

import math
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import MAX_SEED, check_choice, check_int_range
from casebench.datasets.dataset import Dataset
from casebench.datasets.images import read_image, resize_image
from casebench.datasets.loading import load_dataset
from casebench.inference.api import append_label_suffix
from casebench.inference.base import InferenceConfig
from casebench.inference.loading import ModelSource, list_model_files, load_embedder
from casebench.report.output_paths import PLOT_SUFFIXES, check_suffix
from casebench.scoring.config import METRICS
from casebench.studies.explain.constants import (
    DEFAULT_EXAMPLE_COUNT,
    DEFAULT_PAIR_COUNT,
    DEFAULT_SAMPLE_COUNT,
    MAX_EXAMPLE_COUNT,
    MAX_PAIR_COUNT,
    MAX_SAMPLE_COUNT,
)
from casebench.studies.explain.margin import MarginScorer
from casebench.studies.explain.pairs import PairSample, sample_pairs
from casebench.studies.explain.regions import REGIONS, has_region_maps, load_region_map
from casebench.studies.explain.results import (
    Example,
    Explanation,
    RegionSummary,
    estimate_means,
    summarize_regions,
)
from casebench.studies.explain.shapley import compute_region_values, sample_heat_map

MAX_QUERY_PIXELS = 512 * 1024  # a larger query is downscaled, because about 100 copies are made at once


def explain(
    model: ModelSource,
    dataset: StrPath | Dataset,
    out: StrPath | None = None,
    *,
    pairs: int = DEFAULT_PAIR_COUNT,
    examples: int = DEFAULT_EXAMPLE_COUNT,
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    name: str | None = None,
    metric: str | None = None,
    grey: bool = False,
    weights: StrPath | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Explanation:
    """Attribute matches of `model` in `dataset` to the queries' pixels. The parameters are the command's.

    The figure is written only if `out` is set. It replaces an existing file, unless that is an input.
    """
    pair_count = check_int_range("pairs", pairs, 2, MAX_PAIR_COUNT)
    example_count = check_int_range("examples", examples, 0, MAX_EXAMPLE_COUNT)
    sample_count = check_int_range("samples", samples, 1, MAX_SAMPLE_COUNT)
    rng = np.random.default_rng(check_int_range("seed", seed, 0, MAX_SEED))
    if metric is not None:
        check_choice("metric", metric, METRICS)
    if out is not None:
        check_suffix(Path(out), PLOT_SUFFIXES)
    dataset = load_dataset(dataset)
    input_files = chain(list_model_files(model, weights), dataset.list_input_files())
    check_output_paths(files=[out], inputs=input_files, force=True)
    if not example_count and not has_region_maps(dataset):
        raise CasebenchError(
            f"examples (--examples) is 0, and {dataset.location} has no part maps, so there is nothing to "
            "compute. Set examples to 1 or more."
        )
    sample = sample_pairs(dataset, pair_count, rng)
    embedder = load_embedder(model, InferenceConfig(**options), weights)
    metric = metric or embedder.metric or "euclidean"
    scorer = MarginScorer(embedder._replace(metric=metric), dataset.root, sample, grey, progress)
    margins = scorer.score_queries()
    regions = _attribute_regions(scorer, dataset, sample, progress) if has_region_maps(dataset) else {}
    example_rows = sample.queries.head(example_count)
    heat_maps = _estimate_heat_maps(scorer, dataset, example_rows, sample_count, seed, progress)
    explanation = Explanation(
        model=append_label_suffix(name or embedder.name, "grey" if grey else None),
        metric=metric,
        dataset=dataset.name,
        edition=dataset.edition,
        fingerprint=dataset.fingerprint,
        pair_count=len(sample.queries),
        identity_count=sample.queries["identity"].n_unique(),
        changed_labels=sample.changed_labels,
        margin=estimate_means(margins[:, None], sample.queries["identity"].to_numpy())[0],
        regions=regions,
        examples=[
            Example(example_rows["path"][index], sample.match_paths[index], float(margins[index]), heat_map)
            for index, heat_map in enumerate(heat_maps)
        ],
    )
    if out is not None:
        from casebench.studies.explain.figure import write_figure  # Matplotlib is slow to import

        write_figure(Path(out), explanation, dataset, grey)
    return explanation


def _attribute_regions(
    scorer: MarginScorer, dataset: Dataset, sample: PairSample, progress: Progress
) -> dict[str, RegionSummary]:
    values = []
    areas = []
    for index, row in enumerate(sample.queries.iter_slices(1)):
        image, region_map = _load_query(dataset, row)
        values.append(
            compute_region_values(partial(scorer.score_masks, index, image), region_map, len(REGIONS))
        )
        areas.append(np.bincount(region_map.ravel(), minlength=len(REGIONS)) / region_map.size)
        progress("Regions", index + 1, len(sample.queries))
    return summarize_regions(np.array(values), np.array(areas), sample.queries["identity"].to_numpy())


def _estimate_heat_maps(
    scorer: MarginScorer,
    dataset: Dataset,
    rows: pl.DataFrame,
    sample_count: int,
    seed: int,
    progress: Progress,
) -> list[np.ndarray]:
    """Return a heat map for each of `rows`, the first queries of `scorer`."""
    heat_maps = []
    for index, row in enumerate(rows.iter_slices(1)):
        image, region_map = _load_query(dataset, row)
        rng = np.random.default_rng([seed, 1, index])
        heat_map = np.zeros(region_map.shape)
        for sample_index in range(sample_count):
            heat_map += sample_heat_map(partial(scorer.score_masks, index, image), region_map, rng)
            progress("Heat maps", index * sample_count + sample_index + 1, len(rows) * sample_count)
        heat_maps.append(heat_map / sample_count)
    return heat_maps


def _load_query(dataset: Dataset, row: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the image of `row` and its region map. Without part maps, the image is one region."""
    image = read_image(dataset.root / row["path"].item())
    height, width = image.shape[:2]
    if has_region_maps(dataset):
        region_map = load_region_map(dataset, row, image)
    else:
        region_map = np.zeros((height, width), np.uint8)
    scale = min(math.sqrt(MAX_QUERY_PIXELS / region_map.size), 1)
    size = math.ceil(scale * width), math.ceil(scale * height)
    return resize_image(image, size), resize_image(region_map, size, "nearest")
