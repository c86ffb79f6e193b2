"""Executes one run in a worker: resumes from its checkpoint, trains, and stores the result."""

import os
import platform
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from threadpoolctl import threadpool_limits
from torch.nn.parameter import is_lazy

from ...plugins.strategy import Strategy
from ..results.result import Record, Result
from ..spec.run import Run
from . import checkpoints, training
from .factories import Streams, build_model, build_streams
from .input_checksums import check_inputs, get_external_inputs, load_run_code, track_external_inputs
from .interrupts import raise_if_interrupted
from .job import Job
from .legacy_run_names import write_run_description
from .recorder import get_recorder
from .tensorboard_writer import EventLogger

_RUN_LOCK = threading.Lock()  # the threads of a Dask worker share the global RNG state
_MIN_THREADED_MAC_COUNT = 2**22
_PACKAGES = ("avalanche-sparsegpm", "avalanche-lib", "torch", "torchvision", "numpy")


class Outcome(NamedTuple):
    """The return value of a worker.

    Attributes:
        events: The TensorBoard files by name, for a client that does not share the worker's file system.
    """

    result: Result
    events: dict[str, bytes]


def _prepare_job(job: Job) -> tuple[Strategy, Streams]:
    load_run_code(job.run)
    streams, model = build_streams(job.run, job.device), build_model(job.run)
    check_inputs(job.run, streams, model, job.device)
    write_run_description(job)
    with track_external_inputs(job.run):
        strategy = training.create_strategy(job.run, model, job.device)
    return checkpoints.resume_strategy(strategy, job), streams


@contextmanager
def _record_external_inputs(record: Record, run: Run) -> Iterator[None]:
    """Also records them after an exception, because a diverged result is reused too."""
    try:
        with track_external_inputs(run):
            yield
    finally:
        record.external_inputs = get_external_inputs(run) | (record.external_inputs or {})
        record.model_values = run.model_values


def _train_remaining_stages(strategy: Strategy, streams: Streams, job: Job) -> None:
    logger, record = EventLogger(job.events_directory), get_recorder(strategy).record
    strategy.evaluator.loggers = [*strategy.evaluator.loggers, logger]
    for tasks in training.list_stages(job.run, streams)[len(record.accuracy) :]:
        with _record_external_inputs(record, job.run):
            training.run_stage(strategy, job.run, streams, tasks)
        try:
            checkpoints.save_job_checkpoint(strategy, job, tasks.stop)
        except OSError:
            if tasks.stop < len(streams.train):  # after the last task, the much smaller result may still fit
                raise
        except Exception as error:  # a user-defined part may not be picklable
            raise_if_interrupted()
            message = f"No checkpoint could be saved, so this run cannot be resumed: {type(error).__name__}: {error}"
            record.notices += [] if message in record.notices else [message]
    training.measure_trained_model(strategy, job.run, streams)
    with suppress(OSError):
        logger.log_outcome(job.run, record.accuracy)


def _describe_environment(job: Job, threads: int) -> dict[str, Any]:
    on_gpu = job.device.startswith("cuda")
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        "hardware": {
            "device": torch.cuda.get_device_name(job.device) if on_gpu else f"{platform.machine()} CPU",
            "cores": os.cpu_count(),
            "threads": threads,
            "parallel_jobs": job.jobs,
        },
    }


def _is_too_small_for_threads(strategy: Strategy) -> bool:
    """Whether a step's matrix products take less time than synchronizing threads for them."""
    parameters = list(strategy.model.parameters())
    is_dense = all(not is_lazy(parameter) and parameter.dim() <= 2 for parameter in parameters)
    return is_dense and strategy.train_mb_size * sum(map(torch.numel, parameters)) < _MIN_THREADED_MAC_COUNT


@contextmanager
def _limit_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with threadpool_limits(thread_count):
            yield
    finally:
        torch.set_num_threads(previous_count)


def _attempt_job(job: Job) -> Result:
    threads = job.threads or torch.get_num_threads()
    record, outcome = Record(), {"status": "finished"}
    try:
        with _limit_threads(threads):
            strategy, streams = _prepare_job(job)
        record = get_recorder(strategy).record
        threads = 1 if _is_too_small_for_threads(strategy) else threads
        with _limit_threads(threads):
            _train_remaining_stages(strategy, streams, job)
    except FloatingPointError as error:
        outcome = {"status": "diverged", "error": str(error)}
    except Exception as error:
        raise_if_interrupted()
        outcome = {"status": "failed", "error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    return Result.from_record(job.run, record, **outcome, **_describe_environment(job, threads))


def execute_job(job: Job) -> Outcome:
    """Returns failures as results too. The worker stores the result, so that it persists if the client exits."""
    job.unfinished_directory.mkdir(parents=True, exist_ok=True)
    # A cluster worker may still be executing this run for a client that was stopped.
    with _RUN_LOCK, FileLock(job.lock_path):
        result = job.find_reusable_result()
        if result is None:
            job.archive_stale_result()
            result = _attempt_job(job)
            with suppress(OSError):  # the client retries the write and reports the error
                job.store_result(result)
    return Outcome(result, {path.name: path.read_bytes() for path in job.events_directory.glob("events.*")})
