"""The `sparsegpm` command. Slow imports are deferred until a command needs them."""

from __future__ import annotations

import atexit
import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .study.spec import limits

if TYPE_CHECKING:
    from .study.results.result import Result
    from .study.run.executors import Workers
    from .study.spec.study import Study
    from .study.tuning.search import MethodSearch


def _create_int_range(limit: int) -> click.IntRange:
    return click.IntRange(1, limit)


# By default an idle OpenMP thread spins for milliseconds, which starves its peers when another process needs a core.
_SPIN_COUNT = "10000"
_MAX_WARNINGS_SHOWN = 4  # per method, because some warnings recur for every task
_EPILOG = "`sparsegpm list` shows the benchmarks, the parts that a method joins with +, and their settings."
_STUDY_EPILOG = (
    "Resuming unpickles the checkpoints in the output directory, which runs code from them. Use only an output "
    f"directory that you trust.\n\n{_EPILOG}"
)
_STUDY_OPTIONS = (
    click.argument("target", metavar="BENCHMARK|STUDY.yaml"),
    click.option("--methods", help="Comma-separated, such as gpm,gpm+k+hd,ewc,mine.py:MyPlugin."),
    click.option("--seeds", type=_create_int_range(limits.MAX_SEEDS), help="The number of seeds per method."),
    click.option("--experiences", type=_create_int_range(limits.MAX_EXPERIENCES), help="The number of tasks."),
    click.option("--epochs", type=_create_int_range(limits.MAX_EPOCHS), help="Epochs per task, the first included."),
    click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any other key of a study file."),
    click.option("--data-root", type=click.Path(path_type=Path, resolve_path=True), help="The dataset directory."),
    click.option(
        "--out", "output_directory", type=click.Path(path_type=Path, file_okay=False), help="[default: results/NAME]"
    ),
    click.option(
        "--jobs",
        type=_create_int_range(limits.MAX_JOBS),
        help="Concurrent runs, in local processes.  [default: one per core for a small built-in network, or 1]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead."),
    click.option("--device", default="cpu", show_default=True, help="A torch device, such as cuda."),
)
_COLUMNS_OPTION = click.option("--columns", help="Comma-separated, such as acc,forgetting,aia,la,fwt,ci,p,n.")


def _add_study_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_STUDY_OPTIONS):
        command = option(command)
    return command


class _DeduplicatingHandler(logging.Handler):
    """Emits each message once. Every run rebuilds its benchmark, which logs the same messages again."""

    def __init__(self) -> None:
        super().__init__()
        self._emitted_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._emitted_messages:
            self._emitted_messages.add(message)
            click.echo(message, err=True)


@contextmanager
def _report_logs_and_errors() -> Iterator[None]:
    logger, handler = logging.getLogger(__package__), _DeduplicatingHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from error
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _load_study_with_overrides(target: str, assignments: Sequence[str], flags: dict[str, Any]) -> Study:
    from .study.config import load_study
    from .study.spec.yaml_io import read_yaml

    overrides = {key: value for key, value in flags.items() if value is not None}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, such as threshold=0.9, not '{assignment}'.")
        overrides[key] = read_yaml(value, key)
    study = load_study(target, overrides)
    if unused := study.list_unused_settings():
        click.echo(f"None of these methods reads {', '.join(unused)}.", err=True)
    return study


@contextmanager
def _open_session(
    target: str,
    assignments: Sequence[str],
    output_directory: Path | None,
    jobs: int | None,
    scheduler: str | None,
    device: str,
    **flags: Any,
) -> Iterator[tuple[Study, Path, Workers]]:
    from .study.run.executors import Workers, select_job_count
    from .study.run.interrupts import track_interrupts

    # Validate before torch is imported, so that a typo is reported immediately.
    study = _load_study_with_overrides(target, assignments, flags)
    if jobs is None:
        is_parallel = device == "cpu" and scheduler is None and study.has_only_small_builtin_runs()
        jobs = select_job_count(sum(row.seeds or study.seeds for row in study.rows)) if is_parallel else 1
    os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
    workers = Workers(device, jobs, scheduler)
    path = Path(target)
    name = path.stem if path.is_file() else study.benchmark.rpartition(":")[2]
    default_out = path.parent if path.name == "tuned.yaml" else Path("results", name)
    with track_interrupts():
        from .study import preload  # noqa: F401
        from .study.dry_run import check_device

        if scheduler is None:
            check_device(device)
        yield study, output_directory or default_out, workers


def _show_report(directory: Path, **overrides: Any) -> None:
    from .study.methods.registry import get_revision
    from .study.report import write_report
    from .study.report.tables import render_text

    rows, table = write_report(directory, {key: value for key, value in overrides.items() if value is not None})
    click.echo(f"\n{render_text(table)}\n")
    click.echo("ACC: final accuracy (%), averaged over tasks. BWT: mean change on earlier tasks since learning them.")
    if labels := [row.label for row in rows if row.runs[0].run.revision < get_revision(row.runs[0].run.parts)]:
        click.echo(f"These rows are from an earlier revision of their method: {'; '.join(labels)}.")
    thresholds = [str(row.setup["threshold"]) for row in rows if "threshold" in row.setup]
    if len(thresholds) > 1 and len(set(thresholds)) == 1:
        click.echo(
            f"The ranking depends on the threshold, here {thresholds[0]}. `sparsegpm tune` finds each method's best."
        )
    if "FWT" in table[0] and not any(line["FWT"] for line in table):
        click.echo("FWT is measured only by a study that has fwt among its columns when it runs.")
    click.echo(
        f"Tables, figures and results are in {directory}. To watch: tensorboard --logdir {directory / 'tensorboard'}"
    )


def _show_warnings(results: Sequence[Result], output_directory: Path) -> None:
    by_method: dict[str, list[str]] = {}
    for result in results:
        by_method.setdefault(result.run.method, []).extend(result.notices)
    for method, warnings in by_method.items():
        distinct = list(dict.fromkeys(warnings))
        for warning in distinct[:_MAX_WARNINGS_SHOWN]:
            click.echo(f"{method}: {warning}", err=True)
        if len(distinct) > _MAX_WARNINGS_SHOWN:
            click.echo(
                f"{method}: All {len(distinct)} notices are in the result files in {output_directory / 'runs'}.",
                err=True,
            )


def _show_unfinished_runs(results: Sequence[Result]) -> bool:
    unfinished = [result for result in results if result.status != "finished"]
    for result in unfinished:
        click.echo(f"{result.group}, seed {result.run.seed}, {result.status}: {result.error}", err=True)
    return bool(unfinished)


def _show_trials(searches: Sequence[MethodSearch]) -> None:
    from .study.report.columns import format_mean_std
    from .study.report.tables import render_text

    table = [
        {
            "Method": search.method.title,
            "Settings": ", ".join(f"{key}={value}" for key, value in trial.point.items()),
            "Validation ACC": format_mean_std(trial.score) or "did not finish",
            "Chosen": "yes" if trial is search.best else "",
        }
        for search in searches
        for trial in search.trials
    ]
    click.echo(f"\n{render_text(table)}\n")
    for search in searches:
        for name in search.list_boundary_settings():
            click.echo(
                f"{search.method.title}: the best {name} is at the edge of the searched range. Raise the budget."
            )


@click.group(epilog=_STUDY_EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="avalanche-sparsegpm")
def main() -> None:
    """Compare continual-learning methods."""
    atexit.register(gc.freeze)  # garbage collection of torch's objects at exit takes longer than a short study


@main.command("run", epilog=_STUDY_EPILOG)
@_add_study_options
@_COLUMNS_OPTION
def run_study_command(**options: Any) -> None:
    """Train each method and report. A rerun skips finished runs and resumes the others."""
    with _report_logs_and_errors(), _open_session(**options) as (study, output_directory, workers):
        from .study.sweep import run_study

        results = run_study(study, output_directory, workers)
        _show_warnings(results, output_directory)
        _show_report(output_directory)
    if _show_unfinished_runs(results):
        raise SystemExit(1)


@main.command("tune", epilog=_STUDY_EPILOG)
@_add_study_options
@click.option(
    "--budget",
    type=_create_int_range(limits.MAX_BUDGET),
    help="Trials per method.  [default: 8, or the largest grid + 4]",
)
def tune_study_command(seeds: int | None, **options: Any) -> None:
    """Choose each method's settings on validation data, and write them as a study."""
    with _report_logs_and_errors(), _open_session(**options) as (study, output_directory, workers):
        from .study.tuning import tune_study

        searches, results = tune_study(study, output_directory, workers, seeds or 1)
    _show_trials(searches)
    _show_unfinished_runs(results)
    if failed_methods := [search.method.title for search in searches if search.best is None]:
        raise click.ClickException(f"No setting finished for {', '.join(failed_methods)}, so nothing was chosen.")
    click.echo(f"Next: sparsegpm run {output_directory / 'tuned.yaml'}")
    if any(result.status == "failed" for result in results):  # divergence is an expected outcome of a search
        raise SystemExit(1)


@main.command("report")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path, exists=True, file_okay=False))
@_COLUMNS_OPTION
@click.option("--compare-to", metavar="LABEL", help="The row that the column p tests against.  [default: the best]")
@click.option("--mark-best/--no-mark-best", default=None, help="Set each column's best score in bold.")
def write_report_command(directory: Path, **overrides: Any) -> None:
    """Rebuild the tables and figures from the result files in DIR."""
    with _report_logs_and_errors():
        _show_report(directory, **overrides)


@main.command("list")
def list_names() -> None:
    """List the benchmarks, the method parts and their settings."""
    from .study.methods.registry import PARTS
    from .study.spec.benchmark_presets import PRESETS
    from .study.spec.settings import TrainingSettings

    click.echo(click.wrap_text(f"Benchmarks: {', '.join(PRESETS)}.", subsequent_indent="  "))
    click.echo(f"\nEvery method reads: {', '.join(TrainingSettings.model_fields)}.\n")
    for part in sorted(PARTS.values(), key=lambda part: part.role):
        click.echo(f"{part.name:8} {', '.join(part.settings.model_fields)}".rstrip())
