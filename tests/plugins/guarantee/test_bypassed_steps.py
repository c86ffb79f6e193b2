"""Strategies that bypass Avalanche's hooks get the same protection as the standard training loop."""

import pytest
import torch
import torch.nn.functional as F
from avalanche import training
from avalanche.training.supervised.lamaml_v2 import LaMAML

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, IHTPlugin, Kronecker, Ridge, Scaled
from tests.helpers import (
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_relative_error,
    flatten_weights,
    make_random_tasks,
    measure_drift_and_loss_ratios,
)
from tests.plugins.compatibility.avalanche_classes import MultiHead

parametrize_soft_rules = pytest.mark.parametrize(
    "rule", [Scaled(0.9, 5), Ridge(10), Kronecker(100)], ids=lambda rule: type(rule).__name__
)


class HooklessStrategy(training.Naive):
    """Calls no plugin hook during an epoch."""

    def training_epoch(self, **_):
        for x, y, _ in self.dataloader:
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(x), y).backward()
            self.optimizer.step()


class ManualUpdateStrategy(training.Naive):
    def optimizer_step(self):
        for parameter in self.model.parameters():
            parameter.data -= 0.1 * parameter.grad


class HooklessManualUpdateStrategy(training.Naive):
    def training_epoch(self, **_):
        for x, y, _ in self.dataloader:
            loss = F.cross_entropy(self.model(x), y)
            self.model.zero_grad()
            loss.backward()
            ManualUpdateStrategy.optimizer_step(self)


class GradScalerStrategy(training.Naive):
    def backward(self):
        self.scaler = torch.amp.GradScaler("cpu")
        self.scaler.scale(self.loss).backward()

    def optimizer_step(self):
        self.scaler.step(self.optimizer)


class SharpnessAwareOptimizer(torch.optim.Optimizer):
    """SAM with radius 0, which is equivalent to SGD."""

    def __init__(self, parameters):
        self.base = torch.optim.SGD(parameters, 0.1)
        super().__init__(self.base.param_groups, {})
        self.param_groups = self.base.param_groups

    def second_step(self):
        self.base.step()


class TwoPassStrategy(training.Naive):
    def optimizer_step(self):
        self.optimizer.zero_grad()
        self._criterion(self.model(self.mb_x), self.mb_y).backward()
        self.optimizer.second_step()


def compute_second_task_update(plugins, strategy_class=training.Naive):
    model, tasks = build_mlp(), make_random_tasks(task_count=2)
    stream, optimizer = (
        build_benchmark(tasks).train_stream,
        SharpnessAwareOptimizer(model.parameters()) if strategy_class is TwoPassStrategy else None,
    )
    strategy = build_strategy(model, plugins, optimizer, strategy_class, train_epochs=10)
    strategy.train(stream[0])
    initial_weights = flatten_weights(model)
    strategy.train(stream[1])
    return flatten_weights(model) - initial_weights


@pytest.mark.slow
@parametrize_soft_rules
@pytest.mark.parametrize(
    "strategy_class",
    [HooklessStrategy, ManualUpdateStrategy, HooklessManualUpdateStrategy, GradScalerStrategy, TwoPassStrategy],
)
def test_soft_rules_apply_when_hooks_are_bypassed(rule, strategy_class):
    expected = compute_second_task_update([GPMPlugin(rule=rule)])
    assert compute_relative_error(
        compute_second_task_update([GPMPlugin(rule=rule)], strategy_class), expected
    ) < 0.2 * compute_relative_error(compute_second_task_update([]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy_class", [HooklessStrategy, ManualUpdateStrategy, HooklessManualUpdateStrategy, GradScalerStrategy]
)
def test_dropout_and_thresholding_apply_when_hooks_are_bypassed(strategy_class):
    def make_plugins():
        return [HeterogeneousDropoutPlugin(alpha=1), IHTPlugin(sparsity=0.5)]

    expected = compute_second_task_update(make_plugins())
    assert compute_relative_error(
        compute_second_task_update(make_plugins(), strategy_class), expected
    ) < 0.5 * compute_relative_error(compute_second_task_update(make_plugins()[1:]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule", [Scaled(1, 100), Ridge(1e3), Kronecker(1e6, probe="gaussian")], ids=lambda rule: type(rule).__name__
)
@pytest.mark.parametrize(
    ("strategy_class", "options"),
    [
        (training.MER, {"batch_size_mem": 1, "n_inner_steps": 1, "beta": 0.5, "gamma": 0.5}),
        (LaMAML, {"n_inner_updates": 1, "buffer_mb_size": 1}),
        (LaMAML, {"n_inner_updates": 1, "buffer_mb_size": 1, "sync_update": True}),
    ],
    ids=["MER", "LaMAML", "LaMAML_with_its_optimizer"],
)
def test_soft_rules_reduce_drift_under_meta_learning(rule, strategy_class, options):
    def measure_drift(plugins):
        torch.manual_seed(0)
        strategy = build_strategy(MultiHead(), plugins, strategy_class=strategy_class, **options)
        return measure_drift_and_loss_ratios(strategy, make_random_tasks(task_count=2))

    drift, (loss_ratio,) = measure_drift([GPMPlugin(rule=rule)])
    assert drift < 0.2 * measure_drift([])[0]
    assert loss_ratio < 1
