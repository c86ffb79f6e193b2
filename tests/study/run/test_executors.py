"""The default numbers of jobs and threads."""

import json
import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.run.executors import select_job_count
from tests.study.commands import invoke_cli


@pytest.mark.parametrize(
    ("run_count", "thread_limit", "free_gigabytes", "expected"),
    [(3, "", 64, 3), (20, "", 64, 8), (20, "2", 64, 2), (20, "4,2", 64, 8), (20, "", 9, 4), (20, "", 1, 1)],
)
def test_job_count_is_limited_by_runs_cores_and_memory(run_count, thread_limit, free_gigabytes, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gigabytes * 2**30))
    monkeypatch.setenv("OMP_NUM_THREADS", thread_limit)
    assert select_job_count(run_count) == expected


@pytest.mark.parametrize(
    ("benchmark", "overrides", "expected"),
    [
        ("swiss-roll", {}, True),
        ("swiss-roll", {"model_options": {"sizes": [2, 4096, 2]}}, False),
        ("swiss-roll", {"methods": "gpm,mine.py:Plugin"}, False),
        ("swiss-roll", {"model": "mine.py:make_model", "model_options": {"sizes": [2, 2]}}, False),
        ("cifar100-shift", {}, False),
        ("SplitMNIST", {}, False),
    ],
)
def test_only_small_builtin_studies_are_parallel_by_default(benchmark, overrides, expected):
    assert load_study(benchmark, overrides).has_only_small_builtin_runs() == expected


@pytest.mark.parametrize(("batch_size", "expected"), [(8, 1), (4096, 2)])
def test_tiny_steps_run_on_one_thread(batch_size, expected, tmp_path):
    torch.set_num_threads(2)
    options = ["--set", "model_options={sizes: [2, 32, 32, 2]}", "--set", f"batch_size={batch_size}"]
    invoke_cli(
        "run", "swiss-roll", "--methods", "naive", "--experiences", 1, "--epochs", 1, *options, "--out", tmp_path
    )
    (path,) = (tmp_path / "runs").iterdir()
    assert json.loads(path.read_text())["hardware"]["threads"] == expected
    assert torch.get_num_threads() == 2
