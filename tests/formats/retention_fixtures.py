"""Stored runs of `Retention` and the closed-form head, on three class-incremental experiences of Gaussian blobs.

Each run is saved after the second experience. An online run is saved in the middle of the third.
"""

import copy

import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_sparsegpm import (
    ClosedFormHead,
    ClosedFormHeadPlugin,
    ProjectionMemory,
    Retention,
    RetentionPlugin,
    save_checkpoint,
)
from tests.helpers import build_benchmark, build_strategy, compute_outputs, flatten_weights, train_full_batch

from .fixture_files import write_fixture

CLASS_COUNT, FEATURE_COUNT, HIDDEN_WIDTH = 6, 8, 16
CHUNK_SIZE, SAVED_CHUNK_COUNT = 16, 10  # an experience has 4 chunks
OFFLINE_RUNS = ("retention", "retention-deep", "retention-pretrained", "head", "head-discriminant", "head-pretrained")
ONLINE_RUNS = ("retention-online", "retention-deep-online", "head-online")


def make_tasks(samples_per_class=32, seed=1):
    centers = 4 * torch.eye(CLASS_COUNT, FEATURE_COUNT)
    generator = torch.Generator().manual_seed(seed)
    labels = [torch.arange(2 * samples_per_class) % 2 + first for first in range(0, CLASS_COUNT, 2)]
    return [(centers[y] + 0.7 * torch.randn(len(y), FEATURE_COUNT, generator=generator), y) for y in labels]


def measure_accuracy(model):
    """The test accuracy on each experience."""
    return [float((compute_outputs(model, x).argmax(1) == y).float().mean()) for x, y in make_tasks(100, seed=2)]


def build_model(name):
    """A deep model has 9 projected layers, 4 of which are LayerNorm scales."""
    torch.manual_seed(0)
    layers = []
    for input_width in [FEATURE_COUNT] + [HIDDEN_WIDTH] * (3 if "deep" in name else 1):
        normalization = [nn.LayerNorm(HIDDEN_WIDTH)] if "deep" in name else []
        layers += [nn.Linear(input_width, HIDDEN_WIDTH), *normalization, nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(HIDDEN_WIDTH, CLASS_COUNT))


def build_blob_strategy(name):
    model = build_model(name)
    plugin = ClosedFormHeadPlugin(discriminant="discriminant" in name) if "head" in name else RetentionPlugin()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
    return build_strategy(model, [plugin], optimizer, train_mb_size=8, train_epochs=3)


def list_experiences(name):
    """The experiences or chunks before the save, and those after it."""
    stream = build_benchmark(make_tasks()).train_stream
    if name in ONLINE_RUNS:
        chunks = list(split_online_stream(stream, CHUNK_SIZE, shuffle=False))
        return chunks[:SAVED_CHUNK_COUNT], chunks[SAVED_CHUNK_COUNT:]
    return list(stream)[1 if "pretrained" in name else 0 : 2], [stream[2]]


def train_until_save(name):
    """A pretrained model learns the first experience without the plugin, which then protects it without labels."""
    strategy = build_blob_strategy(name)
    if "pretrained" in name:
        model, task = strategy.model, make_tasks()[0]
        train_full_batch(model, torch.optim.SGD(model.parameters(), 0.1), task, step_count=100)
        strategy.plugins[0].protect(model, TensorDataset(task[0]))
    strategy.train(list_experiences(name)[0])
    return strategy


def finish_training(strategy, name):
    torch.manual_seed(1)
    strategy.train(list_experiences(name)[1])
    return strategy.model


def build_plain_loop():
    return build_model("plain"), ProjectionMemory(Retention()), ClosedFormHead()


def train_plain_task(model, memory, head, task_index):
    torch.manual_seed(task_index)
    task, optimizer = make_tasks()[task_index], torch.optim.SGD(model.parameters(), 0.05)
    head.begin(model)
    with memory.protecting(model, optimizer):
        train_full_batch(model, optimizer, task, step_count=32)
    memory.update(model, [task[0]], outputs_are_logits=True)
    head.update(model, [task])
    memory.accept(model)
    return model


def summarize_model(model):
    return {"weights": flatten_weights(model), "accuracy": measure_accuracy(model)}


def write_fixtures():
    expected = {}
    for name in (*OFFLINE_RUNS, *ONLINE_RUNS):
        strategy = train_until_save(name)
        write_fixture(f"blobs-{name}-checkpoint", strategy, save_checkpoint)
        if name in OFFLINE_RUNS:
            write_fixture(f"blobs-{name}-states", [strategy.model.state_dict(), strategy.plugins[0].state_dict()])
        expected[name] = summarize_model(finish_training(strategy, name))
    parts = build_plain_loop()
    for task_index in range(2):
        train_plain_task(*parts, task_index)
    write_fixture("blobs-plain-states", [part.state_dict() for part in parts])
    write_fixture("blobs-plain-objects", copy.deepcopy(parts))
    expected["plain"] = summarize_model(train_plain_task(*parts, 2))
    write_fixture("blobs-expected", expected)
