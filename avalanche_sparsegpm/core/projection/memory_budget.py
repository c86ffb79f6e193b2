"""The size budget of a memory: full bases for a small model, and at most the model's bytes for a large one."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..curvature.capture import Capture
from ..layers import Layer
from ..linalg.covariance import MAX_DENSE_WIDTH, MAX_EXACT_WIDTH
from ..precision import get_working_dtype
from ..tracing.model_inspection import get_named_parameters
from .lora import find_peft_adapters

if TYPE_CHECKING:
    from ..rules.base import Rule

_FULL_BASIS_ELEMENT_LIMIT = 2**24
_MIN_RANK, _MAX_RANK = 16, 1024


def count_stored_elements(rule: "Rule", layers: Iterable[Layer], capture: Capture, max_rank: int | None) -> int:
    return sum(
        layer.blocks * rule.count_state_elements(layer, capture.count_block_outputs(layer), max_rank)
        for layer in layers
    )


def _count_stored_bytes(rule: "Rule", layers: Iterable[Layer], capture: Capture, max_rank: int | None) -> int:
    return sum(
        get_working_dtype(capture.tensors[layer.weight]).itemsize
        * count_stored_elements(rule, [layer], capture, max_rank)
        for layer in layers
    )


def _compute_byte_budget(capture: Capture) -> float:
    """Returns 95% of the base model's bytes. A model with few parameters gets a minimum, scaled by its element size."""
    adapter_names = find_peft_adapters(capture.model).base_weights
    parameters = [tensor for name, tensor in get_named_parameters(capture.model).items() if name not in adapter_names]
    element_count = sum(parameter.numel() for parameter in parameters)
    # During a capture, a placeholder of the logical shape represents a quantized weight.
    element_size = sum(getattr(tensor, "stored_byte_count", tensor.nbytes) for tensor in parameters) / element_count
    return element_size * max(_FULL_BASIS_ELEMENT_LIMIT, 0.95 * element_count)


def select_max_rank(rule: "Rule", layers: Iterable[Layer], capture: Capture) -> int | None:
    """Returns the maximum rank of each basis that a soft rule stores, or None if the model is small."""
    layers = list(layers)
    dense_element_count = sum(layer.blocks * layer.width**2 for layer in layers)
    if (
        dense_element_count <= _FULL_BASIS_ELEMENT_LIMIT
        and count_stored_elements(rule, layers, capture, None) <= 4 * _FULL_BASIS_ELEMENT_LIMIT
    ):
        return None
    budget = _compute_byte_budget(capture)
    candidate_ranks = range(_MIN_RANK, _MAX_RANK + 1, _MIN_RANK)
    feasible_count = bisect_right(
        candidate_ranks, budget, key=lambda rank: _count_stored_bytes(rule, layers, capture, rank)
    )
    return candidate_ranks[max(0, feasible_count - 1)]


class Forecast(NamedTuple):
    """In bytes: the maximum size of a memory, and the estimated peak allocation of one update."""

    stored: int
    peak: int


def forecast_bytes(rule: "Rule", layers: Sequence[Layer], capture: Capture) -> Forecast:
    """Estimates the stored and peak sizes. `capture.trace_inputs` must have run."""
    max_rank = select_max_rank(rule, layers, capture)
    stored_bytes, covariance_bytes = _count_stored_bytes(rule, layers, capture, max_rank), [0]
    for layer in layers:
        element_size = get_working_dtype(capture.tensors[layer.weight]).itemsize
        uses_float64 = layer.width <= MAX_EXACT_WIDTH or not rule.get_tolerance(layer.weight, 0)
        covariance_bytes.append(
            (8 if uses_float64 else element_size) * layer.blocks * layer.width * min(layer.width, MAX_DENSE_WIDTH)
        )
    # An eigendecomposition allocates several copies of its matrix. The old and new states coexist during an update.
    return Forecast(
        stored_bytes,
        sum(covariance_bytes)
        + 5 * max(covariance_bytes)
        + 2 * stored_bytes
        + 4 * capture.estimate_activation_elements(),
    )
