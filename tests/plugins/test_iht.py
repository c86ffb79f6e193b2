import pytest
import torch
from torch import nn

from avalanche_sparsegpm import IHTPlugin, ProjectionNotice
from tests.helpers import (
    HookPlugin,
    build_mlp,
    count_nonzero_weights,
    flatten_weights,
    make_random_tasks,
    train_on_tasks,
)
from tests.zoo import ZOO


def test_each_update_keeps_top_magnitudes_and_allows_regrowth():
    model, dense_weights, supports = build_mlp(), [], []

    def record_dense_update(_):
        dense_weights.append(
            flatten_weights(model) - 0.5 * torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        )

    def assert_top_k(_):
        expected = (
            torch.zeros_like(dense_weights[-1]).scatter(0, dense_weights[-1].abs().topk(1200).indices, 1)
            * dense_weights[-1]
        )
        assert torch.equal(flatten_weights(model), expected)
        supports.append(expected != 0)

    plugins = [HookPlugin(before_update=record_dense_update, after_update=assert_top_k), IHTPlugin(nonzeros=1200)]
    train_on_tasks(model, plugins, make_random_tasks(), torch.optim.SGD(model.parameters(), 0.5))
    assert (supports[-1] & ~supports[0]).any()


def test_budget_respects_per_layer_layers_and_biases_options():
    def train_and_count_nonzeros(plugin):
        model = build_mlp()
        train_on_tasks(model, [plugin], make_random_tasks(task_count=1))
        return [count_nonzero_weights(layer) for layer in model[::2]], int(model[0].bias.count_nonzero())

    assert train_and_count_nonzeros(IHTPlugin(sparsity=0.75))[0] == [200, 264, 24]
    assert train_and_count_nonzeros(IHTPlugin(nonzeros=50, per_layer=True))[0] == [50, 50, 50]
    assert train_and_count_nonzeros(IHTPlugin(nonzeros=50, layers="0", biases=False)) == ([82, 1056, 99], 32)
    assert sum(train_and_count_nonzeros(IHTPlugin(sparsity=0.6, per_layer=False))[0]) == 782


@pytest.mark.parametrize("structure", [None, "rows", "columns"])
def test_ties_do_not_exceed_budget(structure):
    model = nn.Linear(24, 6, bias=False)
    nn.init.ones_(model.weight)
    train_on_tasks(
        model,
        [IHTPlugin(nonzeros=50, structure=structure)],
        make_random_tasks(),
        torch.optim.SGD(model.parameters(), 0),
    )
    assert count_nonzero_weights(model) == (50 if structure is None else 48)


@pytest.mark.parametrize(("structure", "axis"), [("rows", 0), ("columns", 1)])
def test_structured_sparsity_keeps_channels_with_largest_norm(structure, axis):
    make_model, make_tasks = ZOO["conv1d"]
    model = make_model()
    norms = model[0].weight.detach().movedim(axis, 0).flatten(1).norm(dim=1)
    plugin = IHTPlugin(sparsity=0.5, structure=structure, layers="0", biases=False)
    train_on_tasks(model, [plugin], make_tasks(), torch.optim.SGD(model.parameters(), 0))
    nonzero_mask = model[0].weight.movedim(axis, 0).flatten(1) != 0
    assert torch.equal(nonzero_mask.any(1), nonzero_mask.all(1))
    assert torch.equal(nonzero_mask.any(1), norms > norms.median())


def test_row_sparsity_excludes_output_layer():
    model = build_mlp()
    train_on_tasks(model, [IHTPlugin(sparsity=0.5, structure="rows")], make_random_tasks())
    assert model[4].weight.all()
    assert torch.equal(model[0].weight.any(1), model[0].bias != 0)
    assert 0.45 * len(flatten_weights(model)) < count_nonzero_weights(model) <= 0.5 * len(flatten_weights(model))


def test_warns_about_all_zero_layers():
    with pytest.warns(ProjectionNotice, match="pruned every weight of these layers: '2', '4'"):
        train_on_tasks(build_mlp(), [IHTPlugin(nonzeros=5)], make_random_tasks(task_count=1), train_epochs=1)


def _replace_optimizer(strategy):
    strategy.optimizer = torch.optim.Adam(strategy.model.parameters(), 0.01)


def _replace_parameter(strategy):
    strategy.model[2].weight = nn.Parameter(torch.randn(32, 32))
    _replace_optimizer(strategy)


def _perturb_weights(strategy):
    for parameter in strategy.model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.01)


@pytest.mark.parametrize(
    "hook", ["before_training_exp", "before_training_epoch", "after_training_iteration", "after_training_exp"]
)
@pytest.mark.parametrize("modify", [_replace_optimizer, _replace_parameter, _perturb_weights])
def test_budget_holds_after_later_plugin_modifies_model_or_optimizer(hook, modify):
    model = build_mlp()
    train_on_tasks(
        model, [IHTPlugin(nonzeros=500), HookPlugin(**{hook: modify})], make_random_tasks(task_count=2), train_epochs=2
    )
    assert 400 < count_nonzero_weights(model) <= 500
