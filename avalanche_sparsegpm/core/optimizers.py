"""Unwrapping and inspection of optimizers."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from .torch_internals import accepts_step_hooks


def unwrap_optimizers(candidates: Iterable[Any]) -> list[Optimizer]:
    """Returns the innermost optimizers in `candidates`, which may be wrappers such as Accelerate's or SAM's."""
    optimizers, visited_ids = [], set()
    queue = [candidate for candidate in candidates if hasattr(type(candidate), "step")]
    while queue:
        optimizer = queue.pop(0)
        if id(optimizer) in visited_ids:
            continue
        visited_ids.add(id(optimizer))
        values = getattr(optimizer, "__dict__", {}).values()
        members = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
        if wrapped_optimizers := [member for member in members if isinstance(member, Optimizer)]:
            queue += wrapped_optimizers
        elif isinstance(optimizer, Optimizer) and accepts_step_hooks(optimizer):
            optimizers.append(optimizer)
    return optimizers


def _get_param_groups(optimizer: Optimizer | None) -> list[dict[str, Any]]:
    return [] if optimizer is None else optimizer.param_groups  # Avalanche's StreamingLDA has none


def iterate_parameters(optimizer: Optimizer | None) -> Iterator[Tensor]:
    return (parameter for group in _get_param_groups(optimizer) for parameter in group["params"])


def has_any_parameter(optimizer: Optimizer | None, parameters: Iterable[Tensor]) -> bool:
    optimized_ids = set(map(id, iterate_parameters(optimizer)))
    return any(id(parameter) in optimized_ids for parameter in parameters)


def find_group_index(optimizer: Optimizer | None, parameter: Tensor) -> int | None:
    """Returns the index of the parameter group that contains `parameter`, or None."""
    groups = enumerate(_get_param_groups(optimizer))
    return next((index for index, group in groups if any(p is parameter for p in group["params"])), None)


class GroupLookup:
    """Finds the parameter group of one parameter in any optimizer. Its cache follows changes of the groups."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._positions: WeakKeyDictionary[Optimizer, tuple[int, int]] = WeakKeyDictionary()
        self._group_sizes_at_miss: WeakKeyDictionary[Optimizer, list[int]] = WeakKeyDictionary()

    def find_group(self, optimizer: Optimizer) -> dict[str, Any] | None:
        groups = optimizer.param_groups
        try:
            group_index, parameter_index = self._positions[optimizer]
            if groups[group_index]["params"][parameter_index] is self._parameter:
                return groups[group_index]
        except LookupError:
            pass
        group_sizes = [len(group["params"]) for group in groups]
        if group_sizes != self._group_sizes_at_miss.get(optimizer):
            for group_index, group in enumerate(groups):
                for parameter_index, parameter in enumerate(group["params"]):
                    if parameter is self._parameter:
                        self._positions[optimizer] = group_index, parameter_index
                        return group
            self._group_sizes_at_miss[optimizer] = group_sizes
        return None


def unscale_gradient(optimizer: Optimizer | None, gradient: Tensor) -> Tensor:
    """Divides `gradient` by the loss scale, which `GradScaler` leaves in place for a fused optimizer."""
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        gradient = gradient / scale
    if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
        gradient = gradient.masked_fill(found_inf.bool(), 0)
    return gradient
