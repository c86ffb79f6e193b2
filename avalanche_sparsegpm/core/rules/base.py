"""The interface of an update rule: it computes a state per layer, and builds a constraint from that state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ...formats.pickle_support import Stored
from ..constraints.adapter_constraints import AdapterMatrices
from ..constraints.base import Constraint, FrozenLayerConstraint
from ..curvature.capture import Capture
from ..curvature.context import Context, State
from ..layers import Layer, LayerMatrix
from ..linalg.covariance import MAX_DENSE_WIDTH

MAX_LOW_RANK_WIDTH = 2**17


class Rule(Stored, ABC):
    """The general interface. Most rules are simpler to write as a `GainRule`.

    Attributes:
        max_width: The maximum supported number of inputs per unit.
        supports_norm_scales: Whether the rule constrains normalization scales as layers. Otherwise they are frozen.
    """

    stored_fields = {"widest": "max_width", "moves_scales": "supports_norm_scales"}
    max_width = MAX_DENSE_WIDTH
    supports_norm_scales = False

    def get_tolerance(self, weight_name: str, experience_count: int) -> float:
        """Returns the error, as a fraction of the trace, that capture may leave in the input covariance for speed."""
        return 0.0

    def count_state_elements(self, layer: Layer, output_count: int, max_rank: int | None) -> int:
        """Returns an approximate upper bound on the size of one block's state. `max_rank` is `Context.directions`."""
        return layer.width**2

    def scale_penalty(self, factor: float) -> "Rule":
        """Returns a rule whose quadratic penalty, if it has one, is multiplied by `factor`."""
        return self

    def get_stored_name(self) -> str:
        """Returns the identifier of the rule in stored states. A state loads only under the same identifier."""
        return vars(type(self)).get("stored_type", type(self).__name__)

    def validate_layers(self, layers: Sequence[Layer], tensors: Mapping[str, Tensor]) -> None:
        """Raises, before any training, if the rule's settings are incompatible with `layers`."""

    def validate_state(self, state: State, layer: Layer) -> None:
        """Raises `ValueError` if a loaded `state`, whose values are finite, is invalid for this rule."""

    @abstractmethod
    def learn(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, list[State]]:
        """Returns new states, one per block, for the layers in `contexts`. Must not modify `states`."""

    @abstractmethod
    def constrain(self, matrix: LayerMatrix, states: list[State], optimizer: Optimizer) -> Constraint:
        """Returns the constraint that enforces a layer's `states` during one experience."""

    def constrain_adapter(self, adapter: AdapterMatrices, states: list[State]) -> tuple[Constraint, Constraint]:
        """Returns the constraints on the two factors whose product `states` describe. The default freezes both."""
        return FrozenLayerConstraint(adapter.down), FrozenLayerConstraint(adapter.up)

    def inherit_state(self, state: State, output_count: int, scale: float) -> State | None:
        """Returns the state for an added layer with the same inputs, or None if that layer must be frozen.

        Args:
            scale: The factor that the model applies to the added layer's outputs.
        """
        return None

    def get_protected_basis(self, state: State) -> Tensor | None:
        """Returns an orthonormal basis of the input subspace in which weight updates must be zero, if there is one."""
        return None

    @abstractmethod
    def summary(self, state: State) -> dict[str, float]:
        """Returns the metrics to log for one block."""


def cast_state(state: State, like: Tensor) -> State:
    """Copies `state` to the device of `like`, and casts its floating-point tensors to the dtype of `like`."""
    return {
        key: value.to(like.device, like.dtype if value.is_floating_point() else value.dtype, copy=True)
        for key, value in state.items()
    }
