"""Image generators. Their outputs are in [-1, 1]."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, group_norm, interpolate

from casebench.methods.nn.discriminators import build_downsampling_stack

INITIAL_GRID = (4, 2)  # rows, columns
CHROMA_GRID = (16, 8)
CHANNEL_MULTIPLIERS = (16, 8, 4, 2, 1, 1)  # of `base_channels`, for each block's output
CHROMA_TO_RGB = ((0.140, 0.0), (-0.071, -0.034), (0.0, 0.177))  # a tenth of JPEG's Cr and Cb coefficients


class Generator(nn.Module):
    """Generate images in [-1, 1] from a shape feature map and a colour feature vector."""

    chroma_to_rgb: Tensor

    def __init__(
        self, shape_dim: int, colour_dim: int, base_channels: int, height: int, from_map: bool = False
    ) -> None:
        super().__init__()
        self.from_map = from_map
        self.shape_norm = nn.BatchNorm2d(shape_dim)
        self.colour_norm = nn.BatchNorm1d(colour_dim)
        channel_counts = [base_channels * factor for factor in (CHANNEL_MULTIPLIERS[0], *CHANNEL_MULTIPLIERS)]
        cells_per_code = 1 if from_map else INITIAL_GRID[0] * INITIAL_GRID[1]
        self.start = nn.Linear(shape_dim + colour_dim, channel_counts[0] * cells_per_code)
        upsampling_count = (height // INITIAL_GRID[0]).bit_length() - 1
        first_upsampling_index = len(CHANNEL_MULTIPLIERS) - upsampling_count
        self.blocks = nn.Sequential(
            *(
                _ResidualBlock(in_channels, out_channels, upsample=index >= first_upsampling_index)
                for index, (in_channels, out_channels) in enumerate(pairwise(channel_counts))
            )
        )
        self.finish = nn.Sequential(
            nn.BatchNorm2d(base_channels), nn.ReLU(inplace=True), nn.Conv2d(base_channels, 3, 3, padding=1)
        )
        # Luma dominates the L1 loss, so the blocks' output stays grey. Chroma has this linear shortcut.
        self.tint = nn.Linear(colour_dim, 2 * CHROMA_GRID[0] * CHROMA_GRID[1], bias=False)
        nn.init.zeros_(self.tint.weight)
        self.register_buffer("chroma_to_rgb", torch.tensor(CHROMA_TO_RGB).T, persistent=False)

    def forward(self, shape_map: Tensor, colour: Tensor) -> Tensor:
        shape = adaptive_avg_pool2d(shape_map.float(), INITIAL_GRID if self.from_map else 1)
        shape = self.shape_norm(shape).permute(0, 2, 3, 1)
        colour = self.colour_norm(colour)
        code = torch.cat([shape, colour[:, None, None].expand(*shape.shape[:3], -1)], 3)
        initial_map = self.start(code).view(len(code), *INITIAL_GRID, -1).permute(0, 3, 1, 2)
        images: Tensor = self.finish(self.blocks(initial_map)).float()
        chroma = self.tint(colour).view(-1, *CHROMA_GRID, 2) @ self.chroma_to_rgb
        chroma = interpolate(chroma.float().permute(0, 3, 1, 2), images.shape[2:], mode="bilinear")
        return (images + chroma).tanh()


class _ResidualBlock(nn.Module):
    """A pre-activation residual block that may double the resolution."""

    def __init__(self, in_channels: int, out_channels: int, upsample: bool) -> None:
        super().__init__()
        self.upsample = upsample
        self.enter = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        self.path = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        )
        self.skip = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        activations = self.enter(x)
        shortcut = self.skip(x)  # a 1x1 convolution commutes with upsampling, and is cheaper before it
        if self.upsample:
            activations = interpolate(activations, scale_factor=2)
            shortcut = interpolate(shortcut, scale_factor=2)
        output: Tensor = self.path(activations) + shortcut
        return output


class ChannelMixingGenerator(nn.Module):
    """Apply an affine map of the RGB channels, predicted for each patch. Edges stay sharp."""

    def __init__(self, base_channels: int, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        output_layer = nn.Conv2d(4 * base_channels, 4 * out_channels, 3, padding=1)
        self.mixer = build_downsampling_stack(3, 2 * base_channels, 4 * base_channels).append(output_layer)
        initial_map = torch.eye(3, 4) if out_channels == 3 else torch.tensor([1 / 3, 1 / 3, 1 / 3, 0])
        nn.init.zeros_(output_layer.weight)
        output_layer.bias = nn.Parameter(initial_map.flatten())

    def forward(self, images: Tensor) -> Tensor:
        coefficients = interpolate(self.mixer(images).float(), images.shape[2:], mode="bilinear")
        red, green, blue, offset = coefficients.unflatten(1, (self.out_channels, 4)).unbind(2)
        output = red * images[:, :1] + green * images[:, 1:2] + blue * images[:, 2:] + offset
        return output.clamp(-1, 1).expand_as(images)


class AdainGenerator(nn.Module):
    """Generate a grey image's structure in the appearance of a code, by adaptive instance normalization."""

    BLOCK_COUNT = 2  # residual blocks, of two convolutions each

    def __init__(self, code_dim: int, base_channels: int) -> None:
        super().__init__()
        hidden_channels = 8 * base_channels
        convolution_count = 2 * self.BLOCK_COUNT
        self.structure = build_downsampling_stack(1, 4 * base_channels, hidden_channels)
        self.styles = nn.Sequential(
            nn.BatchNorm1d(code_dim),
            nn.Linear(code_dim, 256),
            nn.ReLU(),
            nn.Linear(256, 2 * convolution_count * hidden_channels),  # a scale and a shift per channel
        )
        self.convolutions = nn.ModuleList(
            nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1, bias=False)
            for _ in range(convolution_count)
        )
        self.finish = nn.Sequential(
            nn.Upsample(scale_factor=2),
            nn.Conv2d(hidden_channels, 2 * base_channels, 3, padding=1),
            nn.ReLU(),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(2 * base_channels, 3, 3, padding=1),
        )

    def forward(self, grey_images: Tensor, codes: Tensor) -> Tensor:
        shortcut = x = self.structure(grey_images)
        styles = self.styles(codes).view(len(x), len(self.convolutions), 2, -1, 1, 1).unbind(1)
        for index, (convolution, style) in enumerate(zip(self.convolutions, styles, strict=True)):
            x = group_norm(convolution(x), x.shape[1]) * (1 + style[:, 0]) + style[:, 1]
            if index % 2:
                shortcut = x = shortcut + x
            else:
                x = x.relu()
        images: Tensor = self.finish(x).float().tanh()
        return images
