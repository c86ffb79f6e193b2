"""Rules that apply a spectral filter to each step, in a basis of the layer's input space."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..constraints.adapter_constraints import AdapterMatrices, create_adapter_projections
from ..constraints.base import Constraint
from ..constraints.step_projection import StepProjection
from ..curvature.capture import Capture
from ..curvature.context import Context, State
from ..layers import Layer, LayerMatrix
from ..linalg.covariance import MAX_EXACT_WIDTH
from ..linalg.eigendecomposition import Covariance
from ..linalg.spectral_filter import FilterSpectrum
from ..linalg.subspace import get_complement_dimension
from ..linalg.validation import require_condition, require_orthonormal, require_shape
from ..precision import convert_to_float64, get_working_dtype
from ..tracing.batches import show_progress
from .base import MAX_LOW_RANK_WIDTH, Rule, cast_state


class GainRule(Rule):
    """A rule that applies a spectral filter to each step: ΔW ← ΔW·U·diag(g)·Uᵀ, with U in the layer's input space."""

    @abstractmethod
    def update(self, state: State, moment: Tensor, context: Context) -> State:
        """Adds an experience to the state of one layer.

        Floating-point tensors arrive in float64, and are stored in the dtype of the weights.

        Args:
            state: The result of the previous call, or an empty dictionary on the first call.
            moment: The uncentered covariance E[xxᵀ] of the experience's inputs, of shape (width, width).
            context: The layer, and the number of previous experiences.

        Returns:
            The new state, as a dictionary of tensors.
        """

    @abstractmethod
    def gains(self, state: State) -> tuple[Tensor, Tensor]:
        """Returns the basis U and the filter coefficients (gains) g.

        Args:
            state: The result of `update`.

        Returns:
            Orthonormal columns U, of shape (width, n), and a coefficient in [0, 1] for each. The orthogonal complement
            has coefficient 1.
        """

    def get_filter_spectrum(self, state: State) -> FilterSpectrum:
        """Returns the result of `gains` together with the coefficient of the orthogonal complement."""
        return FilterSpectrum(*self.gains(state))

    def _update_block_state(self, state: State, covariance: Covariance, context: Context) -> State:
        matrix = convert_to_float64(covariance.to_matrix())
        return self.update(cast_state(state, matrix), matrix, context)

    def validate_state(self, state: State, layer: Layer) -> None:
        basis, coefficients, complement_coefficient = self.get_filter_spectrum(state)
        require_orthonormal(basis, layer.width, "the basis")
        require_shape(coefficients, (basis.shape[1],), "the vector of gains")
        require_condition(
            ((coefficients >= 0) & (coefficients <= 1 + 1e-6)).all() and 0 <= complement_coefficient <= 1,
            "gains lie outside [0, 1]",
        )

    def learn(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, list[State]]:
        new_states = {}
        for context in show_progress(contexts, "Decomposing input covariances"):
            layer, weight = context.layer, capture.tensors[context.layer.weight]
            blocks = zip(
                states.get(layer.weight, [{}] * layer.blocks), capture.compute_input_covariances(layer), strict=True
            )
            like = weight.new_empty(0, dtype=get_working_dtype(weight))
            new_states[layer.weight] = [
                cast_state(self._update_block_state(state, covariance, context), like) for state, covariance in blocks
            ]
        return new_states

    def constrain(self, matrix: LayerMatrix, states: list[State], optimizer: Optimizer) -> Constraint:
        return StepProjection(matrix, [self.get_filter_spectrum(state) for state in states])

    def constrain_adapter(self, adapter: AdapterMatrices, states: list[State]) -> tuple[Constraint, Constraint]:
        return create_adapter_projections(adapter, [self.get_filter_spectrum(state) for state in states])

    def inherit_state(self, state: State, output_count: int, scale: float) -> State:
        return state

    def get_protected_basis(self, state: State) -> Tensor:
        return self.get_filter_spectrum(state).compute_protected_basis()

    def summary(self, state: State) -> dict[str, float]:
        spectrum = self.get_filter_spectrum(state)
        complement_dimension = get_complement_dimension(spectrum.basis)
        total_attenuation = (
            float((1 - spectrum.coefficients).sum()) + (1 - spectrum.complement_coefficient) * complement_dimension
        )
        return {
            "rank": spectrum.count_directions(spectrum.coefficients < 1, spectrum.complement_coefficient < 1),
            "free_share": 1 - total_attenuation / len(spectrum.basis),
        }


class LowRankGainRule(GainRule):
    """A `GainRule` that accepts factored covariances, and so supports wide layers and large models."""

    max_width = MAX_LOW_RANK_WIDTH

    @abstractmethod
    def update(self, state: State, moment: Tensor | Covariance, context: Context) -> State:
        """As `GainRule.update`, but for a wide layer `moment` is a `Covariance`, possibly in float32."""

    def _update_block_state(self, state: State, covariance: Covariance, context: Context) -> State:
        return self.update(
            cast_state(state, covariance.values),
            covariance.values if covariance.width <= MAX_EXACT_WIDTH else covariance,
            context,
        )
