"""Adapts a memory to a head that the user has replaced or resized between two tasks."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..layers import PER_UNIT
from ..tracing.model_fingerprint import ModelFingerprint
from ..tracing.model_inspection import get_logical_shape, get_named_tensors, select_tensor_names
from .coverage import Coverage
from .memory_snapshot import MemorySnapshot


class HeadChanges(NamedTuple):
    """How a model differs from its memory, by tensor name.

    Attributes:
        replaced: The weights of a head that are unrelated to the protected ones. They hold nothing to protect.
        shrunk: The heads that have fewer rows than before, some of which are protected rows.
        free: The tensors in `free=`, which may change in any way.
        resized_free: Those of them that have another shape.
        reinitialized: The other weights that are unrelated to the protected ones. They stay protected.
    """

    replaced: list[str]
    shrunk: list[str]
    free: set[str]
    resized_free: list[str]
    reinitialized: list[str]


def find_head_changes(snapshot: MemorySnapshot, fingerprint: ModelFingerprint, model: nn.Module) -> HeadChanges:
    coverage, tensors = snapshot.coverage, get_named_tensors(model)
    free = select_tensor_names(model, snapshot.free, "free=") if coverage.shapes else set()
    resized = {name for name in coverage.shapes.keys() & tensors.keys() if _is_resized(coverage, name, tensors)}
    # `layers` is in the order of the forward pass. An embedding table's rows belong to tokens, not to a head.
    names = [name for name, layer in coverage.layers.items() if layer.layout is not PER_UNIT and name in tensors]
    names = [name for name in names if name not in free and name not in coverage.embedding_rows]
    unrelated = fingerprint.find_unrelated_weights({name: tensors[name] for name in names})
    replaced: list[str] = []
    for name in reversed(names):
        follows_head = bool(replaced) and names.index(name) + 1 == names.index(replaced[-1])
        if name in unrelated and (name in fingerprint.head_names or follows_head):
            replaced.append(name)
    retained = {name for name, shape in coverage.shapes.items() if len(shape) > 1} - free - set(replaced)
    hidden = retained.intersection(names) - fingerprint.head_names
    if not retained or any(get_logical_shape(tensors[name]) != coverage.shapes[name] for name in hidden):
        replaced = []  # this is another model, and not the same backbone under a new head
    shrunk = [
        name
        for name in names
        if name in resized & fingerprint.head_names - unrelated and _has_fewer_rows(coverage, name, tensors[name])
    ]
    return HeadChanges(replaced, shrunk, free, sorted(resized & free), sorted(unrelated - set(replaced)))


def _is_resized(coverage: Coverage, name: str, tensors: Mapping[str, Tensor]) -> bool:
    return not coverage.is_compatible_shape(name, get_logical_shape(tensors[name]))


def _has_fewer_rows(coverage: Coverage, name: str, weight: Tensor) -> bool:
    layer, shape = coverage.layers[name], coverage.shapes[name]
    return layer.blocks == 1 and layer.layout.output_axis == 0 and weight.shape[1:] == shape[1:]


def _list_layer_tensors(coverage: Coverage, weights: Set[str]) -> set[str]:
    """Returns `weights` with their biases, also those that are frozen and so have no column in the layer."""
    biases = [(coverage.layers[name].bias, f"{name.removesuffix('weight')}bias") for name in weights]
    return {*weights, *(bias for pair in biases for bias in pair if bias)}


def apply_head_changes(snapshot: MemorySnapshot, changes: HeadChanges, model: nn.Module) -> MemorySnapshot:
    """Returns `snapshot` without the replaced heads, and with the states and shapes of the resized ones."""
    if not (changes.replaced or changes.shrunk or changes.resized_free):
        return snapshot
    coverage, states, tensors = snapshot.coverage, dict(snapshot.states), get_named_tensors(model)
    for name in changes.shrunk:
        row_count, names = len(tensors[name]), _list_layer_tensors(coverage, {name}) & coverage.shapes.keys()
        coverage = replace(
            coverage,
            active_rows=coverage.active_rows | {name: torch.ones(row_count, dtype=torch.bool)},
            shapes=coverage.shapes | {key: (row_count, *coverage.shapes[key][1:]) for key in names},
        )
        if (state := snapshot.rule.inherit_state(states[name][0], row_count, 1.0)) is None:
            coverage = coverage.freeze_layer(name)
        else:
            states[name] = [state]
    coverage = coverage.remove_tensors({*_list_layer_tensors(coverage, set(changes.replaced)), *changes.resized_free})
    return snapshot._replace(coverage=coverage, states={name: states[name] for name in coverage.layers})
