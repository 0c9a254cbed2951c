"""Strict loading of a backbone from a checkpoint file. timm ignores missing and unexpected keys."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from casebench.core.errors import CasebenchError
from casebench.core.user_code import format_exception

RUN_BACKBONE_PREFIX = "weights/matcher.encoder.backbone."
BACKBONE_PREFIXES = (
    "backbone.",  # FastReID
    "base.",  # BoT, TransReID
    "encoder_q.",  # MoCo v1 and v2
    "base_encoder.",  # MoCo v3
    "encoder.",
    "model.",
    RUN_BACKBONE_PREFIX,
)
# A checkpoint may also hold these, which are no part of a backbone.
HEAD_PREFIXES = (
    *("fc.", "classifier", "head", "last_linear.", "bottleneck.", "neck.", "bnneck."),
    *("projector.", "predictor.", "decoder", "mask_token"),
)


def load_checkpoint_backbone(name: str, path: Path, **model_options: Any) -> nn.Module:
    """Return the timm model `name` with all of its tensors loaded from `path`, or raise CasebenchError.

    timm itself does the loading, so that it converts other releases' keys and resamples position embeddings.
    """
    config = timm.models.get_pretrained_cfg(name)
    state_dict = _strip_backbone_prefix(_read_state_dict(path), config.first_conv if config else None, path)
    head_prefixes = HEAD_PREFIXES + _to_tuple(config.classifier if config else None)

    def check_root_module(module: nn.Module, converted: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        if not prefix:
            _check_state_dict(converted, module.state_dict(), head_prefixes, path, name)

    overlay = {"state_dict": state_dict, "custom_load": False}
    with _register_load_hook(check_root_module):
        backbone = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **model_options)
    backbone.pretrained_cfg.pop("state_dict", None)  # type: ignore[union-attr, operator]
    return backbone


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors in a state dict file or a training checkpoint, without running pickled code."""
    # Training checkpoints, such as torchreid's, store scores as NumPy scalars. NumPy 1 used another name.
    build_scalar: Any = np.float32(0).__reduce__()[0]
    numpy_globals = [
        build_scalar,
        (build_scalar, "numpy.core.multiarray.scalar"),
        np.dtype,
        np.dtypes.Float32DType,
        np.dtypes.Float64DType,
        np.dtypes.Int64DType,
    ]
    allowed_globals = torch.serialization.get_safe_globals()  # leaving the block must not remove these
    try:
        with torch.serialization.safe_globals(
            [item for item in numpy_globals if item not in allowed_globals]
        ):
            entries = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:  # safetensors, pickle and PyTorch share no narrower type
        raise CasebenchError(
            f"Cannot load {path} ({format_exception(error)}). Set weights (--weights) to a state dict in a "
            ".safetensors or .pth file."
        ) from error
    state_dict = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    if not state_dict:
        raise CasebenchError(
            f"{path} has no tensors at its top level, or under 'state_dict' or 'model'. Its keys are "
            f"{list(entries)[:8]}. Save the backbone's state dict in a file of its own."
        )
    return state_dict


def _strip_backbone_prefix(
    state_dict: dict[str, Tensor], stem_names: str | tuple[str, ...] | None, path: Path
) -> dict[str, Tensor]:
    """Return the tensors under the known prefix that contains the stem, or `state_dict` if there is none."""
    prefixes = [
        prefix
        for prefix in ("", *BACKBONE_PREFIXES)
        if any(f"{prefix}{stem_name}.weight" in state_dict for stem_name in _to_tuple(stem_names))
    ]
    if len(prefixes) > 1:
        raise CasebenchError(
            f"{path} contains {len(prefixes)} backbones, under the key prefixes {prefixes}. Save the state "
            "dict of one in a file of its own."
        )
    prefix = prefixes[0] if prefixes else ""
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}


def _check_state_dict(
    actual: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    head_prefixes: tuple[str, ...],
    path: Path,
    model_name: str,
) -> None:
    """Raise unless `actual` has exactly the keys and shapes of `expected`, apart from head tensors."""
    required_keys = [key for key in expected if not key.endswith("num_batches_tracked")]  # old files lack it
    missing = [repr(key) for key in required_keys if key not in actual]
    mismatched = [
        f"{key!r}: {tuple(actual[key].shape)} in the file, {tuple(expected[key].shape)} in the model"
        for key in required_keys
        if key in actual and actual[key].shape != expected[key].shape
    ]
    unexpected = [repr(key) for key in actual if key not in expected and not key.startswith(head_prefixes)]
    problems = {"missing": missing, "with another shape": mismatched, "unexpected": unexpected}
    details = [f"{len(keys)} {problem} (such as {keys[0]})" for problem, keys in problems.items() if keys]
    if details:
        matched_count = len(required_keys) - len(missing) - len(mismatched)
        raise CasebenchError(
            f"{path} does not match {model_name}: {matched_count} of the model's {len(required_keys)} "
            f"tensors match; {'; '.join(details)}. Set weights (--weights) to a checkpoint of this model."
        )


@contextmanager
def _register_load_hook(hook: Any) -> Iterator[None]:
    """Call `hook` before `load_state_dict` on every container module that is built within the block.

    `timm.create_model` builds and loads in one call, and returns no list of incompatible keys.
    """
    with ExitStack() as stack:

        def register(parent: nn.Module, *_: Any) -> None:
            stack.enter_context(parent.register_load_state_dict_pre_hook(hook))

        stack.enter_context(register_module_module_registration_hook(register))
        yield


def _to_tuple(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
