"""The proximal step follows the weights, however they are updated."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, Optimizer

from avalanche_sparsegpm import Combined, Hard, Kronecker, ProjectionMemory, Retention, Ridge
from tests.core.training_loops import (
    LOOPS,
    NEW,
    OLD,
    BackwardHookLoop,
    ClosureLoop,
    Loop,
    PartlyManualLoop,
    ScheduleFreeSGD,
    TwoOptimizerLoop,
    build_protected_model,
    measure_drift,
)
from tests.helpers import assert_same_state, build_mlp, compute_outputs, compute_relative_error, flatten_weights


def compute_weight_change(create_loop, step_count=20):
    model, memory = build_protected_model(Kronecker(100))
    loop = create_loop(model)
    with memory.protecting(model, loop.optimizers[0]):
        loop.run_iterations(step_count)
    assert not any(parameter._backward_hooks for parameter in model.parameters())
    return flatten_weights(model) - flatten_weights(build_mlp())


@pytest.mark.parametrize("optimizer_class", [SGD, Adam])
@pytest.mark.parametrize("loop_class", [ClosureLoop, TwoOptimizerLoop, BackwardHookLoop])
def test_update_style_does_not_change_weights(loop_class, optimizer_class):
    create_optimizer = partial(optimizer_class, lr=0.01)
    actual, expected = (
        compute_weight_change(partial(cls, create_optimizer=create_optimizer)) for cls in (loop_class, Loop)
    )
    assert torch.equal(actual, expected)


def test_manual_updates_beside_optimizer_match_sgd():
    create_optimizer = partial(SGD, lr=0.1)
    actual, expected = (
        compute_weight_change(partial(cls, create_optimizer=create_optimizer)) for cls in (PartlyManualLoop, Loop)
    )
    assert compute_relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("freezes_weights", [False, True])
def test_bias_only_training_is_protected(freezes_weights):
    drifts = []
    for strength in (0, 1000):
        model, memory = build_protected_model(Retention(strength))
        loop = Loop(model, lambda parameters: Adam(parameters[1::2], 0.01))
        with memory.protecting(model, loop.optimizers[0]):
            for weight in loop.parameters[::2]:
                weight.requires_grad_(not freezes_weights)
            loop.run_iterations(20)
        drifts.append(measure_drift(model))
    assert drifts[1] < 0.2 * drifts[0]


def test_lbfgs_converges_to_fixed_point_of_proximal_steps():
    weights = []
    for loop_class, create_optimizer, step_count in (
        (ClosureLoop, partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"), 3),
        (Loop, partial(SGD, lr=0.002), 320),
    ):
        torch.manual_seed(0)
        model, memory = torch.nn.Linear(24, 3), ProjectionMemory(Retention(100))
        memory.update(model, [torch.randn(100, 24)], outputs_are_logits=True)
        initial_weights, loop = flatten_weights(model), loop_class(model, create_optimizer)
        with memory.protecting(model, loop.optimizers[0]):
            loop.run_iterations(step_count)
        weights.append(flatten_weights(model) - initial_weights)
    assert compute_relative_error(*weights) < 0.05


def test_gradient_free_optimizer_is_rejected():
    class RandomSearch(Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data += 0.01 * torch.randn_like(parameter)

    model, memory = build_protected_model(Kronecker(100))
    optimizer = RandomSearch(model.parameters(), {})
    with pytest.raises(ValueError, match="'0' was updated without a gradient"), memory.protecting(model, optimizer):
        optimizer.step()


@pytest.mark.parametrize("switches_inside_block", [False, True])
def test_schedule_free_optimizer_preserves_outputs_of_earlier_task(switches_inside_block):
    model, memory = build_protected_model(Hard(1))
    memory.reset()
    optimizer = ScheduleFreeSGD(model.parameters(), 0.1)
    outputs = []
    for inputs, labels in (OLD, NEW):
        optimizer.train(not switches_inside_block)
        with memory.protecting(model, optimizer):
            optimizer.train()
            for _ in range(10):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            optimizer.train(not switches_inside_block)
        optimizer.eval()
        memory.update(model, [inputs])
        outputs.append(compute_outputs(model, OLD[0]))
    assert compute_relative_error(*outputs) < 1e-4


@pytest.mark.parametrize("loop_name", ["sgd", "adamw", "partly manual", "schedule-free"])
@pytest.mark.parametrize("adapter", [None, pytest.param("lora", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", [Kronecker(100), Combined(Ridge(1), Kronecker(100))], ids=["kronecker", "combined"])
def test_resume_in_mid_interval_is_exact(rule, adapter, loop_name, tmp_path):
    model, memory = build_protected_model(rule, adapter)
    loop = LOOPS[loop_name](model)
    with memory.protecting(model, optimizer := loop.optimizers[0]) as constraints:
        getattr(optimizer, "train", tuple)()
        loop.run_iterations(21)
        torch.save([part.state_dict() for part in (constraints, model, optimizer, memory)], tmp_path / "states.pt")
        loop.run_iterations(14)

    constraint_state, *states = torch.load(tmp_path / "states.pt", weights_only=True)
    resumed_model, memory = build_protected_model(rule, adapter)
    loop = LOOPS[loop_name](resumed_model)
    for part, state in zip((resumed_model, loop.optimizers[0], memory), states, strict=True):
        part.load_state_dict(state)
    memory.accept(resumed_model)
    with memory.protecting(resumed_model, loop.optimizers[0], constraint_state):
        loop.run_iterations(14)
    assert torch.equal(flatten_weights(resumed_model), flatten_weights(model))


def test_resume_keeps_weights_that_differ_from_saved_model():
    model, memory = build_protected_model(Kronecker(100))
    loop = LOOPS["adamw"](model)
    with memory.protecting(model, loop.optimizers[0]) as constraints:
        loop.run_iterations(5)
        state = copy.deepcopy(constraints.state_dict())
        loop.run_iterations(5)
    expected = copy.deepcopy(model.state_dict())
    with memory.protecting(model, loop.optimizers[0], state):
        pass
    assert_same_state(model.state_dict(), expected)
