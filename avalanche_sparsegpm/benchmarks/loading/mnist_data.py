"""A single copy of MNIST, to which each task of a benchmark applies its transform."""

import math
import os
from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.datasets import default_dataset_location
from torch import Tensor
from torchvision.datasets import MNIST

from ...argument_validation import validate_integer
from ...checksums import compute_checksum
from .batched import Store
from .scenario import Split, build_scenario, draw_validation_mask, naturals

MEAN, STANDARD_DEVIATION = 0.1307, 0.3081


def resolve_mnist_root(root: str | os.PathLike[str] | None) -> str | None:
    return None if root is None else str(Path(root).expanduser().resolve())


def _load_mnist(root: str | None, *, train: bool) -> MNIST:
    try:
        return MNIST(root or default_dataset_location("mnist"), train=train, download=root is None)
    except RuntimeError as error:
        if root is None:
            raise FileNotFoundError(
                "MNIST could not be downloaded. Give root= (--data-root), a directory that contains MNIST/raw/."
            ) from error
        raise FileNotFoundError(
            f"MNIST is not in {root}. Put its four unpacked idx files, such as train-images-idx3-ubyte, in "
            f"{Path(root, 'MNIST', 'raw')}, or omit root= (--data-root) to download it."
        ) from error


class MNISTStore(Store):
    """The sample id `task * len(labels) + row` denotes image `row` under the transform of `task`.

    Attributes:
        stream_rows: The row ranges of the train, valid and test streams.
    """

    normalization = ((MEAN,), (STANDARD_DEVIATION,))

    def __init__(self, root: str | None, seed: int, validation: float, device: str) -> None:
        train, test = _load_mnist(root, train=True), _load_mnist(root, train=False)
        is_validation = draw_validation_mask(len(train), validation, np.random.default_rng([seed, 1]))
        order, train_count = np.argsort(is_validation, kind="stable"), len(train) - int(is_validation.sum())
        self.stream_rows = {
            "train": range(train_count),
            "valid": range(train_count, len(train)),
            "test": range(len(train), len(train) + len(test)),
        }
        self.digits = torch.cat([train.targets[order], test.targets]).numpy()
        self.labels = self.digits
        pixels = torch.cat([train.data[order], test.data]).flatten(1)
        self._pixels_checksum = compute_checksum(pixels)
        self._images = pixels.to(device)

    @abstractmethod
    def apply_task_transform(self, tasks: np.ndarray, pixels: Tensor) -> Tensor:
        """Transforms each row of the normalized `pixels`, of shape (n, 784), for its entry in `tasks`."""

    def get_checksum_inputs(self) -> Any:
        return self._pixels_checksum, self.labels

    def fetch_batch(self, ids: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        tasks, rows = np.divmod(ids, len(self.labels))
        pixels = (
            select_rows(self._images, rows).float().mul_(1 / (255 * STANDARD_DEVIATION)).sub_(MEAN / STANDARD_DEVIATION)
        )
        images = self.apply_task_transform(tasks, pixels).view(-1, 1, 28, 28)
        return images, torch.from_numpy(self.labels[rows]), torch.zeros(len(ids), dtype=torch.long)


def select_rows(table: Tensor, rows: np.ndarray) -> Tensor:
    return table.index_select(0, torch.from_numpy(rows).to(table.device, non_blocking=True))


def build_all_digits_scenario(
    store: MNISTStore, task_count: int, seed: int, train_size: int | None, test_size: int | None
) -> CLScenario:
    """Builds a scenario in which each task has all images, or an independent random sample of them."""
    sizes = {name: len(rows) for name, rows in store.stream_rows.items()}
    training_total = sizes["train"] + sizes["valid"]
    for name, size, available_count in (
        ("train_size", train_size, training_total),
        ("test_size", test_size, sizes["test"]),
    ):
        if size is not None and validate_integer(name, size, 2) > available_count:
            raise ValueError(f"{name} must be at most the {available_count} available images, not {size}.")
    if train_size is not None:
        validation_count = math.ceil(train_size * sizes["valid"] / training_total)
        sizes |= {"train": train_size - validation_count, "valid": validation_count}
    if test_size is not None:
        sizes["test"] = test_size

    streams: dict[str, list[Split]] = {name: [] for name in store.stream_rows}
    for index, (name, rows) in enumerate(store.stream_rows.items()):
        stream_labels = naturals(store.labels[rows.start : rows.stop])
        for task in range(task_count):
            offset = task * len(store.labels)
            if sizes[name] == len(rows):
                streams[name].append(Split(range(offset + rows.start, offset + rows.stop), stream_labels))
            else:
                rng = np.random.default_rng([seed, 2, index, task])
                sampled_rows = rows.start + rng.choice(len(rows), sizes[name], replace=False)
                streams[name].append(Split(naturals(offset + sampled_rows), naturals(store.labels[sampled_rows])))
    return build_scenario(store, streams)
