"""Recovery from divergence, restarts, and the cost of frozen tensors."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from avalanche_sparsegpm import Combined, GPMPlugin, Hard, HardThreshold, Kronecker, ProjectionMemory, Ridge
from avalanche_sparsegpm.core.step_coordinator import coordinate_plain_loop, get_active_coordinator
from tests.core.training_loops import LOOPS, NEW, OLD, build_protected_model, evaluate_model, measure_drift
from tests.helpers import (
    assert_hooks_removed,
    build_benchmark,
    build_mlp,
    build_strategy,
    flatten_weights,
    train_full_batch,
)

NAN_TASK = (torch.full_like(NEW[0], torch.nan), NEW[1])
RULES = pytest.mark.parametrize(
    "rule",
    [Hard(1), Ridge(10), Kronecker(100), Combined(Hard(1), Kronecker(3))],
    ids=["hard", "ridge", "kronecker", "combined"],
)


@RULES
@pytest.mark.parametrize("nan_step_count", [1, 20])
def test_nan_loss_raises_and_restores_last_finite_weights(rule, nan_step_count):
    model, memory = build_protected_model(rule)
    optimizer, expected = torch.optim.Adam(model.parameters(), 0.01), flatten_weights(model)
    memory.begin(model, optimizer)
    train_full_batch(model, optimizer, NEW, 16)
    if isinstance(rule, Kronecker):  # it holds the weights at the start of the interval
        expected = flatten_weights(model)
    train_full_batch(model, optimizer, NAN_TASK, nan_step_count)
    with pytest.raises(ValueError, match="weights of layer '0' are not finite"):
        memory.end()
    assert torch.equal(flatten_weights(model), expected)
    assert_hooks_removed(model, optimizer)
    with memory.protecting(model, optimizer := torch.optim.Adam(model.parameters(), 0.01)):
        train_full_batch(model, optimizer, NEW)
    memory.update(model, [NEW[0]])


def test_recovery_does_not_replace_exception_of_loop():
    model, memory = build_protected_model(Hard(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_until_nan():
        with memory.protecting(model, optimizer):
            train_full_batch(model, optimizer, NAN_TASK, 1)
            raise FloatingPointError

    with pytest.raises(FloatingPointError):
        train_until_nan()
    assert measure_drift(model) < 1e-4


@RULES
def test_plugin_restores_finite_weights_and_can_continue(rule):
    model, plugin = build_mlp(), GPMPlugin(rule=rule)
    strategy, stream = build_strategy(model, [plugin]), build_benchmark([OLD, NAN_TASK, NEW]).train_stream
    strategy.train(stream[0])
    expected = flatten_weights(model)
    with pytest.raises(ValueError, match="not finite"):
        strategy.train(stream[1])
    assert torch.equal(flatten_weights(model), expected)
    strategy.train(stream[2])
    assert plugin.memory.experiences == 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_suspended_task_keeps_reference_weights_unless_model_is_edited(is_edited):
    model, memory = build_protected_model(Kronecker(100))
    loop = LOOPS["adamw"](model)
    first = memory.start_experience(model, loop.optimizers[0])
    with coordinate_plain_loop(model, loop.optimizers[0], constraint_set=first):
        loop.run_iterations(5)
    suspended = first.suspend_task()
    model[4].bias.data += float(is_edited)
    second = memory.start_experience(model, loop.optimizers[0])
    second.resume_task(suspended)
    expected = (model if is_edited else build_mlp())[0].weight
    assert torch.equal(second.constraints["0.weight"].reference_weights[0, :, :-1], expected)


class CopyCounter(TorchDispatchMode):
    """Counts the calls of `copy_` into the storage of `tensor`."""

    def __init__(self, tensor):
        super().__init__()
        self.address, self.call_count = tensor.data_ptr(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.call_count += function is torch.ops.aten.copy_.default and args[0].data_ptr() == self.address
        return function(*args, **(kwargs or {}))


def test_frozen_weights_are_rewritten_only_after_change():
    model, memory = build_mlp(), ProjectionMemory(Kronecker(100))
    frozen_weight = model[0].requires_grad_(False).weight
    for layer in model[::2]:
        layer.weight.data[:, ::2] = 0  # leaves part of the budget unlocked
    memory.update(model, [OLD[0]])
    loop, expected = LOOPS["adamw"](model), frozen_weight.clone()
    optimizer, threshold = loop.optimizers[0], HardThreshold(sparsity=0.2)
    with memory.protecting(model, optimizer), threshold.thresholding(model, optimizer, NEW):
        with CopyCounter(frozen_weight) as counter:
            for _ in range(2):
                loop.run_iterations(2)
                evaluate_model(model)
                get_active_coordinator(model).synchronize_weights()
            assert counter.call_count == 0
            frozen_weight.data[0, 1].add_(1e-6)
            loop.run_iteration()
        assert counter.call_count == 1
        assert torch.equal(frozen_weight, expected)
