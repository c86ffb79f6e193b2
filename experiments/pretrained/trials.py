"""Caches the metrics of each trial in the experiment's result file, so that an interrupted experiment resumes."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from avalanche_sparsegpm.study.report.tables import render_text

from ..record import RESULTS, load_table, save_table

Metrics = dict[str, float]


def add_common_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--out", type=Path, default=RESULTS, help="Output directory. Delete the result file to repeat its trials."
    )(command)
    return click.option("--device", default="cpu")(command)


class TrialCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.metrics: dict[str, Metrics] = load_table(path).get("tries", {}) if path.exists() else {}

    def run_trial(self, name: str, measure: Callable[[], Metrics]) -> Metrics:
        if name not in self.metrics:
            self.metrics[name] = measure()
            save_table(self._path, [], tries=self.metrics)
            click.echo(f"{name}: {self.metrics[name]}")
        return self.metrics[name]

    def select_learning_rate(
        self,
        method: str,
        learning_rates: Sequence[float],
        measure: Callable[[float], Metrics],
        score: Callable[[Metrics], float],
    ) -> tuple[float, Metrics]:
        """Runs one trial per learning rate, and returns the rate with the highest `score` and its metrics."""
        metrics_by_rate = {
            rate: self.run_trial(f"{method} at {rate:g}", partial(measure, rate)) for rate in learning_rates
        }
        return max(metrics_by_rate.items(), key=lambda item: score(item[1]))

    def write_table(self, rows: list[dict[str, str]]) -> None:
        save_table(self._path, rows, tries=self.metrics)
        click.echo(render_text(rows))
