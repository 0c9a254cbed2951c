"""`export_onnx`: a run's encoder as one ONNX file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from casebench.acceleration.onnx_session import open_session
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.output_paths import check_output_paths
from casebench.core.validation import require_extras
from casebench.inference import onnx_backend
from casebench.inference.loading import list_model_files
from casebench.methods.lineage import read_lineage
from casebench.methods.named_models import resolve_model_path
from casebench.methods.run import read_finished_run

MAX_EXPORT_ERROR = 1e-3  # as a fraction of the largest output value


def export_onnx(run: StrPath, out: StrPath) -> float:
    """Write the encoder of `run` to `out`, replacing any such file. Return the export's relative error."""
    if Path(out).suffix.lower() != ".onnx":
        raise CasebenchError(f"out (--out) is {out}, but an ONNX file's name must end in .onnx.")
    check_output_paths(files=[out], inputs=list_model_files(run), force=True)
    finished_run = read_finished_run(resolve_model_path(run))
    settings = finished_run.settings
    require_extras("torch", "onnx")
    import torch

    from casebench.inference.torch_backend import load_matcher

    matcher = load_matcher(finished_run)
    images = 255 * torch.rand(3, 3, *settings.size[::-1], generator=torch.Generator().manual_seed(0))
    with _silence_exporter():
        program = torch.onnx.export(
            matcher,
            (images[:2],),
            input_names=["images"],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.model.metadata_props.update(
        {
            onnx_backend.VERSION_KEY: str(onnx_backend.FORMAT_VERSION),
            onnx_backend.NAME_KEY: finished_run.name,
            onnx_backend.RANGE_KEY: "0-255",
            onnx_backend.METRIC_KEY: settings.metric,
            onnx_backend.CHECKSUMS_KEY: onnx_backend.encode_lineage(read_lineage(run)),
        }
    )
    content = program.model_proto.SerializeToString()
    with torch.no_grad():
        expected = matcher(images).numpy()
    [actual] = open_session(content).run(None, {"images": images.numpy()})
    relative_error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    if not relative_error < MAX_EXPORT_ERROR:  # also true for NaN
        raise CasebenchError(
            f"The ONNX export of {settings.backbone} differs from PyTorch by {relative_error:.1%}, so it was "
            "not written. Use the run directory, or train with another backbone (--backbone)."
        )
    with atomic_write(Path(out)) as file:
        file.write(content)
    return relative_error


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings and log messages, which concern its own internals."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
