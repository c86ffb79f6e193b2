"""With a projection memory, both the nonzero budget and the protection hold."""

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.models import MTSimpleMLP

from avalanche_sparsegpm import (
    GPMPlugin,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    ProjectionNotice,
    Ridge,
    Scaled,
)
from tests.helpers import (
    STOCK_PLUGINS,
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    count_nonzero_weights,
    flatten_weights,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)
from tests.zoo import OPTIMIZERS, ZOO


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("budget", "optimizer", "stock_plugin"),
    [
        ({"sparsity": 0.4}, "sgd", "none"),
        ({"nonzeros": 5000}, "adamw", "ewc"),
        ({"sparsity": 0.4, "structure": "columns"}, "nesterov_decay", "agem"),
        ({"sparsity": 0.4, "structure": "rows"}, "adam", "gem"),
        ({"sparsity": 0.4}, "rmsprop", "replay"),
    ],
)
def test_budget_and_protection_hold_after_each_experience(budget, optimizer, stock_plugin, order):
    model, counts = build_mlp(64, 64), []
    package_plugins = [
        IHTPlugin(**budget),
        KWinnersPlugin(k=32),
        GPMPlugin(threshold=1),
        HeterogeneousDropoutPlugin(alpha=0.1),
    ]
    plugins = [
        *[*package_plugins, *STOCK_PLUGINS[stock_plugin]()][::order],
        HookPlugin(after_training=lambda _: counts.append(count_nonzero_weights(model))),
    ]
    strategy = build_strategy(model, plugins, OPTIMIZERS[optimizer](list(model.parameters())), train_epochs=10)
    drift, loss_ratios = measure_drift_and_loss_ratios(strategy, make_random_tasks((64,)))
    assert drift < 1e-4
    assert max(loss_ratios) < 1
    assert max(counts) <= budget.get("nonzeros", 0.6 * len(flatten_weights(model)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv2d", "transformer", "tied", "functional", "partly_frozen"])
def test_budget_and_protection_hold_for_other_layer_types(name):
    model, iht = ZOO[name][0](), IHTPlugin(sparsity=0.3)
    assert measure_drift_and_loss_ratios(build_strategy(model, [iht, GPMPlugin(threshold=1)]), ZOO[name][1]())[0] < 1e-4
    assert min(metrics["sparsity"] for metrics in iht.figures.values()) >= 0.3 - 1e-9


@pytest.mark.parametrize("rule", [Scaled(0.9, 5), Ridge(1), Kronecker(10)])
def test_budget_holds_under_soft_rules(rule):
    model, counts = build_mlp(), []
    count = HookPlugin(after_training_iteration=lambda _: counts.append(count_nonzero_weights(model)))
    strategy = build_strategy(model, [GPMPlugin(rule=rule), IHTPlugin(nonzeros=1500), count], train_epochs=10)
    assert max(measure_drift_and_loss_ratios(strategy, make_random_tasks())[1]) < 1
    assert max(*counts, count_nonzero_weights(model)) <= 1500


def test_new_heads_receive_budget_and_learn():
    tasks, labels, model = make_random_tasks(), [0, 1, 2], MTSimpleMLP(24, 64)
    benchmark = build_benchmark(tasks, labels)
    strategy = build_strategy(model, [IHTPlugin(sparsity=0.3), GPMPlugin(threshold=1)], train_epochs=10)
    strategy.eval(benchmark.test_stream)
    drift, loss_ratios = measure_drift_and_loss_ratios(strategy, tasks, benchmark, labels)
    assert drift < 1e-4
    assert max(loss_ratios) < 0.9


def test_budget_and_protection_hold_on_online_stream():
    model, gpm = build_mlp(), GPMPlugin(threshold=1)
    strategy = build_strategy(model, [IHTPlugin(nonzeros=1500), gpm])
    strategy.train(split_online_stream(build_benchmark(make_random_tasks()).train_stream, 3))
    assert count_nonzero_weights(model) <= 1500
    assert strategy.evaluator.get_last_metrics()["GPM/leak/0"] < 1e-5


def test_warns_about_fully_constrained_rows():
    with pytest.warns(ProjectionNotice, match="No row of these layers.*'0'"):
        train_on_tasks(
            build_mlp(), [IHTPlugin(sparsity=0.8), GPMPlugin(threshold=1)], make_random_tasks(sample_count=15)
        )


def test_rejects_thresholding_of_dense_protected_model():
    model, gpm = build_mlp(), GPMPlugin(threshold=1)
    gpm.protect(model, list(torch.randn(4, 24)))
    with pytest.raises(ValueError, match="Protected data depend on 800 weights of '0'"):
        train_on_tasks(model, [gpm, IHTPlugin(sparsity=0.5)], make_random_tasks())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [600, 900, 1200]),
        ({"release_over": 2}, [600, 1200, 1200]),
        ({"release_over": 5}, [600, 750, 900]),
        ({"release_over": 1}, [1200] * 3),
    ],
)
def test_budget_is_released_per_task(options, expected):
    def measure_peak_nonzeros(other_plugins):
        model, counts = build_mlp(), {}
        count = HookPlugin(
            after_update=lambda s: counts.setdefault(s.clock.train_exp_counter, []).append(count_nonzero_weights(model))
        )
        train_on_tasks(model, [IHTPlugin(nonzeros=1200, **options), count, *other_plugins], make_random_tasks())
        return [max(steps) for steps in counts.values()]

    actual = measure_peak_nonzeros([GPMPlugin(threshold=0.5)])
    assert actual[0] == expected[0]
    assert all(0.9 * limit < count <= limit for count, limit in zip(actual, expected, strict=True))
    assert measure_peak_nonzeros([]) == [1200] * 3
