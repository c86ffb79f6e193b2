"""Wide layers and large models, with size limits lowered so that tiny models take the same code paths."""

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import GainRule, GPMPlugin, Hard, Kronecker, ProjectionMemory, Ridge, Scaled, describe
from avalanche_sparsegpm.core.constraints.adapter_constraints import AdapterMatrices, FactorProximalStep
from avalanche_sparsegpm.core.constraints.proximal_step import Curvature
from avalanche_sparsegpm.core.curvature import capture
from avalanche_sparsegpm.core.layers import Layer, LayerMatrix
from avalanche_sparsegpm.core.linalg import covariance
from avalanche_sparsegpm.core.projection import memory_budget
from avalanche_sparsegpm.core.rules import spectral_filter_rule
from avalanche_sparsegpm.core.tracing.forward_pass import iterate_tensors
from tests.helpers import (
    build_mlp,
    build_strategy,
    compute_relative_error,
    flatten_weights,
    get_layer_matrix,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)
from tests.zoo import ZOO

RULES = {"hard": Hard(0.9), "full": Hard(1), "scaled": Scaled(0.9, 3), "ridge": Ridge(2), "kronecker": Kronecker(20)}


def lower_size_limits(monkeypatch):
    monkeypatch.setattr(memory_budget, "_FULL_BASIS_ELEMENT_LIMIT", 1)
    for module in (covariance, spectral_filter_rule):
        monkeypatch.setattr(module, "MAX_EXACT_WIDTH", 4)


def count_stored_bytes(memory):
    return sum(tensor.nbytes for tensor in iterate_tensors(memory.state_dict()["states"]))


def make_anisotropic_samples(samples, width):
    return torch.randn(samples, width) * torch.logspace(0, -2, width)


@pytest.mark.parametrize("samples", [4, 40], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize("rule", RULES)
def test_truncated_bases_match_full_bases(rule, samples, monkeypatch):
    def run_training():
        model, gpm = build_mlp().double(), GPMPlugin(rule=RULES[rule])
        train_on_tasks(model, [gpm], make_random_tasks(sample_count=samples, dtype=torch.float64), train_mb_size=40)
        gpm.load_state_dict(gpm.state_dict())
        return flatten_weights(model), count_stored_bytes(gpm.memory), gpm.memory.summary()

    full = run_training()
    lower_size_limits(monkeypatch)
    monkeypatch.setattr(memory_budget, "_MIN_RANK", 40)  # at least every layer's width, so nothing is truncated
    truncated = run_training()
    if (rule, samples) == ("kronecker", 4):  # later output gradients leave the span of the first task's
        train_on_tasks(
            plain := build_mlp().double(),
            [],
            make_random_tasks(sample_count=samples, dtype=torch.float64),
            train_mb_size=40,
        )
        assert compute_relative_error(truncated[0] - flatten_weights(plain), full[0] - flatten_weights(plain)) < 0.1
        return
    assert compute_relative_error(truncated[0], full[0]) < 1e-6
    assert truncated[2]["2"] == pytest.approx(full[2]["2"], rel=1e-4) or rule == "ridge"
    assert truncated[1] < full[1] or samples == 40


@pytest.mark.parametrize("name", ZOO)
def test_old_outputs_are_preserved_with_truncated_bases(name, monkeypatch):
    lower_size_limits(monkeypatch)
    drift, loss_ratios = measure_drift_and_loss_ratios(
        build_strategy(ZOO[name][0](), [GPMPlugin(threshold=1)]), ZOO[name][1]()
    )
    assert drift < 1e-4
    assert max(loss_ratios) < 1


@pytest.mark.parametrize("rule", [Hard(0.999), Ridge(20), Kronecker(1e4)], ids=lambda rule: type(rule).__name__)
def test_large_model_memory_fits_model_size_and_reduces_drift(rule, monkeypatch):
    lower_size_limits(monkeypatch)
    tasks = [(make_anisotropic_samples(300, 96), torch.randint(96, (300,))) for _ in range(2)]

    def run_training(plugins):
        return measure_drift_and_loss_ratios(build_strategy(build_mlp(96, 96, 96), plugins, train_mb_size=30), tasks)[0]

    gpm = GPMPlugin(rule=rule)
    assert run_training([gpm]) < 0.3 * run_training([])
    forecast = describe(build_mlp(96, 96, 96), tasks[0][0], rule=rule).forecast
    assert count_stored_bytes(gpm.memory) <= 1.02 * forecast.stored <= flatten_weights(build_mlp(96, 96, 96)).nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rule", ["ridge", "kronecker"])
def test_large_model_memory_fits_model_bytes_at_any_dtype(rule, dtype, monkeypatch):
    lower_size_limits(monkeypatch)
    model, memory = build_mlp(128, 128, 128).to(dtype), ProjectionMemory(RULES[rule])
    memory.update(model, [torch.randn(200, 128).to(dtype)])
    assert 0.5 < count_stored_bytes(memory) / flatten_weights(model).nbytes <= 1


@pytest.mark.parametrize("rule", RULES)
def test_layer_with_30000_inputs_is_protected_with_bounded_memory(rule):
    tasks = make_random_tasks((30_000,), task_count=2)

    def measure_drift(plugins):
        torch.manual_seed(0)
        model = nn.Linear(30_000, 3)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        correlated_tasks = [(x + 2 * tasks[0][0], (y + task) % 3) for task, (x, y) in enumerate(tasks)]
        return measure_drift_and_loss_ratios(
            build_strategy(model, plugins, optimizer, train_epochs=1), correlated_tasks
        )[0]

    gpm = GPMPlugin(rule=Kronecker(1e6, probe="gaussian") if rule == "kronecker" else RULES[rule])
    assert measure_drift([gpm]) < (1e-4 if rule == "full" else 0.5 * measure_drift([]))
    assert count_stored_bytes(gpm.memory) < 14 * 30_000 * 4


@pytest.mark.parametrize("threshold", [0.9, 1])
def test_streamed_covariance_meets_threshold_or_raises(threshold, monkeypatch):
    lower_size_limits(monkeypatch)
    monkeypatch.setattr(covariance, "MAX_DENSE_WIDTH", 24)
    monkeypatch.setattr(covariance, "_MIN_RETAINED_RANK", 8)
    x, memory = make_anisotropic_samples(500, 20) @ torch.randn(20, 100), ProjectionMemory(Hard(threshold))
    memory.update(nn.Linear(100, 2, bias=False), x.split(7))
    basis = memory.basis("weight")
    assert (x @ basis).square().sum() >= (threshold - 1e-5) * x.square().sum()
    assert basis.shape[1] == 20 if threshold == 1 else basis.shape[1] < 9
    with pytest.raises(ValueError, match=r"inputs of layer 'weight' need rank \d+, but the limit at width 100 is 24"):
        ProjectionMemory(Hard(threshold)).update(nn.Linear(100, 2), torch.randn(500, 100).split(7))


def test_user_defined_rule_rejects_layer_too_wide_for_dense_covariance():
    class UserDefinedRule(GainRule):
        update = gains = None

    with pytest.raises(ValueError, match=r"9000 inputs.*at most 8192"):
        ProjectionMemory(UserDefinedRule()).update(nn.Linear(9000, 1), [torch.randn(2, 9000)])


def test_subsampled_patches_approximate_covariance_and_threshold_one_is_exact(monkeypatch):
    monkeypatch.setattr(capture, "_MIN_ROW_COUNT", 2000)
    conv, x = nn.Conv2d(4, 4, 3, groups=2), torch.randn(8, 4, 40, 40) + 1

    def capture_covariance(threshold):
        covariances = []

        class Spy(Hard):
            def update(self, state, capture_covariance, context):
                covariances.append(capture_covariance)
                return super().update(state, capture_covariance, context)

        ProjectionMemory(Spy(threshold)).update(conv, x.split(4))
        return torch.stack(covariances)

    exact, y = capture_covariance(1), conv(x).detach().double().movedim(1, -1).flatten(0, -2)[:, :2]
    assert torch.allclose(
        get_layer_matrix(conv)[:2] @ exact[0] @ get_layer_matrix(conv)[:2].T, y.T @ y / len(y), atol=1e-5
    )
    assert 1e-3 < compute_relative_error(capture_covariance(0.9), exact) < 0.06


def test_large_batches_are_split_into_micro_batches(monkeypatch):
    monkeypatch.setitem(capture._MAX_ACTIVATION_ELEMENTS, "cpu", 600)
    model, sizes = build_mlp(), set()
    model.register_forward_pre_hook(lambda _, args: sizes.add(len(args[0])))
    ProjectionMemory(Kronecker(1)).update(model, [torch.randn(30, 24)])
    assert sizes == {30, 3}


def complete_basis(basis, values, axis):
    """Completes a truncated basis, repeating the orthogonal complement's eigenvalue along `axis`."""
    full = torch.cat([basis, torch.linalg.svd(basis)[0][:, basis.shape[1] :]], dim=1)
    return full, values.index_select(axis, torch.arange(len(basis)).clamp(max=values.shape[axis] - 1))


def make_curvature(input_rank, output_rank):
    u, v = (torch.linalg.qr(torch.randn(n, n).double())[0][:, :k] for n, k in ((7, input_rank), (5, output_rank)))
    eigenvalues = torch.rand(min(5, output_rank + 1), min(7, input_rank + 1)).double()
    full_u, full_eigenvalues = complete_basis(u, eigenvalues, 1)
    full_v, full_eigenvalues = complete_basis(v, full_eigenvalues, 0)
    return Curvature(u[None], v[None], eigenvalues[None]), full_u, full_v, full_eigenvalues


SHAPES = pytest.mark.parametrize(("input_rank", "output_rank"), [(7, 5), (3, 5), (7, 2), (3, 2), (3, 0)])


@SHAPES
def test_truncated_curvature_matches_full_basis_with_constant_complement(input_rank, output_rank):
    truncated, u, v, full_eigenvalues = make_curvature(input_rank, output_rank)
    delta = torch.randn(5, 7).double()
    actual = truncated.scale_in_eigenbasis(delta[None], truncated.eigenvalues)[0]
    assert torch.allclose(actual, v @ (v.T @ delta @ u * full_eigenvalues) @ u.T)


@SHAPES
@pytest.mark.parametrize("factor", [0, 1])
def test_lora_proximal_step_minimises_penalty_on_factor_product(factor, input_rank, output_rank):
    truncated, u, v, full_eigenvalues = make_curvature(input_rank, output_rank)
    factors = [torch.randn(2, 7).double(), torch.randn(5, 2).double()]
    start = factors[1] @ factors[0]
    matrices = [LayerMatrix(Layer("", None, 1, part.shape[1]), part, None) for part in factors]
    constraint = FactorProximalStep.create_pair(AdapterMatrices(*matrices, 1.0), truncated)[factor]
    for part in factors:
        part += torch.randn_like(part)
    proposed = factors[factor]
    factors[factor] = constraint._apply_proximal_operator(proposed[None], 3.0)[0].requires_grad_()
    penalty = (full_eigenvalues * (v.T @ (factors[1] @ factors[0] - start) @ u).square()).sum()
    (gradient,) = torch.autograd.grad((factors[factor] - proposed).square().sum() + 3.0 * penalty, factors[factor])
    assert gradient.abs().max() < 1e-9
