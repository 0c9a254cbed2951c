"""The image encoder: normalization, any timm backbone, and pooling."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import BlurPool2d, to_2tuple
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from casebench.core.errors import CasebenchError
from casebench.core.user_code import format_exception
from casebench.methods.config import PRETRAINED, RANDOM, Size, TrainConfig
from casebench.methods.named_models import resolve_model_path
from casebench.methods.nn.adapter import open_run_tensors
from casebench.methods.nn.checkpoints import RUN_BACKBONE_PREFIX, load_checkpoint_backbone
from casebench.methods.nn.lora import add_lora
from casebench.methods.nn.vit import (
    compute_class_token,
    freeze_blocks,
    has_class_token,
    resample_position_embedding,
)
from casebench.methods.run import read_finished_run
from casebench.methods.run_files import strip_key_prefix


class Encoder(nn.Module):
    """Map RGB images from 0 to 255, shaped (N, 3, height, width), to pooled features.

    `pooling` is "average", over the last feature map, or "token", for a transformer's class token.
    """

    mean: Tensor
    spread: Tensor  # the standard deviation; the name is a key in stored weights
    resizes_input: Tensor | None  # a flag, stored with the weights only if it is set

    def __init__(self, backbone: str, weights: str, size: Size, pooling: str = "average") -> None:
        super().__init__()
        self.backbone = load_backbone(backbone, weights, size)
        self.pools_class_token = pooling == "token"
        if self.pools_class_token and not has_class_token(self.backbone):
            raise CasebenchError(f"{backbone} has no class token. Set pooling to average.")
        for buffer_name, config_key in (("mean", "mean"), ("spread", "std")):
            values = torch.tensor(self.backbone.pretrained_cfg[config_key])
            self.register_buffer(buffer_name, 255 * values.view(1, 3, 1, 1))

        # A patch embedding drops the pixels that do not fill a patch: 8 of 64 columns at patch size 14.
        width, height = size
        self._patch_height, self._patch_width = get_patch_size(self.backbone)
        drops_pixels = height % self._patch_height or width % self._patch_width
        self.register_buffer("resizes_input", torch.tensor(True) if drops_pixels else None)

        try:
            with torch.no_grad():
                self.feature_dim: int = self.eval()(torch.zeros(1, 3, height, width)).shape[1]
        except Exception as error:  # a backbone may raise anything
            _check_size_is_supported(backbone, size, error)
            raise CasebenchError(
                f"{backbone} returns no feature map or grid of patch tokens ({format_exception(error)}). "
                "Choose another timm model."
            ) from error
        self.train()

    @classmethod
    def from_config(cls, settings: TrainConfig, size: Size | None = None) -> Encoder:
        """Return the encoder of `settings`, with its frozen blocks and LoRA, at `size` if that is set."""
        encoder = cls(settings.backbone, settings.weights, size or settings.size, settings.pooling)
        if settings.frozen_blocks:
            block_count = len(encoder.backbone.blocks) if has_class_token(encoder.backbone) else 0
            if settings.frozen_blocks >= block_count:
                raise CasebenchError(
                    f"frozen_blocks is {settings.frozen_blocks}, but {settings.backbone} has {block_count} "
                    "vision transformer blocks. Freeze fewer, or set it to 0."
                )
            freeze_blocks(encoder.backbone, settings.frozen_blocks)
        if settings.lora_rank and not add_lora(encoder.backbone, settings.lora_rank):
            raise CasebenchError(f"{settings.backbone} has no linear layer for LoRA. Set lora_rank to 0.")
        return encoder

    def normalize_images(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.spread

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the backbone's last feature map, shaped (N, feature_dim, rows, columns)."""
        return _extract_feature_map(self.backbone, self._preprocess_images(images))

    def compute_map_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of both `forward_features` and `forward`, from one pass."""
        if self.pools_class_token:
            tokens = self.backbone.forward_features(self._preprocess_images(images))
            return _arrange_patch_tokens(self.backbone, tokens), tokens[:, 0].float()
        feature_map = self.forward_features(images)
        return feature_map, global_average_pool(feature_map)

    def forward(self, images: Tensor) -> Tensor:
        if self.pools_class_token:
            return compute_class_token(self.backbone, self._preprocess_images(images)).float()
        return global_average_pool(self.forward_features(images))

    def set_last_stride_to_one(self) -> None:
        """Set the stride of a ResNet's last stage to 1. Other backbones are unchanged."""
        layer: Any
        for layer in getattr(self.backbone, "layer4", nn.Identity()).modules():
            if isinstance(layer, nn.Conv2d | nn.AvgPool2d | BlurPool2d) and to_2tuple(layer.stride) == (2, 2):
                layer.stride = (1, 1)
                # A 2x2 pool, as in ResNet-D's shortcut, is unpadded and would shrink the map.
                if isinstance(layer, nn.AvgPool2d) and to_2tuple(layer.kernel_size) == (2, 2):
                    layer.kernel_size = 1

    def _preprocess_images(self, images: Tensor) -> Tensor:
        if self.resizes_input is not None:
            images = self._resize_to_patch_grid(images)
        return self.normalize_images(images)

    def _resize_to_patch_grid(self, images: Tensor) -> Tensor:
        """Return `images` scaled down to the area that the backbone's whole patches cover."""
        height, width = images.shape[2:]
        extra_height = height % self._patch_height
        extra_width = width % self._patch_width
        images = interpolate(images, (height - extra_height, width - extra_width), mode="bilinear")
        if getattr(self.backbone, "dynamic_img_size", False):  # accepts only multiples of the patch size
            return images
        return pad(images, (0, extra_width, 0, extra_height))  # the backbone may check its input size

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}resizes_input" not in state_dict:  # these weights were trained without resizing
            self.resizes_input = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def global_average_pool(feature_map: Tensor) -> Tensor:
    """Return the spatial mean of `feature_map` in fp32, shaped (N, feature_dim)."""
    return feature_map.mean((2, 3), dtype=torch.float32)


def pool_stripes(feature_map: Tensor, stripe_count: int) -> Tensor:
    """Return the means of horizontal stripes, shaped (N, stripe_count, feature_dim).

    Stripes overlap if `stripe_count` does not divide the row count.
    """
    row_count = feature_map.shape[2]
    stripe_means = []
    for index in range(stripe_count):
        top = index * row_count // stripe_count
        bottom = -(-(index + 1) * row_count // stripe_count)
        stripe_means.append(global_average_pool(feature_map[:, :, top:bottom]))
    return torch.stack(stripe_means, 1)


def is_backbone(name: str) -> bool:
    return ":" not in name and timm.is_model(name)  # with a colon, timm would read a hub or a directory


def check_backbone_name(name: str) -> None:
    if not is_backbone(name):
        raise CasebenchError(f"timm has no model {name!r}. timm.list_pretrained() returns the names.")


def has_fixed_size(name: str) -> bool:
    """Return whether the model accepts only the input size that it was built for, as most transformers do."""
    return bool(getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False))


def load_backbone(name: str, weights: str, size: Size) -> Any:
    """Return the timm model `name`. `weights` is "pretrained", "random", a file, a run or a named model."""
    is_path = weights not in (PRETRAINED, RANDOM)
    if is_path and (directory := resolve_model_path(weights)).is_dir():
        return _load_run_backbone(name, directory, size)
    if is_path and not Path(weights).is_file():
        raise CasebenchError(
            f"{weights}: no such file. Set weights (--weights) to a file, a run directory, a name from "
            f"`casebench models`, {PRETRAINED} or {RANDOM}."
        )
    check_backbone_name(name)
    try:
        options: dict[str, Any] = {"img_size": size[::-1]} if has_fixed_size(name) else {}
        if is_path:
            return load_checkpoint_backbone(name, Path(weights), num_classes=0, **options)
        return timm.create_model(name, pretrained=weights == PRETRAINED, num_classes=0, **options)
    except CasebenchError:
        raise
    except Exception as error:  # the hub, safetensors and PyTorch share no narrower type
        _check_size_is_supported(name, size, error)
        hint = " Without a network, set weights (--weights) to a file." if weights == PRETRAINED else ""
        raise CasebenchError(
            f"Cannot load {name} with weights={weights!r} ({format_exception(error)}).{hint}"
        ) from error


def _load_run_backbone(name: str, run_directory: Path, size: Size) -> Any:
    run = read_finished_run(run_directory)
    settings = run.settings
    trained_name = settings.backbone
    if trained_name != name:
        raise CasebenchError(
            f"{run_directory} has trained {trained_name}, not {name}. Use {trained_name} as the model or "
            "backbone (--backbone)."
        )
    backbone = load_backbone(name, RANDOM, size)
    with open_run_tensors(run) as tensors:
        state_dict = strip_key_prefix(tensors, RUN_BACKBONE_PREFIX)
        if has_class_token(backbone) and "pos_embed" in state_dict:
            state_dict["pos_embed"] = resample_position_embedding(
                backbone, state_dict["pos_embed"], settings.encoder_size
            )
        backbone.load_state_dict(state_dict)
    return backbone


def _extract_feature_map(backbone: Any, normalized_images: Tensor) -> Tensor:
    """Return the backbone's features as NCHW, whether it returns NCHW, NHWC or a token sequence."""
    features: Tensor = backbone.forward_features(normalized_images)
    if hasattr(backbone, "num_prefix_tokens"):
        return _arrange_patch_tokens(backbone, features)
    is_channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
    return features.permute(0, 3, 1, 2) if is_channels_last else features


def _arrange_patch_tokens(backbone: Any, tokens: Tensor) -> Tensor:
    """Return the patch tokens among `tokens` as a feature map."""
    return (
        tokens[:, backbone.num_prefix_tokens :].transpose(1, 2).unflatten(2, backbone.patch_embed.grid_size)
    )


def get_patch_size(backbone: nn.Module) -> tuple[int, ...]:
    """Return the (height, width) of the stem's patches, or (1, 1) if they overlap or are padded."""
    stem = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    if type(stem) is nn.Conv2d and stem.kernel_size == stem.stride and stem.padding == (0, 0):
        return stem.stride
    return 1, 1


def _check_size_is_supported(name: str, size: Size, error: Exception) -> None:
    """Attribute `error` to `size`, and raise, if the model fails at `size` but works at its default size."""
    if not _can_extract_features(name, size) and _can_extract_features(name, None):
        raise CasebenchError(
            f"{name} does not accept size {size[0]}x{size[1]} ({format_exception(error)}). Set another size "
            "(--size), or choose another model."
        ) from error


def _can_extract_features(name: str, size: Size | None) -> bool:
    """Return whether the model gives a feature map at `size`. The meta device computes only shapes."""
    try:
        options: dict[str, Any] = {"img_size": size[::-1]} if size and has_fixed_size(name) else {}
        with torch.device("meta"):
            backbone: Any = timm.create_model(name, num_classes=0, **options).eval()
            shape = (3, *size[::-1]) if size else backbone.pretrained_cfg["input_size"]
            return _extract_feature_map(backbone, torch.zeros(1, *shape)).dim() == 4
    except Exception:
        return False


@contextmanager
def freeze_batch_norm_statistics(network: nn.Module) -> Iterator[None]:
    """Keep generated images out of the batch norms' running statistics, which are applied to real images."""
    batch_norms = [layer for layer in network.modules() if getattr(layer, "track_running_stats", False)]
    for batch_norm in batch_norms:
        batch_norm.track_running_stats = False  # type: ignore[assignment]
    try:
        yield
    finally:
        for batch_norm in batch_norms:
            batch_norm.track_running_stats = True  # type: ignore[assignment]
