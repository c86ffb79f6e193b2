"""Multiply-accumulates per sample as an Avalanche metric."""

from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import get_metric_name

from ..core.inference.macs import count_macs
from .strategy import Strategy


class MACMetric(PluginMetric[float]):
    """`count_macs` on the first minibatch of each evaluated experience.

    Pass it to Avalanche's `EvaluationPlugin`. It takes no arguments, and is logged as `MACs_Exp`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._macs: float | None = None

    def reset(self) -> None:
        self._macs = None

    def result(self) -> float | None:
        return self._macs

    def before_eval_exp(self, strategy: Strategy) -> None:
        self.reset()

    def after_eval_iteration(self, strategy: Strategy) -> None:
        if self._macs is None:
            self._macs = count_macs(strategy.model, strategy.mbatch)

    def after_eval_exp(self, strategy: Strategy) -> Any:
        name = get_metric_name(self, strategy, add_experience=True, add_task=False)
        return [MetricValue(self, name, self._macs, strategy.clock.train_iterations)]

    def __str__(self) -> str:
        return "MACs_Exp"
