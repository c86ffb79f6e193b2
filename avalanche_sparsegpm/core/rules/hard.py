"""The orthogonal projection rule of Gradient Projection Memory."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...argument_validation import create_unknown_name_error, validate_number
from ..curvature.context import Context, State
from ..layers import Layer
from ..linalg.covariance import MAX_DENSE_WIDTH
from ..linalg.eigendecomposition import Covariance
from ..linalg.spectral_filter import FilterSpectrum
from ..linalg.subspace import compute_complement_basis, extend_basis, get_complement_dimension
from ..linalg.validation import require_condition
from ..tracing.model_inspection import get_layer_name, matches_pattern
from .spectral_filter_rule import LowRankGainRule

Thresholds = float | Sequence[float] | Mapping[str, float]
_MIN_TOLERANCE = 5e-4  # a lower tolerance rules out float32 and row subsampling


class Hard(LowRankGainRule):
    """Gradient Projection Memory (Saha et al., 2021): projects each step out of the protected input subspace.

    Args:
        threshold: The fraction of the trace of each experience's input covariance to protect, in (0, 1]. One number,
            a list in forward-pass order of the layers, or a mapping from name patterns.
        growth: Added to the threshold with each experience, up to 1.

    Raises:
        ValueError: `threshold` or `growth` is out of range.
    """

    stored_type = "Hard"
    stored_fields = {"threshold": "threshold", "growth": "growth"}
    # The first `rank` columns of "basis" span the protected subspace. In a small model its orthogonal complement
    # follows. A large model stores only the protected subspace or, if that is smaller, only the complement.
    _can_store_complement = True

    def __init__(self, threshold: Thresholds, *, growth: float = 0.0) -> None:
        self.threshold: float | list[float] | dict[str, float]
        if isinstance(threshold, Mapping):
            self.threshold = {key: validate_number("threshold", value, "(0, 1]") for key, value in threshold.items()}
        elif isinstance(threshold, list | tuple | np.ndarray):
            self.threshold = [validate_number("threshold", value, "(0, 1]") for value in threshold]
        else:
            self.threshold = validate_number("threshold", threshold, "(0, 1]")
        self.growth = validate_number("growth", growth, "[0, 1]")

    def validate_layers(self, layers: Sequence[Layer], tensors: Mapping[str, Tensor]) -> None:
        names = [get_layer_name(layer.weight) for layer in layers]
        if isinstance(self.threshold, Sequence) and len(self.threshold) != len(layers):
            raise ValueError(
                f"There are {len(self.threshold)} thresholds for {len(layers)} layers ({', '.join(names)}). "
                "Pass one number as threshold=, or one per layer."
            )
        if isinstance(self.threshold, Mapping):
            for pattern in self.threshold:
                if not any(matches_pattern(name, pattern) for name in tensors):
                    raise create_unknown_name_error("layer in threshold=:", pattern, names)
            for layer_index, layer in enumerate(layers):
                self._get_layer_threshold(layer, layer_index)

    def _get_layer_threshold(self, layer: Layer, layer_index: int) -> float:
        if isinstance(self.threshold, Sequence):
            return self.threshold[layer_index]
        if not isinstance(self.threshold, Mapping):
            return self.threshold
        for pattern, value in self.threshold.items():
            if matches_pattern(layer.weight, pattern):
                return value
        raise ValueError(
            f"Layer '{get_layer_name(layer.weight)}' has no threshold. Add its name, or a final '*', to threshold=."
        )

    def get_tolerance(self, weight_name: str, experience_count: int) -> float:
        if isinstance(self.threshold, Mapping):
            max_threshold = next(
                (value for pattern, value in self.threshold.items() if matches_pattern(weight_name, pattern)), 1.0
            )
        else:
            max_threshold = max(self.threshold, default=1.0) if isinstance(self.threshold, Sequence) else self.threshold
        tolerance = 1 - max_threshold - self.growth * experience_count
        return tolerance if tolerance >= _MIN_TOLERANCE else 0.0

    def count_state_elements(self, layer: Layer, output_count: int, max_rank: int | None) -> int:
        stores_smaller_subspace = max_rank is not None and self._can_store_complement
        return layer.width * min(MAX_DENSE_WIDTH, layer.width // 2 if stores_smaller_subspace else layer.width)

    def validate_state(self, state: State, layer: Layer) -> None:
        rank, column_count = int(state["rank"]), state["basis"].shape[-1]
        require_condition(0 <= rank <= layer.width, f"the rank is {rank}, outside [0, {layer.width}]")
        is_valid_shape = column_count in (rank, layer.width) or column_count == layer.width - rank < rank
        require_condition(is_valid_shape, f"the basis has shape {tuple(state['basis'].shape)} for rank {rank}")
        super().validate_state(state, layer)

    def update(self, state: State, moment: Tensor | Covariance, context: Context) -> State:
        moment = Covariance.from_tensor(moment)
        threshold = self._get_layer_threshold(context.layer, context.position) + self.growth * context.experiences
        basis, rank = state.get("basis", moment.values.new_zeros(moment.width, 0)), int(state.get("rank", 0))
        if basis.shape[1] < rank:
            basis = torch.cat([compute_complement_basis(basis), basis], dim=1)
        basis, rank = extend_basis(basis, rank, moment, min(threshold, 1.0), context.noise_floor)
        is_truncated = context.directions is not None
        if is_truncated and not (self._can_store_complement and 2 * rank > len(basis)):
            basis = basis[:, :rank]
        else:
            basis = (
                torch.cat([basis, compute_complement_basis(basis)], dim=1) if get_complement_dimension(basis) else basis
            )
            basis = basis[:, rank:] if is_truncated else basis
        return {"basis": basis, "rank": torch.tensor(rank)}

    def gains(self, state: State) -> tuple[Tensor, Tensor]:
        basis, rank = state["basis"], int(state["rank"])
        basis = basis if basis.shape[1] >= rank else compute_complement_basis(basis)
        return basis, (torch.arange(basis.shape[1], device=basis.device) >= rank).to(basis)

    def get_filter_spectrum(self, state: State) -> FilterSpectrum:
        basis = state["basis"]
        if basis.shape[1] < int(state["rank"]):
            return FilterSpectrum(basis, basis.new_ones(basis.shape[1]), complement_coefficient=0.0)
        return super().get_filter_spectrum(state)
