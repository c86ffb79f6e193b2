"""Completed work survives interrupts, write errors and process crashes."""

import errno
import os
import signal
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import pytest
from distributed import LocalCluster

from avalanche_sparsegpm.study.run import checkpoints, job
from avalanche_sparsegpm.study.run.executors import IsolatedProcessExecutor

from ...helpers import start_python
from ..commands import (
    SMALL_STUDY_ARGUMENTS,
    STUDY_HEADER,
    invoke_cli,
    read_results,
    read_scores,
    run_small_study,
    run_study_file,
    wait_until_midway,
    write_files,
)

GATED_METHOD_ARGUMENTS = ["--methods", "gpm+k+hd+agem"]
LONG_STUDY_ARGUMENTS = [
    *SMALL_STUDY_ARGUMENTS,
    "--experiences",
    30,
    "--epochs",
    1,
    *GATED_METHOD_ARGUMENTS,
    "--seeds",
    2,
    "--set",
    "curve_seeds=0",
]


@pytest.fixture(scope="module")
def uninterrupted_scores(tmp_path_factory):
    run_small_study(*GATED_METHOD_ARGUMENTS, out=(output_directory := tmp_path_factory.mktemp("unbroken")))
    return read_scores(output_directory)


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kron+er", "lwf+si+ewc+gem", "der", "gpm+er-ace", "iht+sgp"])
def test_interrupted_run_resumes_to_same_result(method, tmp_path, training_spy):
    options = ["--methods", method, "--set", "schedule=linear", "--columns", "acc,fwt"]
    run_small_study(*options, out=tmp_path / "uninterrupted")
    training_spy.interrupt_at(2)
    assert "Aborted" in run_small_study(*options, out=tmp_path / "interrupted", status=1)
    run_small_study(*options, out=tmp_path / "interrupted")
    assert training_spy.pop_task_count() == 3 + 2 + 1
    (uninterrupted,), (resumed,) = read_results(tmp_path / "uninterrupted"), read_results(tmp_path / "interrupted")
    for key in ("accuracy", "before_training", "steps", "ranks", "stored_bytes"):
        assert resumed[key] == uninterrupted[key]
    assert not list(tmp_path.glob("*/unfinished/*/checkpoint.pt"))


def test_moved_output_directory_resumes(tmp_path, training_spy, uninterrupted_scores):
    training_spy.interrupt_at(2)
    run_small_study(*GATED_METHOD_ARGUMENTS, out=tmp_path / "old", status=1)
    run_small_study(*GATED_METHOD_ARGUMENTS, out=(tmp_path / "old").rename(tmp_path / "new"))
    assert (training_spy.pop_task_count(), read_scores(tmp_path / "new")) == (3, uninterrupted_scores)
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda content: content[:-100], lambda content: content[:500] + bytes(40) + content[540:]],
)
def test_corrupt_checkpoint_is_reported_and_run_restarts(corrupt, tmp_path, training_spy, uninterrupted_scores):
    training_spy.interrupt_at(2)
    run_small_study(*GATED_METHOD_ARGUMENTS, out=tmp_path, status=1)
    (path,) = tmp_path.glob("unfinished/*/checkpoint.pt")
    path.write_bytes(corrupt(path.read_bytes()))
    assert "checkpoint.pt was corrupt" in run_small_study(*GATED_METHOD_ARGUMENTS, out=tmp_path)
    assert read_scores(tmp_path) == uninterrupted_scores


def test_failed_result_write_is_retried_without_training(tmp_path, training_spy, uninterrupted_scores, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(job, "write_result", raise_disk_full)
        assert "No space left" in run_small_study(*GATED_METHOD_ARGUMENTS, out=tmp_path, status=1)
    run_small_study(*GATED_METHOD_ARGUMENTS, out=tmp_path)
    assert (training_spy.pop_task_count(), read_scores(tmp_path)) == (3, uninterrupted_scores)


def test_failed_final_checkpoint_still_writes_result(tmp_path, uninterrupted_scores, monkeypatch):
    monkeypatch.setattr(
        checkpoints, "save_job_checkpoint", lambda _, __, completed_count: completed_count < 3 or raise_disk_full()
    )
    run_small_study(*GATED_METHOD_ARGUMENTS, out=tmp_path)
    assert read_scores(tmp_path) == uninterrupted_scores


def test_sigint_aborts_study_even_if_suppressed(tmp_path, training_spy):
    def suppress_sigint(run, task):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    training_spy.before_task = suppress_sigint
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert "Aborted" in run_small_study(*GATED_METHOD_ARGUMENTS, out=tmp_path, status=1)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (training_spy.pop_task_count(), read_results(tmp_path)) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_parallel_runs_stop_on_signal_and_resume(signal_number, tmp_path, training_spy):
    command = [
        "-m",
        "avalanche_sparsegpm",
        "run",
        *LONG_STUDY_ARGUMENTS,
        "--jobs",
        2,
        "--out",
        tmp_path / "interrupted",
    ]
    process = start_python(*command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        wait_until_midway(tmp_path / "interrupted", process)
        process.send_signal(signal_number)
        output, _ = process.communicate(timeout=60)  # the pipe closes only after the workers exit
    finally:
        process.kill()
    assert signal_number == signal.SIGKILL or output.split() == ["Aborted!"]
    assert not read_results(tmp_path / "interrupted"), "the command must exit before the workers finish"
    invoke_cli("run", *LONG_STUDY_ARGUMENTS, "--out", tmp_path / "interrupted")
    assert training_spy.pop_task_count() <= 2 * 30 - 3
    invoke_cli("run", *LONG_STUDY_ARGUMENTS, "--out", tmp_path / "uninterrupted")
    assert read_scores(tmp_path / "interrupted") == read_scores(tmp_path / "uninterrupted")


@pytest.mark.slow
def test_crashed_process_fails_only_its_run():
    with IsolatedProcessExecutor(1) as executor:
        crashed, later = executor.submit(os._exit, 1), executor.submit(abs, -2)
        assert isinstance(crashed.exception(), BrokenProcessPool)
        assert later.result() == 2


@pytest.mark.slow
def test_dask_worker_reloads_edited_code_and_run_resumes_after_crash(tmp_path):
    plugin_source = f"""import os, pathlib
from avalanche.core import SupervisedPlugin
class CrashOnce(SupervisedPlugin):
    def before_training_epoch(self, strategy, **kwargs):
        with (log := pathlib.Path({str(tmp_path / "epochs")!r})).open("a") as file:
            file.write(str(strategy.clock.train_exp_counter))
        if log.read_text() == "001":
            os._exit(1)
"""
    write_files(tmp_path, {"crashing.py": plugin_source})
    study = f"{STUDY_HEADER}model: net.py:make\nmethods: crashing.py:CrashOnce"
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **cluster_options) as cluster:
        for width in (4, 9):
            write_files(tmp_path, {"net.py": f"from torch import nn\ndef make(): return nn.Linear(2, {width})"})
            run_study_file(tmp_path, study, "--scheduler", cluster.scheduler_address)
    assert {result["macs"] for result in read_results(tmp_path / "out")} == {8, 18}
    assert (tmp_path / "epochs").read_text() == "001" + "11" + "0011"
