"""Running statistics: values that a module updates in train mode, such as batch norm's running mean."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from .forward_pass import fork_random_state, iterate_tensors
from .model_inspection import get_named_modules
from .snapshot import Snapshot, get_direct_values, simulate_train_mode


def find_running_statistics(model: nn.Module, run: Callable[[], Any], read_ids: Collection[int]) -> dict[str, set[str]]:
    """By module name, the values that a train-mode pass changes and that evaluation depends on.

    Call it inside `enter_inspection_mode`. The model's state is restored afterwards.

    Args:
        read_ids: The `id` of each tensor that a traced eval-mode pass read.
    """
    with simulate_train_mode(model) as before:
        try:
            run()
            changed = {name: snapshot.find_changed_names() for name, snapshot in before.items()}
        except Exception:  # train mode may need more inputs, so assume that each buffer read in a leaf module changes
            changed = {name: _find_read_buffers(snapshot.module, read_ids) for name, snapshot in before.items()}
        after = {name: Snapshot(before[name].module, names) for name, names in changed.items() if names}
    statistics = {}
    for name, updated in after.items():
        originals = before[name].originals
        is_read = any(id(originals[value]) in read_ids for value in updated.values)
        if is_read or _affects_outputs(updated, before[name], run):
            statistics[name] = set(updated.values)
    return statistics


def _find_read_buffers(module: nn.Module, read_ids: Collection[int]) -> list[str]:
    if list(module.children()):
        return []
    return [
        name for name, v in get_direct_values(module).items() if id(v) in read_ids and not isinstance(v, nn.Parameter)
    ]


def _affects_outputs(updated: Snapshot, original: Snapshot, run: Callable[[], Any]) -> bool:
    """Whether the `updated` values change the eval-mode outputs. Untraced code may read them."""
    outputs = []
    try:
        for snapshot in (original, updated):
            snapshot.restore_values(updated.values)
            with fork_random_state():
                outputs.append([output.nan_to_num() for output in iterate_tensors(run())])
    finally:
        original.restore_values(updated.values)
    return not all(map(torch.equal, *outputs))


class FrozenStatistics:
    """Freezes running statistics at their current values, and keeps the modules that update them in eval mode.

    Args:
        frozen_names: By module name, the attributes to freeze.
        updating_module_names: The modules that update those attributes in train mode.
    """

    def __init__(
        self, model: nn.Module, frozen_names: Mapping[str, Collection[str]], updating_module_names: Collection[str]
    ) -> None:
        modules = get_named_modules(model)
        self.snapshots = {name: Snapshot(modules[name], values) for name, values in frozen_names.items()}
        self._updating_modules = [modules[name] for name in updating_module_names]
        self._switched_modules: set[nn.Module] = set()

    def enforce_eval_mode(self) -> None:
        """Restores the values and eval mode if other code has set train mode since the last call."""
        training = [module for module in self._updating_modules if module.training]
        if training:
            self.restore_values()
            self._switched_modules.update(training)
            for module in training:
                module.training = False

    def restore_values(self) -> None:
        for snapshot in self.snapshots.values():
            snapshot.restore_values()

    def restore_train_mode(self) -> None:
        for module in self._switched_modules:
            module.training = True
        self._switched_modules.clear()
