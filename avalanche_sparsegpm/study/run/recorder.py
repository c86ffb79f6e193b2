"""The plugin that computes a run's accuracies and fills its `Record`."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from ...formats.pickle_support import Stored
from ...plugins.base.task_plugin import TaskPlugin, publish_metric_value
from ...plugins.strategy import Strategy
from ..results.result import Record
from .interrupts import raise_if_interrupted


class Recorder(Stored, SupervisedPlugin):
    """As a plugin, it is checkpointed and restored with the strategy.

    Attributes:
        scores: The accuracy on each experience of the last evaluation.
        first_counts: The nonzero activation count of each gated unit on the first task.
    """

    stored_type = "Recorder"
    stored_fields = {"record": "record", "first_counts": "first_counts", "scores": "scores"}
    ignores_gradients = True
    not_stored = ("_losses", "_correct_counts", "_sizes")

    def __init__(self) -> None:
        super().__init__()
        self.record = Record()
        self.first_counts: dict[str, list[float]] = {}
        self.scores: list[float] = []

    def get_stored_attributes(self) -> dict[str, Any]:
        return super().get_stored_attributes() | {"record": self.record.model_dump()}

    def restore_attributes(self, attributes: dict[str, Any]) -> None:
        super().restore_attributes(attributes | {"record": Record(**attributes["record"])})

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._losses: list[torch.Tensor] = []

    def after_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        raise_if_interrupted()
        if not self._losses:  # only an epoch's last batch is smaller
            size = len(strategy.mb_y) + len(getattr(strategy, "mb_buffer_y", ()))  # ER-ACE has a separate replay batch
            self.record.effective_batch_size = max(size, self.record.effective_batch_size)
        self._losses.append(strategy.loss.detach())

    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        if not self._losses:
            return
        self.record.steps += len(self._losses)
        loss = torch.stack(self._losses).mean()
        if not loss.isfinite():
            raise FloatingPointError(f"The loss is not finite in experience {strategy.clock.train_exp_counter}.")
        publish_metric_value(strategy, self, "Loss/train", float(loss))

    def record_layer_metrics(self, strategy: Strategy) -> None:
        """Appends each layer's rank, leak and nonzero count for the last task to the record."""
        histories = {"rank": self.record.ranks, "leak": self.record.leaks, "nonzeros": self.record.nonzeros}
        for plugin in strategy.plugins:
            for layer, metrics in plugin.figures.items() if isinstance(plugin, TaskPlugin) else ():
                for name in histories.keys() & metrics.keys():
                    histories[name].setdefault(layer, []).append(float(f"{metrics[name]:.7g}"))

    def before_eval(self, strategy: Strategy, **kwargs: Any) -> None:
        self._correct_counts: list[torch.Tensor] = []
        self._sizes: list[int] = []

    def before_eval_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        self._correct_counts.append(torch.zeros((), device=strategy.device))
        self._sizes.append(len(strategy.adapted_dataset))

    def after_eval_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        raise_if_interrupted()
        outputs = strategy.mb_output
        self._correct_counts[-1] += (outputs.argmax(1) == strategy.mb_y).sum() + 0 * outputs.max()  # propagates NaN

    def after_eval(self, strategy: Strategy, **kwargs: Any) -> None:
        correct_counts = torch.stack(self._correct_counts).cpu()
        if not correct_counts.isfinite().all():
            raise FloatingPointError("The model's outputs are not finite.")
        self.scores = [
            round(100 * correct / size, 3) for correct, size in zip(correct_counts.tolist(), self._sizes, strict=True)
        ]
        publish_metric_value(strategy, self, "Accuracy/newest_task", self.scores[-1])
        if len(self.scores) >= strategy.clock.train_exp_counter:
            publish_metric_value(strategy, self, "Accuracy/first_task", self.scores[0])
            publish_metric_value(strategy, self, "Accuracy/tasks_seen", sum(self.scores) / len(self.scores))


def get_recorder(strategy: Strategy) -> Recorder:
    return next(plugin for plugin in strategy.plugins if isinstance(plugin, Recorder))
