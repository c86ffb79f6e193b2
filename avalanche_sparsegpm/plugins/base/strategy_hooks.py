"""Hooks into a strategy's training loop, shared by all of the package's plugins.

Avalanche gives a plugin no `finally`, and some strategies skip its per-step hooks. A few methods of the strategy
instance are therefore wrapped for the duration of one experience, and restored even after an exception.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from ...core.step_coordinator import StepCoordinator, get_active_coordinator
from ...core.tracing.forward_pass import is_inspecting
from ...core.tracing.model_inspection import is_compiled, unwrap_model
from ...core.transient_hook import TransientHook
from ..avalanche_internals import (
    END_EXPERIENCE,
    END_ITERATION,
    TRAIN_EXPERIENCE,
    concatenate_training_datasets,
    get_hook_method_name,
)
from ..strategy import Strategy
from .activation_counter import ActivationCounter
from .callback_inspection import find_noop_hooks, is_step_unobserved

Method = Callable[..., Any]


class LoopListener(Protocol):
    def handle_interruption(self, strategy: Strategy) -> None: ...

    def finalize_experience(self, strategy: Strategy) -> None: ...

    def install_inference_weights(self, strategy: Strategy) -> None: ...

    def handle_inference_ready(self, strategy: Strategy) -> None: ...


class _MethodWrapper(TransientHook):
    """Replaces the strategy's method `name` with a call to `wrapper(method, …)`."""

    def __init__(self, loop: "ExperienceLoop", name: str, wrapper: Method) -> None:
        super().__init__(partial(wrapper, getattr(loop.strategy, name)))
        self.loop = loop
        self.user_override = vars(loop.strategy).get(name)  # a method that the user set on the instance, if any


def remove_method_wrappers(strategy: Strategy) -> None:
    """Restores the strategy's original methods."""
    attributes = vars(strategy)
    for name, value in list(attributes.items()):
        if isinstance(value, TransientHook):
            if getattr(value, "user_override", None) is None:
                del attributes[name]
            else:
                attributes[name] = value.user_override  # type: ignore[attr-defined]


class ExperienceLoop:
    """The training of one strategy on one experience.

    It ends in three stages, each of which every listener completes before the next: `finalize_experience`,
    `install_inference_weights` and `handle_inference_ready`.

    Attributes:
        step: The `StepCoordinator` to which listeners add their constraint sets and sparsity budgets.
        counts_activations: Set by a listener to enable counting of the gates' nonzero activations.
        forward_wrapper: Set by a listener to replace each training forward pass by `forward_wrapper(method)`.
        in_progress: Training has started, and has neither completed nor been cleaned up.
        aborted: An exception or an interrupt ended the training.
    """

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.step = strategy, StepCoordinator(strategy.model)
        self.counts_activations = self.in_progress = self.aborted = False
        self._listeners: list[LoopListener] = []
        self.forward_wrapper: Method | None = None
        self._activation_counter: ActivationCounter | None = None
        self._weights_finalized = False
        self._claimed_keys: set[Any] = set()
        remove_method_wrappers(strategy)
        self._wrap_methods({TRAIN_EXPERIENCE: self._train_experience})

    @classmethod
    def register_listener(cls, strategy: Strategy, listener: LoopListener) -> "ExperienceLoop":
        """Adds `listener` to the loop of the next experience, creating it if necessary, and returns that loop."""
        loop = getattr(vars(strategy).get(TRAIN_EXPERIENCE), "loop", None)
        if loop is None or any(listener is other for other in loop._listeners):
            loop = cls(strategy)
        loop._listeners.append(listener)
        return loop

    @cached_property
    def dataset(self) -> Any:
        """The experience's training data, excluding replayed samples."""
        return concatenate_training_datasets(self.strategy)

    @cached_property
    def activation_counts(self) -> dict[str, Tensor]:
        """Each unit's count of nonzero activations, by site name. Valid only after training has ended."""
        return (self._activation_counter or ActivationCounter(self.strategy, self.dataset)).collect_counts()

    def claim_key(self, key: Any) -> bool:
        """Returns True only on the first call with `key`, to deduplicate metrics and sites across listeners."""
        is_unclaimed = key not in self._claimed_keys
        self._claimed_keys.add(key)
        return is_unclaimed

    def finalize_weights(self) -> None:
        """Sets the weights to their final values for this task. Idempotent."""
        if not self._weights_finalized:
            self.step.finalize_weights(is_aborted=self.aborted)
            self._weights_finalized = True

    def abort_experience(self) -> None:
        """Enforces the invariants and removes all hooks, after an exception or an interrupt."""
        self.aborted = True
        remove_method_wrappers(self.strategy)
        try:
            self.finalize_weights()
        except Exception:
            self.in_progress = False  # a retry would raise the same exception
            raise
        finally:
            self.step.remove_hooks()
        for listener in self._listeners:
            listener.handle_interruption(self.strategy)
        self.in_progress = False

    def _wrap_methods(self, wrappers: dict[str, Method]) -> None:
        vars(self.strategy).update({name: _MethodWrapper(self, name, wrapper) for name, wrapper in wrappers.items()})

    def _install_step_hooks(self, *, fast: bool) -> None:
        strategy = self.strategy
        if unwrap_model(strategy.model) is not unwrap_model(self.step.model):
            raise ValueError(
                "strategy.model was replaced after the experience had begun, so the new model is not "
                "protected, gated or thresholded. Change its weights in place, or replace it between calls to train."
            )
        if (self.step.constraint_sets or self.step.budgets) and get_active_coordinator(strategy.model) is not None:
            raise ValueError(
                "The strategy is training inside a protecting or thresholding block, and its plugins and that block "
                "would overwrite each other's updates. Use plugins for both, such as GPMPlugin with IHTPlugin."
            )
        fast = fast and any(constraint_set.constraints for constraint_set in self.step.constraint_sets)
        fast = fast and unwrap_model(strategy.model) is strategy.model and not is_compiled(strategy.model)
        other_optimizers = [value for value in vars(strategy).values() if isinstance(value, Optimizer)]
        self.step.attach_optimizers(
            [strategy.optimizer, *other_optimizers], allow_fast_path=fast and is_step_unobserved(strategy)
        )

    def _train_experience(self, method: Method, *args: Any, **kwargs: Any) -> None:
        try:
            self.in_progress = True
            remove_method_wrappers(self.strategy)
            self._activation_counter = (
                ActivationCounter(self.strategy, self.dataset) if self.counts_activations else None
            )
            self._install_step_hooks(fast=False)
            self._wrap_methods(
                {
                    "training_epoch": self._run_epoch,
                    "forward": self._run_forward,
                    "backward": self._run_backward,
                    "eval": self._run_evaluation,
                    END_ITERATION: self._end_iteration,
                }
            )
            method(*args, **kwargs)
            self.step.process_external_updates()
            self.step.flush_pending_updates()
            self.step.remove_hooks()
            remove_method_wrappers(self.strategy)
            self._wrap_methods({END_EXPERIENCE: self._end_experience})
        except BaseException:
            self.abort_experience()
            raise

    def _run_epoch(self, method: Method, **kwargs: Any) -> Any:
        self._install_step_hooks(fast=True)  # the optimizer, parameters and callbacks may all have changed
        # Avalanche's evaluator copies the experience at every hook, which takes 20% of a small network's step time.
        skipped_methods = (
            [get_hook_method_name(hook) for hook in find_noop_hooks(self.strategy)] if self.step.uses_fast_path else []
        )
        vars(self.strategy).update(dict.fromkeys(skipped_methods, TransientHook()))
        result = method(**kwargs)
        for name in skipped_methods:
            del vars(self.strategy)[name]
        self.step.process_external_updates()
        self.step.flush_pending_updates()
        self.step.disable_fast_path()
        return result

    def _run_forward(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        if not self.strategy.is_training or is_inspecting():
            return method(*args, **kwargs)
        self.step.before_forward()
        if self.forward_wrapper is not None and not args and not kwargs:
            method = partial(self.forward_wrapper, method)
        if self._activation_counter is None or args or kwargs:
            return method(*args, **kwargs)
        return self._activation_counter.run_training_forward(method)

    def _run_backward(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        self.step.before_backward()
        return method(*args, **kwargs)

    def _end_iteration(self, method: Method, **kwargs: Any) -> None:
        self.step.process_external_updates()
        method(**kwargs)

    def _run_evaluation(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        strategy = self.strategy
        # Avalanche does not evaluate again after an evaluation in the last epoch, so that one needs the final weights.
        is_last_epoch = strategy.clock.train_exp_epochs >= strategy.train_epochs - 1
        with self.step.preview_weights(reproject=is_last_epoch):
            return method(*args, **kwargs)

    def _end_experience(self, method: Method, **kwargs: Any) -> None:
        try:
            remove_method_wrappers(self.strategy)
            method(**kwargs)
            for listener in self._listeners:
                listener.finalize_experience(self.strategy)
            self.step.remove_hooks()
            self.in_progress = False
            for listener in self._listeners:
                listener.install_inference_weights(self.strategy)
            for listener in self._listeners:
                listener.handle_inference_ready(self.strategy)
        except BaseException:
            self.abort_experience()
            raise
