"""Adapters: a run's matcher, stored as its difference from the pretrained backbone."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import timm
import torch
from torch import Tensor

from casebench.core.errors import CasebenchError
from casebench.core.user_code import format_exception
from casebench.methods.named_models import BACKBONE_FILE_VARIABLE
from casebench.methods.nn.checkpoints import RUN_BACKBONE_PREFIX, load_checkpoint_backbone
from casebench.methods.nn.lora import merge_lora
from casebench.methods.run import WEIGHTS_FILE, Run
from casebench.methods.run_files import open_tensors

BASE_DIGEST_KEY = "adapter/base_digest"  # only an adapter has this tensor
MATCHER_PREFIX = "weights/matcher."
HUB_WEIGHTS_FILE = "model.safetensors"


@contextmanager
def open_run_tensors(run: Run) -> Iterator[dict[str, Tensor]]:
    """Yield the final tensors of `run`, as `open_tensors` does. An adapter is merged into its backbone."""
    with open_tensors(run.folder / WEIGHTS_FILE) as tensors:
        yield _merge_adapter(tensors, run) if BASE_DIGEST_KEY in tensors else tensors


def extract_adapter(run: Run) -> dict[str, Tensor]:
    """Return the matcher's tensors that differ from the pretrained backbone's, with low-rank updates."""
    base_tensors = _load_base_tensors(run.settings.backbone, _find_base_file(run.settings.backbone))
    adapter = {BASE_DIGEST_KEY: _compute_digest(base_tensors)}
    with open_run_tensors(run) as tensors:
        matcher_tensors = {key: tensor for key, tensor in tensors.items() if key.startswith(MATCHER_PREFIX)}
    for key, tensor in matcher_tensors.items():
        base_tensor = base_tensors.get(key)
        if base_tensor is None or base_tensor.shape != tensor.shape:
            adapter[key] = tensor
        elif not torch.equal(tensor, base_tensor):
            adapter |= _factorize_update(key, tensor, base_tensor)
    return adapter


def _factorize_update(key: str, weight: Tensor, base_weight: Tensor) -> dict[str, Tensor]:
    """Return fp16 LoRA factors of `weight - base_weight`, or `weight` itself if that has fewer elements."""
    if weight.dim() != 2 or not key.endswith(".weight"):
        return {key: weight}
    left, singular_values, right = torch.linalg.svd(weight - base_weight, full_matrices=False)
    # A run stores merged weights. This bounds the singular values that their rounding errors add.
    rank = int((singular_values > 4 * torch.finfo(weight.dtype).eps * weight.norm()).sum())
    if rank * sum(weight.shape) >= weight.numel():
        return {key: weight}
    scales = singular_values[:rank].sqrt()
    prefix = key.removesuffix("weight")
    return {
        f"{prefix}lora_up": (left[:, :rank] * scales).half().contiguous(),
        f"{prefix}lora_down": (scales[:, None] * right[:rank]).half().contiguous(),
    }


def _merge_adapter(adapter: dict[str, Tensor], run: Run) -> dict[str, Tensor]:
    backbone = run.settings.backbone
    path = _find_base_file(backbone)
    base_tensors = _load_base_tensors(backbone, path)
    if not torch.equal(_compute_digest(base_tensors), adapter[BASE_DIGEST_KEY]):
        raise CasebenchError(
            f"{path} has other weights than the pretrained {backbone} that {run.name} adapts. Set "
            f"{BACKBONE_FILE_VARIABLE} to that model's unmodified {HUB_WEIGHTS_FILE}."
        )
    widened = {key: tensor.float() for key, tensor in adapter.items() if tensor.dtype == torch.float16}
    return merge_lora(base_tensors | adapter | widened)


def _find_base_file(backbone: str) -> Path:
    """Return the file of the pretrained `backbone`. The hub is contacted only if there is no local copy."""
    if local_file := os.environ.get(BACKBONE_FILE_VARIABLE):
        if not Path(local_file).is_file():
            raise CasebenchError(
                f"{BACKBONE_FILE_VARIABLE} is {local_file!r}, which is not a file. Set it to the "
                f"{HUB_WEIGHTS_FILE} of {backbone}, or unset it."
            )
        return Path(local_file)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = str(timm.models.get_pretrained_cfg_value(backbone, "hf_hub_id"))
    if isinstance(cached_file := try_to_load_from_cache(repository, HUB_WEIGHTS_FILE), str):
        return Path(cached_file)
    try:
        return Path(hf_hub_download(repository, HUB_WEIGHTS_FILE))
    except Exception as error:  # the hub and its HTTP client share no narrower type
        raise CasebenchError(
            f"Cannot download {repository} from Hugging Face ({format_exception(error)}). Without a network, "
            f"set the environment variable {BACKBONE_FILE_VARIABLE} to a copy of its {HUB_WEIGHTS_FILE}."
        ) from error


def _load_base_tensors(backbone: str, path: Path) -> dict[str, Tensor]:
    """Return the tensors in `path` under a run's keys, at the backbone's default input size."""
    state_dict = load_checkpoint_backbone(backbone, path, num_classes=0).state_dict()
    return {RUN_BACKBONE_PREFIX + key: tensor for key, tensor in state_dict.items()}


def _compute_digest(tensors: dict[str, Tensor]) -> Tensor:
    hasher = hashlib.sha256()
    for key in sorted(tensors):
        hasher.update(tensors[key].contiguous().numpy().data)
    return torch.tensor(list(hasher.digest()), dtype=torch.uint8)
