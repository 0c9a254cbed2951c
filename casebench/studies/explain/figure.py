"""The figure of `explain`: heat maps between each query and its match, above the regions' support."""

import math
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure, SubFigure

from casebench.core.files import atomic_write, sanitize_filename
from casebench.datasets.contact_sheet import CELL_SIZE
from casebench.datasets.dataset import Dataset
from casebench.datasets.images import read_model_input, resize_image, to_grey
from casebench.report.charts import METADATA_BY_SUFFIX
from casebench.report.probe.chart import ERROR_BAR_STYLE
from casebench.studies.explain.results import Example, Explanation, RegionSummary

EXAMPLES_PER_ROW = 3
PANEL_NAMES = ("query", "heat map", "match")
COLOUR_MAP = colormaps["bwr"]
SATURATION_QUANTILE = 0.995  # of the absolute values, so that a few pixels do not set the colour scale
MAX_OPACITY = 0.85


def write_figure(path: Path, explanation: Explanation, dataset: Dataset, grey: bool) -> None:
    """Write the figure to `path`, in the format that its suffix names."""
    suffix = path.suffix.lower()
    figure = plot_explanation(explanation, dataset, grey)
    with atomic_write(path) as file, rc_context({"svg.hashsalt": "casebench"}):
        figure.savefig(file, format=suffix[1:], dpi=130, metadata=METADATA_BY_SUFFIX[suffix])


def plot_explanation(explanation: Explanation, dataset: Dataset, grey: bool) -> Figure:
    """Plot `explanation`. If `dataset.forbids_display`, the heat maps appear without the images."""
    row_count = math.ceil(len(explanation.examples) / EXAMPLES_PER_ROW)
    heights = [2.65 * row_count + 0.6] if row_count else []
    if explanation.regions:
        heights.append(2.4)
    figure = Figure(figsize=(10, sum(heights) + 0.6))
    figure.set_layout_engine("constrained", w_pad=0.06, h_pad=0.09)
    title = f"What supports the matches of {explanation.model} on {explanation.dataset}"
    figure.suptitle(sanitize_filename(f"{title}\n{explanation.describe_pairs()}"), parse_math=False)
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if dataset.forbids_display:
        figure.supxlabel("The dataset's terms forbid showing its images.", fontsize=9)
    if row_count:
        _plot_examples(subfigures[0], explanation.examples, row_count, dataset, grey)
    if explanation.regions:
        _plot_regions(subfigures[-1].subplots(), explanation.regions)
    return figure


def _plot_examples(
    figure: SubFigure, examples: list[Example], row_count: int, dataset: Dataset, grey: bool
) -> None:
    # In percent of the margin's unit for 1% of the image's area, which does not depend on the resolution.
    densities = [example.heat_map * example.heat_map.size for example in examples]
    magnitudes = np.abs(np.concatenate(densities, axis=None))
    limit = float(np.quantile(magnitudes, SATURATION_QUANTILE) or magnitudes.max() or 1)
    grid = figure.subplots(row_count, EXAMPLES_PER_ROW, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, example, density in zip(grid.flat, examples, densities, strict=False):
        if dataset.forbids_display:
            query = match = np.full((*CELL_SIZE[::-1], 3), 225, np.uint8)
        else:
            query, match = (
                read_model_input(dataset.root / path, CELL_SIZE, grey=grey)
                for path in (example.query, example.match)
            )
        axes.imshow(np.hstack([query, _overlay_heat_map(query, density / limit), match]))
        title = f"margin {100 * example.margin:z.0f}, from {100 * example.baseline:z.0f} if all is hidden"
        axes.set_title(title, fontsize=10, pad=3)
        for index, name in enumerate(PANEL_NAMES):
            x = (index + 0.5) / len(PANEL_NAMES)
            axes.text(x, -0.015, name, transform=axes.transAxes, ha="center", va="top", fontsize=8)
    colour_bar = figure.colorbar(
        ScalarMappable(Normalize(-limit, limit), COLOUR_MAP),
        ax=grid,
        location="bottom",
        shrink=0.5,
        aspect=45,
        pad=0.02,
        extend="both",
    )
    colour_bar.set_label("margin per 1% of the image: blue opposes the match, red supports it", fontsize=9)


def _overlay_heat_map(image: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a low-contrast grey `image` under the colours of `values`, which saturate at -1 and 1."""
    values = resize_image(values.astype(np.float32), CELL_SIZE).clip(-1, 1)
    opacity = MAX_OPACITY * np.abs(values)[..., None]
    colours = COLOUR_MAP((values > 0).astype(float), bytes=True)[..., :3]
    return ((1 - opacity) * (127 + to_grey(image) / 2) + opacity * colours).astype(np.uint8)


def _plot_regions(axes: Axes, regions: dict[str, RegionSummary]) -> None:
    for offset, name, colour in ((-0.2, "support", "#d6404e"), (0.2, "area", "#8a94a3")):
        estimates = [getattr(summary, name) for summary in regions.values()]
        if None in estimates:
            continue
        values, lows, highs = (
            100 * np.array([[estimate.value, *estimate.interval] for estimate in estimates]).T
        )
        bars = axes.bar(
            np.arange(len(regions)) + offset,
            values,
            0.4,
            yerr=np.abs([values - lows, highs - values]),
            color=colour,
            label=f"share of the {name}",
            error_kw=ERROR_BAR_STYLE,
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=9)
    axes.set_xticks(range(len(regions)), list(regions))
    axes.set(ylabel="%, with 95% intervals", ylim=(0, 110))
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.95))
    axes.spines[["top", "right"]].set_visible(False)
