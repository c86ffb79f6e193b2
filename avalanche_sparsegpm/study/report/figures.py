"""Plots the paper's Figures 2 to 6 from result files. A plot function returns None if its data are missing."""

import base64
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from ..results.metrics import Matrix, compute_accuracy_curve, compute_final_accuracy, is_fully_evaluated
from ..results.rows import Row

_DPI = 130
_STYLE: Any = {
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _create_panels(
    count: int, max_columns: int = 4, size: tuple[float, float] = (3.4, 3.3)
) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(count / max_columns)
    column_count = math.ceil(count / row_count)
    figure = Figure(figsize=(size[0] * column_count + 0.8, size[1] * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}


def _add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    wrapped = [textwrap.fill(label, 30) for label in labels]
    legend = figure.legend(handles, ["x"] * len(labels), loc="outside right upper", frameon=False)
    for text, label in zip(legend.get_texts(), wrapped, strict=True):  # matplotlib hides labels starting with _
        text.set_text(label)
    width, height = figure.get_size_inches()
    figure.set_size_inches(width + 2, max(height, 0.24 * sum(label.count("\n") + 1 for label in wrapped) + 0.4))


def _filter_full_matrix_runs(rows: Sequence[Row]) -> list[Row]:
    """Keeps only the runs that evaluated every earlier task after each task."""
    filtered = (replace(row, runs=[run for run in row.finished if is_fully_evaluated(run.accuracy)]) for row in rows)
    return [row for row in filtered if row.runs]


def _filter_sequential_rows(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if len(row.finished[0].accuracy) > 1]


def plot_accuracy_curves(rows: Sequence[Row]) -> Figure | None:
    if not _filter_sequential_rows(rows := _filter_full_matrix_runs(rows)):
        return None
    figure, (axes,) = _create_panels(1, size=(5, 3.8))
    handles = []
    for index, row in enumerate(rows):
        curves = np.array([compute_accuracy_curve(result.accuracy) for result in row.finished])
        mean, deviation, tasks = curves.mean(0), curves.std(0), np.arange(1, curves.shape[1] + 1)
        if len(tasks) == 1:
            handles.append(axes.axhline(mean[0], color=_get_line_style(index)["color"], linestyle="-."))
        else:
            handles += axes.plot(tasks, mean, **_get_line_style(index))
            axes.fill_between(
                tasks, mean - deviation, mean + deviation, color=_get_line_style(index)["color"], alpha=0.2, lw=0
            )
    axes.set(xlabel="Tasks seen", ylabel="Mean accuracy on the tasks seen (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(figure, handles, [row.label for row in rows])
    return figure


def _pad_to_square(matrix: Matrix) -> np.ndarray:
    square = np.full((len(matrix), len(matrix)), np.nan)
    for stage, scores in enumerate(matrix):
        square[stage, : len(scores)] = scores
    return square


def plot_accuracy_matrices(rows: Sequence[Row]) -> Figure | None:
    if not (rows := _filter_sequential_rows(_filter_full_matrix_runs(rows))):
        return None
    matrices = [np.mean([_pad_to_square(result.accuracy) for result in row.finished], axis=0) for row in rows]
    lowest = min(90, 10 * math.floor(min(np.nanmin(matrix) for matrix in matrices) / 10))
    figure, panels = _create_panels(len(rows))
    for axes, row, matrix in zip(panels, rows, matrices, strict=True):
        edge = len(matrix) + 0.5
        image = axes.imshow(matrix, vmin=lowest, vmax=100, extent=(0.5, edge, edge, 0.5), interpolation="nearest")
        axes.set(title=textwrap.fill(row.label, 32), xlabel="Tested on task", ylabel="After training task")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    figure.colorbar(image, ax=panels, label="Accuracy (%)", shrink=0.8)
    return figure


def plot_decision_boundaries(rows: Sequence[Row]) -> Figure | None:
    boundaries = [(row, boundary) for row in rows if (boundary := row.finished[0].boundary)]
    if not boundaries:
        return None
    figure, panels = _create_panels(len(boundaries), size=(3.2, 3.6))
    for axes, (row, boundary) in zip(panels, boundaries, strict=True):
        classes = np.unpackbits(np.frombuffer(base64.b64decode(boundary.grid), np.uint8))
        side, extent, points = math.isqrt(len(classes)), boundary.extent, np.array(boundary.points)
        regions = ListedColormap(["#c6dbef", "#fdd9b5"])
        axes.imshow(classes.reshape(side, side), regions, vmin=0, vmax=1, origin="lower", extent=(-extent, extent) * 2)
        axes.scatter(points[:, 0], points[:, 1], s=5, c=np.where(points[:, 2], "#d95f02", "#1f5fa4"), linewidths=0)
        axes.set_title(
            f"{textwrap.fill(row.label, 30)}\n{compute_final_accuracy(row.finished[0].accuracy):.1f}% (seed 0)"
        )
        axes.set_axis_off()
    return figure


def plot_subspaces(rows: Sequence[Row]) -> Figure | None:
    """After the first task, methods differ only in their gates, so duplicate curves are plotted once."""
    distinct: dict[str, Row] = {}
    for row in rows:
        if row.finished[0].subspaces:
            distinct.setdefault(str(row.finished[0].subspaces), row)
    if not (rows := list(distinct.values())):
        return None
    layers = list(rows[0].finished[0].subspaces)[:3]
    figure, panels = _create_panels(2 * len(layers), 2, size=(3.8, 2.8))
    handles = {}
    for layer, curves, bars in zip(layers, panels[::2], panels[1::2], strict=True):
        for index, row in enumerate(rows):
            if entries := [r.subspaces[layer] for r in row.finished if layer in r.subspaces]:
                variance = np.mean([entry.captured_variance for entry in entries], axis=0)
                (handles[index],) = curves.plot(range(1, len(variance) + 1), variance, **_get_line_style(index))
                thresholds = list(entries[0].dimension)
                positions = np.arange(len(thresholds)) + 0.8 * ((index + 0.5) / len(rows) - 0.5)
                heights = np.mean([list(entry.dimension.values()) for entry in entries], axis=0)
                bars.bar(positions, heights, 0.8 / len(rows), color=_get_line_style(index)["color"])
                bars.set_xticks(range(len(thresholds)), thresholds)
        curves.set(title=f"Inputs of {layer}, first task", xlabel="Directions", ylabel="Captured variance")
        bars.set(title=f"Inputs of {layer}, first task", xlabel="Threshold", ylabel="Subspace dimension")
    _add_legend(figure, list(handles.values()), [rows[index].label for index in handles])
    return figure


def plot_overlap(rows: Sequence[Row]) -> Figure | None:
    series: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        setup, parts = row.setup, row.setup["method"].split("+")
        if "rd" not in parts:
            family = "+".join(part for part in parts if part != "hd") + (f", k={setup['k']}" if setup.get("k") else "")
            for result in row.finished:
                for site, divergence in result.overlap.items():
                    series[f"{site} ({family or 'dense'})"][setup.get("alpha", 0.0)].append(divergence)
    if not (series := {label: points for label, points in series.items() if len(points) > 1}):
        return None
    figure, (axes,) = _create_panels(1, size=(4.6, 3.6))
    handles = []
    for index, points in enumerate(series.values()):
        alphas = sorted(points)
        means, deviations = ([measure(points[alpha]) for alpha in alphas] for measure in (np.mean, np.std))
        handles.append(axes.errorbar(alphas, means, deviations, marker="o", capsize=3, **_get_line_style(index)))
    axes.set(xlabel="Dropout α", ylabel="Jensen-Shannon divergence, tasks 1 and 2", title="Higher is less overlap")
    _add_legend(figure, handles, list(series))
    return figure


# Keyed by file name stem.
FIGURES: dict[str, Callable[[Sequence[Row]], Figure | None]] = {
    "accuracy_curves": plot_accuracy_curves,
    "accuracy_matrices": plot_accuracy_matrices,
    "decision_boundaries": plot_decision_boundaries,
    "subspaces": plot_subspaces,
    "overlap": plot_overlap,
}


def _freeze_layout(figure: Figure) -> Bbox:
    """Computes the layout once for all formats, and returns the bounds of the content, in inches."""
    figure.set_dpi(_DPI)
    FigureCanvasAgg(figure)
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    return figure.get_tightbbox().padded(matplotlib.rcParams["savefig.pad_inches"])


def draw_figures(rows: Sequence[Row], directory: Path, formats: Sequence[str] = ("png", "pdf")) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_STYLE):
        for name, plot in FIGURES.items():
            for stale in (directory / f"{name}.{suffix}" for suffix in formats):
                stale.unlink(missing_ok=True)
            if figure := plot([row for row in rows if row.finished and not row.outdated]):
                bounds = _freeze_layout(figure)
                for suffix in formats:
                    figure.savefig(directory / f"{name}.{suffix}", dpi=_DPI, bbox_inches=bounds)
