import pytest
import torch
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader

from avalanche_sparsegpm.benchmarks import MLP, permuted_mnist
from avalanche_sparsegpm.plugins.base.callback_inspection import is_step_unobserved
from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.run import fast_plugins
from avalanche_sparsegpm.study.run.factories import build_model
from avalanche_sparsegpm.study.run.tensorboard_writer import EventLogger
from avalanche_sparsegpm.study.run.training import create_strategy

from ...helpers import HookPlugin, build_strategy


def test_gathered_batches_match_avalanche_loader(mnist_root, monkeypatch):
    monkeypatch.setattr(fast_plugins, "_CPU_GATHER_BYTES", 3 * 7 * 784 * 4)
    experience = permuted_mnist(2, root=mnist_root).train_stream[1]

    def record_batches(*plugins):
        batches, loaders = [], set()
        recorder = HookPlugin(
            before_forward=lambda strategy: batches.append([*strategy.mbatch, torch.rand(1)]),
            before_training_epoch=lambda strategy: loaders.add((type(strategy.dataloader), len(strategy.dataloader))),
        )
        torch.manual_seed(0)
        build_strategy(MLP([784, 10]), [*plugins, recorder], train_mb_size=7, train_epochs=2).train(experience)
        return batches, *loaders.pop()

    (expected, stock_loader_class, stock_length), (actual, loader_class, length) = (
        record_batches(),
        record_batches(fast_plugins.GatherBatches()),
    )
    assert (stock_loader_class, stock_length, length) == (TaskBalancedDataLoader, 9, 9)
    assert loader_class is not stock_loader_class
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["constant", "linear", "plateau"])
@pytest.mark.parametrize("method", ["gpm", "gpm+k+hd", "avalanche_sparsegpm.core.rules:Ridge"])
def test_study_plugins_keep_fast_path_enabled(method, schedule, tmp_path):
    entry = {"method": method} | ({"strength": 1} if ":" in method else {})
    study = load_study("swiss-roll", {"methods": [entry], "schedule": schedule})
    run = study.create_run(study.rows[0], 0)
    strategy = create_strategy(run, build_model(run), "cpu")
    strategy.evaluator.loggers.append(EventLogger(tmp_path))
    assert is_step_unobserved(strategy)
