"""Deferring the projection of Adam's steps gives the same weights as projecting each one."""

import copy

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import GPMPlugin
from avalanche_sparsegpm.core.constraints import deferred_projection
from avalanche_sparsegpm.core.constraints.deferred_projection import DeferredProjection
from tests.helpers import (
    STOCK_PLUGINS,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_relative_error,
    flatten_weights,
    make_random_tasks,
)

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.5),
    "coupled_decay": lambda parameters: torch.optim.Adam(parameters, 0.01, weight_decay=0.1),
}
TASKS = make_random_tasks(sample_count=12, dtype=torch.float64)


@pytest.fixture
def deferred_passes(monkeypatch):
    passes, original = [], deferred_projection._ProjectedLinear.apply
    monkeypatch.setattr(deferred_projection._ProjectedLinear, "apply", lambda *a: (passes.append(1), original(*a))[1])
    monkeypatch.setattr(deferred_projection, "_MIN_SAVED_MULTIPLY_COUNT", -(10**9))
    return passes


def measure_deferral_error(monkeypatch, model, optimizer="adam", companion="none", make_criterion=None, **options):
    def train_copy():
        torch.manual_seed(0)
        trained = copy.deepcopy(model).double()
        plugins = [GPMPlugin(threshold=0.8), *STOCK_PLUGINS[companion]()]
        criterion = make_criterion(trained) if make_criterion else nn.CrossEntropyLoss()
        strategy = build_strategy(
            trained,
            plugins,
            OPTIMIZERS[optimizer](trained.parameters()),
            train_mb_size=3,
            criterion=criterion,
            **options,
        )
        stream = build_benchmark(TASKS).train_stream
        strategy.train(stream, eval_streams=[stream[:1]])
        assert not any("forward" in vars(module) for module in trained.modules())
        return flatten_weights(trained)

    actual = train_copy()
    monkeypatch.setattr(DeferredProjection, "supports_optimizer", lambda *_: False)
    return compute_relative_error(actual, train_copy())


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_deferral_matches_step_projection(optimizer, bias, monkeypatch, deferred_passes):
    assert measure_deferral_error(monkeypatch, build_mlp(bias=bias), optimizer) < 1e-9
    assert bool(deferred_passes) == (optimizer != "coupled_decay")


@pytest.mark.parametrize("companion", ["lwf", "ewc"])
def test_deferral_is_disabled_when_a_plugin_reads_the_weights(companion, monkeypatch, deferred_passes):
    assert measure_deferral_error(monkeypatch, build_mlp(), companion=companion) < 1e-9
    assert bool(deferred_passes) == (companion == "lwf")


def test_evaluation_between_deferred_steps_does_not_change_training(monkeypatch, deferred_passes):
    assert measure_deferral_error(monkeypatch, build_mlp(), eval_every=2, peval_mode="iteration") < 1e-9
    assert deferred_passes


def test_weight_that_the_loss_reads_is_projected_in_every_step(monkeypatch, deferred_passes):
    def make_criterion(model):
        return lambda logits, labels: nn.functional.cross_entropy(logits, labels) + model[0].weight.square().mean()

    assert measure_deferral_error(monkeypatch, build_mlp(), make_criterion=make_criterion) < 1e-9
    assert deferred_passes


def test_loss_that_starts_reading_a_weight_in_mid_epoch_keeps_protected_outputs(deferred_passes):
    model, stream, plugin = build_mlp(bias=False).double(), build_benchmark(TASKS).train_stream, GPMPlugin(0.8)

    def compute_loss(logits, labels):
        penalty = model[0].weight.square().sum() if deferred_passes else 0
        return nn.functional.cross_entropy(logits, labels) + penalty

    optimizer = OPTIMIZERS["adam"](model.parameters())
    strategy = build_strategy(model, [plugin], optimizer, train_mb_size=2, criterion=compute_loss)
    strategy.train(stream[0])
    basis, before = plugin.memory.basis("0"), model[0].weight.detach().clone()
    strategy.train(stream[1])
    change = model[0].weight.detach() - before
    assert deferred_passes
    assert (change @ basis).norm() < 1e-9 * change.norm()


def test_standard_product_between_deferred_steps_uses_projected_weights(monkeypatch, deferred_passes):
    monkeypatch.setattr(DeferredProjection, "_is_faster", lambda self, input: self.projection.step_count % 3 != 0)
    assert measure_deferral_error(monkeypatch, build_mlp()) < 1e-9
    assert deferred_passes


def test_interruption_projects_the_deferred_steps(deferred_passes):
    model, stream = build_mlp().double(), build_benchmark(TASKS).train_stream

    def compute_loss(logits, labels):
        if len(deferred_passes) > 4:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(logits, labels)

    optimizer = OPTIMIZERS["adam"](model.parameters())
    strategy = build_strategy(model, [GPMPlugin(threshold=1)], optimizer, train_mb_size=2, criterion=compute_loss)
    strategy.train(stream[0])
    expected = model(TASKS[0][0]).detach()
    with pytest.raises(KeyboardInterrupt):
        strategy.train(stream[1])
    assert not any("forward" in vars(module) for module in model.modules())
    assert compute_relative_error(model(TASKS[0][0]).detach(), expected) < 1e-9
