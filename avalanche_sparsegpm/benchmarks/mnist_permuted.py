"""Permuted MNIST, with one copy of the images shared by all tasks."""

import os
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from torch import Tensor

from ..argument_validation import validate_integer
from .loading.batched import open_store
from .loading.mnist_data import MNISTStore, build_all_digits_scenario, resolve_mnist_root, select_rows


class _PermutedImages(MNISTStore):
    def __init__(self, root: str | None, task_count: int, seed: int, validation: float, device: str) -> None:
        super().__init__(root, seed, validation, device)
        rng = np.random.default_rng(seed)
        permutations = [np.arange(784), *(rng.permutation(784) for _ in range(task_count - 1))]
        self._permutations = torch.from_numpy(np.stack(permutations)).to(device)

    def get_checksum_inputs(self) -> Any:
        return super().get_checksum_inputs(), self._permutations

    def apply_task_transform(self, tasks: np.ndarray, pixels: Tensor) -> Tensor:
        if (tasks == tasks[0]).all():
            return pixels.gather(1, self._permutations[int(tasks[0])].expand(len(tasks), -1))
        return pixels.gather(1, select_rows(self._permutations, tasks))


def permuted_mnist(
    n_experiences: int = 50,
    *,
    seed: int = 0,
    root: str | os.PathLike[str] | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Single-head ten-way tasks: MNIST itself, then its pixels under one fixed permutation per task.

    Inputs are normalised, of shape (1, 28, 28). Every task label is 0.

    Args:
        n_experiences: The number of tasks.
        seed: Determines the permutations, and which images are drawn or held out.
        root: A directory that contains MNIST/raw/, read offline. By default torchvision downloads the data.
        train_size: The number of training images per task, sampled independently. By default all.
        test_size: The number of test images per task, sampled likewise.
        validation: The fraction of the training data to move to `valid_stream`.
        device: The device that stores the data.

    Returns:
        An Avalanche scenario with `train_stream` and `test_stream`, and `valid_stream` if any data are held out.

    Raises:
        FileNotFoundError: The data are not in `root`, or cannot be downloaded.
        ValueError: An argument is out of range.
    """
    task_count, seed = validate_integer("n_experiences", n_experiences), validate_integer("seed", seed, 0)
    store = open_store(_PermutedImages, resolve_mnist_root(root), task_count, seed, validation, str(device))
    return build_all_digits_scenario(store, task_count, seed, train_size, test_size)
