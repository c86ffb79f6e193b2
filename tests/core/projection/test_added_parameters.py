"""Parameters added to the model after the first memory update."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import GPMPlugin, Hard, Kronecker, ProjectionMemory, ProjectionNotice, Ridge
from tests.helpers import (
    HookPlugin,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)

(OLD, _), (NEW, LABELS), (LAST, _) = TASKS = make_random_tasks()


def zero_parameters(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ParallelAdapter(nn.Module):
    def __init__(self, base, branch, scale=1.0):
        super().__init__()
        self.weight, self.bias, self.branch, self.scale = base.weight, base.bias, branch, scale

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + self.branch(x) * self.scale


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def add_low_rank_adapter(model, layer_index=2, output_size=32):
    model[layer_index] = ParallelAdapter(
        model[layer_index],
        nn.Sequential(nn.Linear(32, 4, bias=False), zero_parameters(nn.Linear(4, output_size, False))),
        2,
    )


def add_bottleneck_adapter(model):
    model[1] = nn.Sequential(nn.ReLU(), Residual(nn.Linear(32, 8), nn.GELU(), zero_parameters(nn.Linear(8, 32))))


def add_full_rank_adapter(model):
    model[2] = ParallelAdapter(model[2], zero_parameters(nn.Linear(32, 32)))


ADAPTERS = {
    "low_rank": add_low_rank_adapter,
    "on_the_head": lambda model: add_low_rank_adapter(model, 4, 3),
    "bottleneck": add_bottleneck_adapter,
    "full_rank": add_full_rank_adapter,
}


def train_protected(model, memory, x, forward=None):
    forward, optimizer = forward or model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    losses = []
    with memory.protecting(model, optimizer):
        for _ in range(40):
            optimizer.zero_grad()
            (loss := F.cross_entropy(forward(x), LABELS)).backward()
            optimizer.step()
            losses.append(loss.item())
    return losses[-1] / losses[0]


def build_adapted_model(adapter, rule, bias=True):
    model, memory = build_mlp(bias=bias), ProjectionMemory(rule or Hard(1))
    if rule is not None:
        memory.update(model, [OLD])
    ADAPTERS[adapter](model.requires_grad_(False))
    return model, memory, compute_outputs(model, OLD)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_added_adapter_inherits_protection_and_learns(adapter, bias):
    model, memory, reference_outputs = build_adapted_model(adapter, Hard(1), bias)
    assert train_protected(model, memory, NEW) < 0.7
    memory.update(model, [NEW])
    memory.load_state_dict(memory.state_dict(), model)
    second_task_outputs = compute_outputs(model, NEW)
    assert train_protected(model, memory, LAST) < 0.95
    assert compute_relative_error(compute_outputs(model, OLD), reference_outputs) < 1e-4
    assert compute_relative_error(compute_outputs(model, NEW), second_task_outputs) < 1e-4


@pytest.mark.parametrize("rule", [Ridge(100), Kronecker(1e4)], ids=["ridge", "kronecker"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_soft_rules_reduce_adapter_drift(adapter, rule):
    def measure_drift(rule):
        model, memory, reference_outputs = build_adapted_model(adapter, rule)
        assert train_protected(model, memory, NEW) < 0.99
        memory.update(model, [NEW])
        memory.load_state_dict(memory.state_dict(), model)
        return compute_relative_error(compute_outputs(model, OLD), reference_outputs)

    assert measure_drift(rule) < 0.3 * measure_drift(None)


@pytest.mark.parametrize("rule", [Hard(1), Kronecker(1e5)], ids=["hard", "kronecker"])
def test_adapter_with_zero_weights_at_capture_learns(rule):
    model, unprotected, reference_outputs = build_adapted_model("low_rank", None)
    train_protected(model, unprotected, NEW)
    max_drift = (
        1e-4 if isinstance(rule, Hard) else 0.3 * compute_relative_error(compute_outputs(model, OLD), reference_outputs)
    )
    model, memory = build_adapted_model("low_rank", None)[0], ProjectionMemory(rule)
    memory.update(model, [OLD] * 10)
    assert train_protected(model, memory, NEW) < (0.7 if isinstance(rule, Hard) else 1)
    assert compute_relative_error(compute_outputs(model, OLD), reference_outputs) < max_drift


def test_plugin_detects_added_adapter():
    model, gpm = build_mlp(), GPMPlugin(threshold=1)
    train_on_tasks(model, [gpm], TASKS[:1])
    add_low_rank_adapter(model)
    reference_outputs = compute_outputs(model, OLD)
    train_on_tasks(model, [gpm], TASKS[1:])
    assert model[2].branch[1].weight.any()
    assert compute_relative_error(compute_outputs(model, OLD), reference_outputs) < 1e-4


def test_adapter_added_by_later_plugin_is_protected():
    def add_adapter(strategy):
        if strategy.clock.train_exp_counter == 1:
            add_low_rank_adapter(strategy.model)
            strategy.optimizer.add_param_group({"params": strategy.model[2].branch.parameters()})

    model = build_mlp()
    strategy = build_strategy(model, [GPMPlugin(threshold=1), HookPlugin(before_training_exp=add_adapter)])
    assert measure_drift_and_loss_ratios(strategy, TASKS[:2])[0] < 1e-4
    assert model[2].branch[1].weight.any()


def test_adapter_added_inside_protecting_block_is_protected():
    model, memory = build_mlp(), ProjectionMemory(Hard(1))
    memory.update(model, [OLD])
    reference_outputs, optimizer = compute_outputs(model, OLD), torch.optim.SGD(model.parameters(), 0.1)
    with memory.protecting(model.train(), optimizer):
        for step in range(9):
            if step == 3:
                add_low_rank_adapter(model)
                optimizer.add_param_group({"params": model[2].branch.parameters()})
            optimizer.zero_grad()
            F.cross_entropy(model(NEW), LABELS).backward()
            optimizer.step()
    assert model[2].branch[1].weight.any()
    assert compute_relative_error(compute_outputs(model, OLD), reference_outputs) < 1e-4


def test_added_layer_without_source_layer_is_frozen_with_warning():
    model, memory = build_mlp(), ProjectionMemory(Hard(1))
    memory.update(model, [OLD])
    model[1] = nn.Sequential(Residual(nn.BatchNorm1d(32), zero_parameters(nn.Linear(32, 32))), nn.ReLU())
    reference_outputs = compute_outputs(model, OLD)
    with pytest.warns(ProjectionNotice, match=r"1\.0\.1\.weight.*1\.0\.0\.running_mean"):
        train_protected(model.train(), memory, NEW)
    assert compute_relative_error(compute_outputs(model, OLD), reference_outputs) < 1e-4


class TaskRoutedModel(nn.Module):
    """A head and a scale for each task."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(24, 4), nn.Linear(4, 4)
        self.scales, self.heads = nn.ParameterList(), nn.ModuleList()

    def add_task(self):
        self.scales.append(nn.Parameter(torch.ones(4)))
        self.heads.append(zero_parameters(nn.Linear(4, 3)))

    def forward(self, x, task):
        return self.heads[task](self.second(self.first(x) * self.scales[task]).tanh())


def test_parameters_routed_to_new_task_stay_free():
    model, memory = TaskRoutedModel(), ProjectionMemory(Hard(1))
    model.add_task()
    memory.update(model, [(OLD, 0)])
    model.add_task()
    trunk = model.second.weight.detach().clone()
    assert train_protected(model, memory, NEW, lambda x: model(x, 1)) < 0.95
    assert {memory.treatment(model)[name] for name in ("scales.1", "heads.1.weight")} == {"free"}
    assert torch.allclose(model.second.weight, trunk, atol=1e-6)


class ConditionalBranch(nn.Module):
    """Applies `branch` only to batches of more than two samples."""

    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return (x + self.branch(x) if len(x) > 2 else x).relu()


@pytest.mark.parametrize("step_count", [1, 5])
def test_parameter_unused_in_first_batch_is_traced_at_its_first_gradient(step_count):
    model, memory = build_mlp(), ProjectionMemory(Hard(1))
    memory.update(model, [OLD])
    model[1] = ConditionalBranch(zero_parameters(nn.Linear(32, 32)))
    reference_outputs, optimizer = compute_outputs(model, OLD), torch.optim.Adam(model.parameters(), 0.02)
    with pytest.warns(ProjectionNotice, match=r"1\.branch\.weight"), memory.protecting(model.train(), optimizer):  # noqa: PT031
        for batch_size in [2] + [len(NEW)] * step_count:
            optimizer.zero_grad()
            F.cross_entropy(model(NEW[:batch_size]), LABELS[:batch_size]).backward()
            optimizer.step()
    assert compute_relative_error(compute_outputs(model, OLD), reference_outputs) < 1e-4


def test_warns_if_added_parameter_trains_without_forward_of_model():
    model, memory = build_mlp(), ProjectionMemory(Hard(1))
    memory.update(model, [OLD])
    add_low_rank_adapter(model)
    with pytest.warns(ProjectionNotice, match=r"without protection.*2\.branch"):
        train_protected(model, memory, NEW, forward=model.forward)
