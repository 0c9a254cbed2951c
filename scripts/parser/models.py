"""The parser, its teacher, and shared training code. Both return logits at half the input size."""

from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, one_hot
from torch.optim import AdamW
from torch.optim.lr_scheduler import OneCycleLR

from casebench.recolour.parser import build_network_input
from casebench.recolour.regions import HEIGHT, WIDTH, Region


def build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


class ResidualBlock(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            build_conv_block(channel_count, channel_count), build_conv_block(channel_count, channel_count)[:2]
        )

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.branch(x)).relu()


class UpsampleBlock(nn.Module):
    """Upsample coarse features by 2, and merge them with fine features."""

    def __init__(self, coarse_channels: int, fine_channels: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(coarse_channels, fine_channels, 1)
        self.fusion = build_conv_block(fine_channels, fine_channels)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.fusion(interpolate(self.projection(coarse), scale_factor=2.0) + fine)


class Parser(nn.Module):
    """A U-Net whose input is the output of `build_network_input`."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder_stages = nn.ModuleList(
            [
                build_conv_block(5, 16, 2),
                nn.Sequential(build_conv_block(16, 40, 2), build_conv_block(40, 40)),
                nn.Sequential(build_conv_block(40, 64, 2), ResidualBlock(64)),
                nn.Sequential(build_conv_block(64, 80, 2), ResidualBlock(80), ResidualBlock(80)),
            ]
        )
        self.decoder_stages = nn.ModuleList(
            [UpsampleBlock(80, 64), UpsampleBlock(64, 40), UpsampleBlock(40, 16)]
        )
        self.classifier = nn.Conv2d(16, len(Region), 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := stage(x) for stage in self.encoder_stages]
        for upsample, skip in zip(self.decoder_stages, skips[-2::-1], strict=True):
            x = upsample(x, skip)
        return self.classifier(x)


class TeacherHead(nn.Module):
    """A segmentation head on DINOv2 features, with convolutions over the image to refine boundaries."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(channels, 96), nn.GELU(), nn.Dropout(0.1))
        self.context = ResidualBlock(96)
        self.projection = nn.Conv2d(96, 32, 1)
        self.middle = ResidualBlock(32)
        self.upsample = UpsampleBlock(32, 16)
        self.fine = build_conv_block(5, 16, 2)
        self.coarse = build_conv_block(16, 32, 2)
        self.classifier = nn.Conv2d(16, len(Region), 1)

    def forward(self, x: Tensor, features: Tensor) -> Tensor:
        semantic_features = self.projection(self.context(self.embedding(features).permute(0, 3, 1, 2)))
        semantic_features = interpolate(semantic_features, (HEIGHT // 4, WIDTH // 4), mode="bilinear")
        fine = self.fine(x)
        return self.classifier(self.upsample(self.middle(semantic_features + self.coarse(fine)), fine))


def compute_soft_labels(regions: Tensor) -> Tensor:
    """Convert (N, 128, 64) labels to each region's fraction of each pixel at half size."""
    return avg_pool2d(one_hot(regions.long(), len(Region)).permute(0, 3, 1, 2).float(), 2)


def predict_labels(logits: Tensor) -> np.ndarray:
    return interpolate(logits.float(), scale_factor=2.0, mode="bilinear").argmax(1).byte().numpy()


def build_optimizer(model: nn.Module, lr: float, step_count: int) -> tuple[AdamW, OneCycleLR]:
    optimizer = AdamW(model.parameters(), lr, weight_decay=0.05, fused=True)
    return optimizer, OneCycleLR(optimizer, lr, step_count, pct_start=0.08, anneal_strategy="linear")


def run_optimizer_step(loss: Tensor, optimizer: AdamW, scheduler: OneCycleLR) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()


@torch.no_grad()
def predict_parser_logits(model: Parser, images: np.ndarray) -> Tensor:
    """Return the logits of uint8 `images`, shaped (N, 128, 64, 3)."""
    batches = np.split(images, range(32, len(images), 32))
    return torch.cat([model.eval()(to_input_tensor(batch)) for batch in batches])


def to_input_tensor(images: np.ndarray) -> Tensor:
    return torch.from_numpy(build_network_input(images)).to(memory_format=torch.channels_last)


@torch.no_grad()
def load_parser(path: Path) -> Parser:
    """Load a file that `export_parser` wrote. Its batch norms are folded, so they only add a bias here."""
    graph = onnx.load(path).graph
    tensors = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    parameters = ([tensors[name] for name in node.input[1:]] for node in graph.node if node.op_type == "Conv")
    model = Parser().eval()
    for (convolution, norm), (weight, bias) in zip(_list_convolutions(model), parameters, strict=True):
        convolution.weight.copy_(weight)
        (norm or convolution).bias.copy_(bias)
        if norm:
            norm.running_var -= norm.eps
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def unfold_batch_norms(model: Parser, images: np.ndarray) -> None:
    """Give the batch norms of a loaded `model` the statistics of `images`, without changing its output."""

    def set_statistics(norm: Any, arguments: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(arguments[0], (0, 2, 3))
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
        norm.bias += norm.weight * mean
        norm.weight *= (variance + norm.eps).sqrt()

    with ExitStack() as stack:
        for convolution, norm in _list_convolutions(model):
            if norm:
                # Adam's relative step is inversely proportional to a filter's norm, which folding changed.
                filter_norms = convolution.weight.flatten(1).norm(dim=1).clamp(min=1e-6)
                convolution.weight /= filter_norms[:, None, None, None]
                norm.weight *= filter_norms
                stack.enter_context(norm.register_forward_pre_hook(set_statistics))
        model.eval()(to_input_tensor(images))


def _list_convolutions(model: Parser) -> list[tuple[Any, Any]]:
    """Return the convolutions in execution order, each with the batch norm that follows it, if any."""
    return [
        (layer, next_layer if isinstance(next_layer, nn.BatchNorm2d) else None)
        for layer, next_layer in pairwise([*model.modules(), None])
        if isinstance(layer, nn.Conv2d)
    ]


def export_parser(model: Parser, path: Path) -> None:
    example = torch.from_numpy(build_network_input(np.zeros((1, HEIGHT, WIDTH, 3), np.uint8)))
    unpatched_model = Parser()  # `patch_cpu_convolutions` may have been applied to `model`
    unpatched_model.load_state_dict(model.state_dict())
    torch.onnx.export(unpatched_model.eval(), (example,), path, dynamo=False, opset_version=13)
