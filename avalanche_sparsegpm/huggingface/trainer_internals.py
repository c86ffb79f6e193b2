"""What a callback needs from its `Trainer`, and the callback interface does not provide."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import parse_flag_from_env  # type: ignore[import-untyped]
from torch.distributed.tensor import DTensor
from transformers import Trainer


class TrainingCall(NamedTuple):
    """A running call of `Trainer.train`, and the directory of the checkpoint that it resumes from, if any."""

    trainer: Any
    checkpoint_directory: Path | None

    def reload_weights(self) -> None:
        """Loads the checkpoint's weights into the model again."""
        self.trainer._load_from_checkpoint(str(self.checkpoint_directory))


def find_training_call() -> TrainingCall:
    """Returns the innermost `Trainer.train` on the call stack.

    The `Trainer` passes neither itself nor `resume_from_checkpoint` to its callbacks, and `output_dir` may hold
    another run's checkpoint of the same step.

    Raises:
        RuntimeError: The caller is not running inside `Trainer.train`.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "resume_from_checkpoint" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), Trainer):
            checkpoint = frame.f_locals["resume_from_checkpoint"]
            return TrainingCall(frame.f_locals["self"], Path(checkpoint) if checkpoint else None)
        frame = frame.f_back
    raise RuntimeError("This callback runs only inside Trainer.train. In another loop, use memory.protecting.")


def is_sharded(trainer: Any) -> bool:
    """Whether the arguments, accelerate or the model's own tensors select FSDP, DeepSpeed or tensor parallelism."""
    return bool(
        trainer.args.deepspeed
        or trainer.args.fsdp
        or trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or any(map(parse_flag_from_env, ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")))
        or any(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
    )
