"""3x3 convolutions by Winograd's minimal filtering, which needs a quarter of the multiplications.

Tiles and kernels are evaluated at a few points, multiplied there, and interpolated back. Each step is a
matrix product. PyTorch's CPU kernels do not use this algorithm, and are slowest on the small feature maps
with many channels that re-ID networks have.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

TILE_SIZE = 4
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)  # and infinity; these keep the fp32 error near 1e-6
# Beyond these two limits, the transforms cost more than they save.
MAX_MAP_SIZE = 32
MIN_CHANNEL_COUNT = 64
TILES_PER_CHUNK = 256  # so that a chunk fits in the CPU cache


class AxisTransforms(NamedTuple):
    """Along one axis of a padded map, the convolution is `outputs.T @ ((inputs @ x) * (kernel @ w))`."""

    inputs: Tensor  # (point_count, tile_count, length)
    kernel: Tensor  # (point_count, 3)
    outputs: Tensor  # (point_count, tile_count, length)


def is_standard_3x3(conv: nn.Module) -> bool:
    """Return whether `conv` is an ungrouped, undilated 3x3 convolution with one pixel of zero padding."""
    if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros" or conv.groups != 1:
        return False
    return (conv.kernel_size, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1))


def supports_winograd(conv: nn.Conv2d, x: Tensor, min_channel_count: int = MIN_CHANNEL_COUNT) -> bool:
    """Return whether Winograd's algorithm applies to `conv(x)` and is faster than PyTorch's."""
    has_enough_channels = min(conv.in_channels, conv.out_channels) >= min_channel_count
    is_small_map = x.dim() == 4 and len(x) > 0 and max(x.shape[2:]) <= MAX_MAP_SIZE
    return is_standard_3x3(conv) and conv.stride == (1, 1) and has_enough_channels and is_small_map


class WinogradFilter:
    """A convolution's weights, transformed for feature maps of one size."""

    def __init__(self, weight: Tensor, map_size: torch.Size) -> None:
        self._vertical, self._horizontal = map(_build_axis_transforms, map_size)
        kernel_transform = torch.einsum("pi,qj->qpij", self._vertical.kernel, self._horizontal.kernel)
        self._kernel_transform = kernel_transform.reshape(-1, 9)
        taps = weight.permute(0, 2, 3, 1).flatten(1, 2)
        self._weight = _broadcast_matmul(self._kernel_transform, taps).transpose(0, 1)
        tiles_per_image = self._vertical.inputs.shape[1] * self._horizontal.inputs.shape[1]
        self._chunk_size = TILES_PER_CHUNK // tiles_per_image

    def forward(self, x: Tensor, saved_inputs: list[Tensor] | None = None) -> Tensor:
        """Return the convolution of `x`. Append the chunks that `backward` needs to `saved_inputs`."""
        output = _allocate_maps(x, self._weight.shape[1])
        for chunk, output_chunk in zip(
            x.split(self._chunk_size), output.split(self._chunk_size), strict=True
        ):
            transformed = _evaluate_tiles(chunk, self._vertical.inputs, self._horizontal.inputs)
            product = transformed @ self._weight.mT
            output_chunk.copy_(_interpolate_tiles(product, self._vertical.outputs, self._horizontal.outputs))
            if saved_inputs is not None:
                saved_inputs.append(transformed)
        return output

    def backward(self, grad_output: Tensor, saved_inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the gradients of the input and of the weights."""
        grad_input = _allocate_maps(grad_output, self._weight.shape[2])
        grad_transformed_weight = None
        for chunk, grad_input_chunk, saved_input in zip(
            grad_output.split(self._chunk_size), grad_input.split(self._chunk_size), saved_inputs, strict=True
        ):
            transformed = _evaluate_tiles(chunk, self._vertical.outputs, self._horizontal.outputs)
            product = transformed @ self._weight
            grad_input_chunk.copy_(
                _interpolate_tiles(product, self._vertical.inputs, self._horizontal.inputs)
            )
            if grad_transformed_weight is None:
                grad_transformed_weight = transformed.mT @ saved_input
            else:
                grad_transformed_weight.baddbmm_(transformed.mT, saved_input)
        assert grad_transformed_weight is not None
        grad_taps = _broadcast_matmul(self._kernel_transform.T, grad_transformed_weight.transpose(0, 1))
        return grad_input, grad_taps.unflatten(1, (3, 3)).permute(0, 3, 1, 2)


class WinogradConvolution(torch.autograd.Function):
    """`apply(x, weight)` equals `conv2d(x, weight, padding=1)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        saved_inputs: list[Tensor] = []
        ctx.filter = WinogradFilter(weight, x.shape[2:])
        output: Tensor = ctx.filter.forward(x, saved_inputs)
        ctx.save_for_backward(x, weight, *saved_inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        x, weight, *saved_inputs = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return ctx.filter.backward(grad_output, saved_inputs)
        # Double backward, as for a gradient penalty, needs differentiable operators.
        grad_input = conv2d_input(x.shape, weight, grad_output, padding=1)
        return grad_input, conv2d_weight(x, weight.shape, grad_output, padding=1)


@cache
def _build_axis_transforms(length: int) -> AxisTransforms:
    inputs: Any
    kernel: Any
    outputs: Any
    if length == 1:  # the outer taps overlap only padding
        inputs = [[1]]
        kernel = [[0, 1, 0]]
        outputs = [[1]]
    elif length == 2:
        inputs = [[1, 1], [0, 1], [1, 0]]
        kernel = [[0, 1, 0], [0, -1, 1], [1, -1, 0]]
        outputs = [[1, 1], [1, 0], [0, 1]]
    else:
        starts = range(0, length, TILE_SIZE)
        input_transform = np.linalg.inv(_build_vandermonde(TILE_SIZE + 2)).T
        output_transform = _build_vandermonde(TILE_SIZE)
        inputs = np.stack([input_transform @ np.eye(TILE_SIZE + 2, length, start - 1) for start in starts], 1)
        kernel = _build_vandermonde(3)
        outputs = np.stack([output_transform @ np.eye(TILE_SIZE, length, start) for start in starts], 1)
    return AxisTransforms(
        inputs=torch.tensor(inputs, dtype=torch.float32).view(len(kernel), -1, length),
        kernel=torch.tensor(kernel, dtype=torch.float32),
        outputs=torch.tensor(outputs, dtype=torch.float32).view(len(kernel), -1, length),
    )


def _build_vandermonde(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at INTERPOLATION_POINTS and at infinity."""
    finite_rows = np.vander(INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _evaluate_tiles(maps: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Transform `maps` from (N, channels, height, width) to (points, tiles, channels)."""
    values = _broadcast_matmul(horizontal.flatten(0, 1), maps.permute(2, 3, 0, 1).contiguous().flatten(2))
    values = values.view(len(values), len(horizontal), -1).transpose(0, 1)
    values = _broadcast_matmul(vertical.flatten(0, 1), values)
    return values.view(len(horizontal) * len(vertical), -1, maps.shape[1])


def _interpolate_tiles(values: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Apply the transpose of `_evaluate_tiles`."""
    row_transform = vertical.flatten(0, 1).T
    column_transform = horizontal.flatten(0, 1).T
    maps = _broadcast_matmul(row_transform, values.view(len(horizontal), row_transform.shape[1], -1))
    maps = maps.transpose(0, 1).reshape(len(row_transform), column_transform.shape[1], -1)
    maps = _broadcast_matmul(column_transform, maps)
    return maps.unflatten(2, (-1, values.shape[2])).permute(2, 3, 0, 1)


def _broadcast_matmul(matrix: Tensor, batch: Tensor) -> Tensor:
    """Return `matrix @ batch`, without the copy of `batch` that `torch.matmul` makes."""
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


def _allocate_maps(like: Tensor, channel_count: int) -> Tensor:
    return torch.empty((len(like), channel_count, *like.shape[2:]), memory_format=torch.channels_last)
