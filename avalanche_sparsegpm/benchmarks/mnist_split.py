"""Split MNIST: five tasks of two digits each."""

import os

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from torch import Tensor

from ..argument_validation import validate_integer
from .loading.batched import open_store
from .loading.mnist_data import MNISTStore, resolve_mnist_root
from .loading.scenario import Split, build_scenario, naturals


class _SplitImages(MNISTStore):
    def __init__(self, root: str | None, n_classes: int, seed: int, validation: float, device: str) -> None:
        super().__init__(root, seed, validation, device)
        self.labels = self.digits % n_classes

    def apply_task_transform(self, tasks: np.ndarray, pixels: Tensor) -> Tensor:
        return pixels


def split_mnist(
    n_experiences: int = 5,
    *,
    seed: int = 0,
    root: str | os.PathLike[str] | None = None,
    n_classes: int = 10,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Single-head tasks on the digits 0 and 1, then 2 and 3, and so on. Every task label is 0.

    `seed` determines only the validation split. The other arguments are as for `permuted_mnist`.

    Args:
        n_classes: 10 labels each digit as itself, which is class-incremental learning. 2 labels the
            digits of every pair 0 and 1, which is domain-incremental learning.
    """
    if validate_integer("n_experiences", n_experiences) > 5:
        raise ValueError(f"n_experiences must be from 1 to 5 for this benchmark, not {n_experiences}.")
    if validate_integer("n_classes", n_classes) not in (2, 10):
        raise ValueError(f"n_classes must be 10 or 2, not {n_classes}.")
    store = open_store(
        _SplitImages, resolve_mnist_root(root), n_classes, validate_integer("seed", seed, 0), validation, str(device)
    )

    def create_split(rows: range, task: int) -> Split:
        ids = rows.start + np.flatnonzero(store.digits[rows.start : rows.stop] // 2 == task)
        return Split(naturals(ids), naturals(store.labels[ids]))

    tasks = range(n_experiences)
    return build_scenario(
        store, {name: [create_split(rows, task) for task in tasks] for name, rows in store.stream_rows.items()}
    )
