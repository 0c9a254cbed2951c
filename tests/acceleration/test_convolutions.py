from copy import deepcopy

import numpy as np
import pytest

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import timm
import torch

from casebench.acceleration import winograd
from casebench.acceleration.cpu_convolutions import patch_cpu_convolutions
from casebench.acceleration.device import choose_runtime
from casebench.acceleration.fusion import fuse_for_inference

TOLERANCE = 2e-5


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def compute_output_and_gradients(conv, x):
    output = conv(x)
    return [output, *torch.autograd.grad(output.pow(3).sum(), [x, *conv.parameters()])]


def assert_patched_convolution_matches_fp64(conv, x):
    x.requires_grad_()
    expected = compute_output_and_gradients(deepcopy(conv).double(), x.double())
    patch_cpu_convolutions(conv, bf16=False)
    actual = compute_output_and_gradients(conv, x)
    assert max(map(compute_relative_error, actual, expected, strict=True)) < TOLERANCE


@pytest.mark.parametrize(("height", "width", "stride"), [(2, 1, 1), (4, 2, 1), (4, 2, 2), (7, 3, 2)])
def test_im2col_convolution_matches_pytorch(height, width, stride):
    torch.manual_seed(0)
    assert_patched_convolution_matches_fp64(
        torch.nn.Conv2d(5, 7, 3, stride, 1), torch.randn(3, 5, height, width)
    )


@pytest.mark.parametrize("height", [1, 2, 3, 4, 5, 6, 7, 8, 13, 32])
def test_winograd_convolution_matches_pytorch(height):
    torch.manual_seed(height)
    rng = np.random.default_rng(height)
    for width in (1, 2, *rng.integers(3, 33, 2)):
        conv = torch.nn.Conv2d(*rng.integers(64, 80, 2), 3, padding=1, bias=rng.random() < 0.5)
        x = torch.randn(11, conv.in_channels, height, width)  # large maps are split into uneven chunks
        assert winograd.supports_winograd(conv, x)
        assert_patched_convolution_matches_fp64(conv, x)


def test_patched_convolution_supports_double_backward():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(64, 64, 3, padding=1)
    x = torch.randn(2, 64, 5, 3, requires_grad=True)

    def compute_penalty_gradient():
        [grad_input] = torch.autograd.grad(conv(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(grad_input.square().sum(), conv.weight)[0]

    expected = compute_penalty_gradient()
    patch_cpu_convolutions(conv, bf16=False)
    assert compute_relative_error(compute_penalty_gradient(), expected) < TOLERANCE


def test_patched_convolution_supports_empty_batch():
    conv = torch.nn.Conv2d(64, 64, 3, padding=1)
    patch_cpu_convolutions(conv, bf16=False)
    assert conv(torch.empty(0, 64, 5, 3)).shape == (0, 64, 5, 3)


@torch.no_grad()
def test_fused_resnet_matches_original_across_input_sizes():
    torch.manual_seed(0)
    network = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
    network(torch.randn(4, 3, 64, 32) + 1)  # updates the batch norms' running statistics
    fused = fuse_for_inference(network.eval(), choose_runtime("cpu", "fp32"))
    for shape in ((3, 3, 128, 64), (1, 3, 128, 64), (2, 3, 288, 40), (2, 3, 64, 32)):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        assert compute_relative_error(fused(x), network(x)) < TOLERANCE
