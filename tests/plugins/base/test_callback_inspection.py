"""With any callback, the fast path gives the same weights and gradients as the standard path."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training import plugins as stock
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_sparsegpm import GPMPlugin, Hard, HeterogeneousDropoutPlugin, Kronecker, KWinnersPlugin, Ridge, Scaled
from avalanche_sparsegpm.core.constraints.fast_path import FastPath
from avalanche_sparsegpm.plugins.base import strategy_hooks
from tests.helpers import (
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    flatten_weights,
    make_clipping_plugin,
    make_random_tasks,
    train_on_tasks,
)


class RecordingMetric(PluginMetric):
    def __init__(self, record):
        super().__init__()
        self.record = record

    def after_backward(self, strategy):
        self.record(strategy)

    def result(self):
        pass

    reset = result


class DelegatingPlugin:
    """A plugin that provides its hooks through `__getattr__`."""

    def __init__(self, record):
        self.inner = HookPlugin(before_update=record)

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)


def _add_gradient_ignoring_plugin_subclass(strategy, record):
    plugin_class = type("Subclass", (stock.LwFPlugin,), {"after_backward": lambda _, strategy, **__: record(strategy)})
    strategy.plugins.append(plugin_class())


def _override_strategy_step(strategy, record):
    strategy.optimizer_step = lambda: (record(strategy), strategy.optimizer.step())


def _override_backward(strategy, record):
    strategy.backward = lambda: (strategy.loss.backward(), record(strategy))


def _override_optimizer_step(strategy, record):
    step = strategy.optimizer.step
    strategy.optimizer.step = lambda: (record(strategy), step())


def _add_plugin_during_training(strategy, record):
    late_plugin = HookPlugin(after_backward=record)
    strategy.plugins.append(
        HookPlugin(
            before_training_epoch=lambda strategy: (
                strategy.clock.train_exp_epochs == 2 and strategy.plugins.append(late_plugin)
            )
        )
    )


CALLBACK_INSTALLERS = {
    "none": lambda strategy, record: None,
    "plugin": lambda strategy, record: strategy.plugins.append(HookPlugin(after_backward=record)),
    "after_the_step": lambda strategy, record: strategy.plugins.append(HookPlugin(after_training_iteration=record)),
    "after_the_epoch": lambda strategy, record: strategy.plugins.append(HookPlugin(after_training_epoch=record)),
    "metric": lambda strategy, record: strategy.evaluator.metrics.append(RecordingMetric(record)),
    "forwarding": lambda strategy, record: strategy.plugins.append(DelegatingPlugin(record)),
    "clipping": lambda strategy, record: strategy.plugins.extend(
        [make_clipping_plugin(0.05), HookPlugin(before_update=record)]
    ),
    "step_hook": lambda strategy, record: strategy.optimizer.register_step_pre_hook(lambda *_: record(strategy)),
    "gradient_hook": lambda strategy, record: strategy.model[0].weight.register_post_accumulate_grad_hook(
        lambda _: record(strategy)
    ),
    "subclass": _add_gradient_ignoring_plugin_subclass,
    "method": _override_strategy_step,
    "backward": _override_backward,
    "step": _override_optimizer_step,
    "late": _add_plugin_during_training,
}


@contextmanager
def patch_fast_path(fast):
    """Yields a mock that records calls to the fast path, which is disabled unless `fast` is true."""
    with patch.object(
        FastPath, "intercept_forward", autospec=True, side_effect=FastPath.intercept_forward if fast else None
    ) as calls:
        yield calls


@pytest.mark.slow
@pytest.mark.parametrize("callback", CALLBACK_INSTALLERS)
def test_callbacks_see_unprojected_gradients(callback):
    def train_and_record(fast):
        model, gradients = build_mlp(), []
        strategy, stream = (
            build_strategy(model, [GPMPlugin(threshold=0.9)]),
            build_benchmark(make_random_tasks()).train_stream,
        )
        strategy.train(stream[0])
        CALLBACK_INSTALLERS[callback](strategy, lambda _: gradients.append(model[0].weight.grad.clone()))
        with patch_fast_path(fast) as calls:
            strategy.train(stream[1])
        assert gradients or (callback == "none" and calls.called)
        return flatten_weights(model), gradients, [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(train_and_record(True), train_and_record(False))


def test_fast_path_calls_hooks_of_metrics_and_gradient_ignoring_plugins():
    def train_and_record(fast):
        metrics = [loss_metrics(minibatch=True, epoch_running=True), accuracy_metrics(minibatch=True, epoch=True)]
        plugins, evaluator = [GPMPlugin(threshold=0.9), stock.LwFPlugin()], stock.EvaluationPlugin(*metrics)
        with patch_fast_path(fast) as calls:
            strategy = train_on_tasks(build_mlp(), plugins, make_random_tasks(), evaluator=evaluator)
        assert calls.called
        assert not [name for name in vars(strategy) if name.startswith(("_before", "_after"))]
        return {name: values for name, (_, values) in evaluator.get_all_metrics().items() if "GPM" not in name}

    with patch.object(strategy_hooks, "find_noop_hooks", return_value=[]):
        expected = train_and_record(False)
    torch.testing.assert_close(train_and_record(True), expected, rtol=1e-4, atol=1e-5)


class CheckpointedSequential(nn.Sequential):
    reentrant = None

    def forward(self, x):
        first, *middle, last = self
        x, block = first(x), nn.Sequential(*middle)
        return last(block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("gates", [False, True])
@pytest.mark.parametrize(
    "rule", [Hard(0.9), Scaled(0.9, 5), Ridge(1), Kronecker(10)], ids=lambda rule: type(rule).__name__
)
def test_activation_checkpointing_does_not_change_weights_or_counts(rule, gates):
    def train_and_record(reentrant):
        model = CheckpointedSequential(*build_mlp())
        model.reentrant = reentrant
        gate_plugins = [KWinnersPlugin(k=8), HeterogeneousDropoutPlugin(alpha=0.5)] * gates
        train_on_tasks(model, [GPMPlugin(rule=rule), *gate_plugins], make_random_tasks(), train_epochs=2)
        return flatten_weights(model), [plugin.counts for plugin in gate_plugins]

    expected = train_and_record(None)
    torch.testing.assert_close(train_and_record(False), expected)
    torch.testing.assert_close(train_and_record(True), expected)
