"""Heterogeneous dropout."""

import torch
from torch import Tensor

from ...argument_validation import validate_number
from ..tracing.model_inspection import Patterns
from .base import GateMethod
from .gate import Gate


class HeterogeneousDropout(GateMethod):
    """Drops, during training, the units that earlier tasks used most (Abbasi et al., 2022, equation 2).

    A unit with b positive activations is kept with probability exp(−α·b / max b). Nothing is rescaled, and
    nothing is dropped in evaluation or in the first task. Dropout precedes the top-k selection of k-winners.
    In a plain loop, call `update` after each task.

    Args:
        alpha: 0 drops nothing. The paper uses 24 / k.
        at: Module names, `name#call` for one call of a shared module, or wildcards over the hidden
            activations. By default those of the dense layers, or else the widest feature maps.
        uniform: Give every unit its layer's mean probability: the paper's random-dropout control.

    Attributes:
        counts: By site name, each unit's number of positive activations in all finished tasks.

    Raises:
        ValueError: `alpha` is negative or not finite.
    """

    stored_fields = {"alpha": "alpha", "uniform": "uniform"}
    state_format = "heterogeneous dropout"

    def __init__(self, alpha: float, *, at: Patterns | None = None, uniform: bool = False) -> None:
        super().__init__(at)
        self.alpha = validate_number("alpha", alpha, "[0, inf)")
        self.uniform = uniform

    @property
    def keep_probabilities(self) -> dict[str, Tensor]:
        """By site name, the probability that each unit is kept. Empty until a task has finished."""
        return {name: self._compute_keep_probabilities(name) for name in self.counts}

    def _compute_keep_probabilities(self, site_name: str) -> Tensor:
        counts = self.counts[site_name]
        probabilities = torch.exp(-self.alpha * counts.double() / counts.max().clamp(min=1))
        return probabilities.mean().expand_as(probabilities) if self.uniform else probabilities

    def configure_gate(self, gate: Gate, device: torch.device) -> None:
        site_name = gate.site.name
        gate.set_keep_probabilities(
            self._compute_keep_probabilities(site_name) if site_name in self.counts else None, device
        )
