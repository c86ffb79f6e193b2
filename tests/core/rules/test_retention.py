from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import Combined, Hard, Kronecker, ProjectionMemory, Retention
from avalanche_sparsegpm.core.curvature.ekfac import get_eigenvalue_keys
from tests.helpers import build_mlp, compute_outputs, compute_relative_error, flatten_weights, make_random_tasks

(OLD, _), (NEW, LABELS) = make_random_tasks(task_count=2, sample_count=16)


def train_protected(model, rule, old_inputs=OLD, **options):
    memory, optimizer = ProjectionMemory(rule, **options), torch.optim.SGD(model.parameters(), 0.1)
    memory.update(model, [old_inputs], outputs_are_logits=True)
    with memory.protecting(model, optimizer):
        for _ in range(96):
            optimizer.zero_grad()
            F.cross_entropy(model(NEW), LABELS).backward()
            optimizer.step()
    return model


def create_rule(**hyperparameters):
    rule = Retention()
    rule.hyperparameters = replace(rule.hyperparameters, **hyperparameters)
    return rule


def measure_feature_drift(rule, **options):
    return compute_relative_error(
        compute_outputs(train_protected(build_mlp(), rule, **options)[:-1], OLD), compute_outputs(build_mlp()[:-1], OLD)
    )


@pytest.mark.parametrize("free", [(), "4"])
def test_feature_drift_is_lower_than_under_kronecker(free):
    assert measure_feature_drift(Retention(), free=free) < 0.5 * measure_feature_drift(Kronecker(4), free=free)


def test_drift_decreases_with_strength_and_zero_strength_is_plain_training():
    assert (
        measure_feature_drift(Retention(10))
        < measure_feature_drift(Retention())
        < measure_feature_drift(Retention(0.1))
    )
    assert torch.equal(
        flatten_weights(train_protected(build_mlp(), Retention(0))),
        flatten_weights(train_protected(build_mlp(), Kronecker(0))),
    )


def test_eigenvalues_add_output_term_and_mean_square_change_of_whitened_features():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Linear(4, 3, bias=False)).double()
    x = torch.randn(20_000, 6, dtype=torch.float64) * torch.logspace(-1, 1, 6)
    feature_weight = 0.002  # makes the two terms comparable
    memory = ProjectionMemory(create_rule(feature_weight=feature_weight))
    memory.update(model, list(x.split(5000)))
    (state,) = memory.states["0.weight"]
    assert get_eigenvalue_keys(state) == ["importance"]
    features = compute_outputs(model[0], x)
    for row, column in ((0, 0), (3, 2), (1, 5)):
        change = torch.outer(x @ state["inputs"][:, column], state["outputs"][:, row])
        feature_term = torch.linalg.solve(features.T @ features, change.T @ change).trace() / 4
        output_term = 0.05**2 * compute_outputs(model[1], change).square().sum(1).mean()
        expected = float(feature_weight * feature_term + output_term)
        assert float(state["importance"][row, column]) == pytest.approx(expected, rel=0.1)


def test_damping_limits_drift_of_inactive_units():
    def measure_inactive_unit_drift(rule):
        model, old_inputs = build_mlp(), OLD + torch.eye(24)[0] * 4
        with torch.no_grad():
            model[0].weight[:8, 0] = -1.0
        before = compute_outputs(model[0], old_inputs)[:, :8]
        assert before.max() < 0
        return float((compute_outputs(train_protected(model, rule, old_inputs)[0], old_inputs)[:, :8] - before).norm())

    assert measure_inactive_unit_drift(Retention()) < 0.75 * measure_inactive_unit_drift(create_rule(damping=0.0))


def test_penalty_curvature_decays_with_task_count():
    memory = ProjectionMemory(create_rule(decay_start=4.0))
    memory.update(build_mlp(), [OLD])
    (state,) = memory.states["0.weight"]
    first, fourth, late = (
        memory.rule.compute_penalty_curvature(state | {"experiences": torch.tensor(t)}) for t in (1, 4, 16)
    )
    assert torch.equal(first, fourth)
    assert torch.allclose(late, first / 2)


def compute_depth_factors(layer_count, *shape, **options):
    memory = ProjectionMemory(Retention(**options))
    memory.update(nn.Sequential(*(nn.Linear(4, 4) for _ in range(layer_count))), [torch.randn(*shape, 4)])
    return [float(state["depth"]) for (state,) in memory.states.values()]


@pytest.mark.parametrize(("layer_count", "expected"), [(2, 1), (3, 1), (6, 2), (7, 7 / 3), (18, 6)])
def test_depth_factor_is_continuous_in_layer_count(layer_count, expected):
    assert compute_depth_factors(layer_count, 16) == pytest.approx([expected] * layer_count)


def test_depth_factor_skips_token_outputs_and_solved_head():
    assert compute_depth_factors(6, 16, 3) == [1] * 6
    assert compute_depth_factors(6, 16, solved_head=True) == [2, 2, 2, 2, 2, 1]


def test_solved_head_does_not_scale_steps_of_deep_network():
    def compute_weight_delta(rule):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(8))).double()
        memory = ProjectionMemory(rule)
        memory.update(model, [OLD.double()])
        before, optimizer = flatten_weights(model), torch.optim.Adam(model.parameters(), 0.01)
        with memory.protecting(model, optimizer):
            F.cross_entropy(model(NEW.double()), LABELS).backward()
            optimizer.step()
        return flatten_weights(model) - before

    expected = compute_weight_delta(Retention(0))
    assert compute_relative_error(compute_weight_delta(Retention(1e-15, solved_head=True)), expected) < 1e-4


def test_scale_penalty_returns_scaled_copy():
    rule = Retention(2)
    scaled, expected = (train_protected(build_mlp(), other) for other in (rule.scale_penalty(0.25), Retention(0.5)))
    assert torch.equal(flatten_weights(scaled), flatten_weights(expected))
    assert rule.strength == 2


def test_penalty_weight_is_equivalent_to_strength():
    weighted = create_rule(penalty_weight=4 * Retention.hyperparameters.penalty_weight)
    actual, expected = (flatten_weights(train_protected(build_mlp(), rule)) for rule in (weighted, Retention(4)))
    assert torch.equal(actual, expected)


def test_combination_with_exact_rule_preserves_outputs():
    model = train_protected(build_mlp(), Combined(Hard(1), Retention()))
    assert compute_relative_error(compute_outputs(model, OLD), compute_outputs(build_mlp(), OLD)) < 1e-4


@pytest.mark.parametrize("strength", [-1, float("nan"), "1"])
def test_invalid_strength_is_rejected(strength):
    with pytest.raises(ValueError, match="strength"):
        Retention(strength)


class WideFeatures(nn.Module):
    """Has more features than samples per experience, so most covariance eigenvalues are underestimated."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(24, 64)
        self.heads = nn.ModuleList(nn.Linear(64, 3) for _ in range(3))

    def forward(self, x, head):
        return self.heads[head](self.body(x).relu())


@pytest.mark.parametrize(
    ("heads", "sizes", "free"),
    [((0, 1, 2), (40, 40, 40), ()), ((0, 0, 0), (40, 40, 40), "heads.*"), ((0, 0, 0), (4, 4, 40), ())],
    ids=["a head for each task", "a free head", "small experiences first"],
)
def test_whitening_floor_uses_sample_count_of_current_head(heads, sizes, free):
    def compute_feature_importance(heads, sizes):
        model, memory = WideFeatures(), ProjectionMemory(create_rule(feature_weight=1.0), free=free)
        for head, size in zip(heads, sizes, strict=True):
            memory.update(model, [(torch.randn(size, 24), head)])
        return float(memory.states["body.weight"][0]["importance"].mean())

    # Importance is summed over experiences, so three give about three times that of one.
    assert compute_feature_importance(heads, sizes) == pytest.approx(3 * compute_feature_importance([0], [40]), rel=0.2)
