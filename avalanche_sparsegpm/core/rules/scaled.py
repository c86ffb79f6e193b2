"""Scaled Gradient Projection."""

import torch.nn.functional as F
from torch import Tensor

from ...argument_validation import validate_number
from ..curvature.context import Context, State
from ..linalg.eigendecomposition import Covariance
from .hard import Hard, Thresholds


class Scaled(Hard):
    """Scaled Gradient Projection (Saha and Roy, 2023): GPM's basis, with low-variance directions only attenuated.

    Args:
        threshold: As for `Hard`.
        growth: As for `Hard`.
        alpha: How fast a filter coefficient falls to 0 as the singular value grows. A very large value gives GPM.

    Raises:
        ValueError: `threshold`, `growth` or `alpha` is out of range.
    """

    stored_type = "Scaled"
    stored_fields = {"alpha": "alpha"}
    _can_store_complement = False  # each protected direction has its own filter coefficient

    def __init__(self, threshold: Thresholds, alpha: float, *, growth: float = 0.0) -> None:
        super().__init__(threshold, growth=growth)
        self.alpha = validate_number("alpha", alpha, "[0, inf)")

    def update(self, state: State, moment: Tensor | Covariance, context: Context) -> State:
        extended_state = super().update(state, moment, context)
        basis, rank = extended_state["basis"], int(extended_state["rank"])
        importance = state.get("importance", basis.new_zeros(0))[:rank]
        importance = F.pad(importance, (0, basis.shape[1] - len(importance)))
        singular_values = Covariance.from_tensor(moment).compute_rayleigh_quotients(basis[:, :rank]).sqrt()
        if singular_values.any():
            singular_values = singular_values / singular_values.max()
            importance[:rank] += (self.alpha + 1) * singular_values / (self.alpha * singular_values + 1)
        return extended_state | {"importance": importance.clamp(max=1)}

    def gains(self, state: State) -> tuple[Tensor, Tensor]:
        return state["basis"], 1 - state["importance"]
