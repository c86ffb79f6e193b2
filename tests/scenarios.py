"""Training scenarios shared by the CPU and GPU tests."""

import random

import torch
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive
from torch import nn

from .helpers import STOCK_PLUGINS, build_mlp, build_strategy, make_blobs, measure_drift_and_loss_ratios, train_on_tasks
from .zoo import OPTIMIZERS, ZOO

_rng = random.Random(0)
CASES = [
    (model, optimizer, stock_plugin, _rng.random() < 0.5)
    for model in ZOO
    for optimizer, stock_plugin in zip(
        _rng.sample(list(OPTIMIZERS), 4), _rng.sample(list(STOCK_PLUGINS), 4), strict=True
    )
]
TASKS = [make_blobs([2 * task, 2 * task + 1], [48, 48], task) for task in range(3)]
HELD_OUT = make_blobs(list(range(6)), [50] * 6, 9)
TRAIN_OPTIONS = {"train_mb_size": 32, "train_epochs": 3}


def run_case(model_name, optimizer_name, stock_plugin, plugins_first, plugins, device="cpu"):
    """Trains a `ZOO` model with `plugins` and a stock plugin, and returns the drift and the loss ratios."""
    torch.manual_seed(0)
    make_model, make_tasks = ZOO[model_name]
    model = make_model().to(device)
    plugins = [*plugins, *STOCK_PLUGINS[stock_plugin]()]
    optimizer = OPTIMIZERS[optimizer_name](list(model.parameters()))
    strategy = build_strategy(model, plugins if plugins_first else plugins[::-1], optimizer, device=device)
    return measure_drift_and_loss_ratios(strategy, make_tasks())


def make_classifier(**options):
    return build_mlp(output_size=6, **options)


def make_incremental_classifier():
    model = make_classifier()
    model[-1] = IncrementalClassifier(32, 2)
    return model


def make_deep_classifier(incremental=False):
    torch.manual_seed(0)
    blocks = [layer for _ in range(7) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.LeakyReLU(0.5))]
    return nn.Sequential(nn.Linear(24, 32), *blocks, IncrementalClassifier(32, 2) if incremental else nn.Linear(32, 6))


def train_model(plugins, model=None, tasks=TASKS, **options):
    model = model or make_classifier()
    train_on_tasks(model, plugins, tasks, **TRAIN_OPTIONS | options)
    return model


class AutocastStrategy(Naive):
    def forward(self):
        with torch.autocast(self.device.type, torch.bfloat16):
            return super().forward().float()
