"""Accounts for every tensor of a model: it is projected, frozen or free, each for a stated reason."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor, nn

from ..layers import PER_UNIT, Layer
from ..tracing.model_inspection import (
    get_layer_name,
    get_logical_shape,
    get_named_modules,
    get_named_parameters,
    get_named_tensors,
    is_quantized,
    matches_any_name,
    select_tensor_names,
)
from ..tracing.running_statistics import FrozenStatistics
from .coverage import Coverage, pad_mask
from .lora import PeftAdapters, find_peft_adapters, list_peft_wrappers


class TensorEntry(NamedTuple):
    """The treatment of one tensor, and the reason for it.

    Attributes:
        unsupported_method: The name of the PEFT method, if the tensor is frozen because that cannot be constrained.
    """

    treatment: str
    reason: str
    unsupported_method: str | None = None


NAMED_FREE = TensorEntry("free", "named in free=")
UNUSED = TensorEntry("free", "not used by this batch")
_UNTRAINABLE = TensorEntry("frozen", "does not train (requires_grad is False)")
_STATISTIC = TensorEntry("frozen", "a statistic")


@dataclass(frozen=True)
class ProtectionPlan:
    """A coverage applied to `model`, excluding the tensors that match a pattern in `free`."""

    coverage: Coverage
    model: nn.Module
    free: tuple[str, ...]

    @cached_property
    def peft(self) -> PeftAdapters:
        return find_peft_adapters(self.model)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return get_named_tensors(self.model)

    def list_adapters(self) -> list[tuple[Layer, Layer, str, float]]:
        """Returns (down-projection, up-projection, key of the state, scale) for each adapter that has a state."""
        coverage = self.coverage
        adapters = [(coverage.layers[down], up, down, 1.0) for down, up in coverage.adapters.items()]
        for lora in self.peft.loras:
            shapes = {name: get_logical_shape(self._tensors[name]) for name in (lora.down, lora.base_weight)}
            base = coverage.layers.get(lora.base_weight)
            if base is not None and (factors := lora.create_layers(base, shapes)) is not None:
                adapters.append((*factors, lora.base_weight, lora.scale))
        return adapters

    @cached_property
    def treatment(self) -> dict[str, str]:
        return {name: entry.treatment for name, entry in self.entries.items()}

    @cached_property
    def entries(self) -> dict[str, TensorEntry]:
        """The entry of each parameter, persistent buffer and running statistic, by its first name in the model."""
        tensors, free = self._tensors, select_tensor_names(self.model, self.free, "free=")
        entries = dict.fromkeys(tensors, UNUSED) | dict(self._iterate_covered_entries())
        entries = {name: NAMED_FREE if name in free else entries[name] for name in tensors}
        is_wrapped = bool(list_peft_wrappers(self.model))
        for name, tensor in tensors.items():
            # PEFT freezes the base weights, which then need no constraint of their own.
            is_fixed = is_quantized(tensor) or is_wrapped or entries[name].treatment == "frozen"
            if is_fixed and entries[name].treatment != "free" and not tensor.requires_grad:
                entries[name] = _UNTRAINABLE if isinstance(tensor, nn.Parameter) else _STATISTIC
        for name, layer in self.coverage.layers.items():
            has_projected_bias = layer.bias in entries and entries[layer.bias].treatment == "projected"
            if layer.bias and has_projected_bias and entries[name].treatment != "projected":
                entries[layer.bias] = TensorEntry("frozen", f"a bias cannot be projected without {name}")
        entries |= {name: entry for name, entry in self._iterate_adapter_entries(entries) if name not in free}
        for down, up, *_ in self.list_adapters():
            pair = {down.weight, up.weight}
            if any(entries[name].treatment != "projected" for name in pair):
                unpaired = [name for name in pair if entries[name].treatment == "projected"]
                entries |= dict.fromkeys(unpaired, TensorEntry("frozen", "the adapter's other factor is not projected"))
        return entries | dict(self._iterate_statistic_entries())

    def _iterate_covered_entries(self) -> Iterator[tuple[str, TensorEntry]]:
        """A later entry for the same name takes precedence."""
        coverage = self.coverage
        for name in coverage.embedding_rows:
            yield name, TensorEntry("projected", "rows that were looked up stay fixed")
        for name, layer in coverage.layers.items():
            reason = "the scale of each unit" if layer.layout is PER_UNIT else f"{layer.width} inputs"
            blocks = f" in each of {layer.blocks} blocks" if layer.blocks > 1 else ""
            yield name, TensorEntry("projected", reason + blocks)
            if layer.bias:
                yield layer.bias, TensorEntry("projected", f"last column of {name}")
        for down, up in coverage.adapters.items():
            yield up.weight, TensorEntry("projected", f"the up-projection of {down}")
        for name in coverage.permanently_frozen:
            is_vector = len(coverage.shapes[name]) == 1
            reason = "a scale or shift that this rule cannot move safely" if is_vector else "not used only as a weight"
            yield name, TensorEntry("frozen", reason)

    def _iterate_adapter_entries(self, entries: dict[str, TensorEntry]) -> Iterator[tuple[str, TensorEntry]]:
        """A PEFT parameter is free only if every weight that it modifies is."""
        factors = {layer.weight for adapter in self.list_adapters() for layer in adapter[:2]}
        uncaptured = {
            name for lora in self.peft.loras if lora.base_weight not in self.coverage.layers for name in lora[:2]
        }
        for name, method in self.peft.methods.items():
            if not (base_weights := self.peft.base_weights.get(name)):
                if self.coverage.shapes:
                    yield name, TensorEntry("frozen", "an adapter that may change every output", method)
                continue
            layer_name = get_layer_name(base_weights[0])
            if all(entries[base_weight].treatment == "free" for base_weight in base_weights):
                yield name, TensorEntry("free", f"an adapter that is as free as {layer_name}")
            elif name in factors:
                yield name, TensorEntry("projected", f"an adapter that shares the memory of {layer_name}")
            else:
                reason = f"an adapter that cannot share the memory of {layer_name}"
                yield name, TensorEntry("frozen", reason, None if name in uncaptured else method)

    def _iterate_statistic_entries(self) -> Iterator[tuple[str, TensorEntry]]:
        modules = get_named_modules(self.model)
        for module, values in self.coverage.statistics.items():
            for value in values:
                name, statistic = f"{module}.{value}".lstrip("."), getattr(modules.get(module), value, None)
                is_buffer = isinstance(statistic, Tensor) and not isinstance(statistic, nn.Parameter)
                if is_buffer and statistic is not None and statistic.is_floating_point():
                    yield name, NAMED_FREE if self._is_named_free(name) else _STATISTIC

    def _is_named_free(self, name: str) -> bool:
        return any(matches_any_name(name, pattern) for pattern in self.free)

    def get_protected_values(self) -> dict[str, Tensor]:
        """Returns the parameters that protected outputs depend on, with their unused rows set to zero."""
        coverage, parameters = self.coverage, get_named_parameters(self.model)
        free = {name for name in parameters if self._is_named_free(name)}
        rows = {layer.bias: coverage.active_rows[name] for name, layer in coverage.layers.items()}
        rows.update([*coverage.embedding_rows.items(), *coverage.active_rows.items()])
        values = {}
        for name in coverage.shapes.keys() & parameters.keys() - free:
            values[name] = value = parameters[name].detach()
            axis = coverage.layers[name].layout.output_axis if name in coverage.layers else 0
            if name in rows and not rows[name].all():
                unused = ~pad_mask(rows[name], value.shape[axis])
                values[name] = value.index_fill(axis, unused.nonzero().flatten().to(value.device), 0)
        return values

    def create_frozen_statistics(self) -> FrozenStatistics:
        """Returns a snapshot of the frozen buffers and other running statistics at their current values."""
        parameters, modules = get_named_parameters(self.model), get_named_modules(self.model)
        frozen_attributes: dict[str, set[str]] = {}
        for name, treatment in self.treatment.items():
            if treatment == "frozen" and not isinstance(self._tensors.get(name), nn.Parameter):
                module, _, value = name.rpartition(".")
                frozen_attributes.setdefault(module, set()).add(value)
        stateful_modules = {module for module, values in frozen_attributes.items() if "running_mean" in values}
        for module in stateful_modules:
            frozen_attributes[module].update(name for name, _ in modules[module].named_buffers(recurse=False))
        for module, values in self.coverage.statistics.items():
            names = [f"{module}.{value}".lstrip(".") for value in values]
            if module in modules and not any(map(self._is_named_free, names)):
                stateful_modules.add(module)
                buffer_names = [value for value, name in zip(values, names, strict=True) if name not in parameters]
                frozen_attributes.setdefault(module, set()).update(buffer_names)
        return FrozenStatistics(self.model, frozen_attributes, sorted(stateful_modules))
