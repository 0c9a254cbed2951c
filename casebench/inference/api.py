"""`embed`: run any model over a dataset's test images or a directory of images, and write the embeddings."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, sanitize_filename
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import check_choice
from casebench.datasets.constants import GREY_SPLITS, format_grey_label
from casebench.datasets.dataset import Dataset, is_junk, select_first_frames
from casebench.datasets.image_directory import ImageDirectory, scan_image_directory
from casebench.datasets.loading import NoDatasetError, load_dataset
from casebench.datasets.tracklets import Tracklets, check_tracklets
from casebench.inference.base import InferenceConfig
from casebench.inference.loading import (
    Embedder,
    ModelSource,
    list_model_files,
    load_embedder,
)
from casebench.methods.lineage import check_lineage
from casebench.scoring.config import METRICS
from casebench.scoring.submissions.writer import check_submission_suffix, write_embeddings

FRAMES_PER_CHUNK = 1 << 15  # only this many frames' embeddings are in memory before pooling


def embed(
    model: ModelSource,
    dataset: StrPath | Dataset | ImageDirectory,
    out: StrPath = "submissions.csv",
    *,
    grey: str | None = None,
    name: str | None = None,
    metric: str | None = None,
    weights: StrPath | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Path:
    """Write the submission `out` and return its path. The parameters are the command's options.

    An existing `out` is replaced, unless it is one of the inputs.
    """
    if grey is not None:
        check_choice("grey setting", grey, GREY_SPLITS)
    if metric is not None:
        check_choice("metric", metric, METRICS)
    check_submission_suffix(out)
    dataset = load_dataset_or_images(dataset)
    input_files = chain(list_model_files(model, weights), dataset.list_input_files())
    check_output_paths(files=[out], inputs=input_files, force=True)
    # Unsuitable input is rejected before the model is loaded.
    if isinstance(dataset, Dataset):
        _list_test_images(dataset, grey)
    elif grey not in (None, "both"):
        raise CasebenchError(f"{dataset.root} has no {grey} split. Set grey (--grey) to both, or omit it.")
    embedder = load_embedder(model, InferenceConfig(**options), weights)
    label = append_label_suffix(name or embedder.name, format_grey_label(grey) if grey else None)
    embedder = embedder._replace(name=label, metric=metric or embedder.metric)
    if isinstance(dataset, Dataset):
        if embedder.lineage:
            check_lineage(str(weights or model), embedder.lineage, dataset)
        write_submission(embedder, dataset, out, grey, progress)
    else:
        embeddings = embedder.embed(list(map(Path, dataset.list_input_files())), progress, grey is not None)
        write_embeddings(out, map(sanitize_filename, dataset.names), embeddings, embedder.metric, label)
    return Path(out)


def load_dataset_or_images(source: StrPath | Dataset | ImageDirectory) -> Dataset | ImageDirectory:
    """Return the dataset at `source`, or the images under it if it is a directory without a dataset."""
    if isinstance(source, Dataset | ImageDirectory):
        return source
    try:
        return load_dataset(source, require_camera_column=False)  # only scoring uses cameras
    except NoDatasetError:
        directory = scan_image_directory(Path(source))
        if directory.errors:
            raise CasebenchError(next(iter(directory.errors.values()))) from None
        if not directory.names:
            raise
        return directory


def write_submission(
    embedder: Embedder, dataset: Dataset, out: StrPath, grey: str | None, progress: Progress
) -> None:
    """Embed the test items of `dataset` in the grey setting `grey`, and write them to `out`."""

    def report_grey_progress(_description: str, completed: int, total: int) -> None:
        progress("Embedding in grey", completed, total)

    names: list[str] = []
    parts = []
    for is_grey, images in zip((False, True), _list_test_images(dataset, grey), strict=True):
        if images.is_empty():
            continue
        image_progress = report_grey_progress if is_grey else progress
        if dataset.ranks_tracklets:
            names.extend(select_first_frames(images)["path"])
            parts.append(_embed_tracklets(embedder, dataset.root, images, image_progress, is_grey))
        else:
            names.extend(images["path"])
            parts.append(
                embedder.embed([dataset.root / name for name in images["path"]], image_progress, is_grey)
            )
    embeddings = np.concatenate(parts) if len(parts) > 1 else parts[0]
    write_embeddings(out, names, embeddings, embedder.metric, embedder.name)


def embed_images(
    model: ModelSource,
    paths: Iterable[StrPath],
    *,
    grey: bool = False,
    weights: StrPath | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> np.ndarray:
    """Return one embedding for each image in `paths`. `model` and the options are as for `embed`."""
    image_paths = list(map(Path, paths))
    if not image_paths:
        raise CasebenchError("paths is empty. Pass one image path or more.")
    return load_embedder(model, InferenceConfig(**options), weights).embed(image_paths, progress, grey)


def append_label_suffix(label: str, suffix: str | None) -> str:
    """Return `label` followed by `suffix`, unless that is None or `label` already ends with it."""
    return label if suffix is None or label.endswith(f", {suffix}") else f"{label}, {suffix}"


def _embed_tracklets(
    embedder: Embedder, root: Path, frames: pl.DataFrame, progress: Progress, is_grey: bool
) -> np.ndarray:
    """Return the mean embedding of each tracklet of `frames`, in ascending order of tracklets."""
    tracklets = Tracklets(frames)

    def embed_chunk(chunk: slice) -> np.ndarray:
        def report_progress(description: str, completed: int, _total: int) -> None:
            progress(description, int(tracklets.offsets[chunk.start]) + completed, len(frames))

        paths = [root / name for name in frames["path"].gather(tracklets.get_frame_indices(chunk))]
        return tracklets.average_chunk(chunk, embedder.embed(paths, report_progress, is_grey))

    return np.concatenate(list(map(embed_chunk, tracklets.split_into_chunks(FRAMES_PER_CHUNK))))


def _list_test_images(dataset: Dataset, grey: str | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of the non-junk test images to embed in colour, and of those to embed in grey."""
    for split, images in (("query", dataset.queries), ("gallery", dataset.gallery)):
        if images.is_empty():
            raise CasebenchError(
                f"{dataset.root} has no {split} images. Set dataset (--dataset) to one that has query and "
                "gallery splits."
            )
    if dataset.ranks_tracklets:
        check_tracklets(dataset)
    images = pl.concat([dataset.queries, dataset.gallery]).remove(is_junk())
    is_grey = pl.col("split").is_in(GREY_SPLITS[grey] if grey else ())
    colour_images, grey_images = (
        images.filter(condition).unique("path", keep="first", maintain_order=True)
        for condition in (~is_grey, is_grey)
    )
    if shared_names := colour_images.join(grey_images, on="path", how="semi")["path"].to_list():
        raise CasebenchError(
            f"{dataset.root}: {min(shared_names)!r} is both a query and a gallery image, so it cannot be "
            "grey in one split only. Copy it under a second name, or set grey (--grey) to both."
        )
    return colour_images, grey_images
