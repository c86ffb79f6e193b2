"""Combined and user-defined rules."""

import pytest
import torch

from avalanche_sparsegpm import Combined, GPMPlugin, Hard, Kronecker, ProjectionMemory, Ridge, Scaled
from avalanche_sparsegpm.core.constraints.base import FrozenLayerConstraint
from avalanche_sparsegpm.core.rules import Rule
from tests.helpers import (
    build_mlp,
    build_strategy,
    compute_relative_error,
    flatten_weights,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)


def measure_drift(rule):
    return measure_drift_and_loss_ratios(build_strategy(build_mlp(), [GPMPlugin(rule=rule)]), make_random_tasks())[0]


@pytest.mark.parametrize("soft", [Ridge(1), Kronecker(10)], ids=["ridge", "kronecker"])
def test_combined_rules_limit_drift_in_either_order(soft):
    assert measure_drift(Combined(Hard(1), soft)) < 1e-4
    assert measure_drift(Combined(soft, Hard(1))) < 1e-4
    assert measure_drift(Combined(Hard(0.3), soft)) < min(measure_drift(Hard(0.3)), measure_drift(soft))


def test_zero_strength_component_has_no_effect():
    alone, combined, tasks = (
        build_mlp().double(),
        build_mlp().double(),
        make_random_tasks(sample_count=90, dtype=torch.float64),
    )
    torch.manual_seed(0)
    train_on_tasks(alone, [GPMPlugin(rule=Kronecker(10))], tasks, train_mb_size=6)
    torch.manual_seed(0)
    train_on_tasks(combined, [GPMPlugin(rule=Combined(Ridge(0), Kronecker(10)))], tasks, train_mb_size=6)
    assert compute_relative_error(flatten_weights(combined), flatten_weights(alone)) < 1e-6


def test_two_exact_rules_are_rejected():
    with pytest.raises(ValueError, match="Only one"):
        Combined(Hard(1), Scaled(0.5, 1))


def test_user_defined_rule_can_read_covariance_twice_and_supply_constraint():
    class FreezingRule(Rule):
        def learn(self, states, contexts, capture):
            first, second = ([capture.compute_dense_input_covariance(c.layer)[0] for c in contexts] for _ in range(2))
            return {c.layer.weight: [{"a": a, "b": b}] for c, a, b in zip(contexts, first, second, strict=True)}

        def constrain(self, matrix, states, optimizer):
            return FrozenLayerConstraint(matrix)

        def summary(self, state):
            return {"energy": float(state["a"].trace())}

    model, gpm, x = build_mlp(), GPMPlugin(rule=FreezingRule()), torch.randn(9, 24)
    gpm.memory.update(model, [x])
    assert all(torch.equal(state["a"], state["b"]) for (state,) in gpm.memory.states.values())
    assert gpm.memory.summary()["0"]["energy"] == pytest.approx(float(x.square().sum(1).mean()) + 1)
    train_on_tasks(model, [gpm], make_random_tasks(task_count=1))
    assert torch.equal(flatten_weights(model), flatten_weights(build_mlp()))


def test_load_state_dict_requires_same_rule_sequence():
    memory = ProjectionMemory(Combined(Hard(0.5), Ridge(1)))
    memory.update(build_mlp(), [torch.randn(9, 24)])
    ProjectionMemory(Combined(Hard(0.9), Ridge(2))).load_state_dict(memory.state_dict())
    with pytest.raises(ValueError, match=r"created by the rule Combined\(Hard, Ridge\)"):
        ProjectionMemory(Combined(Ridge(1), Hard(0.5))).load_state_dict(memory.state_dict())
