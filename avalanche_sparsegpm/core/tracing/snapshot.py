"""Snapshots of module state, to detect and revert the changes that a pass makes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .model_inspection import get_named_modules


def get_direct_values(module: nn.Module) -> dict[str, Any]:
    """A module's tensors and scalars, without its submodules': parameters, buffers and plain attributes."""
    attributes = {name: v for name, v in vars(module).items() if isinstance(v, Tensor) or type(v) in (int, float)}
    return attributes | dict(module.named_buffers(recurse=False)) | dict(module.named_parameters(recurse=False))


class Snapshot:
    """A copy of the direct values of `module`, or of those in `names`.

    Attributes:
        values: Copies, by attribute name.
    """

    def __init__(self, module: nn.Module, names: Iterable[str] | None = None) -> None:
        self.module = module
        values = get_direct_values(module)
        self.originals = values if names is None else {name: values[name] for name in names if name in values}
        self.values = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in self.originals.items()}

    def find_changed_names(self) -> list[str]:
        return [name for name, value in self.values.items() if not _is_equal(getattr(self.module, name, None), value)]

    def restore_values(self, names: Iterable[str] | None = None) -> None:
        for name in self.values if names is None else names:
            original, value = self.originals[name], self.values[name]
            if isinstance(original, Tensor) and original.shape == value.shape and 0 not in original.stride():
                original.detach().copy_(value)
            elif isinstance(original, Tensor):
                original.data = value.clone()
            if getattr(self.module, name, None) is not original:
                setattr(self.module, name, original)


def _is_equal(current: Any, saved: Any) -> bool:
    if not isinstance(saved, Tensor):
        return type(current) is type(saved) and current == saved
    if not isinstance(current, Tensor) or (current.device, current.layout) != (saved.device, saved.layout):
        return False
    return saved.layout != torch.strided or torch.equal(current, saved)


@contextmanager
def simulate_train_mode(model: nn.Module) -> Iterator[dict[str, Snapshot]]:
    """Sets train mode, and restores all module modes and values on exit. Use it inside `enter_inspection_mode`.

    Yields:
        By module name, a snapshot from before the block.
    """
    modules = get_named_modules(model)
    modes = {module: module.training for module in modules.values()}
    snapshots = {name: Snapshot(module) for name, module in modules.items()}
    try:
        for module in modes:
            # Avoids `train()`, which some modules override to rewrite their weights. Batch norm needs no simulation.
            module.training = not hasattr(module, "running_mean")
        yield snapshots
    finally:
        for module, training in modes.items():
            module.training = training
        for snapshot in snapshots.values():
            snapshot.restore_values(snapshot.find_changed_names())
