"""3x3 convolutions as matrix products, which a CPU trains two to four times faster."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from casebench.acceleration import winograd

MAX_IM2COL_OUTPUT_AREA = 8  # an output map up to this area is computed by im2col and one matrix product


def patch_cpu_convolutions(network: nn.Module, bf16: bool) -> None:
    """Replace `forward` in every standard 3x3 convolution of `network`. Its parameters are unchanged."""
    for conv in filter(winograd.is_standard_3x3, network.modules()):
        conv.forward = partial(_convolve, conv, bf16)  # type: ignore[arg-type]


def _convolve(conv: nn.Conv2d, bf16: bool, x: Tensor) -> Tensor:
    if not bf16 and winograd.supports_winograd(conv, x):  # Winograd would amplify bf16's rounding error
        output: Tensor = winograd.WinogradConvolution.apply(x, conv.weight)
        return output if conv.bias is None else output + conv.bias[:, None, None]
    height, width = x.shape[2:]
    stride_y, stride_x = conv.stride
    if height * width > MAX_IM2COL_OUTPUT_AREA * stride_y * stride_x:
        return nn.Conv2d.forward(conv, x)
    padded = pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    taps = [
        padded[:, i : i + height : stride_y, j : j + width : stride_x] for i in range(3) for j in range(3)
    ]
    output = linear(torch.cat(taps, 3), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)
    return output.permute(0, 3, 1, 2)
