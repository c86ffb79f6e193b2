"""Tunes each method's settings on the validation stream, with the same trial budget for every method."""

import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...atomic_write import write_text_atomically
from ..dry_run import DryRun
from ..results.metrics import compute_final_accuracy
from ..results.result import Result
from ..run.executors import Workers
from ..run.legacy_run_names import apply_stored_names
from ..spec import limits
from ..spec.method import Method
from ..spec.run import Run
from ..spec.study import Study, check_run_count
from ..spec.yaml_io import dump_yaml
from ..sweep import execute_runs, lock_output_directory
from .axes import build_axes
from .search import MethodSearch, Point, Trial

_MIN_DEFAULT_BUDGET, _TRIALS_AFTER_GRID = 8, 4


class _PlannedTrial(NamedTuple):
    search: MethodSearch
    point: Point
    runs: list[Run]


def _resolve_budget(study: Study, methods: Sequence[Method]) -> int:
    max_grid_size = max(math.prod(map(len, (method.grid or {}).values())) for method in methods)
    budget = study.budget or max(_MIN_DEFAULT_BUDGET, max_grid_size + _TRIALS_AFTER_GRID)
    if budget > limits.MAX_BUDGET:
        raise ValueError(
            f"A grid has {max_grid_size:,} points. Set a budget of at most {limits.MAX_BUDGET} trials to sample it."
        )
    return budget


def _compute_score(results: Sequence[Result]) -> float | None:
    if any(result.status != "finished" for result in results):
        return None
    return statistics.fmean(compute_final_accuracy(result.accuracy) for result in results)


def tune_study(
    study: Study, output_directory: Path, workers: Workers, seeds: int = 1
) -> tuple[list[MethodSearch], list[Result]]:
    """Searches each method's settings. Writes tuned.yaml to `output_directory` if every method has a finished trial."""
    methods = [row for row in study.rows if row.tune]
    if not methods:
        raise ValueError("Every method has 'tune: false', so there is nothing to tune.")
    budget = _resolve_budget(study, methods)
    check_run_count(len(methods) * budget * seeds)
    searches = [MethodSearch(method, build_axes(study, method), budget) for method in methods]
    dry_run = DryRun()

    def plan_trial(search: MethodSearch, point: Point) -> _PlannedTrial:
        runs = [study.create_run(search.method.apply_grid_point(point), seed, tuning=True) for seed in range(seeds)]
        return _PlannedTrial(search, point, dry_run.identify_runs(runs))

    def plan_next_trial(search: MethodSearch) -> _PlannedTrial | None:
        while (point := search.propose_next_point()) is not None:
            try:
                return plan_trial(search, point)
            except ValueError:  # an invalid point, such as k above the unit count, does not use up a trial
                continue
        return None

    results: list[Result] = []
    planned = [plan_trial(search, point) for search in searches for point in search.propose_initial_points()]
    with lock_output_directory(output_directory / "tuning", workers):
        while planned:
            runs = apply_stored_names([run for entry in planned for run in entry.runs], output_directory / "tuning")
            new_results = execute_runs(runs, output_directory / "tuning", workers)
            for index, entry in enumerate(planned):
                entry.search.trials.append(
                    Trial(entry.point, _compute_score(new_results[index * seeds : (index + 1) * seeds]))
                )
            results += new_results
            planned = list(filter(None, map(plan_next_trial, searches)))
    chosen = [search.method.apply_grid_point(search.best.point) for search in searches if search.best]
    if len(chosen) == len(searches):
        _write_tuned_study(study, chosen, output_directory)
    return searches, results


def _write_tuned_study(study: Study, chosen: Sequence[Method], output_directory: Path) -> None:
    remaining = iter(chosen)
    methods = [next(remaining) if row.tune else row for row in study.rows]
    content = study.model_dump(mode="json", exclude_unset=True, exclude={"methods", "budget", "folder"})
    content = {"benchmark": content.pop("benchmark")} | content
    has_paths = study.data_root or study.model or study.benchmark_options or any(row.model for row in methods)
    if has_paths or any(":" in name for name in (study.benchmark, *(row.method for row in methods))):
        content["folder"] = os.path.relpath(study.folder, output_directory.resolve())  # the base of relative paths
    content["methods"] = [
        {"method": row.method} | row.model_dump(mode="json", exclude_unset=True, exclude={"grid", "tune"})
        for row in methods
    ]
    header = "# Settings chosen on the validation stream by `sparsegpm tune`.\n"
    write_text_atomically(output_directory / "tuned.yaml", header + dump_yaml(content))
