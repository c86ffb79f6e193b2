"""A read sees the protected weights, and leaves the training weights alone."""

import copy

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import GPMPlugin, Hard, IHTPlugin, Kronecker, ProjectionMemory, RetentionPlugin, Ridge
from avalanche_sparsegpm.core.weight_overlay import compute_checksum
from tests.helpers import (
    HookPlugin,
    assert_same_state,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    flatten_weights,
)

from .training_loops import LOOPS, NEW, OLD, Loop, build_protected_model, measure_drift


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
def test_checksum_depends_on_values_and_order_but_not_on_strides(dtype):
    values = (100 * torch.rand(6, 6)).to(dtype)
    assert compute_checksum(values.T.contiguous().T) == compute_checksum(values)
    variants = (values, values.T, values.flip(0), -values, values + 1)
    assert len({tuple(compute_checksum(variant)) for variant in variants}) == len(variants)


def test_reads_return_final_weights_while_parameters_keep_training_weights():
    model, memory = build_protected_model(Kronecker(100))
    loop = LOOPS["adamw"](model)
    with memory.protecting(model, loop.optimizers[0]):
        loop.run_iterations(5)
        training_weights, addresses = flatten_weights(model), [p.data_ptr() for p in model.parameters()]
        outputs, saved = compute_outputs(model, OLD[0]), model.state_dict()
        assert torch.equal(flatten_weights(model), training_weights)
        assert [p.data_ptr() for p in model.parameters()] == addresses
    assert not torch.equal(flatten_weights(model), training_weights)
    assert torch.equal(compute_outputs(model, OLD[0]), outputs)
    assert_same_state(model.state_dict(), saved)


def test_evaluation_of_edited_weights_is_protected_and_not_cached():
    model, memory = build_protected_model(Hard(1))
    with memory.protecting(model, torch.optim.SGD(model.parameters(), 0.1)):
        outputs = compute_outputs(model, NEW[0])
        model[0].weight.data += torch.randn_like(model[0].weight)
        assert measure_drift(model) < 1e-4
        assert not torch.allclose(compute_outputs(model, NEW[0]), outputs, atol=1e-2)


def test_edit_through_state_dict_reaches_training_weights():
    model, memory = build_protected_model(Kronecker(100))
    loop = LOOPS["adamw"](model)
    with memory.protecting(model, loop.optimizers[0]):
        loop.run_iterations(5)
        model.state_dict()["4.bias"].fill_(3)
    assert model[4].bias.eq(3).all()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_failed_evaluation_does_not_change_training(error):
    def raise_error(*_):
        raise error

    results = []
    for evaluates in (False, True):
        model, memory = build_protected_model(Kronecker(100))
        loop = LOOPS["adamw"](model)
        with memory.protecting(model, loop.optimizers[0]):
            loop.run_iterations(5)
            if evaluates:
                with model[2].register_forward_hook(raise_error), pytest.raises(error):
                    compute_outputs(model, OLD[0])
            loop.run_iterations(5)  # in eval mode, if the model was evaluated
        results.append(flatten_weights(model))
    assert torch.equal(*results)


def test_generation_through_inner_model_uses_protected_weights():
    class Generator(nn.Sequential):
        @torch.no_grad()
        def generate(self, inputs):
            return self(inputs)

    model, memory = nn.Sequential(Generator(*build_mlp())), ProjectionMemory(Kronecker(100))
    memory.update(model, [OLD[0]])
    loop = LOOPS["adamw"](model)
    with memory.protecting(model, loop.optimizers[0]):
        loop.run_iterations(5)
        outputs = model.eval()[0].generate(OLD[0])
    assert torch.equal(outputs, model[0].generate(OLD[0]))


@pytest.mark.parametrize("mode", ["epoch", "iteration"])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "rule", [Hard(0.9), Ridge(3), Kronecker(100), None], ids=["hard", "ridge", "kronecker", "retention"]
)
def test_periodic_evaluation_changes_no_bit_and_scores_final_weights(rule, is_sparse, mode):
    results, evaluated_weights = [], []
    for options in ({}, {"eval_every": 1, "peval_mode": mode}):
        model = build_mlp()
        hooks = HookPlugin(
            before_training_epoch=lambda strategy: torch.manual_seed(strategy.clock.train_exp_epochs),
            before_eval_exp=lambda strategy: evaluated_weights.append(flatten_weights(strategy.model)),
        )
        plugin = RetentionPlugin() if rule is None else GPMPlugin(rule=rule)
        plugins = [plugin, hooks, *([IHTPlugin(sparsity=0.3)] if is_sparse else [])]
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        strategy = build_strategy(model, plugins, optimizer, train_epochs=2, **options)
        for experience in build_benchmark([OLD, NEW]).train_stream:
            strategy.train(experience)
        results.append(flatten_weights(model))
    assert torch.equal(*results)
    # In iteration mode, Avalanche evaluates once more after the experience has ended.
    assert torch.equal(evaluated_weights[-1 if mode == "epoch" else -2], results[0])


def test_loaded_weights_replace_training_weights_before_next_step():
    results = []
    for step_count in (0, 5):
        model, memory = build_protected_model(Kronecker(100))
        initial_state = copy.deepcopy(model.state_dict())
        loop = Loop(model, lambda parameters: torch.optim.SGD(parameters, 0.1))
        with memory.protecting(model, loop.optimizers[0]):
            loop.run_iterations(step_count)
            model.load_state_dict(initial_state)
            loop.run_iterations(20)
        results.append(flatten_weights(model))
    assert torch.equal(*results)
