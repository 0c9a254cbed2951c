"""Default hyperparameters for each kind of backbone, so that no choice of backbone destroys its weights."""

from functools import cache
from typing import Any

import timm
import torch
from torch import nn

from casebench.methods.config import DEFAULT_BACKBONE, PRETRAINED, RANDOM
from casebench.methods.named_models import resolve_model_path
from casebench.methods.nn.encoder import check_backbone_name, get_patch_size
from casebench.methods.nn.vit import has_class_token
from casebench.methods.run import read_finished_run

# The bag-of-tricks recipe, for convolutional networks with batch norm.
BATCH_NORM_LR = 3.5e-4
# timm's A1 to A3 recipes leave weights of a far larger norm, which BATCH_NORM_LR barely moves.
LARGE_WEIGHT_TAGS = ("a1_in1k", "a2_in1k", "a3_in1k")
LARGE_WEIGHT_LR = 4e-3
# For transformers and ConvNeXts. Without batch norm, a learning rate of 1e-3 erases what they have learned.
LAYER_NORM_DEFAULTS: dict[str, Any] = {
    "optimizer": "adamw",
    "lr": 1e-4,
    "head_lr": 2e-3,
    "layer_decay": 0.85,
    "weight_decay": 0.05,
    "max_grad_norm": 5.0,
    "identities_per_batch": 16,
    "instances_per_identity": 2,
}
CLASS_TOKEN_DEFAULTS: dict[str, Any] = {"pooling": "token"}
# For the default backbone. A frozen block has no backward pass, and LoRA has no weight gradients.
DEFAULT_BACKBONE_DEFAULTS: dict[str, Any] = {
    "lora_rank": 16,
    "frozen_blocks": 2,
    "head_lr": 4e-3,
    "scheduler": "linear",
}
LORA_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "layer_decay": 1.0}


def adapt_preset(preset: dict[str, Any], user_values: dict[str, Any]) -> dict[str, Any]:
    """Return `preset` with the defaults of the backbone, weights and LoRA rank that `user_values` choose."""
    weights = user_values.get("weights", PRETRAINED)
    is_random = weights == RANDOM
    name = user_values["backbone"]
    backbone = _build_meta_backbone(name)
    patch_height, patch_width = get_patch_size(backbone)
    width, height = preset["size"]
    column_count = round(width / patch_width)
    row_count = round(height / width * column_count * patch_width / patch_height)
    preset = preset | {"backbone": name, "size": (column_count * patch_width, row_count * patch_height)}

    layers = list(backbone.modules())
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    if has_batch_norm and not any(isinstance(layer, nn.LayerNorm) for layer in layers):
        # Under a name without a tag, a weights file may come from any recipe.
        tag = backbone.pretrained_cfg.get("tag") if weights == PRETRAINED else name.partition(".")[2]
        has_large_weights = tag in LARGE_WEIGHT_TAGS
        return {"lr": LARGE_WEIGHT_LR if is_random or has_large_weights else BATCH_NORM_LR} | preset

    defaults = dict(LAYER_NORM_DEFAULTS)
    if has_class_token(backbone):
        defaults |= CLASS_TOKEN_DEFAULTS
    if name.partition(".")[0] == DEFAULT_BACKBONE.partition(".")[0] and not is_random:
        defaults |= DEFAULT_BACKBONE_DEFAULTS
    if (defaults | user_values).get("lora_rank"):
        defaults |= LORA_DEFAULTS
    if "steps" in preset:  # a step costs at least twice a ResNet-18's
        preset["steps"] //= 2
    return defaults | preset


def choose_backbone(
    preset: dict[str, Any], method_defaults: dict[str, Any], user_values: dict[str, Any]
) -> str:
    """Return the user's backbone, else that of a run given as weights, else the preset's.

    A method's own default replaces only DEFAULT_BACKBONE, so `paper` keeps its ResNet-50.
    """
    if "backbone" in user_values:
        return user_values["backbone"]
    weights = user_values.get("weights", PRETRAINED)
    if weights not in (PRETRAINED, RANDOM) and (directory := resolve_model_path(weights)).is_dir():
        return read_finished_run(directory).settings.backbone
    if preset["backbone"] == DEFAULT_BACKBONE:
        return method_defaults.get("backbone", DEFAULT_BACKBONE)
    return preset["backbone"]


@cache
def _build_meta_backbone(name: str) -> Any:
    """Return the model `name` without storage for its tensors."""
    check_backbone_name(name)
    with torch.random.fork_rng([]), torch.device("meta"):
        return timm.create_model(name, num_classes=0)
