"""Benchmarks that partition classes of RGB images among tasks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from torch import Tensor

from .batched import Normalization, Store
from .scenario import Split, build_scenario, draw_validation_mask, naturals


class ImageArrays(NamedTuple):
    """A uint8 array of shape (n, height, width, 3), each image's class index, and whether it is a test image."""

    images: np.ndarray
    classes: np.ndarray
    is_test: np.ndarray


class ImageStore(Store):
    """Returns normalized images of shape (3, height, width).

    Args:
        labels: The label of each class. Likewise `tasks`.
        normalization: The mean and the standard deviation of each channel.
    """

    def __init__(
        self,
        image_arrays: ImageArrays,
        labels: Sequence[int],
        tasks: Sequence[int],
        normalization: Normalization,
        device: str,
        *,
        multi_head: bool = False,
    ) -> None:
        self.classes, self.is_test = image_arrays.classes, image_arrays.is_test
        self.labels, self.tasks = np.array(labels)[image_arrays.classes], np.array(tasks)[image_arrays.classes]
        self.multi_head, self.normalization = multi_head, normalization
        self._images = image_arrays.images if device == "cpu" else torch.tensor(image_arrays.images, device=device)
        mean, deviation = torch.tensor(normalization, device=device)[:, :, None, None]
        self._scale, self._shift = 1 / (255 * deviation), mean / deviation

    def get_checksum_inputs(self) -> Any:
        images = self._images.cpu().numpy() if isinstance(self._images, Tensor) else self._images
        return images, self.labels, self.tasks * self.multi_head, self.normalization

    def fetch_batch(self, ids: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        if isinstance(self._images, Tensor):
            images = self._images[torch.from_numpy(ids).to(self._images.device, non_blocking=True)]
        else:
            images = torch.from_numpy(self._images[ids])
        images = images.permute(0, 3, 1, 2).contiguous().float().mul_(self._scale).sub_(self._shift)
        return images, torch.from_numpy(self.labels[ids]), torch.from_numpy(self.tasks[ids] * self.multi_head)


def build_image_scenario(store: ImageStore, n_experiences: int | None, seed: int, validation: float) -> CLScenario:
    """Builds the first `n_experiences` tasks. The validation split is stratified by class."""
    task_count = int(store.tasks.max()) + 1
    if n_experiences is not None and n_experiences not in range(1, task_count + 1):
        raise ValueError(f"n_experiences must be from 1 to {task_count} for this benchmark, not {n_experiences!r}.")
    rng = np.random.default_rng([seed, 1])
    is_validation = np.zeros_like(store.is_test)
    for index in np.unique(store.classes):
        class_rows = np.flatnonzero((store.classes == index) & ~store.is_test)
        is_validation[class_rows] = draw_validation_mask(len(class_rows), validation, rng)

    def create_split(task: int, mask: np.ndarray) -> Split:
        # Evaluation does not shuffle, and single-class batches would degrade a model that uses batch statistics.
        ids = np.random.default_rng(task).permutation(np.flatnonzero(mask & (store.tasks == task)))
        return Split(naturals(ids), naturals(store.labels[ids]), task * store.multi_head)

    masks = {"train": ~store.is_test & ~is_validation, "valid": is_validation, "test": store.is_test}
    tasks = range(n_experiences or task_count)
    return build_scenario(store, {name: [create_split(task, mask) for task in tasks] for name, mask in masks.items()})
