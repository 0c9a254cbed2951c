"""Plots of a run: its loss curves and its generator's samples."""

import math
from io import BytesIO

import polars as pl
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from casebench.training.batch_loader import BatchLoader
from casebench.training.trainer import Trainer

MAX_PLOT_COLUMNS = 4
SMOOTHING_FRACTION = 0.02  # the moving average's window, as a fraction of the steps
SAMPLE_COUNT = 12
SAMPLE_WIDTH = 96  # pixels
SAMPLE_HEIGHT = 192
SAMPLE_ROW_LABELS = ("target", "colours from", "generated")
DPI = 100


def plot_loss_curves(losses: pl.DataFrame, validation: pl.DataFrame | None = None) -> bytes:
    """Return a PNG that plots each column of `losses`, and any `validation` scores, against "step"."""
    names = losses.columns[1:]
    plot_count = len(names) + (validation is not None)
    column_count = min(plot_count, MAX_PLOT_COLUMNS)
    row_count = math.ceil(plot_count / column_count)
    window_size = max(round(SMOOTHING_FRACTION * len(losses)), 1)
    figure = Figure((3.2 * column_count, 2.6 * row_count), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(row_count, column_count, index, title=name, xlabel="step")
        moving_average = losses[name].rolling_mean(window_size, min_samples=1, center=True)
        axes.plot(losses["step"], losses[name], color="#b8cce4", linewidth=0.6)
        axes.plot(losses["step"], moving_average, color="#1f4e8c")
        axes.set(xlim=(0, len(losses)), ylim=(0, None))
    if validation is not None:
        axes = figure.add_subplot(row_count, column_count, plot_count, title="validation (%)", xlabel="step")
        axes.plot(
            validation["step"],
            100 * validation["rank1"],
            "s--",
            color="#c26a1b",
            label="rank-1",
            clip_on=False,
        )
        axes.plot(
            validation["step"], 100 * validation["mAP"], "o-", color="#1f4e8c", label="mAP", clip_on=False
        )
        axes.set(xlim=(0, len(losses)), ylim=(0, None))
        axes.legend()
    return _encode_figure(figure)


@torch.no_grad()
def generate_samples(trainer: Trainer, loader: BatchLoader, batch_count: int) -> list[Tensor]:
    """Return the generator's targets, colour sources and outputs, or [] if the method has no generator.

    Every call uses the same `batch_count` batches, without augmentation.
    """
    outputs = []
    trainer.method.eval()
    for seed in range(batch_count):
        batch = loader.sample_batch(seed).to(trainer.runtime.device)
        with trainer.runtime.autocast():
            output = trainer.method.reconstruct(batch)
        if output is None:
            break
        outputs.append(output)
    trainer.method.train()
    return [torch.cat(tensors).cpu() for tensors in zip(*outputs, strict=True)]


def compute_generator_metrics(targets: Tensor, generated: Tensor) -> dict[str, float]:
    """Return the L1 error of `generated`, and as a baseline that of the mean target, on [-1, 1]."""
    return {
        "generator_l1": round((generated - targets).abs().mean().item(), 4),
        "mean_image_l1": round((targets.mean(0) - targets).abs().mean().item(), 4),
    }


def plot_generator_samples(targets: Tensor, colour_sources: Tensor, generated: Tensor) -> bytes:
    """Return a PNG with one row of evenly spaced samples from each argument."""
    row_count = len(SAMPLE_ROW_LABELS)
    figure = Figure(
        (SAMPLE_COUNT * SAMPLE_WIDTH / DPI + 0.3, row_count * SAMPLE_HEIGHT / DPI), layout="constrained"
    )
    rows = zip(SAMPLE_ROW_LABELS, (targets, colour_sources, generated), strict=True)
    for index, (label, images) in enumerate(rows, 1):
        samples = images[:: max(len(images) // SAMPLE_COUNT, 1)][:SAMPLE_COUNT]
        pixels = (127.5 * torch.cat(list(samples), 2) + 128).byte().permute(1, 2, 0)
        axes = figure.add_subplot(row_count, 1, index, ylabel=label, xticks=[], yticks=[])
        axes.imshow(Image.fromarray(pixels.numpy()), interpolation="bilinear")
    return _encode_figure(figure)


def _encode_figure(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI)
    return buffer.getvalue()
