"""Each model architecture, combined with sampled optimizers and baseline plugins."""

import random

import pytest
import torch
from avalanche.models import IncrementalClassifier, MTSimpleMLP
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, ProjectionNotice
from tests.helpers import (
    STOCK_PLUGINS,
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    flatten_weights,
    get_layer_matrix,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)
from tests.zoo import OPTIMIZERS, ZOO

_rng = random.Random(0)


CASES = [
    (model, optimizer, stock_plugin, _rng.random() < 0.5)
    for model in ZOO
    for optimizer, stock_plugin in zip(
        _rng.sample(list(OPTIMIZERS), 4), _rng.sample(list(STOCK_PLUGINS), 4), strict=True
    )
]


def run_case(model_name, optimizer, stock_plugin, package_plugins_first, package_plugins, device="cpu"):
    torch.manual_seed(0)
    make_model, make_tasks = ZOO[model_name]
    model = make_model().to(device)
    plugins = [*package_plugins, *STOCK_PLUGINS[stock_plugin]()]
    optimizer = OPTIMIZERS[optimizer](list(model.parameters()))
    strategy = build_strategy(model, plugins if package_plugins_first else plugins[::-1], optimizer, device=device)
    return measure_drift_and_loss_ratios(strategy, make_tasks())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_old_outputs_are_preserved_while_new_tasks_are_learned(case):
    drift, loss_ratios = run_case(*case, [GPMPlugin(threshold=1)])
    assert drift < 1e-4
    assert max(loss_ratios) < 1
    assert run_case(*case, [])[0] > 1e-3, "drift without projection must exceed the tolerance"


@pytest.mark.slow
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_update_is_orthogonal_to_basis_below_threshold_one(optimizer, reset):
    model, gpm, steps = build_mlp().double(), GPMPlugin(threshold=0.7), []
    before = HookPlugin(before_forward=lambda _: steps.append(get_layer_matrix(model[2])))
    after = HookPlugin(after_training_iteration=lambda _: steps.append(get_layer_matrix(model[2]) - steps.pop()))
    strategy = build_strategy(model, [before, gpm, after], OPTIMIZERS[optimizer](list(model.parameters())))
    first, second = build_benchmark(make_random_tasks(task_count=2, sample_count=30, dtype=torch.float64)).train_stream
    strategy.train(first)
    basis = gpm.memory.basis("2")
    steps.clear()
    strategy.train(second, reset_optimizer_state=reset)
    assert basis.shape[1] > 0
    assert max(float((step @ basis).norm() / step.norm()) for step in steps) < 1e-10


def test_first_experience_matches_naive():
    tasks = make_random_tasks(task_count=1)
    naive, protected = build_mlp(), build_mlp()
    torch.manual_seed(1)
    train_on_tasks(naive, [], tasks)
    state = torch.get_rng_state()
    torch.manual_seed(1)
    train_on_tasks(protected, [GPMPlugin(threshold=0.9), HeterogeneousDropoutPlugin(alpha=2)], tasks)
    assert torch.equal(flatten_weights(protected), flatten_weights(naive))
    assert torch.equal(torch.get_rng_state(), state)


def test_float64_drift_is_at_float64_precision():
    model = build_mlp().double()
    strategy = build_strategy(model, [GPMPlugin(threshold=1)], torch.optim.Adam(model.parameters(), 0.01))
    assert measure_drift_and_loss_ratios(strategy, make_random_tasks(dtype=torch.float64))[0] < 1e-12


def test_supports_channels_last_weights():
    make_model, make_tasks = ZOO["conv2d"]
    strategy = build_strategy(make_model().to(memory_format=torch.channels_last), [GPMPlugin(threshold=1)])
    assert measure_drift_and_loss_ratios(strategy, make_tasks())[0] < 1e-4


@pytest.mark.parametrize("captured", [False, True])
def test_unfrozen_layer_is_protected_and_trains_only_if_captured(captured):
    model, gpm = build_mlp(), GPMPlugin(threshold=1)
    gpm.memory.capture_frozen = captured
    model[0].requires_grad_(False)
    initial_weights = get_layer_matrix(model[0])
    unfreeze = HookPlugin(before_training_epoch=lambda s: model[0].requires_grad_(s.clock.train_exp_counter > 0))
    assert measure_drift_and_loss_ratios(build_strategy(model, [gpm, unfreeze]), make_random_tasks())[0] < 1e-4
    assert (compute_relative_error(get_layer_matrix(model[0]), initial_weights) > 1e-3) == captured


@pytest.mark.parametrize("stock_plugin", ["none", "ewc"])
def test_heads_created_by_evaluation_are_unconstrained(stock_plugin):
    tasks, labels = make_random_tasks(sample_count=60), [0, 1, 2]  # enough samples for full rank in every layer
    benchmark, model, gpm = build_benchmark(tasks, labels), MTSimpleMLP(24, 16), GPMPlugin(threshold=1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    strategy = build_strategy(model, [gpm, *STOCK_PLUGINS[stock_plugin]()], optimizer, train_mb_size=20)
    strategy.eval(benchmark.test_stream)
    drift, loss_ratios = measure_drift_and_loss_ratios(strategy, tasks, benchmark, labels)
    assert drift < 1e-4
    assert max(loss_ratios) < 0.99
    assert gpm.memory.summary()["features.0"]["free_share"] == 0


@pytest.mark.parametrize("evaluate_first", [False, True])
def test_growing_classifier_preserves_old_logits_and_learns_new_classes(evaluate_first):
    tasks = [(x, y + 2 * task) for task, (x, y) in enumerate(make_random_tasks(class_count=2))]
    benchmark, model = build_benchmark(tasks), nn.Sequential(nn.Linear(24, 48), nn.Tanh(), IncrementalClassifier(48))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    strategy, reference_outputs = build_strategy(model, [GPMPlugin(threshold=1)], optimizer, train_epochs=10), []
    for task, experience in enumerate(benchmark.train_stream):
        if evaluate_first:
            strategy.eval(benchmark.test_stream)
        strategy.train(experience)
        reference_outputs.append(compute_outputs(model, tasks[task][0])[:, : 2 * task + 2])
    for (x, y), logits in zip(tasks, reference_outputs, strict=True):
        assert compute_relative_error(compute_outputs(model, x)[:, : logits.shape[1]], logits) < 1e-4
        assert torch.equal(compute_outputs(model, x).argmax(1), y)


def test_protect_preserves_pretrained_outputs():
    make_model, make_tasks = ZOO["conv2d"]
    model, (old_task, *new_tasks), gpm = make_model(), make_tasks(), GPMPlugin(threshold=1)
    reference_outputs, initial_weights = compute_outputs(model, old_task[0]), flatten_weights(model)
    gpm.protect(model.train(), TensorDataset(*old_task))
    assert model.training
    train_on_tasks(model, [gpm], new_tasks)
    assert compute_relative_error(compute_outputs(model, old_task[0]), reference_outputs) < 1e-4
    assert compute_relative_error(flatten_weights(model), initial_weights) > 1e-2


def test_warns_once_about_frozen_tensors_and_free_exempts_them():
    with pytest.warns(ProjectionNotice) as caught:
        train_on_tasks(ZOO["norms"][0](), [gpm := GPMPlugin(threshold=0.5, free="3.*")], make_random_tasks())
    (message,) = [str(warning.message) for warning in caught if "Frozen" in str(warning.message)]
    assert "1.weight, 1.bias, 1.running_mean, 1.running_var." in message

    model, snapshots = ZOO["norms"][0](), []
    gpm = GPMPlugin(threshold=0.5, free="1")
    snapshot = HookPlugin(
        after_training=lambda _: snapshots.append({k: v.clone() for k, v in model.state_dict().items()})
    )
    train_on_tasks(model, [gpm, snapshot], make_random_tasks(task_count=2))
    unchanged = {name for name, value in snapshots[0].items() if torch.equal(value, snapshots[1][name])}
    assert unchanged == {"3.weight", "3.bias"}
    assert model[1].training


def test_warns_once_about_full_rank_layer():
    with pytest.warns(ProjectionNotice) as caught:
        train_on_tasks(build_mlp(input_size=12, hidden_size=256), [GPMPlugin(threshold=1)], make_random_tasks((12,)))
    assert [str(w.message).split(".")[0] for w in caught if w.category is ProjectionNotice] == [
        "The protected subspace of these layers has full rank, so their updates are zero: '0'"
    ]
