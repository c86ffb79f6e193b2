"""The public parts of an Avalanche strategy that the package uses. Avalanche itself ships no types."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Experience(Protocol):
    """Avalanche hides some attributes during training. `logging()` returns a copy that exposes them all."""

    dataset: Any

    def logging(self) -> Any: ...


class Clock(Protocol):
    train_iterations: int
    train_exp_counter: int
    train_exp_epochs: int
    train_exp_iterations: int
    train_epoch_iterations: int


class Evaluator(Protocol):
    metrics: list[Any]
    loggers: list[Any]

    def publish_metric_value(self, value: Any, /) -> None: ...


class Strategy(Protocol):
    model: nn.Module
    optimizer: Optimizer
    device: torch.device
    plugins: list[Any]
    evaluator: Evaluator
    clock: Clock
    experience: Experience
    adapted_dataset: Any
    dataloader: Any
    mbatch: Any
    mb_x: Any
    mb_y: Tensor
    mb_output: Any
    loss: Tensor
    train_mb_size: int
    train_epochs: int
    is_training: bool

    def forward(self) -> Any: ...

    def criterion(self) -> Tensor: ...

    def train(self, experiences: Experience | Iterable[Experience], /, **options: Any) -> dict[str, Any]: ...

    def eval(self, experiences: Experience | Iterable[Experience], /, **options: Any) -> dict[str, Any]: ...

    def stop_training(self) -> None: ...
