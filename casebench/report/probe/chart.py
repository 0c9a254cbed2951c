"""The probe's chart: each model's identity-versus-clothes preference, and its shift for each factor."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from casebench.core.files import atomic_write
from casebench.report.charts import METADATA_BY_SUFFIX
from casebench.report.output_paths import check_suffix

COLOURS = ("#8a94a3", "#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#1c2430")
HATCHES = ("", "////", "....", "xxxx", "\\" * 4, "----", "oo")  # they tell the models apart in greyscale
FACTORS_BY_PANEL = {
    "The person should move it": ("hair", "skin", "body shape"),
    "The clothes should not": ("clothes colour", "garment"),
    "The scene should not": ("backdrop", "light", "view", "pose"),
}
MAX_NAME_LENGTH = 32
ERROR_BAR_STYLE = {"elinewidth": 0.9, "ecolor": "#1c2430"}


def check_chart_suffix(path: Path) -> None:
    check_suffix(path, tuple(METADATA_BY_SUFFIX))


def write_probe_chart(path: Path, probe: dict[str, Any]) -> None:
    """Write the chart of `probe` to `path`, in the format that its suffix names."""
    check_chart_suffix(path)
    suffix = path.suffix.lower()
    with atomic_write(path) as file, rc_context({"svg.hashsalt": "casebench"}):
        plot_probe(probe).savefig(file, format=suffix[1:], dpi=150, metadata=METADATA_BY_SUFFIX[suffix])


def plot_probe(probe: dict[str, Any]) -> Figure:
    """Plot `probe`, the output of `probe --json`."""
    models = probe["models"]
    heights = [0.95 + 0.32 * len(models), 3.4]
    figure = Figure(figsize=(9.5, sum(heights)))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.08)
    grid_spec = figure.add_gridspec(2, height_ratios=heights)
    choice_figure = figure.add_subfigure(grid_spec[0])
    shift_figure = figure.add_subfigure(grid_spec[1])
    for subfigure, title in (
        (choice_figure, "The same person in other clothes, or another person in the same clothes?"),
        (shift_figure, "How far each change alone moves the embedding"),
    ):
        subfigure.suptitle(title, x=0.01, ha="left", fontsize=12, weight="bold")
    _plot_choices(choice_figure.subplots(), models)
    width_ratios = [len(factors) for factors in FACTORS_BY_PANEL.values()]
    panels = shift_figure.subplots(1, len(FACTORS_BY_PANEL), sharey=True, width_ratios=width_ratios)
    for axes, (title, factors) in zip(panels, FACTORS_BY_PANEL.items(), strict=True):
        _plot_shifts(axes, models, factors)
        axes.set_title(title, fontsize=10, color="#5b6675")
    panels[0].set_ylabel("shift (unrelated image = 100)")
    panels[0].set_ylim(0, max(100, panels[0].get_ylim()[1]))
    bar_containers = panels[-1].containers[1::2]  # each follows the container of its error bars
    legend = panels[-1].legend(bar_containers, _truncate_names(models), frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure


def _plot_choices(axes: Axes, models: list[dict[str, Any]]) -> None:
    values, errors = _compute_error_bars([model["chooses_person"] for model in models])
    row_indices = range(len(models))
    colours = [_get_colour(index) for index in row_indices]
    axes.barh(row_indices, values, height=0.7, xerr=errors, color=colours, error_kw=ERROR_BAR_STYLE)
    for index, value, upper_error in zip(row_indices, values, errors[1], strict=True):
        axes.text(value + upper_error + 0.8, index, f"{value:.1f}%", va="center")
    axes.set_yticks(row_indices, _truncate_names(models), parse_math=False)
    axes.set_xticks(
        [0, 25, 50, 75, 100], ["0%\nthe clothes", "25%", "50%\nno preference", "75%", "100%\nthe person"]
    )
    axes.set(xlim=(0, 108), ylim=(len(models) - 0.5, -0.5))
    axes.spines["bottom"].set_bounds(0, 100)
    axes.axvline(50, color="#5b6675", linestyle=":", linewidth=1, zorder=0)


def _plot_shifts(axes: Axes, models: list[dict[str, Any]], factors: tuple[str, ...]) -> None:
    bar_width = 0.8 / len(models)
    for index, model in enumerate(models):
        values, errors = _compute_error_bars([model["factors"][factor]["shift"] for factor in factors])
        positions = np.arange(len(factors)) - 0.4 + (index + 0.5) * bar_width
        axes.bar(
            positions,
            values,
            bar_width,
            yerr=errors,
            color=_get_colour(index),
            hatch=HATCHES[index % len(HATCHES)],
            hatchcolor="white",
            error_kw=ERROR_BAR_STYLE,
        )
    axes.set_xticks(range(len(factors)), factors, fontsize=9.5)
    axes.grid(axis="y", color="#dde2e8")


def _compute_error_bars(estimates: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of `estimates` and their (2, N) lower and upper errors, in percent."""
    percentages = 100 * np.array([[estimate["value"], *estimate["interval"]] for estimate in estimates]).T
    return percentages[0], np.abs(percentages[1:] - percentages[0])


def _truncate_names(models: list[dict[str, Any]]) -> list[str]:
    names = [model["model"] for model in models]
    return [name if len(name) <= MAX_NAME_LENGTH else f"…{name[1 - MAX_NAME_LENGTH :]}" for name in names]


def _get_colour(model_index: int) -> str:
    return COLOURS[model_index % len(COLOURS)]
