"""ONNX files, run by onnxruntime on the CPU."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from casebench.acceleration.onnx_session import open_session
from casebench.core.arrays import validate_embeddings
from casebench.core.errors import CasebenchError
from casebench.core.serialization import check_format_version
from casebench.core.validation import require_extras
from casebench.inference.base import (
    InferenceConfig,
    LoadedModel,
    check_batch_independence,
    make_forward_error,
    make_load_error,
)
from casebench.methods.config import INPUT_RANGES
from casebench.methods.lineage import Lineage
from casebench.scoring.config import METRICS

FORMAT_VERSION = 1
# Metadata keys of an exported encoder.
VERSION_KEY = "casebench.format_version"
NAME_KEY = "casebench.name"
RANGE_KEY = "casebench.range"
METRIC_KEY = "casebench.metric"
CHECKSUMS_KEY = "casebench.image_checksums"  # of the training images: little-endian int64, in base64
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


def load_onnx_model(path: Path, options: InferenceConfig) -> LoadedModel:
    if not path.is_file():
        raise CasebenchError(f"{path}: no such file. Check the name.")
    if options.device not in ("auto", "cpu"):
        raise CasebenchError(f"{path} runs on the CPU. Omit device (--device).")
    try:
        session = open_session(path)
    except Exception as error:  # onnxruntime's errors share no narrower type
        raise make_load_error(str(path), error) from error
    metadata = session.get_modelmeta().custom_metadata_map
    check_format_version(path, metadata.get(VERSION_KEY, 1), FORMAT_VERSION)
    fixed_batch_size, _, height, width = _get_input_shape(session, path)
    [model_input] = session.get_inputs()
    input_dtype = INPUT_DTYPES[model_input.type]
    if options.precision in ("bf16", "int8") or (
        options.precision == "fp32" and input_dtype is not np.float32
    ):
        raise CasebenchError(f"{path} runs in the precision of its export. Omit precision (--precision).")
    size, normalization = options.resolve_input(
        str(path),
        model_size=(width, height) if width and height else None,
        model_range=metadata[RANGE_KEY] if metadata.get(RANGE_KEY) in INPUT_RANGES else None,
    )
    mean, std = np.array(normalization, np.float32)[..., None, None]
    name = metadata.get(NAME_KEY, path.stem)

    def run_session(pixels: np.ndarray) -> np.ndarray:
        # A fixed batch size is reached by repeating images.
        padded = np.resize(pixels, (fixed_batch_size or len(pixels), *pixels.shape[1:]))
        try:
            [output] = session.run(None, {model_input.name: padded})
        except Exception as error:
            raise make_forward_error(str(path), padded.shape, error) from error
        if fixed_batch_size == 1 and np.ndim(output) == 1:  # `squeeze()` has removed the batch axis
            output = np.asarray(output)[None]
        return validate_embeddings(output, f"The embeddings of {name}", len(padded))[: len(pixels)]

    def embed_batch(images: np.ndarray) -> np.ndarray:
        pixels = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)
        pixels = ((pixels - mean) / std).astype(input_dtype, copy=False)
        step = fixed_batch_size or len(pixels)
        return np.concatenate(
            [run_session(pixels[start : start + step]) for start in range(0, len(pixels), step)]
        )

    is_calibrated = False

    def calibrate(images: np.ndarray) -> None:
        nonlocal is_calibrated
        if not is_calibrated:
            check_batch_independence(str(path), embed_batch, images)
            is_calibrated = True

    metric = metadata[METRIC_KEY] if metadata.get(METRIC_KEY) in METRICS else None
    lineage = _decode_lineage(metadata.get(CHECKSUMS_KEY, ""), path)
    return LoadedModel(name, embed_batch, calibrate, size, metric=metric, lineage=lineage)


def list_onnx_files(path: Path) -> set[Path]:
    """Return `path`, and the external data files that hold its weights."""
    require_extras("onnx")
    import onnx

    try:
        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except Exception as error:  # protobuf's errors and OSError
        raise make_load_error(str(path), error) from error
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {path, *(path.parent / entry.value for entry in entries if entry.key == "location")}


def encode_lineage(lineage: Lineage | None) -> str:
    """Return the metadata value for CHECKSUMS_KEY."""
    return base64.b64encode(lineage.image_checksums.astype("<i8").tobytes()).decode() if lineage else ""


def _decode_lineage(text: str, path: Path) -> Lineage | None:
    try:
        return Lineage([], np.frombuffer(base64.b64decode(text, validate=True), "<i8")) if text else None
    except ValueError as error:
        raise CasebenchError(f"{path} has an invalid {CHECKSUMS_KEY} ({error}). Export it again.") from error


def _get_input_shape(session: Any, path: Path) -> list[int | None]:
    """Return the model's NCHW input shape, with None for dynamic axes. Raise if the signature is another."""
    inputs = session.get_inputs()
    output_count = len(session.get_outputs())
    if len(inputs) == 1 and output_count == 1 and inputs[0].type in INPUT_DTYPES:
        shape = [length if isinstance(length, int) and length > 0 else None for length in inputs[0].shape]
        if len(shape) == 4 and shape[1] in (3, None):
            return shape
    signature = ", ".join(f"{model_input.type} {model_input.shape}" for model_input in inputs)
    raise CasebenchError(
        f"{path} takes {signature or 'no input'}, and has {output_count} outputs. Export it with one float "
        "input of shape (batch_size, 3, height, width), and one output."
    )
