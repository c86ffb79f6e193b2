"""Every kind of weight update in a plain loop is detected and constrained."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import Hard, HardThreshold, Kronecker, ProjectionMemory, Ridge, Scaled
from tests.helpers import (
    assert_hooks_removed,
    build_mlp,
    compute_outputs,
    compute_relative_error,
    count_nonzero_weights,
    flatten_weights,
    make_random_tasks,
    train_full_batch,
)

RULES = pytest.mark.parametrize(
    "rule", [Hard(0.9), Scaled(0.9, 5), Ridge(10), Kronecker(100)], ids=["hard", "scaled", "ridge", "kronecker"]
)
OLD, NEW, _ = make_random_tasks()


def build_protected_model(rule):
    model, memory = build_mlp(), ProjectionMemory(rule)
    memory.update(model, [OLD[0]])
    return model, memory, torch.optim.SGD(model.parameters(), 0.1)


def compute_loss(model):
    return F.cross_entropy(model(NEW[0]), NEW[1])


def run_plain_step(model, optimizer):
    optimizer.zero_grad()
    compute_loss(model).backward()
    optimizer.step()


def run_closure_step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        compute_loss(model).backward()

    optimizer.step(closure)


def run_accumulated_step(model, optimizer):
    optimizer.zero_grad()
    for _ in range(2):
        (compute_loss(model) / 2).backward()
    optimizer.step()


def run_manual_step(model, optimizer):
    value = compute_loss(model)
    optimizer.zero_grad()
    value.backward()
    for parameter in model.parameters():
        parameter.data = parameter.data - 0.1 * parameter.grad


def run_manual_step_and_clear_gradients(model, optimizer):
    run_manual_step(model, optimizer)
    optimizer.zero_grad()


def run_sharpness_aware_step(model, optimizer):
    """Perturbs the weights, runs a forward pass and restores them before the step."""
    optimizer.zero_grad()
    compute_loss(model).backward()
    saved = [parameter.detach().clone() for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad)
    perturbed_weights = flatten_weights(model)
    compute_loss(model)
    assert torch.equal(flatten_weights(model), perturbed_weights)
    for parameter, values in zip(model.parameters(), saved, strict=True):
        parameter.data.copy_(values)
    optimizer.step()


def run_loss_scaled_step(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14)
    optimizer.zero_grad()
    scaler.scale(compute_loss(model)).backward()
    scaler.step(optimizer)


def compute_weight_delta(rule, step, make_optimizer=None, *, training=True):
    model, memory, optimizer = build_protected_model(rule)
    optimizer = make_optimizer(model.parameters()) if make_optimizer else optimizer
    with memory.protecting(model.train(training), optimizer):
        for _ in range(20):
            step(model, optimizer)
    assert_hooks_removed(model, optimizer)
    return flatten_weights(model) - flatten_weights(build_mlp())


@RULES
@pytest.mark.parametrize(
    "step", [run_closure_step, run_accumulated_step, run_sharpness_aware_step, run_loss_scaled_step]
)
def test_step_variants_match_plain_step(rule, step):
    assert compute_relative_error(compute_weight_delta(rule, step), compute_weight_delta(rule, run_plain_step)) < 3e-3


@RULES
@pytest.mark.parametrize("training", [True, False])
def test_manual_updates_are_protected(rule, training):
    def measure_drift(difference):
        model = build_mlp()
        nn.utils.vector_to_parameters(flatten_weights(model) + difference, model.parameters())
        return compute_relative_error(compute_outputs(model, OLD[0]), compute_outputs(build_mlp(), OLD[0]))

    expected, actual = (
        compute_weight_delta(rule, run_plain_step),
        compute_weight_delta(rule, run_manual_step, training=training),
    )
    assert compute_relative_error(actual, expected) < 0.2
    assert measure_drift(actual) < 1.2 * measure_drift(expected) + 1e-4


@RULES
def test_manual_updates_that_clear_gradients_are_protected(rule):
    expected = compute_weight_delta(rule, run_plain_step)
    assert compute_relative_error(compute_weight_delta(rule, run_manual_step_and_clear_gradients), expected) < 0.2


def test_manual_update_without_backward_pass_is_rejected_under_kronecker():
    def run_random_step(model, _):
        compute_loss(model)
        model[0].weight.data += 0.01

    with pytest.raises(ValueError, match="updated without a gradient"):
        compute_weight_delta(Kronecker(100), run_random_step)


@RULES
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_fused_optimizer_with_loss_scaling_matches_plain_step(rule, kind):
    def make_fused_optimizer(parameters):
        return kind(parameters, 0.01, fused=True)

    def run_step_after_overflow(model, optimizer):
        if not steps:
            optimizer.zero_grad()
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(compute_loss(model) * torch.inf).backward()
            scaler.step(optimizer)
        steps.append(run_loss_scaled_step(model, optimizer))

    steps, expected = [], compute_weight_delta(rule, run_plain_step, make_fused_optimizer)
    assert (
        compute_relative_error(compute_weight_delta(rule, run_loss_scaled_step, make_fused_optimizer), expected) < 1e-3
    )
    assert (
        compute_relative_error(compute_weight_delta(rule, run_step_after_overflow, make_fused_optimizer), expected)
        < 0.1
    )


@RULES
def test_evaluation_inside_block_uses_corrected_weights(rule):
    model, memory, optimizer = build_protected_model(rule)
    with memory.protecting(model, optimizer):
        train_full_batch(model, optimizer, NEW, 5)
        outputs_inside_block = compute_outputs(model, OLD[0])
    assert compute_relative_error(outputs_inside_block, compute_outputs(model, OLD[0])) < 1e-5


@RULES
def test_state_dict_round_trip_inside_block_restores_weights(rule):
    model, memory, optimizer = build_protected_model(rule)
    with memory.protecting(model, optimizer):
        train_full_batch(model, optimizer, NEW, 5)
        saved = copy.deepcopy(model.state_dict())
        train_full_batch(model, optimizer, NEW, 5)
        pending_loss = compute_loss(model)
        model.state_dict()
        pending_loss.backward()
        model.load_state_dict(saved)
    torch.testing.assert_close(model.state_dict(), saved)
    model, memory, optimizer = build_protected_model(rule)
    with memory.protecting(model, optimizer):
        train_full_batch(model, optimizer, NEW, 5)
    torch.testing.assert_close(model.state_dict(), saved)


def count_evaluated_weights(model):
    """Returns the number of nonzero weights during an evaluation."""
    counts = []
    with model[0].register_forward_hook(lambda *_: counts.append(count_nonzero_weights(model))):
        compute_outputs(model, NEW[0])
    return counts[0]


def test_evaluation_applies_budget_after_manual_update():
    model = build_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with HardThreshold(nonzeros=500).thresholding(model, optimizer, NEW):
        run_manual_step(model, optimizer)
        assert count_evaluated_weights(model) == 500


def test_evaluation_applies_budget_after_post_step_edit():
    model = build_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with HardThreshold(nonzeros=500).thresholding(model, optimizer, NEW):
        run_plain_step(model, optimizer)
        model[2].weight.data += 1e-3
        assert count_evaluated_weights(model) == 500


@RULES
def test_failed_step_does_not_affect_later_steps(rule):
    def run_step_after_failure(model, optimizer):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        run_plain_step(model, optimizer)

    assert (
        compute_relative_error(
            compute_weight_delta(rule, run_step_after_failure), compute_weight_delta(rule, run_plain_step)
        )
        < 0.1
    )


def test_exception_in_block_preserves_outputs_and_removes_hooks():
    model, memory, optimizer = build_protected_model(Hard(1))

    def train_and_interrupt():
        with memory.protecting(model, optimizer):
            train_full_batch(model, optimizer, NEW)
            run_manual_step(model, optimizer)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_and_interrupt()
    assert compute_relative_error(compute_outputs(model, OLD[0]), compute_outputs(build_mlp(), OLD[0])) < 1e-4
    assert_hooks_removed(model, optimizer)


def test_copy_made_inside_block_is_unconstrained():
    model, memory, optimizer = build_protected_model(Hard(1))
    with memory.protecting(model, optimizer):
        model_copy, optimizer_copy = pickle.loads(pickle.dumps((model, optimizer)))
        train_full_batch(model_copy, optimizer_copy, NEW)
    assert compute_relative_error(compute_outputs(model_copy, OLD[0]), compute_outputs(build_mlp(), OLD[0])) > 1e-2
    assert torch.equal(flatten_weights(model), flatten_weights(build_mlp()))


def test_two_memories_on_one_layer_are_rejected():
    model, memory, optimizer = build_protected_model(Hard(1))
    with memory.protecting(model, optimizer):
        with pytest.raises(ValueError, match="Two memories constrain"):
            build_protected_model(Ridge(1))[1].protecting(model, optimizer).__enter__()
        train_full_batch(model, optimizer, NEW)
    assert compute_relative_error(compute_outputs(model, OLD[0]), compute_outputs(build_mlp(), OLD[0])) < 1e-4


@RULES
def test_updates_of_unregistered_optimizer_are_protected(rule):
    def run_step_with_two_optimizers(model, optimizer):
        model.zero_grad()
        compute_loss(model).backward()
        optimizer.step()
        torch.optim.SGD(model[4].parameters(), 0.1).step()

    actual = compute_weight_delta(
        rule, run_step_with_two_optimizers, lambda parameters: torch.optim.SGD(list(parameters)[:4], 0.1)
    )
    assert compute_relative_error(actual, compute_weight_delta(rule, run_plain_step)) < 0.2


class OptimizerWrapper:
    def __init__(self, inner):
        self.optimizer, self.param_groups = inner, inner.param_groups
        self.zero_grad = inner.zero_grad

    def step(self):
        self.optimizer.step()


class SGDSubclass(torch.optim.SGD):
    def step(self):
        return super().step()


@RULES
@pytest.mark.parametrize("wrap", [OptimizerWrapper, lambda inner: SGDSubclass(inner.param_groups), "accelerate"])
def test_wrapped_optimizer_matches_plain_optimizer(rule, wrap):
    if wrap == "accelerate":
        wrap = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare_optimizer
    model, memory, inner = build_protected_model(rule)
    optimizer = wrap(inner)
    with memory.protecting(model, optimizer):
        train_full_batch(model, optimizer, NEW, 20)
    tolerance = 0.2 if isinstance(optimizer, SGDSubclass) and isinstance(rule, Kronecker) else 1e-5
    assert (
        compute_relative_error(
            flatten_weights(model) - flatten_weights(build_mlp()), compute_weight_delta(rule, run_plain_step)
        )
        < tolerance
    )
