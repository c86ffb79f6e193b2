"""Synthetic tasks, strategies and assertions shared by the tests."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets, with_classes_timeline, with_task_labels
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.classification_dataset import TaskAwareSupervisedClassificationDataset
from avalanche.benchmarks.utils.data_attribute import TaskLabels
from avalanche.core import SupervisedPlugin
from avalanche.models import avalanche_forward
from avalanche.training import Naive
from avalanche.training import plugins as stock
from torch import nn
from torch.utils.data import TensorDataset

ROOT = Path(__file__).parent.parent
STOCK_PLUGINS = {
    "none": list,
    "ewc": lambda: [stock.EWCPlugin(1.0)],
    "replay": lambda: [stock.ReplayPlugin(8)],
    "gem": lambda: [stock.GEMPlugin(6, 0.5)],
    "agem": lambda: [stock.AGEMPlugin(6, 6)],
    "lwf": lambda: [stock.LwFPlugin(alpha=0.1)],
    "si": lambda: [stock.SynapticIntelligencePlugin(0.1, eps=1e-3)],
}


def build_benchmark(tensors, task_labels=None):
    """A stock Avalanche benchmark over (x, y) pairs, whose test stream is its training stream."""
    datasets = [
        TaskAwareSupervisedClassificationDataset(
            [TensorDataset(x, y)],
            data_attributes=[
                DataAttribute(y.long().flatten()[: len(y)], "targets"),
                TaskLabels([label] * len(y)),
            ],
        )
        for (x, y), label in zip(tensors, task_labels or [0] * len(tensors), strict=True)
    ]
    benchmark = with_task_labels(with_classes_timeline(benchmark_from_datasets(train=datasets, test=datasets)))
    for experience in [*benchmark.train_stream, *benchmark.test_stream]:
        experience.classes_in_this_experience = sorted(experience.classes_in_this_experience)
    return benchmark


def make_random_tasks(shape=(24,), task_count=3, sample_count=6, class_count=3, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(sample_count) % class_count
    return [(torch.randn(sample_count, *shape, generator=generator).to(dtype), labels) for _ in range(task_count)]


def make_blobs(classes, sizes, seed=0, spread=1.0):
    """Samples Gaussian classes with fixed means."""
    centres = torch.randn(10, 24, generator=torch.Generator().manual_seed(99))
    y = torch.tensor(classes).repeat_interleave(torch.tensor(sizes))
    return centres[y] + spread * torch.randn(len(y), 24, generator=torch.Generator().manual_seed(seed)), y


def build_mlp(input_size=24, hidden_size=32, output_size=3, bias=True, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(input_size, hidden_size, bias),
        nn.ReLU(),
        nn.Linear(hidden_size, hidden_size, bias),
        nn.ReLU(),
        nn.Linear(hidden_size, output_size, bias),
    )


def build_strategy(model, plugins, optimizer=None, strategy_class=Naive, **options):
    options = {"train_mb_size": 3, "train_epochs": 4, "eval_mb_size": 64, "evaluator": None} | options
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    options.setdefault("criterion", nn.CrossEntropyLoss())
    return strategy_class(model=model, optimizer=optimizer, plugins=list(plugins), **options)


def train_on_tasks(model, plugins, tasks, optimizer=None, **options):
    strategy = build_strategy(model, plugins, optimizer, **options)
    for experience in build_benchmark(tasks).train_stream:
        strategy.train(experience)
    return strategy


@torch.no_grad()
def compute_outputs(model, x, task=0):
    model.eval()
    x = x.to(next(model.parameters()).device)
    return avalanche_forward(model, x, torch.full((len(x),), task, device=x.device))


def compute_accuracy(model, x, y):
    return float((compute_outputs(model, x).argmax(1) == y).float().mean())


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def flatten_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_same_state(first, second):
    """Asserts bitwise equality of nested tensors and plain values."""
    assert type(first) is type(second)
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same_state(*pair)
    else:
        assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def get_layer_matrix(layer):
    columns = [layer.weight.flatten(1), *([] if layer.bias is None else [layer.bias[:, None]])]
    return torch.cat(columns, dim=1).detach().double()


def measure_drift_and_loss_ratios(strategy, tasks, benchmark=None, labels=None):
    """Returns the maximum relative drift of old tasks' outputs, and each later task's final / initial loss."""
    benchmark, labels = benchmark or build_benchmark(tasks, labels), labels or [0] * len(tasks)
    reference_outputs, drift, loss_ratios = [], 0.0, []

    def compute_loss(index):
        logits = compute_outputs(strategy.model, tasks[index][0], labels[index])
        return float(nn.functional.cross_entropy(logits.cpu(), tasks[index][1]))

    for index, experience in enumerate(benchmark.train_stream):
        initial_loss = compute_loss(index) if index else None
        strategy.train(experience)
        loss_ratios += [compute_loss(index) / initial_loss] if index else []
        current_outputs = [
            compute_outputs(strategy.model, tasks[old_index][0], labels[old_index]) for old_index in range(index + 1)
        ]
        drift = max([drift, *map(compute_relative_error, current_outputs, reference_outputs)])
        reference_outputs.append(current_outputs[-1])
    return drift, loss_ratios


class HookPlugin(SupervisedPlugin):
    """A plugin built from callbacks: `HookPlugin(after_update=lambda strategy: ...)`."""

    def __init__(self, **hooks):
        super().__init__()
        for name, hook in hooks.items():
            setattr(self, name, lambda strategy, _hook=hook, **_: _hook(strategy))


def make_clipping_plugin(max_norm=0.3):
    return HookPlugin(after_backward=lambda strategy: nn.utils.clip_grad_norm_(strategy.model.parameters(), max_norm))


def write_mnist(root, train_count=60, test_count=20):
    raw_directory = root / "MNIST" / "raw"
    raw_directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for prefix, count in (("train", train_count), ("t10k", test_count)):
        images = rng.integers(0, 256, (count, 28, 28), np.uint8).tobytes()
        (raw_directory / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, count, 28, 28) + images)
        labels = (np.arange(count) % 10).astype(np.uint8).tobytes()
        (raw_directory / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + labels)
    return root


def start_python(*arguments, **options):
    """Starts a Python subprocess with the repository root on PYTHONPATH."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **streams | options)


def wait_for_success(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def count_nonzero_weights(model):
    return int(flatten_weights(model).count_nonzero())


def train_full_batch(model, optimizer, task, step_count=8):
    """Runs `step_count` full-batch steps in a plain torch loop."""
    model.train()
    for _ in range(step_count):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(task[0]), task[1]).backward()
        optimizer.step()


def assert_hooks_removed(model, optimizer, strategy=None):
    """Asserts that no library hook or method override remains, except gates."""
    assert not any("forward" in vars(module) or module._load_state_dict_post_hooks for module in model.modules())
    assert not model._forward_pre_hooks | model._state_dict_pre_hooks | model._load_state_dict_pre_hooks
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_step_post_hooks
    assert strategy is None or not {"forward", "backward", "eval", "training_epoch"} & vars(strategy).keys()
