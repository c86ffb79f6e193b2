"""Starts every run of a `Trainer` with `model_init` from the same memory.

A run records its final weights and its adapters in the memory, which would then reject the next run's new model.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import nn

from ..core.projection.memory import ProjectionMemory
from ..core.tracing.model_fingerprint import ModelFingerprint


class _PreviousRun(NamedTuple):
    initial_memory: ProjectionMemory
    fingerprint: ModelFingerprint  # `reset` and `load_state_dict` replace this object in the memory
    model_reference: ref[nn.Module]


# Keyed by memory, because a search may create a `Trainer` and a callback for each trial.
_PREVIOUS_RUNS: WeakKeyDictionary[ProjectionMemory, _PreviousRun] = WeakKeyDictionary()


@contextmanager
def restore_initial_memory(memory: ProjectionMemory, model: nn.Module) -> Iterator[None]:
    """Reverts `memory` to its state before the previous run, if that state protects `model`. Start the run inside.

    A memory that has since been updated, reset or loaded is not reverted, so no protected task is lost.
    """
    previous = _PREVIOUS_RUNS.get(memory)
    if (
        previous is not None
        and previous.fingerprint is memory.fingerprint
        and previous.initial_memory.experiences == memory.experiences
    ):
        initial_memory = previous.initial_memory
        if previous.model_reference() is not model:  # `auto_find_batch_size` restarts with the same model
            with suppress(ValueError):  # `model_init` may return the trained weights, which the current memory accepts
                copy.copy(initial_memory).check_model(model)
                memory.load_state_dict(initial_memory.state_dict())
    else:
        initial_memory = copy.copy(memory)  # shares the tensors, which the memory never modifies in place
    try:
        yield
    finally:
        _PREVIOUS_RUNS[memory] = _PreviousRun(initial_memory, memory.fingerprint, ref(model))
