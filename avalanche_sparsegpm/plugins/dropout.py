"""Heterogeneous dropout as an Avalanche plugin."""

from typing import Any

from ..argument_validation import validate_integer
from ..core.gates.dropout import HeterogeneousDropout
from ..core.tracing.model_inspection import Patterns
from .base.gate_plugin import GatePlugin
from .base.task_plugin import DEFAULT_UPDATE_INTERVAL
from .strategy import Strategy


class HeterogeneousDropoutPlugin(GatePlugin, HeterogeneousDropout):
    """Drops, during training, the units that earlier experiences used most (Abbasi et al., 2022).

    A unit with b nonzero activations is kept with probability exp(−α·b / max b). Nothing is rescaled, and
    nothing is dropped in evaluation or in the first task. The plugin attaches itself to the strategy's
    model, and counts activations during training.

    Args:
        alpha: 0 drops nothing. The paper uses 24 / k.
        at: Module names, `name#call` for one call of a shared module, or wildcards over the hidden
            activations. By default those of the dense layers, or else the widest feature maps.
        uniform: Give every unit its layer's mean probability: the paper's random-dropout control.
        update_every: In a stream without task boundaries, the probabilities change after this many samples.

    Attributes:
        counts: Each unit's count of nonzero activations over all completed tasks, by site name.
        figures: The last task's logged metrics, by site and then by metric name.

    Raises:
        ValueError: An argument is out of range. Sites that the model lacks are rejected before the first step.
    """

    def __init__(
        self,
        alpha: float,
        *,
        at: Patterns | None = None,
        uniform: bool = False,
        update_every: int = DEFAULT_UPDATE_INTERVAL,
    ) -> None:
        super().__init__(alpha, at=at, uniform=uniform)
        self.update_every = validate_integer("update_every", update_every)

    def end_task(self, strategy: Strategy, dataset: Any) -> None:
        super().end_task(strategy, dataset)
        metrics = {
            name: {"keep_probabilities": probabilities.float(), "mean_keep_probability": float(probabilities.mean())}
            for name, probabilities in self.keep_probabilities.items()
        }
        self.publish_metrics(strategy, "Gates", metrics)
