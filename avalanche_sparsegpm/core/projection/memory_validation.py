"""Consistency checks that reject a corrupt memory when it is loaded."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..curvature.context import State
from ..linalg.validation import require_condition
from ..rules.base import Rule
from .coverage import Coverage, compute_fan_in


def validate_consistency(coverage: Coverage, states: Mapping[str, list[State]], rule: Rule) -> None:
    """Raises `ValueError` if `coverage`, `states` and `rule` are inconsistent."""
    require_condition(
        states.keys() == coverage.layers.keys() == coverage.active_rows.keys(),
        "its states, layers and row masks have different keys",
    )
    biases = {layer.bias for layer in coverage.layers.values() if layer.bias}
    require_condition(coverage.adapters.keys() <= coverage.layers.keys(), "it has an adapter without a layer state")
    up_weights = [up.weight for up in coverage.adapters.values()]
    tensor_names = {*up_weights, *coverage.layers, *coverage.embedding_rows, *coverage.permanently_frozen, *biases}
    require_condition(tensor_names == coverage.shapes.keys(), "its list of shapes does not match the protected tensors")
    for name, row_mask in coverage.embedding_rows.items():
        _validate_row_mask(row_mask, coverage.shapes[name][0], name)
    for name, layer in coverage.layers.items():
        shape = coverage.shapes[name]
        width = compute_fan_in(shape, layer.layout, layer.blocks) + (layer.bias is not None)
        is_consistent = (layer.weight, layer.width, layer.blocks) == (name, width, len(states[name]))
        require_condition(is_consistent, f"the layer record of '{name}' does not match its shape")
        _validate_row_mask(coverage.active_rows[name], layer.count_outputs(shape), name)
        for state in states[name]:
            require_condition(
                all(value.isfinite().all() for value in state.values()), f"'{name}' has values that are not finite"
            )
            try:
                rule.validate_state(state, layer)
            except ValueError as error:
                raise ValueError(f"in '{name}', {error}") from None


def _validate_row_mask(mask: Tensor, max_length: int, name: str) -> None:
    require_condition(
        mask.dtype == torch.bool and mask.dim() == 1 and 0 < len(mask) <= max_length,
        f"the row mask of '{name}' is not a boolean vector of length 1 to {max_length}",
    )
