"""Learning-rate schedules that restart with each task."""

import copy
import math
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...core.distributed import DistributedGroup
from ...core.tracing.forward_pass import enter_inspection_mode
from ...formats.pickle_support import Stored
from ...plugins.avalanche_internals import get_loss_function
from ...plugins.base.data_passes import use_strategy_forward
from ...plugins.base.sampling import create_sample_loader
from ...plugins.strategy import Strategy

_PLATEAU_EPOCHS, _MAX_HALVINGS = 6, 10


def set_optimizer_option(strategy: Strategy, name: str, value: float) -> None:
    for group in strategy.optimizer.param_groups:
        group[name] = value


class Schedule(Stored, SupervisedPlugin):
    """Starts each task at the learning rate `lr`."""

    stored_fields = {"lr": "lr"}
    not_stored = ("_scheduler", "_best_weights", "_step_count")

    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        set_optimizer_option(strategy, "lr", self.lr)


class _Decay(Schedule):
    def compute_factor(self, progress: float) -> float:
        """Maps the completed fraction of the task's steps to a multiplier of `lr`."""
        raise NotImplementedError

    def before_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        if strategy.clock.train_exp_iterations == 0:  # a replay plugin has replaced the loader by now
            self._step_count = len(strategy.dataloader) * strategy.train_epochs
        factor = self.compute_factor(strategy.clock.train_exp_iterations / self._step_count)
        set_optimizer_option(strategy, "lr", self.lr * factor)


class LinearDecay(_Decay):
    """Decays the learning rate linearly from `lr` to zero over each task."""

    ignores_gradients = True

    def compute_factor(self, progress: float) -> float:
        return 1 - progress


class CosineDecay(_Decay):
    """Decays the learning rate from `lr` to zero over each task, along half a cosine period."""

    ignores_gradients = True

    def compute_factor(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class Plateau(Schedule):
    """Halves the learning rate after six epochs without a lower validation loss, and restores the best weights.

    Attributes:
        datasets: The validation datasets of the next task.
    """

    stored_type = "Plateau"
    stored_fields = {"datasets": "datasets"}
    ignores_gradients = True
    _best_weights: dict[str, Any] | None = None

    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self.datasets: list[Any] = []

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_exp(strategy)
        # torch's `patience` is the number of epochs without improvement that it tolerates.
        self._scheduler = ReduceLROnPlateau(
            strategy.optimizer, factor=0.5, patience=_PLATEAU_EPOCHS - 1, threshold=0, eps=0
        )

    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        loss = self._compute_validation_loss(strategy)
        if loss < self._scheduler.best:
            self._best_weights = copy.deepcopy(strategy.model.state_dict())
        self._scheduler.step(loss)
        last_epoch = strategy.clock.train_exp_epochs + 1 == strategy.train_epochs
        if last_epoch or self._scheduler.get_last_lr()[0] <= self.lr / 2**_MAX_HALVINGS:
            if self._best_weights is not None:
                strategy.model.load_state_dict(self._best_weights)
            self._best_weights, self.datasets = None, []
            strategy.stop_training()

    def _compute_validation_loss(self, strategy: Strategy) -> float:
        losses = []
        with enter_inspection_mode(strategy.model), use_strategy_forward(strategy) as forward:
            for dataset in self.datasets:
                for batch in create_sample_loader(dataset, strategy.train_mb_size, DistributedGroup(strategy.model)):
                    losses.append(get_loss_function(strategy)(forward(batch), strategy.mb_y) * len(strategy.mb_y))
        return float(torch.stack(losses).sum())
