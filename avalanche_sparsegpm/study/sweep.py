"""Executes many runs: skips finished ones, shows progress and collects the results."""

import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from .dry_run import identify_runs
from .methods.registry import has_slow_part
from .results.result import Record, Result
from .results.rows import Caption, Layout, record_layout
from .run.executors import Workers
from .run.interrupts import raise_if_interrupted
from .run.job import Job
from .run.legacy_run_names import apply_stored_names
from .run.runner import Outcome, execute_job
from .spec.run import Run
from .spec.study import Study, check_run_count


@contextmanager
def lock_output_directory(output_directory: Path, workers: Workers) -> Iterator[None]:
    """Locks `output_directory` and starts `workers`. Releases the lock after the last local worker has stopped."""
    lock = FileLock(output_directory / "unfinished" / ".lock", timeout=0)
    Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(
            f"Another study is running in {output_directory}. Wait for it, or choose another --out."
        ) from None
    try:
        with workers.start_executor():
            yield
    finally:
        lock.release()


@contextmanager
def _show_progress_bar(jobs: Sequence[Job], results: Container[str]) -> Iterator[None]:
    """Polls the jobs' progress files, which works with every executor."""
    stop, total = threading.Event(), sum(job.run.experiences or 0 for job in jobs)

    def refresh_bar() -> None:
        done = sum((job.run.experiences or 0) if job.run.name in results else job.read_progress() for job in jobs)
        bar.update(max(0, done - bar.n))

    def poll_progress() -> None:
        while not bar.disable and not stop.wait(1):
            refresh_bar()

    # With disable=None, tqdm draws only on a terminal.
    with tqdm(total=total, unit="task", desc="Training", disable=None if jobs else True, leave=False) as bar:
        threading.Thread(target=poll_progress, daemon=True).start()
        try:
            yield
        finally:
            stop.set()


def _collect_result(job: Job, future: Future[Outcome]) -> Result:
    try:
        result, events = future.result()
    except Exception as error:  # the worker died or disconnected
        raise_if_interrupted()
        result, events = (
            Result.from_record(job.run, Record(), status="failed", error=f"{type(error).__name__}: {error}"),
            {},
        )
    job.store_result(result)
    for name, content in events.items():
        with suppress(FileExistsError):  # the file exists unless the worker has a separate file system
            job.events_directory.mkdir(parents=True, exist_ok=True)
            with (job.events_directory / Path(name).name).open("xb") as file:
                file.write(content)
    return result


def execute_runs(runs: Sequence[Run], output_directory: Path, workers: Workers) -> list[Result]:
    """Returns the results in the order of `runs`. Call it inside `lock_output_directory`."""
    jobs = [Job(run, output_directory.resolve(), workers.device, workers.threads, workers.jobs) for run in runs]
    results: dict[str, Result] = {}
    pending = []
    for job in jobs:
        job.archive_stale_group()
    for name, job in {job.run.name: job for job in jobs}.items():
        job.archive_stale_result()
        if result := job.find_reusable_result():
            results[name] = result
        else:
            pending.append(job)
    if workers.jobs > 1:
        pending.sort(key=lambda job: (job.run.seed, not has_slow_part(job.run.parts)))
    futures: dict[Future[Outcome], Job] = {}

    def collect_results(finished: Iterable[Future[Outcome]]) -> None:
        for future in finished:
            job = futures.pop(future)
            results[job.run.name] = _collect_result(job, future)

    with _show_progress_bar(pending, results):
        for job in pending:
            raise_if_interrupted()
            futures[future := workers.submit_job(execute_job, job)] = job
            collect_results([future] if future.done() else [])
        collect_results(as_completed(list(futures)))
    return [results[job.run.name] for job in jobs]


def run_study(study: Study, output_directory: Path, workers: Workers) -> list[Result]:
    """Orders the runs by seed, so that an interrupted study has results for every method."""
    rows = study.rows
    seeds = [row.seeds or study.seeds for row in rows]
    check_run_count(sum(seeds))
    plan = [(row, seed) for seed in range(max(seeds)) for row, count in zip(rows, seeds, strict=True) if seed < count]
    runs = identify_runs([study.create_run(row, seed) for row, seed in plan])
    with lock_output_directory(output_directory, workers):
        runs = apply_stored_names(runs, output_directory)
        captions = {
            (run.group, row.title): Caption(
                group=run.group, label=row.title, published=row.published, has_own_model=row.has_own_model
            )
            for (row, _), run in zip(plan, runs, strict=True)
        }
        record_layout(output_directory, Layout(rows=list(captions.values()), table=study.table))
        return execute_runs(runs, output_directory, workers)
