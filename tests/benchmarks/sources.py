"""Minimal data for each sample store class, and a replay strategy whose checkpoint references the stores."""

from pathlib import Path

import numpy as np
import torch
from avalanche.training.plugins import ReplayPlugin
from PIL import Image
from torch import nn

from avalanche_sparsegpm import benchmarks
from avalanche_sparsegpm.benchmarks.cifar100 import CLASSES

from ..helpers import build_strategy, flatten_weights, write_mnist

STREAMS = {
    "points": lambda: benchmarks.swiss_roll(2, train_size=12, test_size=2),
    "permuted": lambda: benchmarks.permuted_mnist(2, root="data", validation=0.5),
    "shift": lambda: benchmarks.cifar100_shift(2, root="data"),
    "split": lambda: benchmarks.split_cifar100(2, root="data"),
    "folders": lambda: benchmarks.image_folder_shift("data", "data/classes.csv", image_size=4),
}


def write_sources(root: Path):
    write_mnist(root)
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for name in CLASSES:
            (root / split / name).mkdir(parents=True)
            for index in range(2 if split == "train" else 1):
                Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8)).save(root / split / name / f"{index}.png")
    (root / "classes.csv").write_text("class,label,task\nbee,0,1\ncan,1,1\ncup,0,2\nfox,1,2\n")


def make_replay_strategy():
    torch.manual_seed(0)
    return build_strategy(nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(2), nn.Linear(2, 20)), [ReplayPlugin(4)])


def train_and_get_weights(strategy, stream, task):
    torch.manual_seed(task)
    strategy.train(STREAMS[stream]().train_stream[task])
    return flatten_weights(strategy.model)
