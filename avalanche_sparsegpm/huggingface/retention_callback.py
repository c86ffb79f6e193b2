"""Keeps a language model within a forgetting budget in an unmodified `Trainer`."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..argument_validation import validate_number
from ..core.distillation.token_distillation import ForgettingMetrics, TokenDistillation
from ..core.underfitting import UnderfittingMonitor
from ..core.user_warnings import ProjectionNotice
from .checkpoint_state import CheckpointState
from .conversations import Messages, create_writer
from .forgetting_report import ChangedReply, ForgettingReport
from .language_model import LanguageModel
from .reference_set import ReferenceSet, build_reference_set
from .trainer_internals import find_training_call

_EXAMPLES_PER_REFERENCE = 4
_MAX_REFERENCE_BATCH_SIZE = 32
_BUDGET_TOLERANCE = 0.25
_REPORTED_REPLY_COUNT = 5


class RetentionCallback(TrainerCallback):
    """Fine-tunes a causal language model within a forgetting budget, without its old data.

    When training begins, the model writes reference conversations through its chat template, or plain text if it has
    none. Each step adds the KL divergence from the initial model on some of them, with a weight that is adjusted to
    hold the KL divergence on held-out conversations at `max_kl`. The `Trainer` needs `processing_class=tokenizer`.

    Args:
        max_kl: The budget, in nats per reply token. With None, forgetting is measured and not limited.
        reference: Additional inputs to protect. For a chat model, each is a prompt or a list of messages, and the
            model writes the reply. For a base model, each is a text.

    Attributes:
        report: The `ForgettingReport` of the last `train`, or None before it ends.

    Raises:
        ValueError: When training begins, if the model is not a causal language model or the tokenizer is missing.
        FileNotFoundError: When training resumes from a checkpoint that this callback did not write.
    """

    def __init__(self, max_kl: float | None = 0.03, reference: Iterable[str | Messages] | None = None) -> None:
        self.max_kl = None if max_kl in (None, math.inf) else validate_number("max_kl", max_kl, "(0, inf)")
        self.reference = _validate_reference(reference)
        self.report: ForgettingReport | None = None
        self._run: _TrainingRun | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close_run()  # an interrupted `train` leaves its run open
        self.report, trainer = None, find_training_call().trainer
        self._run = _TrainingRun(trainer, self.max_kl, self.reference)
        # Loggers read the logs in the order of the callbacks, so `on_log` must precede theirs.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._run is not None:
            self._run.accumulate_gradients()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if self._run is None or not logs.keys() & {"loss", "train_loss"}:
            return
        metrics = self._run.distillation.running_metrics
        if "train_loss" in logs:  # the summary after the last step
            self.report = self._run.create_report()
            metrics = ForgettingMetrics(*(getattr(self.report, name) for name in ForgettingMetrics._fields))
        if metrics is not None:
            values = metrics._asdict() | {"weight": self._run.distillation.weight}
            for entry in (logs, state.log_history[-1]):
                entry.update({f"retention/{name}": value for name, value in values.items()})

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if (run := self._run) is None:
            return
        self._close_run()
        if self.report is None or args.load_best_model_at_end:  # the best model is loaded after the summary
            self.report = run.create_report()
        if self.max_kl is None or not state.is_world_process_zero:
            return
        if not self.report.kl <= (1 + _BUDGET_TOLERANCE) * self.max_kl:
            warnings.warn(
                f"The forgetting budget was missed: the held-out KL is {self.report.kl:.3g} nats per token, and max_kl "
                f"is {self.max_kl:g}. Lower learning_rate or train for more steps. See RetentionCallback.report.",
                ProjectionNotice,
                stacklevel=2,
            )
        if run.distillation.multiplier is not None and run.distillation.multiplier.is_active:
            run.monitor.warn_if_underfitted(
                f"The KL term for max_kl={self.max_kl:g} had a final weight of {self.report.weight:.3g}. Raise max_kl."
            )

    def _close_run(self) -> None:
        if self._run is not None:
            self._run.cleanup.close()
        self._run = None


class _TrainingRun:
    """The state of one call of `Trainer.train`."""

    def __init__(self, trainer: Any, max_kl: float | None, references: list[str | Messages]) -> None:
        args, state = trainer.args, trainer.state
        self._accelerator, self._max_kl = trainer.accelerator, max_kl
        self._model = LanguageModel(trainer.model, trainer.accelerator)
        _check_trainer_support(trainer)
        self._writer = create_writer(
            self._model, trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        )
        example_count = args.train_batch_size * args.gradient_accumulation_steps
        batch_size = min(math.ceil(example_count / _EXAMPLES_PER_REFERENCE), _MAX_REFERENCE_BATCH_SIZE)
        with ExitStack() as cleanup:
            checkpoint_state = CheckpointState("retention", "Trainer retention")
            saved = checkpoint_state.attach(args, state, trainer.model, self._get_state)
            cleanup.callback(checkpoint_state.detach, state)
            if saved is None:
                self._references = build_reference_set(
                    self._writer,
                    0 if max_kl is None else state.max_steps * batch_size * args.world_size,
                    [] if max_kl is None else references,
                    is_main_process=args.process_index == 0,
                    show_progress=not args.disable_tqdm,
                )
            else:
                self._references = ReferenceSet.from_state(saved["shared"])
                if max_kl is not None and not self._references.training:
                    raise ValueError(
                        f"The checkpoint was written with max_kl=None, so it cannot resume with {max_kl=}."
                    )
            self._shared_state = self._references.to_state()
            self.distillation = TokenDistillation(
                self._references.training,
                self._references.held_out,
                max_kl,
                batch_size=batch_size,
                first_token_weight=self._writer.first_token_weight,
                additional=self._references.additional,
            )
            if saved is not None:
                self.distillation.load_state_dict(saved["distillation"])
            self.monitor = UnderfittingMonitor(trainer.model, is_resumed=saved is not None)
            cleanup.callback(self.monitor.register_hook().remove)
            self.cleanup = cleanup.pop_all()

    def accumulate_gradients(self) -> None:
        """Under DDP, these gradients stay local until the task's backward pass averages the sum of both."""
        with self._model.enter_reference_mode():
            self.distillation.accumulate_gradients(self._model.compute_logits, self._backpropagate_loss)

    def create_report(self) -> ForgettingReport:
        with self._model.enter_inference_mode():
            metrics, divergences = self.distillation.evaluate_held_out(self._model.compute_logits)
        indices = sorted(range(len(divergences)), key=lambda index: -divergences[index])[:_REPORTED_REPLY_COUNT]
        sequences = [self._references.held_out[index] for index in indices]
        prompts, replies = (
            map(self._writer.decode_report_prompt, sequences),
            self._writer.write_greedy_replies(sequences),
        )
        changed_replies = tuple(
            ChangedReply(prompt, self._references.held_out_replies[index], reply, divergences[index])
            for index, prompt, reply in zip(indices, prompts, replies, strict=True)
        )
        return ForgettingReport(*metrics, self._max_kl, self.distillation.weight, changed_replies)

    def _backpropagate_loss(self, loss: Tensor) -> None:
        # `backward` applies the float16 loss scale, and divides by the number of accumulation steps.
        self._accelerator.backward(loss * self._accelerator.gradient_accumulation_steps)

    def _get_state(self) -> dict[str, Any]:
        return {"shared": self._shared_state, "distillation": self.distillation.state_dict()}


def _check_trainer_support(trainer: Any) -> None:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    unsupported_features = {
        "DeepSpeed. Use DDP or FSDP": trainer.is_deepspeed_enabled,
        "FSDP version 1. Use version 2": isinstance(trainer.model, FullyShardedDataParallel),
        "tensor, context or sequence parallelism. Use DDP or FSDP": parallelism is not None
        and parallelism.non_data_parallel_size > 1,
        f"optim={trainer.args.optim.value!r}, which updates the weights in every backward pass": (
            trainer.args.optim.value.endswith(("lomo", "layerwise"))
        ),
    }
    for feature, is_used in unsupported_features.items():
        if is_used:
            raise ValueError(f"RetentionCallback does not support {feature}.")


def _validate_reference(reference: Any) -> list[str | Messages]:
    if reference is None:
        return []
    if isinstance(reference, str | bytes | Mapping) or not isinstance(reference, Iterable):
        raise TypeError(f"reference must be a list of strings or conversations, not {type(reference).__name__}.")
    items = list(reference)
    for index, item in enumerate(items):
        if not (item.strip() if isinstance(item, str) else _is_conversation(item)):
            raise ValueError(
                f"reference[{index}] must be a non-empty string, or a list of messages with 'role' and 'content' that "
                f"includes a user message, not {item!r:.200}."
            )
    return items


def _is_conversation(item: Any) -> bool:
    return (
        isinstance(item, Sequence)
        and all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in item)
        and any(message["role"] == "user" for message in item)
    )
