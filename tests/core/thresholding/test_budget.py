"""Hard thresholding from a plain torch loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from avalanche_sparsegpm import Hard, HardThreshold, ProjectionMemory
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


@pytest.mark.parametrize(
    ("weight", "bias", "mean", "deviation", "structure", "logits"),
    [
        (
            [[-1.44, 0, -4.74, 0], [0, -0.5, 0, 0], [0, 0, 0, 5.45]],
            [0, 3.14, 0],
            [5.79, 3.08, 3.62, 1.13],
            [0.86, 0.45, 1.84, 0.79],
            {"zero_rows": 0, "zero_columns": 0},
            [-3.27, 3.01, 2.55],
        ),
        (
            [[0, 0, -4.88, -3.62], [0, 0, 0, 0], [0, 0, 3.41, 4.91]],
            [0, 5.34, 0],
            [5.78, 3.04, 3.7, 1.18],
            [0.81, 0.42, 1.77, 0.78],
            {"zero_rows": 1, "zero_columns": 2},
            [-3.72, 5.34, 3.59],
        ),
    ],
)
def test_thresholding_reproduces_worked_iris_examples(weight, bias, mean, deviation, structure, logits):
    model, budget = nn.Linear(4, 3), HardThreshold(nonzeros=5)
    noise = 0.01  # thresholding must zero these entries
    model.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    for parameter in model.parameters():
        parameter.data[parameter == 0] = 10 * noise
    budget.create_selectors(model)[0].apply_threshold()
    sample = ((torch.tensor([6.4, 3.2, 4.5, 1.5]) - torch.tensor(mean)) / torch.tensor(deviation)).round(decimals=2)
    assert model(sample).tolist() == pytest.approx(logits, abs=0.05)
    assert budget.report(model)["weight"] == {"nonzeros": 5, "sparsity": pytest.approx(2 / 3), **structure}


def test_budget_is_enforced_only_inside_block():
    model, (task, *_) = build_mlp(), make_random_tasks()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with HardThreshold(sparsity=0.75).thresholding(model, optimizer, task) as budget:
        for _ in range(3):
            train_full_batch(model, optimizer, task, 1)
            assert [count_nonzero_weights(layer) for layer in model[::2]] == [200, 264, 24]
    assert budget.report()["0"]["sparsity"] == 0.75
    assert_hooks_removed(model, optimizer)
    train_full_batch(model, optimizer, task, 1)
    assert count_nonzero_weights(model) > 488


@pytest.mark.parametrize("order", [1, -1])
def test_thresholding_nests_with_protecting_in_either_order(order):
    model, memory, tasks = build_mlp(64, 64), ProjectionMemory(Hard(1)), make_random_tasks((64,))
    optimizer, threshold, reference_outputs = torch.optim.SGD(model.parameters(), 0.1), HardThreshold(nonzeros=6000), []
    for (x, y), released in zip(tasks, (0.5, 0.75, 1), strict=True):
        before = F.cross_entropy(compute_outputs(model, x), y)
        blocks = [memory.protecting(model, optimizer), threshold.thresholding(model, optimizer, x, released=released)]
        with blocks[::order][0], blocks[::order][1]:
            train_full_batch(model, optimizer, (x, y), 30)
        memory.update(model, [x])
        reference_outputs.append(compute_outputs(model, x))
        assert count_nonzero_weights(model) <= 6000 * released
        assert F.cross_entropy(reference_outputs[-1], y) < before
        assert compute_relative_error(compute_outputs(model, tasks[0][0]), reference_outputs[0]) < 1e-4
    assert_hooks_removed(model, optimizer)


@pytest.mark.parametrize(
    "reparametrise",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.random_unstructured(layer, "weight", 0.1),
    ],
    ids=["weight_norm", "spectral_norm", "pruned"],
)
def test_budget_applies_to_effective_weight_of_reparametrised_layer(reparametrise):
    model, (task, *_) = build_mlp(), make_random_tasks()
    reparametrise(model[2])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with HardThreshold(sparsity=0.8).thresholding(model, optimizer, task):
        train_full_batch(model, optimizer, task)
    assert compute_outputs(model, task[0]).isfinite().all()
    assert 0 < model[2].weight.count_nonzero() <= 0.2 * 1056


def test_parametrisation_that_does_not_preserve_zeros_is_rejected():
    model = build_mlp()
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Softplus())
    before, optimizer = flatten_weights(model), torch.optim.SGD(model.parameters(), 0.1)
    block = HardThreshold(sparsity=0.5).thresholding(model, optimizer, torch.randn(2, 24))
    with pytest.raises(ValueError, match="does not preserve zeros"), block:
        pass
    assert torch.equal(flatten_weights(model), before)


def test_thresholding_rejects_non_optimizer():
    with pytest.raises(ValueError, match="Expected the optimizer"):
        HardThreshold(sparsity=0.5).thresholding(build_mlp(), None, torch.randn(2, 24)).__enter__()
