"""Rotated MNIST: the rotation angle increases with each task."""

import os
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from torch import Tensor
from torch.nn import functional

from ..argument_validation import validate_integer, validate_number
from .loading.batched import open_store
from .loading.mnist_data import (
    MEAN,
    STANDARD_DEVIATION,
    MNISTStore,
    build_all_digits_scenario,
    resolve_mnist_root,
    select_rows,
)

_NORMALIZED_BLACK = -MEAN / STANDARD_DEVIATION


class _RotatedImages(MNISTStore):
    def __init__(
        self, root: str | None, task_count: int, degrees: float, seed: int, validation: float, device: str
    ) -> None:
        super().__init__(root, seed, validation, device)
        self._degrees = degrees
        angles = torch.deg2rad(degrees * torch.arange(task_count, dtype=torch.float64))
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
        rotations = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(task_count, 2, 3)
        self._grids = functional.affine_grid(rotations, [task_count, 1, 28, 28], align_corners=False).float().to(device)

    def get_checksum_inputs(self) -> Any:
        return super().get_checksum_inputs(), self._degrees

    def apply_task_transform(self, tasks: np.ndarray, pixels: Tensor) -> Tensor:
        # grid_sample fills the corners with 0, so black is shifted to 0 first.
        images = (pixels - _NORMALIZED_BLACK).view(-1, 1, 28, 28)
        return functional.grid_sample(images, select_rows(self._grids, tasks), align_corners=False) + _NORMALIZED_BLACK


def rotated_mnist(
    n_experiences: int = 10,
    *,
    seed: int = 0,
    root: str | os.PathLike[str] | None = None,
    degrees: float = 18.0,
    train_size: int | None = None,
    test_size: int | None = None,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Single-head ten-way tasks: task t is MNIST rotated anticlockwise by t times `degrees`.

    The other arguments, the result and the errors are as for `permuted_mnist`.

    Args:
        degrees: The angle between one task and the next.
    """
    task_count, seed = validate_integer("n_experiences", n_experiences), validate_integer("seed", seed, 0)
    degrees = validate_number("degrees", degrees, "[-360, 360]")
    store = open_store(_RotatedImages, resolve_mnist_root(root), task_count, degrees, seed, validation, str(device))
    return build_all_digits_scenario(store, task_count, seed, train_size, test_size)
