"""Classifies each tensor of a model as projected, frozen or free."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import OUTPUTS_FIRST, Layer, Layout
from ..tracing.model_inspection import get_logical_shape
from ..tracing.parameter_usage import LayerSignature, ParameterUsage
from ..user_warnings import format_names

_REPARAMETRIZATION_PATTERNS = ("{module}.{name}_orig", "{module}.{name}_v", "{module}.parametrizations.{name}.original")


@dataclass(frozen=True)
class Coverage:
    """The tensors that protected outputs depend on. Any other tensor cannot affect those outputs, and is free.

    Attributes:
        layers: The projected layers, by weight name.
        active_rows: For each layer, a mask of the outputs in use. A classifier's other rows are for future classes.
        embedding_rows: For each embedding table, a mask of the rows that protected data looked up.
        permanently_frozen: Tensors that cannot be projected. They stay frozen, since some of their inputs were
            never captured.
        shapes: The shape of every tensor named above.
        statistics: By module name, the running statistics that the module updates in train mode.
        adapters: Maps the weight name of each projected down-projection to its up-projection.
    """

    layers: dict[str, Layer] = field(default_factory=dict)
    active_rows: dict[str, Tensor] = field(default_factory=dict)
    embedding_rows: dict[str, Tensor] = field(default_factory=dict)
    permanently_frozen: frozenset[str] = frozenset()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    statistics: dict[str, tuple[str, ...]] = field(default_factory=dict)
    adapters: dict[str, Layer] = field(default_factory=dict)

    def merge_usage(
        self,
        usage: ParameterUsage,
        tensors: Mapping[str, Tensor],
        free: set[str],
        unused_rows: Mapping[str, Tensor],
        skipped: Collection[str] = (),
    ) -> "Coverage":
        """Returns the coverage that also protects a pass with this `usage`.

        A weight is projected only if all its uses, current and previous, are products with one signature. Its bias is
        projected only if it is used in all of those products and in no others. Every other tensor that the outputs
        depend on is permanently frozen.

        Args:
            skipped: Weights whose inputs were not captured.
        """
        up_weights = {up.weight for up in self.adapters.values()}
        frozen = set(self.permanently_frozen | usage.other_uses)
        usage = usage.exclude_names(up_weights)
        layers, rows = dict(self.layers), dict(self.active_rows)
        pairs = {
            (weight, signature.bias) for weight, signatures in usage.signatures.items() for signature in signatures
        }
        pairs |= {(layer.weight, layer.bias) for layer in layers.values()}
        weights_per_bias = Counter(bias for _, bias in pairs)
        for name, signatures in usage.signatures.items():
            weight, biases = tensors[name], {signature.bias for signature in signatures}
            if name not in layers:
                signature = min(signatures, key=lambda signature: (signature.blocks, signature.layout_name))
                has_exclusive_bias = (
                    len(biases) == 1 and weights_per_bias[signature.bias] == 1 and signature.bias not in frozen | free
                )
                layers[name] = _create_layer(
                    name, weight, signature if has_exclusive_bias else signature._replace(bias=None)
                )
            layer = layers[name]
            # The bias column stays in the layer's subspace, so the weight alone can still be projected.
            if biases != {layer.bias or None} or (layer.bias and weights_per_bias[layer.bias] > 1):
                frozen.update(bias for bias in {*biases, layer.bias} if bias)
            has_one_signature = {(signature.blocks, signature.layout_name) for signature in signatures} == {
                (layer.blocks, layer.layout_name)
            }
            if not has_one_signature or name in skipped:
                frozen.add(name)
            all_rows = torch.ones(layer.count_outputs(weight.shape), dtype=torch.bool)
            rows[name] = _merge_masks(rows.get(name), ~unused_rows[name].cpu() if name in unused_rows else all_rows)
        lookups = self.embedding_rows | {
            name: _merge_masks(self.embedding_rows.get(name), row_mask) for name, row_mask in usage.lookups.items()
        }
        frozen |= free & lookups.keys()
        # Freezing the looked-up rows is compatible with projection only if the rows of the weight are outputs.
        frozen |= {name for name in lookups.keys() & layers.keys() if layers[name].layout is not OUTPUTS_FIRST}
        for down, up in self.adapters.items():
            frozen |= {down, up.weight} if frozen & {down, up.weight} else set()
        frozen |= {layer.bias for layer in layers.values() if layer.weight in frozen and layer.bias}
        names = frozen | up_weights | layers.keys() | lookups.keys() | {layer.bias for layer in layers.values()}
        statistics = {
            module: tuple(sorted({*self.statistics.get(module, ()), *values}))
            for module, values in usage.statistics.items()
        }
        return Coverage(
            {name: layer for name, layer in layers.items() if name not in frozen},
            {name: mask for name, mask in rows.items() if name not in frozen},
            {name: mask for name, mask in lookups.items() if name not in frozen},
            frozenset(frozen),
            {name: tuple(tensor.shape) for name, tensor in tensors.items() if name in names},
            self.statistics | statistics,
            {down: up for down, up in self.adapters.items() if down not in frozen},
        )

    def replace_frozen_tensors(self, added: Mapping[str, Tensor], removed: set[str]) -> "Coverage":
        """Returns the coverage with `added` permanently frozen in place of `removed`."""
        shapes = {name: shape for name, shape in self.shapes.items() if name not in removed}
        shapes |= {name: get_logical_shape(tensor) for name, tensor in added.items()}
        return replace(self, permanently_frozen=(self.permanently_frozen - removed).union(added), shapes=shapes)

    def add_layer(self, layer: Layer, up: Layer | None, tensors: Mapping[str, Tensor]) -> "Coverage":
        """Returns the coverage with `layer` projected. If `up` is given, `layer` is the down-projection."""
        replaced_layer = None if up is None else self.layers.get(up.weight)
        names = [name for name in (layer.weight, layer.bias, up and up.weight) if name]
        layers = {
            name: other_layer for name, other_layer in self.layers.items() if other_layer is not replaced_layer
        } | {layer.weight: layer}
        rows = self.active_rows | {
            layer.weight: torch.ones(layer.count_outputs(tensors[layer.weight].shape), dtype=torch.bool)
        }
        return replace(
            self,
            layers=layers,
            active_rows={name: rows[name] for name in layers},
            permanently_frozen=self.permanently_frozen
            | ({replaced_layer.bias} if replaced_layer and replaced_layer.bias else set()),
            shapes=self.shapes | {name: tuple(tensors[name].shape) for name in names},
            adapters=self.adapters | ({} if up is None else {layer.weight: up}),
        )

    def freeze_layer(self, name: str) -> "Coverage":
        """Returns the coverage with the projected layer `name` permanently frozen."""
        layers = {key: layer for key, layer in self.layers.items() if key != name}
        rows = {key: self.active_rows[key] for key in layers}
        return replace(
            self,
            layers=layers,
            active_rows=rows,
            permanently_frozen=self.permanently_frozen | {name, self.layers[name].bias or name},
        )

    def remove_tensors(self, names: Set[str]) -> "Coverage":
        """Returns the coverage without `names`. A layer that loses only one of its tensors has the others frozen."""
        layers, frozen = {}, set(self.permanently_frozen)
        for name, layer in self.layers.items():
            members = {key for key in (name, layer.bias, name in self.adapters and self.adapters[name].weight) if key}
            if members & names:
                frozen |= members
            else:
                layers[name] = layer
        return Coverage(
            layers,
            {name: self.active_rows[name] for name in layers},
            {name: rows for name, rows in self.embedding_rows.items() if name not in names},
            frozenset(frozen - names),
            {name: shape for name, shape in self.shapes.items() if name not in names},
            self.statistics,
            {down: up for down, up in self.adapters.items() if down in layers},
        )

    def remove_lookups(self, name: str) -> "Coverage":
        """Returns the coverage in which the projected layer `name` is not also an embedding table."""
        return replace(self, embedding_rows={key: rows for key, rows in self.embedding_rows.items() if key != name})

    def copy_tensors(self, names: Mapping[str, str]) -> "Coverage":
        """Returns the coverage in which each value of `names` is protected like its key."""
        copies = self.remove_tensors(self.shapes.keys() - names.keys()).rename_tensors(names)
        return Coverage(
            self.layers | copies.layers,
            self.active_rows | copies.active_rows,
            self.embedding_rows | copies.embedding_rows,
            self.permanently_frozen | copies.permanently_frozen,
            self.shapes | copies.shapes,
            self.statistics,
            self.adapters | copies.adapters,
        )

    def find_superseded_names(self, names: Mapping[str, str]) -> set[str]:
        """Of the tensors that `names` maps to one name, returns all but one: the last projected one, if any."""
        order = [*self.shapes, *(name for layer in self.layers.values() for name in (layer.weight, layer.bias) if name)]
        return self.shapes.keys() - set({names.get(name, name): name for name in order}.values())

    def rename_tensors(self, names: Mapping[str, str]) -> "Coverage":
        """Returns the coverage with tensors and modules renamed by the old-to-new mapping `names`."""

        def rename_keys(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in entries.items()}

        def rename_layers(entries: Mapping[str, Layer]) -> dict[str, Layer]:
            return {
                name: layer._replace(
                    weight=names.get(layer.weight, layer.weight), bias=names.get(layer.bias or "", layer.bias)
                )
                for name, layer in rename_keys(entries).items()
            }

        frozen = frozenset(names.get(name, name) for name in self.permanently_frozen)
        renamed_fields = (
            rename_keys(self.active_rows),
            rename_keys(self.embedding_rows),
            frozen,
            rename_keys(self.shapes),
            rename_keys(self.statistics),
        )
        return Coverage(rename_layers(self.layers), *renamed_fields, rename_layers(self.adapters))

    def validate_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Raises `ValueError` unless `tensors` match `shapes`. Added outputs and added tensors are allowed."""
        mismatches = []
        for name, shape in self.shapes.items():
            if name not in tensors:
                _reject_reparametrized_tensor(name, tensors)
                mismatches.append(f"'{name}' is missing")
            elif not self.is_compatible_shape(name, get_logical_shape(tensors[name])):
                mismatches.append(f"'{name}' has shape {get_logical_shape(tensors[name])}, not {shape}")
        if mismatches:
            raise ValueError(
                f"The memory does not fit this model: {format_names(mismatches)}. "
                "Use the model that the memory was computed from, or a new plugin."
            )

    def is_compatible_shape(self, name: str, current_shape: tuple[int, ...]) -> bool:
        layer, stored_shape = self.layers.get(name), self.shapes[name]
        if (
            stored_shape == current_shape
            or len(stored_shape) != len(current_shape)
            or (layer is not None and layer.blocks > 1)
        ):
            return stored_shape == current_shape
        axis = 0 if layer is None else layer.layout.output_axis
        return current_shape[axis] > stored_shape[axis] and current_shape == (
            *stored_shape[:axis],
            current_shape[axis],
            *stored_shape[axis + 1 :],
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "layers": {name: list(layer) for name, layer in self.layers.items()},
            "rows": dict(self.active_rows),
            "lookups": dict(self.embedding_rows),
            "pinned": sorted(self.permanently_frozen),
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "statistics": {module: list(values) for module, values in self.statistics.items()},
            "adapters": {name: list(layer) for name, layer in self.adapters.items()},
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Coverage":
        return cls(
            {name: Layer(*layer) for name, layer in state["layers"].items()},
            {name: mask.cpu() for name, mask in state["rows"].items()},
            {name: mask.cpu() for name, mask in state["lookups"].items()},
            frozenset(state["pinned"]),
            {name: tuple(shape) for name, shape in state["shapes"].items()},
            {module: tuple(values) for module, values in state["statistics"].items()},
            {name: Layer(*layer) for name, layer in state["adapters"].items()},
        )


def compute_fan_in(shape: tuple[int, ...], layout: Layout, block_count: int) -> int:
    return math.prod(shape) // layout.count_outputs(shape, block_count)


def _create_layer(name: str, weight: Tensor, signature: LayerSignature) -> Layer:
    fan_in = compute_fan_in(weight.shape, Layout.by_name[signature.layout_name], signature.blocks)
    return Layer(name, signature.bias, signature.blocks, fan_in + (signature.bias is not None), signature.layout_name)


def _reject_reparametrized_tensor(missing: str, tensors: Mapping[str, Tensor]) -> None:
    module, _, name = missing.rpartition(".")
    prefixes = tuple(pattern.format(module=module, name=name).lstrip(".") for pattern in _REPARAMETRIZATION_PATTERNS)
    if any(other.startswith(prefixes) for other in tensors):
        raise ValueError(
            f"'{missing}' was protected as a parameter and is now computed from other tensors, so its steps cannot be "
            "projected. Make the change permanent with prune.remove or parametrize.remove_parametrizations."
        )


def pad_mask(mask: Tensor, length: int) -> Tensor:
    return F.pad(mask, (0, length - len(mask)))


def _merge_masks(old: Tensor | None, new: Tensor) -> Tensor:
    return new if old is None else pad_mask(old, len(new)) | new
