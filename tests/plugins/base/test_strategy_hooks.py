"""All of the package's plugins in a strategy share one set of hooks, which rejects conflicting plugins."""

import itertools

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.core import SupervisedPlugin

from avalanche_sparsegpm import GPMPlugin, HardThreshold, IHTPlugin, KWinnersPlugin, save_checkpoint
from tests.helpers import (
    assert_hooks_removed,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    count_nonzero_weights,
    flatten_weights,
    make_random_tasks,
    train_on_tasks,
)


@pytest.mark.parametrize(
    ("make_plugins", "message"),
    [
        (lambda: [gpm := GPMPlugin(threshold=1), IHTPlugin(sparsity=0.5), gpm], "twice"),
        (lambda: [KWinnersPlugin(k=3), KWinnersPlugin(k=5, at="3")], "Two k-winners plugins set the gate at '3'"),
    ],
)
def test_conflicting_plugins_are_rejected_before_first_step(make_plugins, message):
    model = build_mlp()
    with pytest.raises(ValueError, match=message):
        train_on_tasks(model, make_plugins(), make_random_tasks())
    assert torch.equal(flatten_weights(model), flatten_weights(build_mlp()))


def test_plugins_of_same_class_can_target_disjoint_layers():
    model, tasks = build_mlp(), make_random_tasks()
    budgets = [IHTPlugin(nonzeros=100, layers="0"), IHTPlugin(nonzeros=200, layers="2")]
    train_on_tasks(model, [*budgets, KWinnersPlugin(k=3, at="1"), KWinnersPlugin(k=5, at="3")], tasks)
    assert [count_nonzero_weights(model[0]), count_nonzero_weights(model[2])] == [100, 200]
    assert [int(model[:end](tasks[0][0]).count_nonzero(1).max()) for end in (2, 4)] == [3, 5]


def test_thresholding_context_allows_gate_plugins_and_rejects_gpm_plugin():
    model, tasks = build_mlp(), make_random_tasks()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with HardThreshold(nonzeros=500).thresholding(model, optimizer, tasks[0]):
        train_on_tasks(model, [KWinnersPlugin(k=8)], tasks, optimizer)
        assert count_nonzero_weights(model) == 500
        with pytest.raises(ValueError, match="inside a protecting or thresholding block"):
            train_on_tasks(model, [GPMPlugin(threshold=1)], tasks, optimizer)


def test_two_strategies_can_alternate_on_shared_model_and_plugins():
    model, tasks, plugins = build_mlp(), make_random_tasks(), [GPMPlugin(threshold=1), IHTPlugin(sparsity=0.2)]
    strategies, reference_outputs = [build_strategy(model, plugins) for _ in range(2)], []
    for strategy, experience in zip(itertools.cycle(strategies), build_benchmark(tasks).train_stream):
        strategy.train(experience)
        reference_outputs.append(compute_outputs(model, tasks[0][0]))
        assert_hooks_removed(model, strategy.optimizer, strategy)
    assert compute_relative_error(reference_outputs[-1], reference_outputs[0]) < 1e-4


@pytest.mark.slow
def test_checkpoint_between_epochs_preserves_old_outputs(tmp_path):
    model, tasks = build_mlp(), make_random_tasks()
    strategy, stream = build_strategy(model, [GPMPlugin(threshold=1)]), build_benchmark(tasks).train_stream
    strategy.train(stream[0])
    reference_outputs = compute_outputs(model, tasks[0][0])
    strategy.plugins.append(EpochCheckpointPlugin(tmp_path / "run.pt"))
    strategy.train(stream[1])
    resumed, completed_count = maybe_load_checkpoint(build_strategy(build_mlp(), []), tmp_path / "run.pt")
    resumed.train(stream[completed_count:])
    assert completed_count == 1
    assert compute_relative_error(compute_outputs(resumed.model, tasks[0][0]), reference_outputs) < 1e-4


class EpochCheckpointPlugin(SupervisedPlugin):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def after_training_epoch(self, strategy, **_):
        save_checkpoint(strategy, self.path)
