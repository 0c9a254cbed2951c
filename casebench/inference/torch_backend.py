"""Loading PyTorch models: a run, a timm model, or a user's own code."""

import inspect
import runpy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from casebench.acceleration.device import choose_runtime
from casebench.core.errors import CasebenchError
from casebench.core.user_code import SiblingImports, prepend_import_path
from casebench.inference.base import (
    NO_NORMALIZATION,
    InferenceConfig,
    LoadedModel,
    Normalization,
    make_load_error,
)
from casebench.inference.torch_runner import Network, TorchRunner
from casebench.methods.config import PRETRAINED, Size
from casebench.methods.lineage import read_lineage
from casebench.methods.run import Run

DEFAULT_BACKBONE_SIZE = (128, 256)


def load_run_model(run: Run, options: InferenceConfig) -> LoadedModel:
    size, normalization = options.resolve_input(str(run.folder), run.settings.size, "0-255")
    model = wrap_network(run.name, load_matcher(run), size, normalization, options)
    return model._replace(metric=run.settings.metric, lineage=read_lineage(run.folder))


def load_matcher(run: Run) -> nn.Module:
    """Return the trained embedding network of `run`, in eval mode."""
    from casebench.methods.base import load_method_class  # timm is slow to import
    from casebench.methods.nn.adapter import MATCHER_PREFIX, open_run_tensors
    from casebench.methods.run_files import strip_key_prefix

    matcher = load_method_class(run.settings).matcher_class(run.settings.to_inference_config())
    with open_run_tensors(run) as tensors:
        matcher.load_state_dict(strip_key_prefix(tensors, MATCHER_PREFIX))
    return matcher.eval()


def load_timm_model(name: str, weights: str | None, options: InferenceConfig) -> LoadedModel:
    from casebench.methods.nn.encoder import Encoder, is_backbone

    if not is_backbone(name):
        raise CasebenchError(
            f"{name!r} is not a run directory, an ONNX file, histogram, hog, lomo, a timm model, a "
            "Hugging Face OWNER/NAME or module:callable. Check the name, list casebench's own with "
            "`casebench models`, or train a model with `casebench train`."
        )
    lineage = read_lineage(weights)
    size = options.size or DEFAULT_BACKBONE_SIZE
    # A checkpoint from elsewhere may have been trained with another normalization than timm's.
    has_custom_weights = weights is not None and lineage is None
    normalization = options.parse_normalization() if has_custom_weights and options.mean is not None else None
    if normalization is None:
        options.resolve_input(name, size, "0-255")
    encoder = Encoder(name, weights or PRETRAINED, size)
    if normalization is not None:
        encoder.mean, encoder.spread = torch.tensor(normalization).view(2, 1, 3, 1, 1)
    return wrap_network(name, encoder, size, NO_NORMALIZATION, options)._replace(lineage=lineage)


def load_user_model(source: str | Callable[..., Any], options: InferenceConfig) -> LoadedModel:
    """Load a module, a function of a batch, or a factory that takes no arguments and returns either."""
    name = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
    size, normalization = options.resolve_input(name)
    import_scope = _make_import_scope(source)
    try:
        with import_scope():
            target = _import_callable(source) if isinstance(source, str) else source
            network = target() if _is_factory(target) else target
        if network is source and isinstance(network, nn.Module):
            network = deepcopy(network)  # the caller's module keeps its mode and device
    except Exception as error:  # a user's code may raise anything
        raise make_load_error(name, error) from error
    if not callable(network):
        raise CasebenchError(f"{name} returns a {type(network).__name__}. It must return the model.")
    model = wrap_network(name, network, size, normalization, options)

    def call_in_scope(function: Callable[[Any], Any], images: Any) -> Any:
        with import_scope():  # `forward` may import too
            return function(images)

    return model._replace(
        embed_batch=partial(call_in_scope, model.embed_batch),
        calibrate=partial(call_in_scope, model.calibrate),
    )


def _make_import_scope(source: str | Callable[..., Any]) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager factory that resolves imports as `python FILE` or `python -m MODULE` does."""
    if not isinstance(source, str):
        return nullcontext
    location = source.rpartition(":")[0]
    if location.endswith(".py"):
        return SiblingImports(Path(location).resolve().parent).activate
    return partial(prepend_import_path, Path.cwd())


def _import_callable(source: str) -> Any:
    location, _, attribute = source.rpartition(":")
    if not location.endswith(".py"):
        return resolve_name(source)
    namespace = runpy.run_path(location)
    if attribute not in namespace:
        raise AttributeError(f"{location} defines no {attribute!r}")
    return namespace[attribute]


def _is_factory(target: Any) -> bool:
    if isinstance(target, nn.Module):
        return False
    return isinstance(target, type) or all(
        parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(target).parameters.values()
    )


def wrap_network(
    name: str, network: Network, size: Size, normalization: Normalization, options: InferenceConfig
) -> LoadedModel:
    is_int8 = options.precision == "int8"
    runtime = choose_runtime("cpu", "fp32") if is_int8 else choose_runtime(options.device, options.precision)
    runner = TorchRunner(name, network, normalization, runtime, options.precision)
    return LoadedModel(
        name, runner.embed_batch, runner.calibrate, size, is_on_cpu=runtime.device.type == "cpu"
    )
