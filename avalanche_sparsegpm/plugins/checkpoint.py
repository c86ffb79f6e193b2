"""Strategy checkpoints, in the format that Avalanche's `maybe_load_checkpoint` reads."""

import copy
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from avalanche import checkpointing
from avalanche.training.plugins import AGEMPlugin
from torch import nn

from ..atomic_write import replace_atomically
from ..core.user_warnings import format_names
from ..formats.versions import CHECKPOINT_VERSION, check_checkpoint_version
from .avalanche_internals import RECREATED_ITERATORS
from .base.strategy_hooks import remove_method_wrappers
from .strategy import Strategy


class _DeferredCall:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _get_pickle_substitutes(owner: Any) -> dict[str, Any]:
    """Returns substitutes for the attributes that cannot be pickled, or whose unpickling has side effects."""
    substitutes: dict[str, Any] = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if name in RECREATED_ITERATORS and _has_iterators(value):
            substitutes[name] = None
        elif _is_open_log(value):  # dill would reopen it in write mode, which truncates it
            value.flush()
            mode = "ab" if "b" in value.mode else "a"
            substitutes[name] = _DeferredCall(
                open, os.path.abspath(value.name), mode, -1, getattr(value, "encoding", None)
            )
    if isinstance(owner, AGEMPlugin) and owner.buffers:
        substitutes["buffer_dliter"] = _DeferredCall(iter, owner.buffer_dataloader)
    return substitutes


def _has_iterators(value: Any) -> bool:
    return any(isinstance(item, Iterator) for item in (value if isinstance(value, list) else [value]))


def _is_open_log(value: Any) -> bool:
    if not isinstance(value, io.IOBase) or value.closed or not value.writable():
        return False
    name = getattr(value, "name", None)
    return isinstance(name, str | os.PathLike) and os.path.isfile(name)


@contextmanager
def _make_picklable(strategy: Strategy) -> Iterator[None]:
    # torch.optim deletes its submodule attributes, so dill would try to save each optimizer class by value.
    submodules = {name.removeprefix("torch.optim."): module for name, module in list(sys.modules.items())}
    deleted_submodules = {
        name: module
        for name, module in submodules.items()
        if f"torch.optim.{name}" in sys.modules and "." not in name and not hasattr(torch.optim, name)
    }
    replaced = []
    try:
        vars(torch.optim).update(deleted_submodules)
        for owner in (strategy, *strategy.plugins, *strategy.evaluator.loggers):
            for name, substitute in _get_pickle_substitutes(owner).items():
                replaced.append((owner, name, vars(owner)[name]))
                vars(owner)[name] = substitute
        yield
    finally:
        for name in deleted_submodules:
            delattr(torch.optim, name)
        for owner, name, value in replaced:
            vars(owner)[name] = value


def _reject_scripted_modules(strategy: Strategy) -> None:
    """torch cannot pickle TorchScript, and `torch.jit.save` would separate its parameters from the optimizer's."""
    names = [
        f"'{name}'"
        for attribute, value in vars(strategy).items()
        if isinstance(value, nn.Module)
        for name, module in value.named_modules(prefix=attribute)
        if isinstance(module, torch.jit.ScriptModule)
    ]
    if names:
        raise ValueError(
            f"Cannot save a checkpoint, because torch cannot pickle scripted or traced modules: {format_names(names)}. "
            "Use the eager modules, or save the state_dict of the model and of each plugin."
        )


def save_checkpoint(strategy: Strategy, path: str | os.PathLike[str]) -> None:
    """Saves the strategy, its model, optimizer and plugins, and the random state. Call it after `train`.

    Load it with Avalanche's `maybe_load_checkpoint`. That runs code, so load only files that you trust.
    A checkpoint from a newer release raises `ValueError`.

    Args:
        strategy: Any Avalanche strategy.
        path: The file to write. If saving fails, an existing file is left unchanged.

    Raises:
        OSError: The file cannot be written.
        ValueError: The model or the criterion contains a TorchScript module.
    """
    _reject_scripted_modules(strategy)
    versioned_strategy = copy.copy(strategy)
    remove_method_wrappers(versioned_strategy)
    # Pickled first, so that a newer checkpoint raises a version error before any other object can fail to load.
    version = {"sparsegpm_checkpoint_version": _DeferredCall(check_checkpoint_version, CHECKPOINT_VERSION)}
    versioned_strategy.__dict__ = version | vars(versioned_strategy) | version
    content = io.BytesIO()  # torch hides the OSError when it writes to a file directly
    with _make_picklable(versioned_strategy):
        checkpointing.save_checkpoint(versioned_strategy, content)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.getbuffer())
