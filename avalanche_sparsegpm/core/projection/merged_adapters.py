"""Keeps PEFT's merging and unmerging of adapters consistent with the constraints of a plain loop."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..constraints.base import FrozenTensor
from ..step_coordinator import get_active_coordinator
from ..tracing.model_inspection import is_quantized
from .constraint_set import ConstraintSet
from .lora import get_base_weight, is_tuner_layer, list_peft_wrappers


class _MethodOverride:
    """Runs a method of `owner` inside a context. A deep copy or a pickle of `owner` gets the plain method."""

    def __init__(self, owner: nn.Module, name: str, create_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._owner, self._method, self._create_context = owner, getattr(type(owner), name), create_context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._create_context():
            return self._method(self._owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method, self._owner)


def _list_tuner_layers(model: nn.Module) -> list[Any]:
    return [wrapper for wrapper in list_peft_wrappers(model) if is_tuner_layer(wrapper)]


def _list_base_parameters(layers: list[Any]) -> set[Tensor]:
    return {parameter for layer in layers for parameter in layer.get_base_layer().parameters()}


@contextmanager
def unmerge_temporarily(model: nn.Module) -> Iterator[None]:
    """Constraints take their reference weights, and restore them, with every adapter unmerged."""
    layers = [layer for layer in _list_tuner_layers(model) if layer.merged and not is_quantized(get_base_weight(layer))]
    merged_names = [list(layer.merged_adapters) for layer in layers]
    for layer in layers:
        layer.unmerge()
    try:
        yield
    finally:
        for layer, names in zip(layers, merged_names, strict=True):
            layer.merge(adapter_names=names)


class MergeTracker:
    """Tracks the wrapped layers of the model of `constraint_set` during one experience."""

    def __init__(self, constraint_set: ConstraintSet) -> None:
        self._model, self._constraint_set = constraint_set.model, constraint_set
        self._layers = _list_tuner_layers(self._model)
        self._exempt_tensors: dict[str, FrozenTensor] = {}
        # Merging into a 4-bit weight replaces the parameter by a requantized one, which unmerging does not undo.
        self._packed_weights = {
            layer: weight
            for layer in self._layers
            if not layer.merged and hasattr(weight := get_base_weight(layer), "quant_state")
        }

    @contextmanager
    def override_methods(self) -> Iterator[None]:
        """PEFT has no hooks for merging, and a merged model may be read without any forward pass."""
        contexts = {
            "merge_adapter": self._merge_protected_weights,
            "unmerge_adapter": self._synchronize_afterwards,
            "merge_and_unload": self._complete_pending_updates,
        }
        overrides = [
            (wrapper, name)
            for wrapper in list_peft_wrappers(self._model)
            for name in contexts
            if hasattr(type(wrapper), name) and name not in vars(wrapper)
        ]
        for wrapper, name in overrides:
            vars(wrapper)[name] = _MethodOverride(wrapper, name, contexts[name])
        try:
            yield
        finally:
            for wrapper, name in overrides:
                del vars(wrapper)[name]

    @contextmanager
    def _synchronize_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.synchronize_base_weights()

    @contextmanager
    def _merge_protected_weights(self) -> Iterator[None]:
        """Merges the factors that an evaluation sees. A preview would discard writes to base weights that train."""
        coordinator = get_active_coordinator(self._model)
        base_trains = any(parameter.requires_grad for parameter in _list_base_parameters(self._layers))
        preview = nullcontext() if coordinator is None or base_trains else coordinator.preview_weights()
        with self._synchronize_afterwards(), preview:
            yield

    @contextmanager
    def _complete_pending_updates(self) -> Iterator[None]:
        if (coordinator := get_active_coordinator(self._model)) is not None:
            with unmerge_temporarily(self._model):
                self.synchronize_base_weights()
                coordinator.finalize_weights()
        with self._synchronize_afterwards():
            yield

    def synchronize_base_weights(self) -> bool:
        """Exempts the base weights of merged layers from restoration, and restores them exactly after unmerging.

        Returns:
            Whether a layer of the model has a merged adapter.
        """
        for layer, weight in self._packed_weights.items():
            if not layer.merged and layer.get_base_layer().weight is not weight:
                layer.get_base_layer().weight = weight
        merged_layers = [layer for layer in self._layers if layer.merged]
        if not merged_layers and not self._exempt_tensors:
            return False
        merged_parameters, frozen_tensors = _list_base_parameters(merged_layers), self._constraint_set.frozen_tensors
        for name, frozen in (frozen_tensors | self._exempt_tensors).items():
            if frozen.tensor in merged_parameters:
                self._exempt_tensors[name] = frozen
                frozen_tensors.pop(name, None)
            elif self._exempt_tensors.pop(name, None) is not None:
                frozen_tensors[name] = frozen
                frozen.restore_values()
        self._layers = _list_tuner_layers(self._model)
        if not set(merged_layers) <= set(self._layers):  # after `merge_and_unload`, the merged weights are the base
            self._exempt_tensors.clear()
            self._constraint_set.refresh_bindings()
        return any(layer.merged for layer in self._layers)
