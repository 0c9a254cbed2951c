"""A digest of all that decides a model's embeddings, computed without loading the model."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib.metadata import distributions
from pathlib import Path

from casebench.core.files import StrPath
from casebench.core.validation import require_extras
from casebench.inference.base import InferenceConfig
from casebench.inference.hub_ids import find_hub_source
from casebench.inference.loading import ModelSource, classify_source
from casebench.inference.onnx_backend import list_onnx_files
from casebench.methods.lineage import compute_weights_digest
from casebench.methods.named_models import resolve_model_path
from casebench.methods.registry import METHODS
from casebench.methods.run import read_finished_run

# These decode and resize the images, or define the networks.
LIBRARIES = ("casebench", "pillow", "opencv-python-headless", "timm", "transformers")


def compute_model_digest(
    source: ModelSource, options: InferenceConfig, weights: StrPath | None
) -> str | None:
    """Return the digest, or None for a user's code, which may read any file."""
    source_type = classify_source(source)
    if callable(source) or source_type == "user":
        return None
    content: list[object]
    if source_type == "run":
        run = read_finished_run(resolve_model_path(source))
        plugin_digest = METHODS[run.settings.method].source_digest
        content = [run.settings.to_stored(), compute_weights_digest(run.folder), plugin_digest]
    elif source_type == "hub":
        content = _compute_file_digests(_find_hub_directory(source).iterdir())
    elif source_type == "onnx":
        content = _compute_file_digests(list_onnx_files(Path(source)))
    else:
        content = [str(source)]
    key = [
        content,
        None if weights is None else compute_weights_digest(weights) or str(weights),
        asdict(replace(options, batch_size=None)),
        [[distribution.version for distribution in distributions(name=name)] for name in LIBRARIES],
    ]
    return hashlib.sha256(json.dumps(key, default=lambda array: array.tolist()).encode()).hexdigest()[:32]


def _find_hub_directory(source: StrPath) -> Path:
    hub_source = find_hub_source(source)
    if isinstance(hub_source, Path):
        return hub_source
    require_extras("torch")
    from casebench.inference.hub_backend import download_model

    return download_model(str(hub_source))


def _compute_file_digests(paths: Iterable[Path]) -> list[object]:
    return [compute_weights_digest(path.absolute()) for path in sorted(paths) if path.is_file()]
