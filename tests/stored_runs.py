"""Generates the files in tests/stored/, together with the *_fixtures modules of tests/formats/.

`python -m tests.stored_runs` writes the files for a new format version. It never overwrites an existing file.
"""

import sys
from unittest.mock import patch

import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_sparsegpm import (
    GPMPlugin,
    Hard,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    MACMetric,
    Ridge,
    Scaled,
    save_checkpoint,
    to_sparse_inference,
)
from avalanche_sparsegpm.benchmarks import swiss_roll

from .formats.fixture_files import write_fixture
from .helpers import build_benchmark, build_mlp, build_strategy, compute_outputs, flatten_weights, make_random_tasks

RULES = {
    "hard": Hard(0.9),
    "scaled": Scaled(0.9, 1),
    "ridge": Ridge(1),
    "kronecker": Kronecker(10, temperature=1),
}
# Each is saved in the middle of its second task. Values: the rule, the optimizer and IHTPlugin's list position.
ONLINE_RUNS = {
    "hard": ("hard", "momentum", None),
    "ridge": ("ridge", "momentum", None),
    "scaled-iht": ("scaled", "adam", "last"),
    "iht-hard": ("hard", "momentum", "first"),
    "kronecker": ("kronecker", "adam", None),
}
SAVED_CHUNK_COUNT = 4
MODEL_INPUTS = torch.linspace(-1, 1, 24).view(4, 6)


def build_offline_strategy(rule):
    plugins = [
        GPMPlugin(rule=RULES[rule]),
        KWinnersPlugin(k=4),
        HeterogeneousDropoutPlugin(alpha=1),
        IHTPlugin(sparsity=0.1),
    ]
    return build_strategy(build_mlp(2, 8, 2), plugins, train_epochs=1)


def train_task(strategy, task_index):
    torch.manual_seed(task_index)
    strategy.train(swiss_roll(2, train_size=12).train_stream[task_index])
    return flatten_weights(strategy.model)


def build_online_strategy(name):
    rule, optimizer, iht_position = ONLINE_RUNS[name]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    plugins = [GPMPlugin(rule=RULES[rule]), KWinnersPlugin(k=4), HeterogeneousDropoutPlugin(alpha=1)]
    if iht_position:
        plugins.insert(0 if iht_position == "first" else 3, IHTPlugin(sparsity=0.2))
    if optimizer == "adam":
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    return build_strategy(model, plugins, optimizer, train_epochs=2, evaluator=EvaluationPlugin(MACMetric()))


def list_chunks():
    return list(
        split_online_stream(build_benchmark(make_random_tasks((6,), sample_count=9)).train_stream, 3, shuffle=False)
    )


def finish_online_training(strategy):
    torch.manual_seed(1)
    strategy.train(list_chunks()[SAVED_CHUNK_COUNT:])
    return flatten_weights(strategy.model)


def build_gated_models():
    torch.manual_seed(0)
    relu = nn.ReLU(inplace=True)
    shared = nn.Sequential(nn.Linear(6, 12), relu, nn.Linear(12, 8), relu, nn.Linear(8, 3))
    deferred = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Linear(3, 8), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    plugins = [KWinnersPlugin(k=3), HeterogeneousDropoutPlugin(alpha=1)]
    dropout_strategy = build_strategy(build_mlp(6, 8), plugins)
    dropout_strategy.train(build_benchmark(make_random_tasks((6,))).train_stream)
    with patch.object(sys.modules[to_sparse_inference.__module__], "_MIN_WEIGHT_COUNT", 0):
        sparse = to_sparse_inference(KWinnersPlugin(k=2).attach(build_mlp(6, 16)))
    return {
        "shared": KWinnersPlugin(k=3).attach(shared),
        "waiting": KWinnersPlugin(k=3).attach(deferred),
        "dropped": dropout_strategy.model,
        "sparse": sparse,
    }


def compute_mode_outputs(model):
    """Returns the outputs in eval mode and in train mode, where dropout is active."""
    torch.manual_seed(2)
    return torch.stack([compute_outputs(model, MODEL_INPUTS), model.train()(MODEL_INPUTS).detach()])


def write_fixtures():
    for name in RULES:
        strategy = build_offline_strategy(name)
        train_task(strategy, 0)
        write_fixture(f"{name}-checkpoint", strategy, save_checkpoint)
        states = [
            {key: value.clone() for key, value in strategy.model.state_dict().items()},
            *(plugin.state_dict() for plugin in strategy.plugins[:4]),
        ]
        write_fixture(f"{name}-states", {"states": states, "continued": train_task(strategy, 1)})
    expected = {}
    for name in ONLINE_RUNS:
        strategy = build_online_strategy(name)
        strategy.train(list_chunks()[:SAVED_CHUNK_COUNT])
        write_fixture(f"online-{name}", strategy, save_checkpoint)
        expected[name] = finish_online_training(strategy)
    models = build_gated_models()
    write_fixture("models", models)
    write_fixture("expected", expected | {name: compute_mode_outputs(model) for name, model in models.items()})


if __name__ == "__main__":
    from .formats import plain_loop_fixtures, retention_fixtures, study_fixtures, trainer_fixtures

    torch.set_num_threads(1)
    write_fixtures()
    for module in (retention_fixtures, plain_loop_fixtures, study_fixtures, trainer_fixtures):
        module.write_fixtures()
