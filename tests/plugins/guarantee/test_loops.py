"""Nonstandard training loops."""

import warnings

import pytest
import torch
from avalanche import training
from avalanche.evaluation.metrics import loss_metrics
from avalanche.training import plugins as stock

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, KWinnersPlugin
from tests.helpers import (
    STOCK_PLUGINS,
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    flatten_weights,
    make_clipping_plugin,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)
from tests.zoo import ZOO


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy_class", "options"),
    [
        (training.EWC, {"ewc_lambda": 1.0}),
        (training.Replay, {"mem_size": 8}),
        (training.GEM, {"patterns_per_exp": 6}),
        (training.AGEM, {"patterns_per_exp": 6, "sample_size": 6}),
        (training.LwF, {"alpha": 0.1, "temperature": 2}),
        (training.SynapticIntelligence, {"si_lambda": 0.1}),
        (training.MAS, {}),
    ],
)
def test_wrapper_strategies_learn_without_drift(strategy_class, options):
    package_plugins = [KWinnersPlugin(k=12), GPMPlugin(threshold=1), HeterogeneousDropoutPlugin(alpha=0.2)]
    strategy = build_strategy(ZOO["norms"][0](), package_plugins, strategy_class=strategy_class, **options)
    drift, loss_ratios = measure_drift_and_loss_ratios(strategy, make_random_tasks())
    assert drift < 1e-4
    assert max(loss_ratios) < 1


@pytest.mark.slow
@pytest.mark.parametrize("with_package_plugins", [False, True])
@pytest.mark.parametrize("baseline", ["ewc", "replay", "gem", "agem"])
def test_baseline_plugins_change_second_task_weights(baseline, with_package_plugins):
    ((x, y),) = make_random_tasks(task_count=1)
    conflicting = [(x, y), (x + 0.1 * torch.randn_like(x), (y + 1) % 3)]

    def train_final_weights(stock_plugins):
        model = build_mlp()
        package_plugins = [
            GPMPlugin(threshold=0.3),
            KWinnersPlugin(k=16),
            HeterogeneousDropoutPlugin(alpha=0),
        ] * with_package_plugins
        train_on_tasks(
            model, [*package_plugins, *stock_plugins], conflicting, train_mb_size=6
        )  # full batches make the sample order irrelevant
        return flatten_weights(model)

    assert compute_relative_error(train_final_weights(STOCK_PLUGINS[baseline]()), train_final_weights([])) > 1e-5


class GradientAccumulationStrategy(training.Naive):
    def backward(self):
        self.pending = getattr(self, "pending", [])
        self.pending.append(torch.autograd.grad(self.loss, list(self.model.parameters())))

    def optimizer_step(self):
        if len(self.pending) == 2:
            for parameter, gradients in zip(self.model.parameters(), zip(*self.pending, strict=True), strict=True):
                parameter.grad = sum(gradients)
            self.optimizer.step()
            self.pending = []


class AutocastStrategy(training.Naive):
    def forward(self):
        with torch.autocast(self.device.type, torch.bfloat16):
            return super().forward().float()


def _decay_weights(strategy):
    for parameter in strategy.model.parameters():
        parameter.data.mul_(0.99)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_strategy",
    [
        lambda model, gpm: build_strategy(model, [gpm], strategy_class=GradientAccumulationStrategy),
        lambda model, gpm: build_strategy(model, [gpm], strategy_class=AutocastStrategy),
        lambda model, gpm: build_strategy(model, [gpm, make_clipping_plugin()]),
        lambda model, gpm: build_strategy(model, [gpm, HookPlugin(after_update=_decay_weights)]),
        lambda model, gpm: build_strategy(model, [gpm, HookPlugin(before_training_epoch=_decay_weights)]),
        lambda model, gpm: build_strategy(model, [gpm], eval_every=1),
        lambda model, gpm: build_strategy(model, [gpm], eval_every=3, peval_mode="iteration"),
        lambda model, gpm: build_strategy(torch.compile(model, backend="aot_eager"), [gpm, KWinnersPlugin(k=12)]),
    ],
    ids=[
        "accumulation",
        "autocast",
        "clipping",
        "edit_after_step",
        "edit_per_epoch",
        "eval",
        "eval_often",
        "compile",
    ],
)
def test_nonstandard_loops_learn_without_drift(make_strategy):
    drift, loss_ratios = measure_drift_and_loss_ratios(
        make_strategy(build_mlp(), GPMPlugin(threshold=1)), make_random_tasks()
    )
    assert drift < 1e-4
    assert max(loss_ratios) < 1


def test_outputs_are_preserved_when_train_runs_under_autocast():
    model, tasks = build_mlp(), make_random_tasks()
    strategy, reference_outputs = build_strategy(model, [GPMPlugin(threshold=1)]), None
    for experience in build_benchmark(tasks).train_stream:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            strategy.train(experience)
        reference_outputs = compute_outputs(model, tasks[0][0]) if reference_outputs is None else reference_outputs
    assert compute_relative_error(compute_outputs(model, tasks[0][0]), reference_outputs) < 1e-4


@pytest.mark.parametrize("peval_mode", ["epoch", "iteration"])
def test_outputs_are_preserved_when_early_stopping_restores_weights(peval_mode):
    # Maximizing the loss forces an early stop, which restores the weights of an earlier step.
    early_stopping = stock.EarlyStoppingPlugin(2, "train", "Loss_Stream", peval_mode=peval_mode)
    evaluator = stock.EvaluationPlugin(loss_metrics(stream=True))
    options = {"evaluator": evaluator, "eval_every": 1, "peval_mode": peval_mode, "train_epochs": 20}
    strategy = build_strategy(build_mlp(), [GPMPlugin(threshold=1), early_stopping], **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Metric Loss_Stream")
        assert measure_drift_and_loss_ratios(strategy, make_random_tasks())[0] < 1e-4
    assert strategy.clock.train_iterations < 60


@pytest.mark.slow
def test_training_completes_with_two_loader_workers(mnist_root):
    from avalanche_sparsegpm.benchmarks import MLP, permuted_mnist

    plugins = [GPMPlugin(threshold=0.9), KWinnersPlugin(k=4), *STOCK_PLUGINS["replay"](), *STOCK_PLUGINS["ewc"]()]
    strategy = build_strategy(MLP([784, 16, 10]), plugins, train_epochs=1, train_mb_size=20)
    strategy.train(permuted_mnist(2, root=mnist_root).train_stream, num_workers=2)
    assert strategy.clock.train_iterations == 6
