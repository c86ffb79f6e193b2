"""Executors for runs: in this process, in local worker processes, or on a Dask cluster."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from typing import Any
from unittest.mock import patch

import psutil
from tqdm import tqdm

_BYTES_PER_WORKER = 2 * 2**30  # the libraries, a dataset and a small network


def _initialize_worker() -> None:
    def exit_with_parent() -> None:  # an orphan would keep writing checkpoints after the study restarts
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent terminates its workers
    logging.getLogger(__name__.partition(".")[0]).setLevel(logging.ERROR)  # the dry run has logged the same
    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, reported as leaked when a worker is killed
    threading.Thread(target=exit_with_parent, daemon=True).start()


def count_available_cores() -> int:
    """Returns the number of cores that this process may use, or `OMP_NUM_THREADS` if that is lower."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(core_count, int(limit) or core_count) if limit.isdecimal() else core_count


def select_job_count(run_count: int) -> int:
    """Returns one job per core, as far as the runs and the free memory allow."""
    return max(1, min(run_count, count_available_cores(), psutil.virtual_memory().available // _BYTES_PER_WORKER))


def _start_fork_server() -> None:
    """Imports Avalanche once for all workers, in the background."""
    multiprocessing.set_forkserver_preload(["avalanche_sparsegpm.study.preload"])
    with patch.dict(os.environ, PYTHONSAFEPATH="1"):  # a file in the working directory must not shadow a library
        forkserver.ensure_running()


class _TrackingContext:
    """Tracks the processes that pools create, because a pool has no public API to kill them."""

    def __init__(self, start_method: str) -> None:
        self._context: Any = multiprocessing.get_context(start_method)
        self.processes: list[BaseProcess] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Process(self, *args: Any, **kwargs: Any) -> BaseProcess:
        self.processes.append(process := self._context.Process(*args, **kwargs))
        return process


class IsolatedProcessExecutor(ThreadPoolExecutor):
    """One process per slot. In a shared pool, one killed worker would fail every run."""

    def __init__(self, slot_count: int, start_method: str = "spawn") -> None:
        super().__init__(slot_count)
        self._context: Any = _TrackingContext(start_method)
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._start_lock = threading.Lock()
        self._is_shut_down = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run_in_slot_process, function, *args, **kwargs)

    def _run_in_slot_process(self, function: Callable[..., Any], *args: Any) -> Any:
        slot = threading.get_ident()
        try:
            with self._start_lock:
                if self._is_shut_down:
                    raise BrokenProcessPool("The executor has been shut down.")
                if slot not in self._pools:
                    self._pools[slot] = ProcessPoolExecutor(1, self._context, _initialize_worker)
                future = self._pools[slot].submit(function, *args)
            return future.result()
        except BrokenProcessPool:
            self._pools.pop(slot, None)
            raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kills the workers immediately. Their writes are atomic, so each run resumes from its last checkpoint."""
        with self._start_lock:
            self._is_shut_down = True
        for process in self._context.processes:
            if process.pid is not None:
                process.kill()
        super().shutdown(wait, cancel_futures=True)
        for pool in list(self._pools.values()):
            pool.shutdown(wait)


class InlineExecutor(Executor):
    """Runs a job synchronously in `submit`, so that Ctrl-C and debuggers work."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future


@contextmanager
def _open_dask_executor(scheduler: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError("--scheduler needs Dask. Install this package with its 'cluster' extra.") from error
    with Client(scheduler, timeout=10) as client:  # closing the client cancels pending runs
        yield client.get_executor(pure=False)


class Workers:
    """The worker configuration and executor of a study.

    Args:
        scheduler: The address of a Dask cluster to use instead of local processes.
    """

    def __init__(self, device: str = "cpu", jobs: int = 1, scheduler: str | None = None) -> None:
        if scheduler is not None and jobs > 1:
            raise ValueError("With --scheduler, the cluster determines the number of concurrent runs. Omit --jobs.")
        self.device, self.jobs, self.scheduler = device, jobs, scheduler
        self._executor: Executor = InlineExecutor()
        # A forked process cannot use CUDA once a library has queried it.
        self._start_method = "forkserver" if device == "cpu" and sys.platform == "linux" else "spawn"
        if jobs > 1 and self._start_method == "forkserver":
            _start_fork_server()

    @property
    def threads(self) -> int | None:
        """The thread count per run, or None for the worker's default."""
        return max(1, count_available_cores() // self.jobs) if self.jobs > 1 else None

    @contextmanager
    def start_executor(self) -> Iterator[None]:
        local = IsolatedProcessExecutor(self.jobs, self._start_method) if self.jobs > 1 else InlineExecutor()
        with local if self.scheduler is None else _open_dask_executor(self.scheduler) as self._executor:
            yield

    def submit_job(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._executor.submit(function, *args)
