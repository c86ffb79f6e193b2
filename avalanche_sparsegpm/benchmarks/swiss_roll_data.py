"""Continual Swiss Roll: two interleaved spirals, learned one arc at a time."""

from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from torch import Tensor

from ..argument_validation import validate_integer, validate_number
from .loading.batched import Store, open_store
from .loading.scenario import Split, build_scenario, draw_validation_mask, naturals

_MAX_POINT_COUNT = 10**7


class _Points(Store):
    def __init__(self, task_count: int, points_per_task: int, noise: float, seed: int, device: str) -> None:
        self._arguments = (task_count, points_per_task, noise, seed)
        rng = np.random.default_rng(seed)
        progress = (np.arange(task_count)[:, None] + rng.random((task_count, points_per_task))) / task_count
        angle = (np.pi / 2 + 4 * np.pi * progress).ravel()
        self.labels = np.tile(np.arange(points_per_task) % 2, task_count)
        points = ((1 - 2 * self.labels) * angle)[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
        points = (points + rng.normal(0, noise, points.shape)) / (2 * np.pi)
        self._points = torch.tensor(points, dtype=torch.float32, device=device)

    def get_checksum_inputs(self) -> Any:
        return self._arguments

    def fetch_batch(self, ids: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        points = self._points[torch.from_numpy(ids).to(self._points.device, non_blocking=True)]
        return points, torch.from_numpy(self.labels[ids]), torch.zeros(len(ids), dtype=torch.long)


def swiss_roll(
    n_experiences: int = 50,
    *,
    seed: int = 0,
    train_size: int = 512,
    test_size: int = 256,
    noise: float = 0.25,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Single-head binary tasks on consecutive arcs of two spirals (Abbasi et al., 2022).

    θ runs from π/2 through two turns. A point is ±θ·(cos θ, sin θ) by class, plus noise, divided by 2π.

    Args:
        n_experiences: The number of arcs that the spirals are split into.
        seed: Seeds the sampling of the points.
        train_size: Training points for each task.
        test_size: Test points for each task.
        noise: The standard deviation, before the division.
        validation: The fraction of the training data to move to `valid_stream`.
        device: The device that stores the data.

    Returns:
        An Avalanche scenario with `train_stream` and `test_stream`, and `valid_stream` if any data are held out.

    Raises:
        ValueError: An argument is out of range.
    """
    task_count, seed = validate_integer("n_experiences", n_experiences), validate_integer("seed", seed, 0)
    points_per_task = validate_integer("train_size", train_size, 2) + validate_integer("test_size", test_size, 2)
    if task_count * points_per_task > _MAX_POINT_COUNT:
        raise ValueError(
            f"Swiss Roll can have at most {_MAX_POINT_COUNT:,} points. Lower n_experiences, train_size or test_size."
        )
    store = open_store(
        _Points, task_count, points_per_task, validate_number("noise", noise, "[0, inf)"), seed, str(device)
    )
    is_validation = draw_validation_mask(train_size, validation, np.random.default_rng([seed, 1]))
    rows = {
        "train": np.flatnonzero(~is_validation),
        "valid": np.flatnonzero(is_validation),
        "test": np.arange(train_size, points_per_task),
    }
    streams = {
        name: [
            Split(naturals(task * points_per_task + indices), naturals(store.labels[indices]))
            for task in range(task_count)
        ]
        for name, indices in rows.items()
    }
    return build_scenario(store, streams)
