"""Computes and formats the columns of a study's table."""

import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scipy import stats

from ...argument_validation import create_unknown_name_error
from ..results import metrics
from ..results.result import Result
from ..results.rows import Row
from ..spec.table import Column, Table

Cells = list[dict[str, str]]
ColumnValues = dict[str, float | None]


class BestCell(str):
    """A cell with the best value of its column, rendered in bold."""


class _ScoreColumn(NamedTuple):
    title: str
    compute: Callable[[Result], float | None]
    select_best: Callable[..., float] = max


class _CostColumn(NamedTuple):
    title: str
    field: str
    scale: float
    decimals: int


_SCORES: dict[Column, _ScoreColumn] = {
    "acc": _ScoreColumn("ACC", lambda result: metrics.compute_final_accuracy(result.accuracy)),
    "bwt": _ScoreColumn("BWT", lambda result: metrics.compute_backward_transfer(result.accuracy)),
    "forgetting": _ScoreColumn("Forgetting", lambda result: metrics.compute_forgetting(result.accuracy), min),
    "aia": _ScoreColumn("AIA", lambda result: metrics.compute_incremental_accuracy(result.accuracy)),
    "la": _ScoreColumn("LA", lambda result: metrics.compute_learning_accuracy(result.accuracy)),
    "fwt": _ScoreColumn(
        "FWT", lambda result: metrics.compute_forward_transfer(result.before_training, result.untrained)
    ),
}
_COSTS: dict[Column, _CostColumn] = {
    "time": _CostColumn("Train (s)", "train_seconds", 1.0, 0),
    "stored": _CostColumn("Stored (MB)", "stored_bytes", 1e-6, 1),
    "macs": _CostColumn("MACs (k)", "macs", 1e-3, 0),
    "latency": _CostColumn("Latency (us)", "latency_us", 1.0, 0),
}
_OMITTED_IF_EMPTY = ("Published ACC", "Published BWT", "Status")


def _collect_seed_values(row: Row, measure: Callable[[Result], float | None]) -> list[float]:
    """Returns an empty list unless every finished seed has a value, so that a mean is always over n seeds."""
    values = [value for result in row.finished if (value := measure(result)) is not None]
    return values if len(values) == len(row.finished) else []


def _compute_mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _get_accuracy_by_seed(row: Row) -> dict[int, float]:
    return {result.run.seed: metrics.compute_final_accuracy(result.accuracy) for result in row.finished}


def format_status(row: Row) -> str:
    status_counts = Counter(result.status for result in row.runs if result.status != "finished")
    descriptions = [f"{count} {status}" for status, count in sorted(status_counts.items())]
    return ", ".join(descriptions + ["outdated"] * row.outdated)


def _is_ranked(row: Row) -> bool:
    """Excludes joint training (an upper bound), outdated rows, and rows with unfinished runs (survivorship bias)."""
    return not format_status(row) and "joint" not in row.runs[0].run.parts


def find_reference_row(rows: Sequence[Row], table: Table) -> Row | None:
    """Returns the reference row of the paired t-test."""
    if table.compare_to is None:
        return max(
            filter(_is_ranked, rows),
            key=lambda row: statistics.fmean(_get_accuracy_by_seed(row).values()),
            default=None,
        )
    matches = [row for row in rows if row.label == table.compare_to]
    matches = matches or [row for row in rows if row.label.startswith(f"{table.compare_to} (") and not row.outdated]
    if not matches:
        raise create_unknown_name_error("label for compare_to:", table.compare_to, [row.label for row in rows])
    return matches[-1]  # the row of the latest study


def compute_confidence_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Returns the 95% Student's t interval for the mean."""
    if len(values) < 2:
        return None
    half_width = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return statistics.fmean(values) - half_width, statistics.fmean(values) + half_width


def compute_paired_p_value(row: Row, reference: Row | None) -> float | None:
    """Runs a two-sided paired t-test on ACC, over the seeds that both rows finished."""
    if reference is None or row is reference or row.outdated or not row.is_comparable_to(reference):
        return None
    accuracies, reference_accuracies = _get_accuracy_by_seed(row), _get_accuracy_by_seed(reference)
    differences = [accuracies[seed] - reference_accuracies[seed] for seed in accuracies if seed in reference_accuracies]
    if len(differences) < 2:
        return None
    if not any(differences):
        return 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # scipy warns if the differences have zero variance
        return float(stats.ttest_1samp(differences, 0).pvalue)


def compute_column_values(column: Column, row: Row, reference: Row | None) -> ColumnValues:
    """Returns the values of `column` for `row`, keyed by CSV column name."""
    if column in _SCORES:
        values = _collect_seed_values(row, _SCORES[column].compute)
        return {column: _compute_mean(values), f"{column}_std": statistics.stdev(values) if len(values) > 1 else None}
    if column in _COSTS:
        field = _COSTS[column].field
        return {field: _compute_mean(_collect_seed_values(row, lambda result: getattr(result, field)))}
    if column == "published":
        acc, bwt = (row.published.acc, row.published.bwt) if row.published else (None, None)
        return {"published_acc": acc, "published_bwt": bwt}
    if column == "ci":
        low, high = compute_confidence_interval(list(_get_accuracy_by_seed(row).values())) or (None, None)
        return {"acc_ci_low": low, "acc_ci_high": high}
    if column == "p":
        return {"p": compute_paired_p_value(row, reference)}
    return {"n": len(row.finished)}


def format_mean_std(mean: float | None, deviation: float | None = None) -> str:
    return "" if mean is None else f"{mean:z.2f}" + ("" if deviation is None else f" ± {deviation:.2f}")


def _format_column(column: Column, values: ColumnValues, reference: Row | None) -> dict[str, str]:
    first, *others = values.values()
    if column in _SCORES:
        return {_SCORES[column].title: format_mean_std(first, *others)}
    if column in _COSTS:
        cost = _COSTS[column]
        return {cost.title: "" if first is None else f"{first * cost.scale:.{cost.decimals}f}"}
    if column == "published":
        return {"Published ACC": format_mean_std(first), "Published BWT": format_mean_std(others[0])}
    if column == "ci":
        return {"ACC 95% CI": "" if first is None else f"[{format_mean_std(first)}, {format_mean_std(others[0])}]"}
    if column == "p":
        title = "p" if reference is None else f"p vs {format_label(reference)}"
        return {title: "" if first is None else "<0.001" if first < 0.001 else f"{first:.3f}"}
    return {"n": str(first)}


def format_label(row: Row) -> str:
    return "".join(filter(str.isprintable, " ".join(row.label.split())))


def _mark_best_cells(column: Column, rows: Sequence[Row], lines: Cells) -> None:
    """Compares means at the printed precision, and only among comparable rows."""
    score = _SCORES[column]
    candidates = [
        (row, line, round(statistics.fmean(values), 2))
        for row, line in zip(rows, lines, strict=True)
        if _is_ranked(row) and (values := _collect_seed_values(row, score.compute))
    ]
    for row, line, mean in candidates:
        means = [other_mean for other, _, other_mean in candidates if row.is_comparable_to(other)]
        if len(means) > 1 and mean == score.select_best(means):
            line[score.title] = BestCell(line[score.title])


def build_cells(rows: Sequence[Row], table: Table | None = None) -> Cells:
    """Builds the formatted table. If `table` is None, it has the default columns and no `BestCell`."""
    table = table or Table(mark_best=False)
    reference = find_reference_row(rows, table) if "p" in table.columns else None
    lines = []
    for row in rows:
        line = {"Method": format_label(row)}
        for column in table.columns:
            line |= _format_column(column, compute_column_values(column, row, reference), reference)
        lines.append(line | {"Status": format_status(row)})
    for column in table.columns:
        if table.mark_best and column in _SCORES:
            _mark_best_cells(column, rows, lines)
    empty_titles = [title for title in _OMITTED_IF_EMPTY if not any(line.get(title) for line in lines)]
    return [{title: cell for title, cell in line.items() if title not in empty_titles} for line in lines]
