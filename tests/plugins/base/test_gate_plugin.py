"""Gate plugins in a strategy: activation counts and gate placement on the strategy's model."""

import itertools

import pytest
import torch
import torchvision
from avalanche import models, training
from avalanche.models import MTSimpleMLP, SimpleMLP, SlimResNet18
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, KWinnersPlugin, describe
from avalanche_sparsegpm.core.gates.gate_set import GateSet
from tests.core.gates.helpers import build_identity_model, record_inputs
from tests.helpers import (
    STOCK_PLUGINS,
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    flatten_weights,
    make_random_tasks,
    train_on_tasks,
)


def test_at_most_k_units_are_active_in_training_and_evaluation():
    model, tasks, activations = build_mlp(), make_random_tasks(), []
    keys, last_inputs = list(model.state_dict()), record_inputs(model[4])
    recorder = HookPlugin(
        **dict.fromkeys(["after_forward", "after_eval_forward"], lambda _: activations.append(last_inputs[-1]))
    )
    strategy = train_on_tasks(model, [KWinnersPlugin(k=5), HeterogeneousDropoutPlugin(alpha=1), recorder], tasks)
    strategy.eval(build_benchmark(tasks).test_stream)
    assert len(activations) == 3 * 8 + 3
    assert torch.cat(activations).count_nonzero(1).max() == 5
    assert type(model) is nn.Sequential
    assert list(model.state_dict()) == keys


@pytest.mark.slow
def test_weights_are_independent_of_plugin_order():
    results = []
    for order in itertools.permutations(range(3)):
        model, plugins = (
            build_mlp(),
            [GPMPlugin(threshold=0.9), KWinnersPlugin(k=6), HeterogeneousDropoutPlugin(alpha=1)],
        )
        train_on_tasks(model, [plugins[index] for index in order], make_random_tasks())
        results.append(flatten_weights(model))
    assert all(torch.equal(result, results[0]) for result in results)


def run_extra_forward(strategy):
    strategy.model(torch.ones(3, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"plugins": factory} for factory in STOCK_PLUGINS.values()),
        {"plugins": lambda: [HookPlugin(before_forward=run_extra_forward, after_forward=run_extra_forward)]},
        {"eval_every": 1, "peval_mode": "iteration"},
        {"strategy_class": training.Cumulative},
        {"strategy_class": training.DER, "mem_size": 4, "batch_size_mem": 2},
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_counters_include_only_current_experience(options, order):
    options, model, dropout = dict(options), build_identity_model(6), HeterogeneousDropoutPlugin(alpha=0)
    tasks = [(torch.eye(6)[[task] * size], torch.arange(size) % 3) for task, size in enumerate((7, 5, 4))]
    plugins = [dropout, KWinnersPlugin(k=2), *options.pop("plugins", list)()][::order]
    train_on_tasks(model, plugins, tasks, torch.optim.SGD(model.parameters(), 0), train_epochs=2, **options)
    assert dropout.counts["1"].tolist() == [14, 10, 8, 0, 0, 0]


def make_small_vit():
    return torchvision.models.VisionTransformer(32, 16, 2, 2, 16, 40, num_classes=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "shape", "sites"),
    [
        (lambda: SimpleMLP(hidden_layers=2), (1, 28, 28), {"features.1": 512, "features.3.1": 512}),
        (MTSimpleMLP, (1, 28, 28), {"features.1": 512}),
        (lambda: SlimResNet18(10), (3, 32, 32), {"layer4.0.bn1": 160, "layer4.1.bn1": 160}),
        (torchvision.models.resnet18, (3, 32, 32), {"layer4.0.relu#0": 512, "layer4.1.relu#0": 512}),
        (make_small_vit, (3, 32, 32), {f"encoder.layers.encoder_layer_{n}.mlp.1": 40 for n in range(2)}),
    ],
)
def test_default_gate_sites_of_stock_models(factory, shape, sites):
    model, k_winners = factory(), KWinnersPlugin(k=8)
    assert describe(model, torch.randn(2, *shape)).gates == sites
    plugins = [k_winners, HeterogeneousDropoutPlugin(alpha=1)]
    train_on_tasks(
        model,
        plugins,
        make_random_tasks(shape, task_count=2),
        torch.optim.SGD(model.parameters(), 1e-3),
        train_epochs=1,
    )
    assert {name: len(counts) for name, counts in k_winners.counts.items()} == sites
    assert all(counts.any() for counts in k_winners.counts.values())


@pytest.mark.parametrize("called_first", [False, True])
def test_deferred_plugins_share_gates(called_first):
    model = nn.Sequential(
        nn.Flatten(), nn.Unflatten(1, (2, 12)), nn.Linear(12, 8), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    )
    plugins = [KWinnersPlugin(k=1), HeterogeneousDropoutPlugin(alpha=0)]
    for plugin in plugins:
        plugin.attach(model)
    assert not plugins[0].gates
    if called_first:
        model(torch.randn(2, 24))
    train_on_tasks(model, plugins, make_random_tasks(task_count=1))
    assert plugins[0].gates == plugins[1].gates == GateSet(model).get_named_gates()
    assert {name: int(counts.sum()) for name, counts in plugins[1].counts.items()} == {"3": 2 * 6 * 4}


def test_eval_only_strategy_attaches_gates():
    tasks, trained, inference_model = make_random_tasks(), build_mlp(), build_mlp(seed=1)
    train_on_tasks(trained, [KWinnersPlugin(k=3)], tasks)
    inference_model.load_state_dict(trained.state_dict())
    build_strategy(inference_model, [KWinnersPlugin(k=3)]).eval(build_benchmark(tasks).test_stream)
    assert torch.equal(compute_outputs(inference_model, tasks[0][0]), compute_outputs(trained, tasks[0][0]))


def test_new_pnn_columns_get_gates():
    tasks, k_winners, model = make_random_tasks(), KWinnersPlugin(k=3), models.PNN(1, 24, 16)
    strategy = build_strategy(model, [k_winners], strategy_class=training.PNNStrategy)
    for task_index, experience in enumerate(build_benchmark(tasks, [0, 1, 2]).train_stream):
        strategy.train(experience)
        activations = record_inputs(model.classifier.classifiers[str(task_index)])
        compute_outputs(model, tasks[task_index][0], task_index)
        assert activations[-1].count_nonzero(1).max() == 3


class CheckpointedSequential(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.slow
def test_dropout_stays_active_when_plugin_sets_eval_mode():
    def train_final_weights(plugins, model_class=nn.Sequential, alpha=1):
        model = model_class(*build_mlp())
        train_on_tasks(model, [HeterogeneousDropoutPlugin(alpha=alpha), *plugins], make_random_tasks())
        assert torch.equal(compute_outputs(model, torch.ones(2, 24)), compute_outputs(model, torch.ones(2, 24)))
        return flatten_weights(model)

    eval_mode_plugin = HookPlugin(before_forward=lambda strategy: strategy.model.eval())
    assert not torch.equal(train_final_weights([]), train_final_weights([], alpha=0))
    assert torch.equal(train_final_weights([eval_mode_plugin]), train_final_weights([]))
    assert torch.equal(train_final_weights([eval_mode_plugin], CheckpointedSequential), train_final_weights([]))
