"""Each rule against a reference implementation of its formula, and at its parameter limits."""

import pytest
import torch
from avalanche.models import IncrementalClassifier
from torch import nn

from avalanche_sparsegpm import (
    GainRule,
    GPMPlugin,
    Hard,
    HeterogeneousDropoutPlugin,
    Kronecker,
    KWinnersPlugin,
    ProjectionMemory,
    Ridge,
    Scaled,
)
from avalanche_sparsegpm.core.rules import quadratic_penalty
from avalanche_sparsegpm.core.tracing.forward_pass import iterate_tensors
from tests.helpers import (
    STOCK_PLUGINS,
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

SOFT_RULES = {"scaled": lambda: Scaled(0.999, 20), "ridge": lambda: Ridge(20), "kronecker": lambda: Kronecker(1000)}
TASKS = make_random_tasks((8,), sample_count=20, dtype=torch.float64)


def append_ones(x):
    return torch.cat([x, torch.ones(len(x), 1)], dim=1)


def compute_covariance(x):
    return append_ones(x).T @ append_ones(x) / len(x)


def extend_basis(basis, c, threshold):
    complement = torch.eye(len(c)) - basis @ basis.T
    for vector in torch.linalg.svd(complement @ c @ complement)[0].T:
        if (basis.T @ c @ basis).trace() >= threshold * c.trace():
            break
        basis = torch.cat([basis, vector[:, None]], dim=1)
    return basis


def compute_reference_filters(kind):
    """Yields the spectral filter matrix that multiplies each update, after each task."""
    basis, importance, total = torch.zeros(9, 0).double(), torch.zeros(0).double(), 0
    for count, (x, _) in enumerate(TASKS, start=1):
        c = compute_covariance(x)
        total = total + c
        basis = extend_basis(basis, c, 0.6)
        sigma = (basis.T @ c @ basis).diag().sqrt()
        importance = nn.functional.pad(importance, (0, len(sigma) - len(importance)))
        importance = (importance + 1.5 * sigma / (0.5 * sigma + sigma.max())).clamp(max=1)
        yield {
            "hard": torch.eye(9) - basis @ basis.T,
            "scaled": torch.eye(9) - basis @ importance.diag() @ basis.T,
            "ridge": torch.linalg.inv(torch.eye(9) + 0.7 * count * total / (total.trace() / 9)),
        }[kind]


def build_linear():
    torch.manual_seed(0)
    return nn.Linear(8, 32).double()


def assign_matrix(layer, values):
    layer.weight.data.copy_(values[:, :-1])
    layer.bias.data.copy_(values[:, -1])


def run_plain_step(layer, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(layer(x), y).backward()
    optimizer.step()


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov_decay", "adam"])
@pytest.mark.parametrize(("kind", "rule"), [("hard", Hard(0.6)), ("scaled", Scaled(0.6, 0.5)), ("ridge", Ridge(0.7))])
def test_spectral_filter_rules_match_reference_formulas(kind, rule, optimizer):
    model, reference = build_linear(), build_linear()
    train_on_tasks(model, [GPMPlugin(rule=rule)], TASKS, OPTIMIZERS[optimizer](model.parameters()), train_mb_size=20)
    reference_optimizer = OPTIMIZERS[optimizer](reference.parameters())
    for (x, y), filter_matrix in zip(TASKS, [torch.eye(9).double(), *compute_reference_filters(kind)], strict=False):
        for _ in range(4):
            before = get_layer_matrix(reference)
            run_plain_step(reference, reference_optimizer, x, y)
            assign_matrix(reference, before + (get_layer_matrix(reference) - before) @ filter_matrix)
    assert compute_relative_error(flatten_weights(model), flatten_weights(reference)) < 1e-6


@pytest.mark.parametrize(("every", "steps"), [(1, 4), (16, 35)])
def test_kronecker_matches_reference_formula(every, steps, monkeypatch):
    monkeypatch.setattr(quadratic_penalty, "DEFAULT_INTERVAL", every)
    noise = torch.randn(40, 32).double()
    tasks = make_random_tasks((8,), sample_count=40, dtype=torch.float64)
    model, reference = build_linear(), build_linear()
    monkeypatch.setattr(torch, "randn", lambda *_, **__: noise)
    memory, optimizer = ProjectionMemory(Kronecker(30, temperature=1)), torch.optim.SGD(model.parameters(), 0.1)
    for x, y in tasks:
        with memory.protecting(model, optimizer):
            for _ in range(steps):
                run_plain_step(model, optimizer, x, y)
        memory.update(model, [x], outputs_are_logits=True)

    reference_optimizer, inputs, deltas = torch.optim.SGD(reference.parameters(), 0.1), 0, 0
    u, v, importance = torch.eye(9).double(), torch.eye(32).double(), torch.zeros(32, 9).double()
    for x, y in tasks:
        reference_weights = get_layer_matrix(reference)
        for group in torch.arange(steps).split(every):
            for _ in group:
                run_plain_step(reference, reference_optimizer, x, y)
            proximal_delta = (
                v.T @ (get_layer_matrix(reference) - reference_weights) @ u / (1 + len(group) * 0.1 * 30 * importance)
            )
            assign_matrix(reference, reference_weights + v @ proximal_delta @ u.T)
        p = reference(x).detach().softmax(1)
        delta = p.sqrt() * noise - p * (p.sqrt() * noise).sum(1, keepdim=True)
        inputs, deltas = inputs + compute_covariance(x), deltas + delta.T @ delta / len(x)
        old_u, old_v, u, v = u, v, torch.linalg.eigh(inputs)[1], torch.linalg.eigh(deltas)[1]
        task_eigenvalues = sum(
            (v.T @ torch.outer(d, row) @ u) ** 2 for d, row in zip(delta, append_ones(x), strict=True)
        )
        importance = (v.T @ old_v) ** 2 @ importance @ (old_u.T @ u) ** 2 + task_eigenvalues / len(x)
    assert compute_relative_error(flatten_weights(model), flatten_weights(reference)) < 1e-6


def test_kronecker_sums_convolution_positions_before_squaring(monkeypatch):
    model, x = nn.Conv2d(4, 6, 2, groups=2, bias=False).double(), torch.randn(5, 4, 3, 3).double()
    noise = torch.randn(5, 6, 2, 2).double()
    monkeypatch.setattr(torch, "randn", lambda *_, **__: noise)
    gpm = GPMPlugin(rule=Kronecker(1))
    gpm.memory.update(model, [x])
    gradients = torch.stack([torch.autograd.grad(model(x[[n]]), model.weight, 0.05 * noise[[n]])[0] for n in range(5)])
    for state, group in zip(gpm.memory.states["weight"], gradients.flatten(2).chunk(2, dim=1), strict=True):
        expected = (state["outputs"].T @ group @ state["inputs"]).square().mean(0)
        assert compute_relative_error(state["importance"], expected) < 1e-10


def compute_final_weights(plugins):
    model = build_mlp()
    train_on_tasks(model, plugins, make_random_tasks(sample_count=12))
    return flatten_weights(model)


@pytest.mark.parametrize("rule", [Ridge(0), Kronecker(0)])
def test_zero_strength_equals_plain_training(rule):
    assert compute_relative_error(compute_final_weights([GPMPlugin(rule=rule)]), compute_final_weights([])) < 1e-6


def test_scaled_with_large_alpha_equals_gpm():
    gpm = compute_final_weights([GPMPlugin(threshold=0.9)])
    assert compute_relative_error(compute_final_weights([GPMPlugin(rule=Scaled(0.9, 1e9))]), gpm) < 1e-6
    assert compute_relative_error(compute_final_weights([GPMPlugin(rule=Scaled(0.9, 0.1))]), gpm) > 1e-3


@pytest.mark.parametrize("rule", SOFT_RULES)
@pytest.mark.parametrize(("index", "name"), list(enumerate(ZOO)))
def test_soft_rules_reduce_drift_on_every_model(index, name, rule):
    def run_training(plugins):
        torch.manual_seed(0)
        model = ZOO[name][0]()
        optimizer = list(OPTIMIZERS.values())[index % len(OPTIMIZERS)](list(model.parameters()))
        stock_plugins = list(STOCK_PLUGINS.values())[index % len(STOCK_PLUGINS)]()
        return measure_drift_and_loss_ratios(
            build_strategy(model, [*stock_plugins, *plugins], optimizer), ZOO[name][1]()
        )

    drift, loss_ratios = run_training([GPMPlugin(rule=SOFT_RULES[rule]())])
    assert drift < 0.6 * run_training([])[0]
    assert max(loss_ratios) < 1


@pytest.mark.parametrize("rule", SOFT_RULES)
def test_soft_rules_retain_tasks_with_gates_and_incremental_head(rule):
    tasks = [(x, y + 2 * task) for task, (x, y) in enumerate(make_random_tasks(sample_count=8, class_count=2))]
    model = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), IncrementalClassifier(64))
    plugins = [GPMPlugin(rule=SOFT_RULES[rule]()), KWinnersPlugin(k=24), HeterogeneousDropoutPlugin(alpha=0.2)]
    train_on_tasks(model, plugins, tasks, train_epochs=15)
    for task, (x, y) in enumerate(tasks):
        assert torch.equal(compute_outputs(model, x)[:, 2 * task : 2 * task + 2].argmax(1), y % 2)


@pytest.mark.parametrize("outputs_count", [1, 3])
def test_kronecker_reduces_drift_of_regression_outputs(outputs_count):
    tasks = [
        (x, x[:, :outputs_count].sign() * (-1) ** task)
        for task, (x, _) in enumerate(make_random_tasks(task_count=2, sample_count=60))
    ]

    def measure_drift(plugins):
        model = nn.Linear(24, outputs_count)  # linear, so the quadratic penalty is exact
        strategy = build_strategy(model, plugins, criterion=nn.MSELoss(), train_mb_size=20, train_epochs=20)
        first, second = build_benchmark(tasks).train_stream
        strategy.train(first)
        reference_outputs = compute_outputs(model, tasks[0][0])
        strategy.train(second)
        return compute_relative_error(compute_outputs(model, tasks[0][0]), reference_outputs)

    assert measure_drift([GPMPlugin(rule=Kronecker(1e5))]) < 0.05 * measure_drift([])


def test_kronecker_drift_is_similar_under_sgd_momentum_and_adam():
    # A convex problem trained to convergence, so the drift depends only on the strength.
    (old, _), (x, _) = make_random_tasks(task_count=2, sample_count=128)

    def measure_drift(make_optimizer, strength):
        torch.manual_seed(0)
        model, gpm = nn.Linear(24, 3), GPMPlugin(rule=Kronecker(strength, probe="gaussian"))
        gpm.memory.update(model, [old])
        reference_outputs = compute_outputs(model, old)
        tasks = [(x, x[:, :3].argmax(1))]
        train_on_tasks(model, [gpm], tasks, make_optimizer(model.parameters()), train_mb_size=4, train_epochs=25)
        return float((compute_outputs(model, old) - reference_outputs).norm())

    optimizers = [
        lambda p: torch.optim.SGD(p, 0.02),
        lambda p: torch.optim.SGD(p, 0.002, momentum=0.9),
        lambda p: torch.optim.Adam(p, 0.003),
    ]
    drifts = [measure_drift(optimizer, 200) for optimizer in optimizers]
    assert max(drifts) < 1.25 * min(drifts)
    assert measure_drift(optimizers[0], 20) > 2 * max(drifts)  # equivalent to ignoring momentum=0.9


@pytest.mark.parametrize("rule", [lambda: Hard(0.5), *SOFT_RULES.values()])
def test_state_size_is_independent_of_task_count(rule):
    def measure_state_bytes(tasks):
        plugins = [GPMPlugin(rule=rule()), KWinnersPlugin(k=4), HeterogeneousDropoutPlugin(alpha=1)]
        train_on_tasks(build_mlp(), plugins, make_random_tasks(task_count=tasks), train_epochs=1)
        return sum(tensor.nbytes for tensor in iterate_tensors([plugin.state_dict() for plugin in plugins]))

    assert measure_state_bytes(8) == measure_state_bytes(1)


def test_user_defined_gain_rule_scales_updates():
    class HalfStepRule(GainRule):
        def update(self, state, moment, context):
            return {"basis": torch.eye(len(moment))}

        def gains(self, state):
            return state["basis"], torch.full((len(state["basis"]),), 0.5)

    model, halved, gpm = build_mlp(), build_mlp(), GPMPlugin(rule=HalfStepRule())
    gpm.memory.update(model, [torch.randn(2, 24)])
    train_on_tasks(model, [gpm], make_random_tasks(task_count=1), train_mb_size=6)
    train_on_tasks(
        halved, [], make_random_tasks(task_count=1), torch.optim.SGD(halved.parameters(), 0.05), train_mb_size=6
    )
    assert compute_relative_error(flatten_weights(model), flatten_weights(halved)) < 1e-6
