"""Applies a projection memory in an unmodified `Trainer`."""

from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checksums import compute_checksum
from ..core.projection.constraint_set import ConstraintSet
from ..core.projection.memory import ProjectionMemory
from ..core.step_coordinator import get_active_coordinator
from ..formats.state_utils import report_corrupt_state
from .checkpoint_state import CheckpointState
from .model_init import restore_initial_memory
from .trainer_internals import find_training_call, is_sharded

_FORMAT = "Trainer protection"


class ProjectionCallback(TrainerCallback):
    """Constrains every optimizer step of a `Trainer` with a projection memory.

    It does not add the new data to the memory: call `memory.update` afterwards if more tasks follow. Each of the
    trainer's checkpoints includes the memory, which resuming restores. With `model_init`, every run starts from the
    same memory. If `train` is interrupted, the model stays constrained until the next `train`, `memory.update` or
    `memory.end`.

    Args:
        memory: The `ProjectionMemory` that defines the constraints.

    Raises:
        TypeError: `memory` is not a `ProjectionMemory`.
        ValueError: When training begins, if the weights are sharded, the memory belongs to another model, or the
            state in the checkpoint is corrupt or was saved with other weights.
        FileNotFoundError: When training resumes from a checkpoint that this callback did not write.
    """

    def __init__(self, memory: ProjectionMemory) -> None:
        if not isinstance(memory, ProjectionMemory):
            raise TypeError(f"Expected a ProjectionMemory, such as ProjectionMemory(Retention()), not {memory!r}.")
        self.memory = memory
        self._constraint_set: ConstraintSet | None = None
        self._checkpoint_state = CheckpointState("projection", _FORMAT)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        call, model = find_training_call(), kwargs["model"]
        if is_sharded(call.trainer):
            raise ValueError(
                "Projection needs unsharded weight matrices, so it cannot run under DeepSpeed, FSDP or tensor "
                "parallelism. Disable them in TrainingArguments and in accelerate's configuration."
            )
        was_interrupted = self.memory.in_progress
        self.memory.end()
        if was_interrupted and call.checkpoint_directory is not None:
            call.reload_weights()  # the interrupted run's constraints have modified the loaded weights
        saved = self._checkpoint_state.attach(args, state, model, self._get_state)
        with nullcontext() if call.trainer.model_init is None else restore_initial_memory(self.memory, model):
            self._begin_protection(args, model, kwargs["optimizer"], saved)
        if saved is not None and float(state.epoch).is_integer():  # a step checkpoint precedes this event
            self.on_epoch_end(args, state, control, **kwargs)

    def _begin_protection(
        self, args: TrainingArguments, model: nn.Module, optimizer: Optimizer, saved: dict[str, Any] | None
    ) -> None:
        constraint_state = None
        if saved is not None:
            with report_corrupt_state(_FORMAT):
                memory_state, constraint_state = saved["memory"] | saved["shared"], saved["guard"]
            self.memory.load_state_dict(memory_state, model)
            self.memory.accept(model)
        elif args.world_size > 1:
            self._synchronize_memory(model)
        self._constraint_set = self.memory.begin(model, optimizer, constraint_state)

    def _synchronize_memory(self, model: nn.Module) -> None:
        """Loads the memory of rank 0 if the ranks differ, because replicas with different projectors would diverge.

        Equal memories are not loaded, so a restarted run keeps its reference weights.
        """
        states, checksums = [self.memory.state_dict()], [""] * dist.get_world_size()
        dist.all_gather_object(checksums, compute_checksum(states[0]))
        if len(set(checksums)) > 1:
            dist.broadcast_object_list(states)
            self.memory.load_state_dict(states[0], model)

    def _get_state(self) -> dict[str, Any]:
        constraint_state: dict[str, Any] | None = None
        if self._constraint_set is not None and self.memory.in_progress:
            # Frozen tensors are omitted, because the checkpoint's model weights contain their values.
            constraint_state = self._constraint_set.state_dict() | {"held": {}}
        memory_state = self.memory.state_dict()
        shared = {"states": memory_state.pop("states")}
        return {"memory": memory_state, "guard": constraint_state, "shared": shared}

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self.memory.in_progress:  # another callback has updated the memory
            self._constraint_set = self.memory.begin(kwargs["model"], kwargs["optimizer"])

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if coordinator := get_active_coordinator(kwargs["model"]):
            coordinator.synchronize_weights()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._checkpoint_state.detach(state)
        self._constraint_set = None
        self.memory.end()
