"""Rewrite a network for inference: fold batch norms into convolutions, and use Winograd's on a CPU."""

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from casebench.acceleration import winograd
from casebench.acceleration.device import Runtime

MIN_WINOGRAD_CHANNEL_COUNT = 128  # with fewer, PyTorch's forward pass is as fast


def fuse_for_inference(network: nn.Module, runtime: Runtime) -> nn.Module:
    """Return a faster copy of `network`, or `network` if it cannot be traced. The caller checks outputs."""
    try:
        fused = fuse(network)
    except Exception:  # tracing fails on data-dependent control flow, with any exception type
        return network
    # Winograd's algorithm would amplify bf16's rounding error.
    uses_winograd = runtime.device.type == "cpu" and not runtime.bf16
    for layer in fused.modules():
        if isinstance(layer, nn.Conv2d):
            # Not `fused.to`, which fails on 5-D buffers such as Swin's attention masks.
            layer.to(memory_format=torch.channels_last)
            if uses_winograd and winograd.is_standard_3x3(layer):
                layer.forward = _WinogradForward(layer)  # type: ignore[method-assign, assignment]
    return fused


class _WinogradForward:
    """A replacement for `conv.forward` that keeps the transformed weights between batches."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self._conv = conv
        self._filters: dict[torch.Size, winograd.WinogradFilter] = {}

    def __call__(self, x: Tensor) -> Tensor:
        conv = self._conv
        if x.dtype != torch.float32 or not winograd.supports_winograd(conv, x, MIN_WINOGRAD_CHANNEL_COUNT):
            return nn.Conv2d.forward(conv, x)
        map_size = x.shape[2:]
        if map_size not in self._filters:
            self._filters[map_size] = winograd.WinogradFilter(conv.weight.detach(), map_size)
        output = self._filters[map_size].forward(x)
        if conv.bias is not None:
            output += conv.bias[:, None, None]
        return output
