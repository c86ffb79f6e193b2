"""k-winner activations."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ...argument_validation import require_exactly_one, validate_integer, validate_number
from ..tracing.model_inspection import Patterns
from .base import GateMethod
from .gate import Gate, Site


class KWinners(GateMethod):
    """Keeps the k largest activations of a layer and zeroes the rest, in training and in evaluation.

    On feature maps the winners are chosen across channels at each position, and on token sequences
    across features for each token. In a plain loop, call `attach` once.

    Args:
        k: The number of winners.
        fraction: Instead of `k`: the fraction of each layer's units, in (0, 1], rounded down but at least one.
        at: Module names, `name#call` for one call of a shared module, or wildcards over the hidden
            activations. By default those of the dense layers, or else the widest feature maps.

    Attributes:
        counts: By site name, each unit's number of positive activations in all finished tasks.

    Raises:
        ValueError: Not exactly one of `k` and `fraction` is given, or it is out of range.
    """

    stored_fields = {"k": "k", "fraction": "fraction"}
    state_format = "k-winners"

    def __init__(self, k: int | None = None, *, fraction: float | None = None, at: Patterns | None = None) -> None:
        super().__init__(at)
        require_exactly_one(k=k, fraction=fraction)
        self.k = None if k is None else validate_integer("k", k)
        self.fraction = None if fraction is None else validate_number("fraction", fraction, "(0, 1]")

    def _count_winners(self, width: int) -> int:
        return self.k or max(1, math.floor((self.fraction or 0) * width + 1e-9))

    def check_site(self, site: Site) -> None:
        if self.k is not None and self.k > site.width:
            raise ValueError(
                f"k={self.k} exceeds the {site.width} units at '{site.name}'. "
                "Lower k, use fraction=, or choose other sites with at=."
            )

    def configure_gate(self, gate: Gate, device: torch.device) -> None:
        gate.k = self._count_winners(gate.site.width)

    def state_dict(self) -> dict[str, Any]:
        """The activation counts, and the number of winners that the model was trained with at each site."""
        winners = {name: self._count_winners(len(counts)) for name, counts in self.counts.items()}
        return super().state_dict() | {"winners": winners}

    def check_state(self, state: Mapping[str, Any]) -> None:
        super().check_state(state)
        if not isinstance(state.get("winners"), Mapping):
            raise ValueError(f"This {self.state_format} state is incomplete: it lacks the key 'winners'.")
        for name, counts in state["counts"].items():
            saved_k, current_k = state["winners"].get(name), self._count_winners(len(counts))
            if saved_k not in (None, current_k):
                raise ValueError(
                    f"This state was saved with k={saved_k} at '{name}', not {current_k}, and a model's outputs "
                    "depend on k. Use the k or fraction that it was trained with."
                )
