"""A memory is bound to one model. The user may edit that model's weights, but a strategy may not."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import GPMPlugin
from tests.helpers import (
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    flatten_weights,
    get_layer_matrix,
    make_random_tasks,
)


@pytest.fixture
def trained():
    model, gpm, tasks = build_mlp(), GPMPlugin(threshold=1), make_random_tasks()
    strategy, stream = build_strategy(model, [gpm]), build_benchmark(tasks).train_stream
    strategy.train(stream[0])
    return SimpleNamespace(model=model, gpm=gpm, strategy=strategy, stream=stream, x=tasks[0][0])


def reinitialize_layers(model):
    for layer in model[::2]:
        layer.reset_parameters()
    return model


@pytest.mark.parametrize(
    "make_other_model",
    [lambda _: build_mlp(seed=1), lambda _: build_mlp(), reinitialize_layers],
    ids=["new", "same_seed", "in_place"],
)
def test_rejects_different_model_until_reset(trained, make_other_model):
    model = make_other_model(trained.model)
    before, strategy = flatten_weights(model), build_strategy(model, [trained.gpm])
    with pytest.raises(ValueError, match=r"not the model that the memory protects.*reset\(\)"):
        strategy.train(trained.stream[1])
    assert torch.equal(flatten_weights(model), before)
    trained.gpm.reset()
    strategy.train(trained.stream[1])
    assert trained.gpm.memory.summary()["0"]["rank"] == 6


def assert_updates_orthogonal_to_bases(trained, strategy):
    edited = {name: get_layer_matrix(strategy.model[name]) for name in (0, 2, 4)}
    bases = {name: trained.gpm.memory.basis(str(name)).double() for name in edited}
    strategy.train(trained.stream[1])
    for name, before in edited.items():
        change = get_layer_matrix(strategy.model[name]) - before
        assert (change @ bases[name]).norm() < 1e-4 * change.norm()


def _prune_weights(model):
    for layer in model[::2]:
        layer.weight.data *= layer.weight.abs() > layer.weight.abs().median()
    return model


def _add_noise(model):
    nn.utils.vector_to_parameters(
        flatten_weights(model) + 0.02 * torch.randn_like(flatten_weights(model)), model.parameters()
    )
    return model


def _replace_hidden_layer(model):
    model[2] = nn.Linear(32, 32)
    return model


@pytest.mark.parametrize("edit", [_prune_weights, _add_noise, _replace_hidden_layer, copy.deepcopy])
def test_user_edit_is_preserved_and_protected(trained, edit):
    model = edit(trained.model)
    assert_updates_orthogonal_to_bases(trained, build_strategy(model, [trained.gpm]))


def test_edited_copy_requires_accept(trained):
    model = _add_noise(copy.deepcopy(trained.model))
    strategy = build_strategy(model, [trained.gpm])
    with pytest.raises(ValueError, match=r"accept\(model\)"):
        strategy.train(trained.stream[1])
    trained.gpm.accept(model)
    assert_updates_orthogonal_to_bases(trained, strategy)


@pytest.mark.parametrize(
    ("hook", "plugin_index"),
    [
        ("before_training", 1),
        *itertools.product(["before_train_dataset_adaptation", "before_training_exp", "after_training_exp"], [0, 1]),
        ("after_training", 0),
    ],
)
def test_weight_rewrite_by_plugin_is_rejected_or_reverted(hook, plugin_index):
    model, tasks, plugins = build_mlp(), make_random_tasks(), [GPMPlugin(threshold=1)]
    stream = build_benchmark(tasks).train_stream
    strategy = build_strategy(model, plugins)
    strategy.train(stream[0])
    reference_outputs = compute_outputs(model, tasks[0][0])
    strategy.plugins.insert(plugin_index, HookPlugin(**{hook: lambda _: model[2].weight.data.mul_(0.9)}))
    try:
        strategy.train(stream[1:])
        error_message = ""
    except ValueError as error:
        error_message = str(error)
    assert (
        "rewritten protected weights" in error_message
        or compute_relative_error(compute_outputs(model, tasks[0][0]), reference_outputs) < 1e-4
    )


def test_rejects_model_replacement_during_experience(trained):
    trained.strategy.plugins.append(
        HookPlugin(before_training_epoch=lambda s: setattr(s, "model", copy.deepcopy(s.model)))
    )
    with pytest.raises(ValueError, match="model was replaced"):
        trained.strategy.train(trained.stream[1])
