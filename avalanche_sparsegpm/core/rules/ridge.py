"""A ridge-regularized projector computed from the summed input covariances."""

import torch
from torch import Tensor

from ...argument_validation import validate_number
from ..curvature.context import Context, State
from ..layers import Layer
from ..linalg.eigendecomposition import Covariance
from ..linalg.spectral_filter import FilterSpectrum
from ..linalg.subspace import accumulate_eigenpairs, average_over_basis, get_complement_dimension
from .spectral_filter_rule import LowRankGainRule


class Ridge(LowRankGainRule):
    """A soft projector, as in OWM (Zeng et al., 2019): the spectral filter g = 1 / (1 + strength·t·w / mean(w)).

    w are the eigenvalues of the summed input covariances of the t experiences so far.

    Args:
        strength: 0 disables the filter.

    Raises:
        ValueError: `strength` is negative or not a number.
    """

    stored_type = "Ridge"
    stored_fields = {"strength": "strength"}
    supports_norm_scales = True

    def __init__(self, strength: float) -> None:
        self.strength = validate_number("strength", strength, "[0, inf)")

    def get_tolerance(self, weight_name: str, experience_count: int) -> float:
        return 1.0

    def count_state_elements(self, layer: Layer, output_count: int, max_rank: int | None) -> int:
        return (layer.width + 1) * min(layer.width, max_rank or layer.width)

    def update(self, state: State, moment: Tensor | Covariance, context: Context) -> State:
        eigenvalues, basis = accumulate_eigenpairs(
            state.get("basis"), state.get("energy"), Covariance.from_tensor(moment), context.directions
        )
        return {"basis": basis, "energy": eigenvalues, "count": state.get("count", torch.tensor(0)) + 1}

    def gains(self, state: State) -> tuple[Tensor, Tensor]:
        return self.get_filter_spectrum(state)[:2]

    def get_filter_spectrum(self, state: State) -> FilterSpectrum:
        basis, eigenvalues = state["basis"], state["energy"]
        relative_eigenvalues = eigenvalues / average_over_basis(basis, eigenvalues).clamp(
            min=torch.finfo(eigenvalues.dtype).tiny
        )
        coefficients = 1 / (1 + self.strength * state["count"] * relative_eigenvalues)
        return (
            FilterSpectrum(basis, coefficients[:-1], float(coefficients[-1]))
            if get_complement_dimension(basis)
            else FilterSpectrum(basis, coefficients)
        )
