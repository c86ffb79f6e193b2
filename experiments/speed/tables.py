"""The benchmark's result files: one for each table of docs/speed.md, with each round's timings in seconds."""

from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ..record import load_table, save_table


class Measurement(NamedTuple):
    """Seconds in each round, for the feature and for its baseline, and extra columns in the units of their titles."""

    seconds: list[float]
    baseline_seconds: list[float]
    extra_columns: dict[str, float] | None = None


class Table(NamedTuple):
    """The column titles of a table. `ratio` is a key of `_RATIO_FORMATTERS`."""

    subject: str
    feature: str
    baseline: str
    unit: str
    ratio: str


TABLES = {
    "jobs": Table("Job", "Ours", "Reference loop", "s", "Speed-up"),
    "commands": Table("Command", "Alone", "Beside a busy process", "s", "Slowdown"),
    "reference": Table("Step", "Ours", "Reference loop", "ms", "Speed-up"),
    "runs": Table("Run", "Protected", "Unprotected", "s", "Extra time"),
    "interfaces": Table("Run", "Protected", "Unprotected", "s", "Extra time"),
    "steps": Table("Step", "With it", "Without", "ms", "Extra time"),
    "updates": Table("Images", "Memory update", "One epoch on them", "s", "In epochs"),
    "inference": Table("Network", "Sparse", "Dense network", "ms", "Speed-up"),
}
# Each takes the feature's time divided by the baseline's.
_RATIO_FORMATTERS = {
    "Speed-up": lambda ratio: f"{1 / ratio:.1f}×",
    "Slowdown": lambda ratio: f"{1 / ratio:.1f}×",
    "Extra time": lambda ratio: f"{ratio - 1:+.0%}",
    "In epochs": lambda ratio: f"{ratio:.1f}",
}


def _format_number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _format_row(table: Table, label: str, measurement: Measurement) -> dict[str, str]:
    """The range is that of the ratio over the rounds, or that of the time if there is no baseline."""
    seconds, baseline_seconds, extra_columns = measurement
    scale, format_ratio = 1000 if table.unit == "ms" else 1, _RATIO_FORMATTERS[table.ratio]
    ratios = sorted(ours / baseline for ours, baseline in zip(seconds, baseline_seconds, strict=False))
    bounds = [format_ratio(ratio) for ratio in ratios] or [_format_number(scale * value) for value in seconds]
    bounds.sort(key=lambda text: float(text.rstrip("×%").replace(",", "")))
    return {
        table.subject: label,
        f"{table.feature} ({table.unit})": _format_number(scale * median(seconds)),
        f"{table.baseline} ({table.unit})": _format_number(scale * median(baseline_seconds)) if ratios else "",
        **{title: _format_number(value) for title, value in (extra_columns or {}).items()},
        table.ratio: format_ratio(median(ratios)) if ratios else "",
        "Range": f"{bounds[0]} to {bounds[-1]}" if len(bounds) > 1 else "one round",
    }


def record_measurement(path: Path, label: str, hardware: str, measurement: Measurement) -> list[dict[str, str]]:
    """Adds one measurement to the file of its table, and returns the table.

    Measurements from other hardware are dropped, so that a table never mixes two machines.
    """
    stored: dict[str, Any] = load_table(path) if path.exists() else {}
    rounds = (stored.get("rounds", {}) if stored.get("hardware") == hardware else {}) | {label: measurement}
    rows = [_format_row(TABLES[path.stem], name, Measurement(*values)) for name, values in rounds.items()]
    save_table(path, rows, hardware=hardware, rounds=rounds)
    return rows
