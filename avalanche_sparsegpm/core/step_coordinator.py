"""Coordinates the work around an optimizer step.

The stages always run in this order, regardless of the order of registration:

1. *Constrain*: apply the projection or the proximal step to each layer.
2. *Restore*: write the values of frozen tensors back.
3. *Threshold*: each sparsity budget zeroes the weights of smallest magnitude.

Steps are detected through optimizer hooks, so neither the caller of `optimizer.step` nor the optimizer matters.
Reads of the model go through `WeightPreview`, and never advance the stages.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .linalg.covariance import NonFiniteError
from .optimizers import has_any_parameter, iterate_parameters, unwrap_optimizers
from .precision import use_full_precision
from .step_stages import StepStage, ThresholdStage
from .torch_internals import call_after_backward_pass, is_in_backward_pass
from .tracing.forward_pass import is_inspecting
from .tracing.model_inspection import get_model_device, get_named_parameters, unwrap_model
from .transient_hook import TransientHook
from .weight_preview import WeightPreview, compute_norms

_STATE_DICT_READER = object()
_PLAIN_LOOP_COORDINATORS: dict[nn.Module, "StepCoordinator"] = {}


class _StepState(Enum):
    """The position in an optimizer step. The end of a step leads from every state to `IDLE`."""

    IDLE = auto()
    AWAITING_CLOSURE = auto()  # `step(closure)` has started, and the first gradients are not yet computed
    STEPPING = auto()  # the stages' `before_step` has run
    STEPPING_IN_BACKWARD = auto()  # optimizers step inside gradient hooks; the end of the backward pass ends the step


class StepCoordinator:
    """Runs the stages around each optimizer step of one model.

    Call `attach_optimizers` before training and `finalize_weights` at the end. `flush_pending_updates` and
    `synchronize_weights` change the course of training, so call them only on a fixed schedule and on every rank. To
    read the model, use `preview_weights`.

    Attributes:
        constraint_sets: The constrain and restore stages, one per memory.
        budgets: The threshold stages.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.constraint_sets: list[StepStage] = []
        self.budgets: list[ThresholdStage] = []
        self._state = _StepState.IDLE
        self._stepping_optimizer: Optimizer | None = None
        self._closure_call_count = 0
        self._is_in_closure = self._has_unflushed_steps = self._has_unchecked_read = False
        self._preview = WeightPreview(self)
        self._device_type = get_model_device(model).type
        self._hooks: list[RemovableHandle] = []
        self._hooked_optimizers: list[Optimizer] = []
        self._parameters: dict[Tensor, None] = {}  # an ordered set
        # Until the first optimizer step, a change of the norms reveals an update made without an optimizer.
        self._parameter_norms: list[float] | None = None
        self._forward_count = self._external_update_count = 0

    def add_constraint_set(self, constraint_set: StepStage) -> None:
        for other in self.constraint_sets:
            if shared_names := constraint_set.constraints.keys() & other.constraints.keys():
                raise ValueError(
                    f"Two memories constrain '{min(shared_names)}', and each would undo the other's projection. "
                    "Use one, with Combined(first, second) as its rule, or make their layers disjoint with free=."
                )
        self.constraint_sets.append(constraint_set)

    def attach_optimizers(self, optimizers: Iterable[Any], *, allow_fast_path: bool = False) -> None:
        """Binds, or rebinds, the stages to the model's current parameters and to `optimizers`.

        Args:
            allow_fast_path: Nothing reads or modifies gradients before the step. The caller must then call
                `before_forward` and `before_backward` in each iteration.
        """
        self.flush_pending_updates()
        self._parameters = dict.fromkeys(get_named_parameters(self.model).values())
        model_optimizers = [
            optimizer for optimizer in unwrap_optimizers(optimizers) if has_any_parameter(optimizer, self._parameters)
        ]
        self._refresh_stages(model_optimizers)
        # Thresholding moves weights in every direction, so each step then needs the standard projection.
        is_eligible = len(model_optimizers) == len(self.constraint_sets) == 1 and not self.budgets
        for stage in self.constraint_sets:
            stage.sparse |= bool(self.budgets)  # zeros are preserved after an inner context has exited, too
            stage.set_fast_path(allow_fast_path and is_eligible)
        self.constrain_external_edits()
        if not self._hooks or model_optimizers != self._hooked_optimizers:
            self._register_hooks(model_optimizers)
        for stage in self.constraint_sets:
            stage.freeze_statistics()

    def _refresh_stages(self, optimizers: Sequence[Optimizer] = ()) -> None:
        for stage in self.constraint_sets:
            stage.refresh_bindings(optimizers)
        for budget in self.budgets:
            budget.update_allocation(self.constraint_sets)

    def _register_hooks(self, optimizers: list[Optimizer]) -> None:
        self._unregister_hooks()
        if not self.budgets and not any(stage.is_active for stage in self.constraint_sets):
            return
        for optimizer in optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(TransientHook(self._handle_step_start)))
            self._hooks.append(optimizer.register_step_post_hook(TransientHook(self._handle_step_end)))
        self._hooks.append(register_optimizer_step_pre_hook(TransientHook(self._handle_global_step_start)))
        self._hooks.append(register_optimizer_step_post_hook(TransientHook(self._handle_global_step_end)))
        root = unwrap_model(self.model)
        self._hooks.append(root.register_state_dict_pre_hook(TransientHook(self._handle_state_save_start)))
        self._hooks.append(root.register_state_dict_post_hook(TransientHook(self._handle_state_save_end)))
        self._hooks.append(root.register_load_state_dict_pre_hook(TransientHook(self._handle_state_load_start)))
        self._hooks.append(root.register_load_state_dict_post_hook(TransientHook(self._handle_state_load_end)))
        self._hooked_optimizers, self._parameter_norms = optimizers, self._compute_parameter_norms()
        self._forward_count = self._external_update_count = 0
        for stage in self.constraint_sets:
            stage.preview = self._preview

    def _unregister_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._parameter_norms = None
        self._preview.restore_training_weights()
        for stage in self.constraint_sets:
            stage.preview = None

    def remove_hooks(self) -> None:
        """Removes every hook and override from the model and the optimizers, until the next `attach_optimizers`."""
        self._unregister_hooks()
        for stage in self.constraint_sets:
            stage.release_modules()

    @property
    def uses_fast_path(self) -> bool:
        return any(stage.uses_fast_path for stage in self.constraint_sets)

    def disable_fast_path(self) -> None:
        for stage in self.constraint_sets:
            stage.set_fast_path(False)

    def before_forward(self, *, may_be_read: bool = False) -> None:
        """Call it before each training forward pass. If `may_be_read`, the pass may also be an evaluation."""
        if self._state is _StepState.IDLE or not (self._is_in_closure or is_in_backward_pass()):
            self._end_step()  # one that an exception has interrupted
            if may_be_read:
                self._preview.restore_training_weights(keep_loaded=True)
            else:
                self._resume_training()
        if self._parameter_norms is not None:
            # A single change may be a temporary perturbation, as in sharpness-aware minimization.
            if self._forward_count:
                self.process_external_updates(ignored_update_count=1)
            self._forward_count += 1
        for stage in self.constraint_sets:
            stage.before_forward()

    def _resume_training(self) -> None:
        self._preview.restore_training_weights()
        if self._has_unchecked_read:
            self._has_unchecked_read = False
            for stage in self.constraint_sets:
                stage.restore_changed_tensors()

    def before_backward(self) -> None:
        for stage in self.constraint_sets:
            stage.before_backward()

    def _handle_global_step_start(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Handles the optimizers that update the model and were not passed to `attach_optimizers`."""
        if optimizer in self._hooked_optimizers:
            return None
        updates_model = any(
            parameter in self._parameters or any(stage.is_constrained(parameter) for stage in self.constraint_sets)
            for parameter in iterate_parameters(optimizer)
        )
        if not updates_model or unwrap_optimizers([optimizer]) != [optimizer]:
            return None
        return self._handle_step_start(optimizer, args, kwargs)

    def _handle_global_step_end(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._hooked_optimizers:
            self._handle_step_end(optimizer)

    def _handle_step_start(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Starts a step, or returns the arguments of `step` with a closure that starts it."""
        self._parameter_norms = None
        if self._state is _StepState.STEPPING:  # a nested call, such as `super().step()`
            return None
        self._resume_training()
        if is_in_backward_pass():
            if self._state is not _StepState.STEPPING_IN_BACKWARD:
                call_after_backward_pass(self._end_step)
            self._start_step(optimizer, _StepState.STEPPING_IN_BACKWARD)
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # args[0] is the optimizer
        if isinstance(closure, TransientHook):  # a nested call has received the wrapped closure
            return None
        self._stepping_optimizer, self._closure_call_count = optimizer, 0
        if not callable(closure):
            self._start_step(optimizer)
            return None
        self._state = _StepState.AWAITING_CLOSURE
        closure = TransientHook(partial(self._call_closure, closure))
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": closure})

    def _call_closure(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_in_closure = True
        try:
            loss = closure(*args, **kwargs)
        finally:
            self._is_in_closure = False
        self._closure_call_count += 1
        if self._state is _StepState.AWAITING_CLOSURE:
            self._resume_training()
            self._start_step(self._stepping_optimizer)
        if isinstance(optimizer := self._stepping_optimizer, LBFGS):
            with torch.no_grad(), use_full_precision(self._device_type):
                return loss + sum(stage.constrain_objective(optimizer) for stage in self.constraint_sets)
        return loss

    def _start_step(self, optimizer: Optimizer | None, state: _StepState = _StepState.STEPPING) -> None:
        # Other layers may be in the middle of a fast-path iteration, or be needed by the rest of the backward pass.
        is_partial = state is _StepState.STEPPING_IN_BACKWARD or (
            optimizer is not None and optimizer not in self._hooked_optimizers
        )
        self._state = state
        with use_full_precision(self._device_type):
            for stage in self.constraint_sets:
                stage.before_step(optimizer, is_partial=is_partial)

    def _handle_step_end(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer is not self._stepping_optimizer:
            return
        if self._state is _StepState.AWAITING_CLOSURE:  # the optimizer has ignored its closure
            self._start_step(optimizer)
        is_iterative = self._closure_call_count > 1
        self._end_step()
        if is_iterative:  # a step with several gradient evaluations may move as far as many gradient steps
            self.flush_pending_updates()

    def _end_step(self) -> None:
        state, self._state, self._stepping_optimizer = self._state, _StepState.IDLE, None
        if state is _StepState.IDLE or state is _StepState.AWAITING_CLOSURE:
            return
        self._has_unflushed_steps = True
        with use_full_precision(self._device_type):
            for stage in self.constraint_sets:
                stage.after_step()
        self._restore_and_threshold()

    def _restore_and_threshold(self) -> None:
        for stage in self.constraint_sets:
            stage.restore_frozen_tensors()
        if self.budgets:
            for budget in self.budgets:
                budget.apply_threshold()
            for stage in self.constraint_sets:
                stage.accept_stage_output()

    def _compute_parameter_norms(self) -> list[float]:
        return compute_norms(list(self._parameters))

    def process_external_updates(self, *, ignored_update_count: int = 0) -> None:
        """Treats each update made without an optimizer as a step, except the first `ignored_update_count`."""
        if self._parameter_norms is None or self._preview.is_installed:
            return
        norms = self._compute_parameter_norms()
        if norms == self._parameter_norms:
            return
        self._parameter_norms = norms
        self._external_update_count += 1
        if self._external_update_count > ignored_update_count:
            self._start_step(None)
            self._end_step()
            self._parameter_norms = self._compute_parameter_norms()

    def preview_weights(self, *, reproject: bool = False) -> AbstractContextManager[None]:
        """Inside the context, the parameters hold the protected weights. Training is not affected.

        Args:
            reproject: Include the exact reprojection, so that the weights are those of `finalize_weights`.
        """
        self._has_unchecked_read = True
        return self._preview.install_preview(reproject=reproject)

    def _begin_read(self, reader: object) -> None:
        self._has_unchecked_read = True
        self._preview.begin_read(reader)

    def list_constrained_parameters(self) -> list[Tensor]:
        """Returns the tensors that `write_preview` may write. Inside a step there are none."""
        if self._state not in (_StepState.IDLE, _StepState.AWAITING_CLOSURE):
            return []
        parameters = [parameter for stage in self.constraint_sets for parameter in stage.list_constrained_parameters()]
        return parameters + [parameter for budget in self.budgets for parameter in budget.list_parameters()]

    def write_preview(self, *, flush: bool, reproject: bool) -> None:
        """Runs the stages on the weights, without changing their state. `flush` includes their deferred work."""
        if not self.list_constrained_parameters():
            return
        with use_full_precision(self._device_type):
            for stage in self.constraint_sets:
                stage.write_preview(flush=flush, before_reprojection=reproject)
            for budget in self.budgets:
                budget.apply_threshold()
            for stage in self.constraint_sets if reproject else ():
                stage.reproject_preview()

    def apply_edit(self, write_weights: Callable[[], None]) -> None:
        """Completes the deferred work on the weights that `write_weights` then overwrites, and constrains the edit."""
        self._flush_stages()
        write_weights()
        self.constrain_external_edits()

    def _handle_state_save_start(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # otherwise the result holds the parameters, and not their storage
            self._begin_read(_STATE_DICT_READER)

    def _handle_state_save_end(self, *_: Any) -> None:
        self._preview.end_read(_STATE_DICT_READER)

    def _handle_state_load_start(self, *_: Any) -> None:
        self._has_unchecked_read = True
        if self._state is _StepState.IDLE:
            self._preview.begin_load()

    def _handle_state_load_end(self, *_: Any) -> None:
        if self._state is _StepState.IDLE:
            self._preview.end_load()

    def constrain_external_edits(self) -> None:
        """Applies the constraints to weight changes made outside a step."""
        with use_full_precision(self._device_type):
            for stage in self.constraint_sets:
                stage.constrain_external_edits()
        if self._parameter_norms is not None:
            self._parameter_norms = self._compute_parameter_norms()

    def flush_pending_updates(self) -> None:
        """Completes an interrupted step and all deferred work."""
        self._preview.restore_training_weights()
        self._end_step()
        if self._has_unflushed_steps:
            self._flush_stages()
            if self.constraint_sets:  # budgets defer no work
                self._restore_and_threshold()

    def _flush_stages(self) -> None:
        with use_full_precision(self._device_type):
            for stage in self.constraint_sets:
                stage.flush_pending_updates()
        self._has_unflushed_steps = False

    def synchronize_weights(self) -> None:
        """Ends the current proximal interval, also a resumed one, and constrains external edits."""
        self.flush_pending_updates()
        self._flush_stages()
        self.constrain_external_edits()

    def _restore_finite_weights(self) -> str | None:
        """If a constrained layer is not finite, restores the last finite weights of all, and returns its name."""
        self._preview.restore_training_weights()
        self._end_step()
        layer_names = [name for stage in self.constraint_sets if (name := stage.find_non_finite_layer()) is not None]
        for stage in self.constraint_sets if layer_names else ():
            stage.restore_finite_weights()
        return next(iter(layer_names), None)

    def finalize_weights(self, *, is_aborted: bool = False) -> None:
        """Enforces every invariant exactly, on the model's current parameters.

        Args:
            is_aborted: An exception has ended the training, and must not be replaced by a `NonFiniteError`.

        Raises:
            NonFiniteError: Training has diverged. The constrained layers then hold their last finite weights.
        """
        non_finite_layer = self._restore_finite_weights()
        self.flush_pending_updates()
        self._flush_stages()  # a resumed interval or a manual update may be pending without a step
        self._refresh_stages()
        with use_full_precision(self._device_type):
            for stage in self.constraint_sets:
                stage.constrain_external_edits(before_reprojection=True)
            self._restore_and_threshold()
            for stage in self.constraint_sets:
                stage.enforce_invariants()
        if non_finite_layer is not None and not is_aborted:
            raise NonFiniteError(
                f"The weights of layer '{non_finite_layer}' are not finite, so the memory was not updated, and the "
                "protected layers were reset to their last stored finite weights. Check the data for NaN, or lower "
                "the learning rate, and continue with a new optimizer."
            )

    def count_free_directions(self) -> dict[str, int]:
        """By weight name, the number of unprotected directions within the current support."""
        return {name: count for stage in self.constraint_sets for name, count in stage.count_free_directions().items()}

    def register_forward_hooks(self) -> list[RemovableHandle]:
        """Detects the training passes and the evaluations of a plain loop."""
        root = unwrap_model(self.model)
        hooks = [self.model.register_forward_pre_hook(TransientHook(self._handle_forward))]
        # One rank may evaluate the unwrapped model, and a wrapper such as PEFT's generates through its inner model.
        for module in {self.model, root, *(module for module in root.modules() if hasattr(type(module), "generate"))}:
            start_hook = TransientHook(partial(self._handle_evaluation_start, root))
            hooks.append(module.register_forward_pre_hook(start_hook))
            hooks.append(module.register_forward_hook(TransientHook(self._handle_evaluation_end), always_call=True))
        return hooks

    @torch.compiler.disable
    def _handle_forward(self, model: nn.Module, args: Any) -> None:
        # A loop may train in eval mode, evaluate in train mode, or enable gradients for an evaluation.
        if not is_inspecting() and (unwrap_model(model).training or torch.is_grad_enabled()):
            self.before_forward(may_be_read=not (unwrap_model(model).training and torch.is_grad_enabled()))

    @torch.compiler.disable
    def _handle_evaluation_start(self, root: nn.Module, module: nn.Module, args: Any) -> None:
        if not (root.training or torch.is_grad_enabled() or is_inspecting()):
            self._begin_read(module)

    @torch.compiler.disable
    def _handle_evaluation_end(self, module: nn.Module, *_: Any) -> None:
        self._preview.end_read(module)


def get_active_coordinator(model: nn.Module) -> StepCoordinator | None:
    """Returns the coordinator of the plain loop that is training `model`, or None."""
    return _PLAIN_LOOP_COORDINATORS.get(unwrap_model(model))


def validate_optimizer(optimizer: Any) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise ValueError(
            f"Expected the optimizer that trains the model, not {optimizer!r}. A Hugging Face Trainer creates "
            "its optimizer lazily: call trainer.create_optimizer() first."
        )


@contextmanager
def coordinate_plain_loop(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    constraint_set: StepStage | None = None,
    budget: ThresholdStage | None = None,
) -> Iterator[None]:
    """Enforces `constraint_set` or `budget` on the steps inside the context. Contexts nest in any order."""
    root = unwrap_model(model)
    is_outermost = root not in _PLAIN_LOOP_COORDINATORS
    coordinator = _PLAIN_LOOP_COORDINATORS.setdefault(root, StepCoordinator(model))
    outer_stages = (list(coordinator.constraint_sets), list(coordinator.budgets))
    hooks = coordinator.register_forward_hooks() if is_outermost else []
    try:
        if constraint_set is not None:
            coordinator.add_constraint_set(constraint_set)
        if budget is not None:
            coordinator.budgets.append(budget)
        coordinator.attach_optimizers([optimizer])
        try:
            yield
            coordinator.process_external_updates()
        except BaseException:
            coordinator.finalize_weights(is_aborted=True)
            raise
        coordinator.finalize_weights()
    finally:
        coordinator.remove_hooks()
        coordinator.constraint_sets, coordinator.budgets = outer_stages
        for hook in hooks:
            hook.remove()
        if is_outermost:
            del _PLAIN_LOOP_COORDINATORS[root]
        else:
            coordinator.attach_optimizers([optimizer])
