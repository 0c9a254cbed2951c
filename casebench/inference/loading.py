"""Load any supported model as an `Embedder`, which embeds image files in batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from os import fspath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.progress import Progress
from casebench.core.thread_pool import parallel_map
from casebench.core.validation import require_extras
from casebench.datasets.images import read_model_input
from casebench.inference.base import InferenceConfig, LoadedModel
from casebench.inference.handcrafted_backend import extract_features
from casebench.inference.hub_ids import find_hub_source
from casebench.inference.onnx_backend import load_onnx_model
from casebench.methods.lineage import Lineage, find_weights_file
from casebench.methods.named_models import BACKBONE_FILE_VARIABLE, list_model_directories, resolve_model_path
from casebench.methods.registry import DESCRIPTORS, METHODS
from casebench.methods.run import RUN_METADATA_FILE, read_finished_run

ModelSource = StrPath | Callable[..., Any]
CALIBRATION_IMAGE_COUNT = 8
MIN_BATCH_SIZE = 2  # on a batch of one, a model that calls `squeeze()` loses its batch axis
CPU_PIXELS_PER_BATCH = 8 * 128 * 256  # a CPU is fastest when the activations fit in its cache
INT8_PIXELS_PER_BATCH = 2 * 128 * 256  # with faster products, memory traffic matters more
GPU_PIXELS_PER_BATCH = 128 * 128 * 256


class Embedder(NamedTuple):
    name: str
    metric: str | None
    embed: Callable[[Sequence[Path], Progress, bool], np.ndarray]  # the flag converts the images to grey
    lineage: Lineage | None = None  # what the model was trained on, if casebench trained it


def load_embedder(source: ModelSource, options: InferenceConfig, weights: StrPath | None = None) -> Embedder:
    """Load the model that `source` names. Raise if it would ignore `weights` or one of `options`."""
    source_type = classify_source(source)
    if weights is not None and source_type != "timm":
        is_named = str(source) in list_model_directories()
        raise CasebenchError(
            f"weights (--weights) is for a timm model's name, and {source} is not one. Omit it."
            + (f" For a local backbone, set the variable {BACKBONE_FILE_VARIABLE}." if is_named else "")
        )
    if source_type == "descriptor":
        name = str(source).lower()
        options.check_unused(name)
        return Embedder(DESCRIPTORS[name].title, DESCRIPTORS[name].metric, partial(extract_features, name))
    model = _load_network(source_type, source, options, weights)
    name = f"{model.name}, flip" if options.flip else model.name
    return Embedder(name, model.metric, partial(_embed_in_batches, model, options), model.lineage)


def is_descriptor(source: ModelSource) -> bool:
    """Return whether `source` names a handcrafted descriptor."""
    return isinstance(source, str) and source.lower() in DESCRIPTORS


def list_model_files(source: ModelSource, weights: StrPath | None = None) -> Iterator[StrPath | None]:
    """Yield the files that `source` and `weights` may name, and the plugins', for `check_output_paths`."""
    for location in (source, weights):
        if location is None or callable(location):
            continue
        path = resolve_model_path(location)
        if path.is_dir():
            yield from (path / RUN_METADATA_FILE, find_weights_file(path))
            if find_hub_source(path):
                yield from path.iterdir()
        else:
            module = fspath(location).rpartition(":")[0]
            yield from (path, f"{module.removesuffix('.py')}.py", f"{module.replace('.', '/')}.py")
    for method in METHODS.values():
        yield from method.source_files


def _load_network(
    source_type: str, source: ModelSource, options: InferenceConfig, weights: StrPath | None
) -> LoadedModel:
    if source_type == "onnx":
        assert not callable(source)
        require_extras("onnx")
        return load_onnx_model(Path(source), options)
    require_extras("torch")
    from casebench.inference import torch_backend

    if callable(source):
        return torch_backend.load_user_model(source, options)
    if source_type == "user":
        return torch_backend.load_user_model(fspath(source), options)
    if source_type == "hub":
        from casebench.inference.hub_backend import load_hub_model

        hub_source = find_hub_source(source)
        assert hub_source is not None
        return load_hub_model(hub_source, options)
    if source_type == "run":
        return torch_backend.load_run_model(read_finished_run(resolve_model_path(source)), options)
    return torch_backend.load_timm_model(
        fspath(source), None if weights is None else fspath(weights), options
    )


def classify_source(source: ModelSource) -> str:
    """Return "user", "descriptor", "onnx", "hub", "run" or "timm"."""
    if callable(source):
        return "user"
    if is_descriptor(source):
        return "descriptor"
    path = resolve_model_path(source)
    if path.suffix.lower() == ".onnx":
        return "onnx"
    if path.is_file():
        raise CasebenchError(
            f"{path} is a file, but not an ONNX model. Pass a run directory, a timm model's name with "
            "weights (--weights), or module:callable for code that builds your model."
        )
    if find_hub_source(source) is not None:
        return "hub"
    if path.is_dir():
        return "run"
    if ":" in path.name:
        return "user"
    return "timm" if len(path.parts) == 1 else "run"


def _embed_in_batches(
    model: LoadedModel, options: InferenceConfig, paths: Sequence[Path], progress: Progress, grey: bool
) -> np.ndarray:
    pixels_per_batch = CPU_PIXELS_PER_BATCH if model.is_on_cpu else GPU_PIXELS_PER_BATCH
    if options.precision == "int8":
        pixels_per_batch = INT8_PIXELS_PER_BATCH
    batch_size = max(options.batch_size or pixels_per_batch // math.prod(model.size), MIN_BATCH_SIZE)

    def read_batch(batch_paths: Sequence[Path]) -> np.ndarray:
        images = [read_model_input(path, model.size, options.resize, grey) for path in batch_paths]
        return np.stack(images if len(images) > 1 else images * MIN_BATCH_SIZE)

    model.calibrate(read_batch(paths[:: math.ceil(len(paths) / CALIBRATION_IMAGE_COUNT)]))
    starts = range(0, len(paths), batch_size)
    path_batches = (paths[start : start + batch_size] for start in starts)
    # On a CPU, prefetching would only take cores from the model.
    batches = map(read_batch, path_batches) if model.is_on_cpu else parallel_map(read_batch, path_batches)
    embeddings = np.empty((0, 0), np.float32)
    for start, images in zip(starts, batches, strict=True):
        rows = model.embed_batch(images)
        if options.flip:
            rows = (rows + model.embed_batch(np.ascontiguousarray(images[:, :, ::-1]))) / 2
        rows = rows[: len(paths) - start]
        is_finite = np.isfinite(rows).all(1)
        if not is_finite.all():
            raise CasebenchError(
                f"{model.name} returns NaN or infinity for {paths[start + int(is_finite.argmin())]}. Check "
                "its weights and its input range (--range)."
            )
        if start == 0:
            embeddings = np.empty((len(paths), rows.shape[1]), np.float32)
        if rows.shape[1] != embeddings.shape[1]:
            raise CasebenchError(
                f"{model.name} returns {embeddings.shape[1]} features for {paths[0]} but {rows.shape[1]} for "
                f"{paths[start]}. The feature dimension must not depend on the batch."
            )
        embeddings[start : start + len(rows)] = rows
        progress("Embedding", start + len(rows), len(paths))
    return embeddings
