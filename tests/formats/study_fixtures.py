"""Stored study directories, and replay checkpoints that refer to each kind of sample store."""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from avalanche_sparsegpm import benchmarks, save_checkpoint
from avalanche_sparsegpm.study.run import checkpoints
from tests.benchmarks.sources import STREAMS, make_replay_strategy, write_sources
from tests.helpers import flatten_weights
from tests.study.commands import invoke_cli

from .fixture_files import get_fixture_path, write_fixture

REPLAY_BENCHMARKS = STREAMS | {
    "rotated": lambda: benchmarks.rotated_mnist(2, root="data"),
    "split-mnist": lambda: benchmarks.split_mnist(2, root="data"),
}
_STUDY_HEADER = """\
benchmark: swiss-roll
experiences: 3
epochs: 2
benchmark_options: {train_size: 24, test_size: 16}
model_options: {sizes: [2, 8, 2]}
batch_size: 8
methods:
"""
STUDY_METHODS = {
    "study": [
        "{method: gpm+k+hd+agem, k: 4, schedule: linear, agem_sample_size: 6}",
        "{method: kron+gem, schedule: plateau}",
        "{method: sgp+iht+si, sparsity: 0.2}",
        "der",
        "er-ace",
    ],
    "study-retention": ["retain", "ridge+head"],
}


def train_replay_task(strategy, name, task_index):
    torch.manual_seed(task_index)
    strategy.train(REPLAY_BENCHMARKS[name]().train_stream[task_index])
    return flatten_weights(strategy.model)


def write_replay_checkpoints():
    write_sources(Path("data"))
    expected = {}
    with patch.object(Path, "resolve", lambda path, strict=False: path):  # keeps the data path relative
        for name in REPLAY_BENCHMARKS:
            train_replay_task(strategy := make_replay_strategy(), name, 0)
            write_fixture(f"replay-{name}", strategy, save_checkpoint)
            expected[name] = train_replay_task(strategy, name, 1)
    write_fixture("replay-continued", expected)


def write_study(name):
    """Stores the finished output directory, and each run's checkpoint after its second experience."""
    if (target := get_fixture_path(name).with_suffix("")).exists():
        return
    target.mkdir()
    Path("study.yaml").write_text(_STUDY_HEADER + "".join(f"  - {method}\n" for method in STUDY_METHODS[name]))
    shutil.copy("study.yaml", target)
    save_run = checkpoints.save_job_checkpoint

    def save_and_copy(strategy, job, task_count):
        save_run(strategy, job, task_count)
        if task_count == 2:
            source = job.checkpoint_path.parent
            shutil.copytree(source, target / "checkpoints" / source.name, ignore=shutil.ignore_patterns("lock"))

    with patch.object(checkpoints, save_run.__name__, save_and_copy):
        invoke_cli("run", "study.yaml", "--out", name)
    shutil.copytree(name, target / "finished", ignore=shutil.ignore_patterns("figures", "tensorboard", "unfinished"))


def write_fixtures():
    with TemporaryDirectory() as directory, chdir(directory):
        write_replay_checkpoints()
        for name in STUDY_METHODS:
            write_study(name)
