"""Operations that are specific to timm's vision transformers."""

from typing import Any

from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn


def has_class_token(backbone: nn.Module) -> bool:
    """Return whether the first token of `forward_features` is a class token."""
    return getattr(backbone, "cls_token", None) is not None and hasattr(backbone, "num_prefix_tokens")


def compute_class_token(backbone: Any, normalized_images: Tensor) -> Tensor:
    """Return the final class token, shaped (N, feature_dim)."""
    if not _has_standard_blocks(backbone):
        return backbone.forward_features(normalized_images)[:, 0]
    # The last block's MLP acts on each token alone, so only the class token needs it.
    tokens = backbone.norm_pre(
        backbone.patch_drop(backbone._pos_embed(backbone.patch_embed(normalized_images)))
    )
    *blocks, last_block = backbone.blocks
    for block in blocks:
        tokens = block(tokens)
    attention = last_block.attn(last_block.norm1(tokens))[:, 0]
    class_token = tokens[:, 0] + last_block.drop_path1(last_block.ls1(attention))
    class_token = class_token + last_block.drop_path2(
        last_block.ls2(last_block.mlp(last_block.norm2(class_token)))
    )
    return backbone.norm(class_token)


def _has_standard_blocks(backbone: nn.Module) -> bool:
    return type(backbone) is VisionTransformer and type(backbone.blocks[-1]) is Block


def freeze_blocks(backbone: Any, block_count: int) -> None:
    """Freeze the embeddings and the first `block_count` blocks, which then have no backward pass."""
    for name, parameter in backbone.named_parameters():
        if name.startswith(("patch_embed.", "pos_embed", "cls_token", "reg_token", "norm_pre.")):
            parameter.requires_grad_(False)
    for block in backbone.blocks[:block_count]:
        block.requires_grad_(False)


def resample_position_embedding(backbone: Any, embedding: Tensor, size: tuple[int, int]) -> Tensor:
    """Return `embedding`, which was trained at the input (width, height) `size`, on `backbone`'s grid."""
    patch_height, patch_width = backbone.patch_embed.patch_size
    grid_size = [size[1] // patch_height, size[0] // patch_width]
    if grid_size == list(backbone.patch_embed.grid_size):
        return embedding
    return resample_abs_pos_embed(
        embedding,
        new_size=list(backbone.patch_embed.grid_size),
        old_size=grid_size,
        num_prefix_tokens=embedding.shape[1] - grid_size[0] * grid_size[1],
    )
