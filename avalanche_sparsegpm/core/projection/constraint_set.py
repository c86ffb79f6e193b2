"""The constraints that a memory imposes on a model during one experience."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..constraints.adapter_constraints import AdapterMatrices
from ..constraints.base import Constraint, ConstraintGroup, FrozenTensor, overlay_saved_values
from ..constraints.convolution_fast_path import ConvolutionFastPath
from ..constraints.deferred_projection import DeferredProjection
from ..constraints.fast_path import FastPath
from ..constraints.schedule_free import is_schedule_free
from ..layers import Layer, LayerMatrix
from ..optimizers import has_any_parameter, iterate_parameters, unwrap_optimizers
from ..precision import use_full_precision
from ..torch_internals import has_backward_hooks
from ..tracing.model_inspection import (
    are_same_tensors,
    get_layer_name,
    get_model_device,
    get_named_modules,
    get_named_parameters,
    get_named_tensors,
)
from ..weight_overlay import WeightOverlay, compute_checksum
from ..weight_preview import WeightPreview
from .coverage import pad_mask
from .memory_snapshot import MemorySnapshot, find_new_names
from .protection_plan import ProtectionPlan

_REPROJECTION_INTERVAL = 2048
_TARGET_LOGIT_MARGIN = 8.0  # typical margin of the target logit over the others after cross-entropy training


class SuspendedTask(NamedTuple):
    """The state of a constraint set after its loop has exited, and the checksums of its parameters at that point."""

    state: dict[str, Any]
    checksums: dict[str, list[int]]


class ConstraintSet(ConstraintGroup):
    """The constraints, frozen tensors and frozen running statistics of one experience. It implements `StepStage`.

    Args:
        snapshot: The memory at the start of the experience. Later memory updates do not affect the constraints.
        extend_memory: Given a function that runs the model, protects added parameters in the memory. Returns the new
            snapshot, or None if the memory is unchanged.
        count_free_directions: Counts them under the current memory, which may be newer than `snapshot`.

    Attributes:
        constraints: By weight name.
        sparse: Thresholding follows each step, and its zeros must be preserved.
        preview: That of the coordinator, while its hooks are registered.
    """

    def __init__(
        self,
        snapshot: MemorySnapshot,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        extend_memory: Callable[[Callable[[], Any]], MemorySnapshot | None],
        count_free_directions: Callable[[], dict[str, int]],
    ) -> None:
        self.model, self._snapshot = model, snapshot
        self._extend_memory, self._count_free_directions = extend_memory, count_free_directions
        self.sparse = False
        self.preview: WeightPreview | None = None
        self._step_count = 0
        self._fast_paths: list[FastPath] = []
        self._bind_parameters(unwrap_optimizers([optimizer]) or [optimizer])

    def get_members(self) -> Iterable[Constraint]:
        return self.constraints.values()

    def _bind_parameters(self, optimizers: Sequence[Optimizer]) -> None:
        model, rule, coverage, states = self.model, self._snapshot.rule, self._snapshot.coverage, self._snapshot.states
        plan = ProtectionPlan(coverage, model, self._snapshot.free)
        parameters, treatment = get_named_parameters(model), plan.treatment
        self._optimizers, self._parameters = list(optimizers), parameters
        self._parameter_signatures = _get_parameter_signatures(parameters)
        self.statistics = plan.create_frozen_statistics()
        self.constraints: dict[str, Constraint] = {}
        modules = get_named_modules(model)

        def create_matrix(layer: Layer) -> LayerMatrix:
            is_bias_frozen = layer.bias is not None and treatment.get(layer.bias) != "projected"
            return LayerMatrix(layer, parameters[layer.weight], parameters.get(layer.bias or ""), is_bias_frozen)

        for name, layer in coverage.layers.items():
            if treatment[name] != "projected" or name in coverage.adapters:
                continue
            matrix = create_matrix(layer)
            optimizer = next(
                (candidate for candidate in optimizers if has_any_parameter(candidate, [matrix.weight])), optimizers[0]
            )
            with (
                use_full_precision(matrix.weight.device.type),
                _initialize_new_rows(matrix, coverage.active_rows[name]),
            ):
                constraint = rule.constrain(matrix, states[name], optimizer)
            for path_class in (FastPath, ConvolutionFastPath, DeferredProjection):
                constraint = path_class.wrap_constraint(constraint, modules.get(name.rpartition(".")[0]), optimizer)
            self.constraints[name] = constraint
        for down, up, base_weight, scale in plan.list_adapters():
            if treatment[down.weight] == treatment[up.weight] == "projected":
                with use_full_precision(get_model_device(model).type):
                    adapter = AdapterMatrices(create_matrix(down), create_matrix(up), scale)
                    pair = rule.constrain_adapter(adapter, states[base_weight])
                self.constraints.update(zip((down.weight, up.weight), pair, strict=True))
        self.frozen_tensors = {
            name: FrozenTensor(parameter) for name, parameter in parameters.items() if treatment[name] == "frozen"
        }
        for name, rows in coverage.embedding_rows.items():
            if treatment[name] == "projected":
                self.frozen_tensors[name] = FrozenTensor(parameters[name], rows)
                if name in self.constraints and (bias := coverage.layers[name].bias):  # freeze the rows' biases too
                    self.frozen_tensors.setdefault(bias, FrozenTensor(parameters[bias], rows))
        self._index_members()

    def _index_members(self) -> None:
        self._constraint_names = {
            parameter: name for name, member in self.constraints.items() for parameter in member.matrix.parameters
        }
        self._frozen_by_tensor = {frozen.tensor: frozen for frozen in self.frozen_tensors.values()}
        self._stepping_names: set[str] | None = set()  # of the constraints in the current step; None for all
        self._locked_tensors: set[FrozenTensor] = set()
        for optimizer in self._optimizers:
            self._bind_schedule_free_optimizer(optimizer)

    def _bind_schedule_free_optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer is None or not is_schedule_free(optimizer):
            return
        for parameter in iterate_parameters(optimizer):
            if parameter in self._constraint_names:
                self.constraints[self._constraint_names[parameter]].bind_schedule_free_optimizer(optimizer)
            if parameter in self._frozen_by_tensor:
                self._frozen_by_tensor[parameter].bind_schedule_free_optimizer(optimizer)

    def is_constrained(self, parameter: Tensor) -> bool:
        return parameter in self._constraint_names or parameter in self._frozen_by_tensor

    def list_constrained_parameters(self) -> list[Tensor]:
        """Returns the tensors that `write_preview` may write."""
        return [*self._constraint_names, *(f.tensor for f in self.frozen_tensors.values() if f.is_trainable)]

    @property
    def is_active(self) -> bool:
        return bool(self.constraints or self.frozen_tensors or self.statistics.snapshots)

    def refresh_bindings(self, optimizers: Sequence[Optimizer] = ()) -> None:
        """Rebuilds the constraints with their current state if parameters or optimizers have been replaced."""
        optimizers, parameters = list(optimizers) or self._optimizers, get_named_parameters(self.model)
        is_unchanged = (
            are_same_tensors(parameters.values(), self._parameters.values())
            and _get_parameter_signatures(parameters) == self._parameter_signatures
        )
        if not is_unchanged or optimizers != self._optimizers:
            self._rebind_parameters(optimizers)
        self.observe_gradients(True)

    def _rebind_parameters(self, optimizers: Sequence[Optimizer]) -> None:
        if new_names := find_new_names(self._snapshot.coverage, self.model):
            self._snapshot = self._snapshot.rename_tensors(new_names)
        self._snapshot.coverage.validate_tensors(get_named_tensors(self.model))
        self.release_resources()
        state = self._build_state()
        self._bind_parameters(optimizers)
        self.load_state_dict(state)

    def constrain_added_parameters(self, run: Callable[[], Any]) -> None:
        """Constrains the added parameters that `ProjectionMemory.meet_newcomers` finds to affect protected outputs."""
        self.refresh_bindings()
        if (snapshot := self._extend_memory(run)) is not None:
            for down in snapshot.coverage.adapters.keys() - self._snapshot.coverage.adapters.keys():
                for factor in (down, snapshot.coverage.adapters[down].weight):
                    self.constraints.pop(factor, None)  # a new adapter pair inherits no constraint state
            self._snapshot = snapshot
            self._rebind_parameters(self._optimizers)
            self.observe_gradients(True)

    def set_fast_path(self, allowed: bool) -> None:
        for path in self._fast_paths:
            path.restore_forward()
        candidates = [constraint for constraint in self.constraints.values() if isinstance(constraint, FastPath)]
        allowed = allowed and bool(candidates) and not has_backward_hooks(self.model)
        self._fast_paths = [path for path in candidates if allowed and path.has_only_builtin_step_hooks()]

    @property
    def uses_fast_path(self) -> bool:
        return bool(self._fast_paths)

    def freeze_statistics(self) -> None:
        """Puts the modules with frozen running statistics in eval mode."""
        self.statistics.enforce_eval_mode()

    def before_forward(self) -> None:
        self.statistics.enforce_eval_mode()
        for path in self._fast_paths:
            path.intercept_forward()

    def before_backward(self) -> None:
        for path in self._fast_paths:
            path.defers_gradient = True

    def before_step(self, optimizer: Optimizer | None, *, is_partial: bool = False) -> None:
        """If `is_partial`, the step involves only the layers in `optimizer`, and may be joined by further calls."""
        self._bind_schedule_free_optimizer(optimizer)
        if not is_partial:
            self._stepping_names = None
            super().before_step(optimizer)
            return
        names = {self._constraint_names[p] for p in iterate_parameters(optimizer) if p in self._constraint_names}
        for name in names:
            self.constraints[name].before_step(optimizer)
        if self._stepping_names is not None:
            self._stepping_names |= names

    def after_step(self) -> None:
        names, self._stepping_names = self._stepping_names, set()
        for name, constraint in self.constraints.items():
            if names is None or name in names:
                constraint.after_step()
        self._step_count += 1
        if self._step_count % _REPROJECTION_INTERVAL == 0 and not self.sparse:
            self.reproject_weights()

    def restore_frozen_tensors(self) -> None:
        """Restores the frozen tensors that a step or thresholding can have changed."""
        for frozen in self.frozen_tensors.values():
            if frozen.is_trainable or (self.sparse and frozen not in self._locked_tensors):
                frozen.restore_values()
                frozen.restore_iterate()
        self.statistics.enforce_eval_mode()

    def restore_changed_tensors(self) -> None:
        """Restores the frozen tensors that other code has changed, as merging and unmerging an adapter does."""
        for frozen in self.frozen_tensors.values():
            frozen.restore_if_changed()

    def flush_pending_updates(self) -> None:
        super().flush_pending_updates()
        self.statistics.restore_values()

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        super().constrain_external_edits(before_reprojection=before_reprojection)
        for frozen in self.frozen_tensors.values():
            frozen.restore_iterate()
        if not before_reprojection:  # `enforce_invariants` restores them all
            self.restore_changed_tensors()

    def write_preview(self, *, flush: bool, before_reprojection: bool) -> None:
        """Writes the result of a flush and of `constrain_external_edits`, without changing any constraint's state.

        Frozen tensors that cannot train keep their values, since an adapter may be merged into them for the read.
        """
        for constraint in self.constraints.values():
            with constraint.preserve_state():
                if flush:
                    constraint.flush_pending_updates()
                constraint.constrain_external_edits(before_reprojection=before_reprojection)
        self._restore_trainable_tensors()
        for snapshot in self.statistics.snapshots.values():
            snapshot.restore_values(snapshot.find_changed_names())

    def reproject_preview(self) -> None:
        """Writes the weights of `enforce_invariants`, without changing any constraint's state."""
        for constraint in self.constraints.values():
            with constraint.preserve_state():
                constraint.reproject_weights(sparse=self.sparse)
        self._restore_trainable_tensors()

    def _restore_trainable_tensors(self) -> None:
        for frozen in self.frozen_tensors.values():
            if frozen.is_trainable:
                frozen.restore_values()

    def enforce_invariants(self) -> None:
        """Reprojects each layer in float64, and restores frozen tensors and running statistics."""
        self.reproject_weights(sparse=self.sparse)
        for frozen in self.frozen_tensors.values():
            frozen.restore_values()
        self.statistics.restore_values()

    def find_non_finite_layer(self) -> str | None:
        """Returns the name of the first constrained layer that has a NaN or infinite weight, or None."""
        names = (name for parameter, name in self._constraint_names.items() if not parameter.isfinite().all())
        return next(map(get_layer_name, names), None)

    def release_modules(self) -> None:
        """Restores each module's original `forward` and train mode, and removes the gradient hooks."""
        self.set_fast_path(False)
        self.observe_gradients(False)
        self.statistics.restore_train_mode()

    def release_resources(self) -> None:
        """Calls `release_modules`, and restores the optimizer's state."""
        self.release_modules()
        with use_full_precision(get_model_device(self.model).type):
            self.restore_optimizer_state()

    def report(self) -> dict[str, dict[str, float]]:
        """Returns metrics per layer, measured on the current weights. Raises if an invariant is violated."""
        return {get_layer_name(name): constraint.report() for name, constraint in self.constraints.items()}

    def get_locked_masks(self) -> dict[str, Tensor]:
        """By parameter name, the mask of nonzero entries that protected outputs depend on."""
        self._locked_tensors = set(self.frozen_tensors.values())  # thresholding with these masks cannot change them
        masks = {name: frozen.get_nonzero_mask() for name, frozen in self.frozen_tensors.items()}
        for constraint in self.constraints.values():
            matrix = constraint.matrix
            nonzero_masks = matrix.split_matrix(constraint.reference_weights != 0)
            for name, mask in zip((matrix.layer.weight, matrix.layer.bias), nonzero_masks, strict=False):
                masks[str(name)] = mask | masks.get(str(name), torch.zeros_like(mask))
        return masks

    def count_free_directions(self) -> dict[str, int]:
        """By weight name, a lower bound on the number of unprotected directions within the current support."""
        return self._count_free_directions()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state for resuming the experience. Its tensors are not copied.

        It includes the training weights wherever they differ from the protected weights in the model's `state_dict`.
        """
        exported = {} if self.preview is None else self.preview.export_training_weights()
        training_weights = {name: list(exported[p]) for name, p in self._parameters.items() if p in exported}
        return self._build_state() | {"training_weights": training_weights}

    def _build_state(self) -> dict[str, Any]:
        return {
            "steps": self._step_count,
            "sparse": self.sparse,
            "constraints": {name: constraint.state_dict() for name, constraint in self.constraints.items()},
            "held": {name: frozen.values for name, frozen in self.frozen_tensors.items()},
            "statistics": {name: snapshot.values for name, snapshot in self.statistics.snapshots.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step_count, self.sparse = state["steps"], state["sparse"]
        for name in self.constraints.keys() & state["constraints"].keys():
            self.constraints[name].load_state_dict(state["constraints"][name])
        for name in self.frozen_tensors.keys() & state["held"].keys():
            self.frozen_tensors[name].load_values(state["held"][name])
        for name in self.statistics.snapshots.keys() & state["statistics"].keys():
            values = self.statistics.snapshots[name].values
            for key, saved in state["statistics"][name].items():
                values[key] = overlay_saved_values(values[key], saved) if isinstance(saved, Tensor) else saved
        if training_weights := state.get("training_weights"):
            self._load_training_weights(training_weights)

    def _load_training_weights(self, saved: Mapping[str, Sequence[Any]]) -> None:
        """Replaces the saved preview by the training weights. Any other weights are kept, and end the interval."""
        entries = {
            parameter: saved[name]
            for name, parameter in self._parameters.items()
            if name in saved and saved[name][0].shape == parameter.shape
        }
        is_saved_model = len(entries) == len(saved) and all(
            compute_checksum(parameter) in (checksum, compute_checksum(values))
            for parameter, (values, checksum) in entries.items()
        )
        overlay = WeightOverlay([] if is_saved_model else [*entries, *self._constraint_names])
        with overlay.redirect_writes(), use_full_precision(get_model_device(self.model).type):
            for parameter, (values, _) in entries.items():
                parameter.detach().copy_(values)
            if not is_saved_model:
                self.flush_pending_updates()

    def suspend_task(self) -> SuspendedTask:
        """Returns what a later constraint set needs to continue this task. Call it after the loop has exited."""
        names = (name for name, parameter in self._parameters.items() if parameter in self._constraint_names)
        checksums = {name: compute_checksum(self._parameters[name]) for name in names}
        return SuspendedTask(self._build_state() | {"held": {}, "statistics": {}}, checksums)

    def resume_task(self, suspended: SuspendedTask) -> None:
        """Continues the task with its reference weights, unless a constrained parameter has been edited since."""
        if all(
            name in self._parameters and compute_checksum(self._parameters[name]) == checksum
            for name, checksum in suspended.checksums.items()
        ):
            self.load_state_dict(suspended.state)


@contextmanager
def _initialize_new_rows(matrix: LayerMatrix, active_rows: Tensor) -> Iterator[None]:
    """Temporarily sets a classifier's new rows to those of a class that is never predicted.

    A constraint created inside the context takes these as its reference weights. Their logit is below the mean of the
    `active_rows` logits, so it is never the maximum. The rule determines how much of the rows' initial values remains.
    """
    is_new = ~pad_mask(active_rows, matrix.shape[0] * matrix.shape[1]).to(matrix.weight.device)
    if not is_new.any() or is_new.all():
        yield
        return
    initial_weights = matrix.read_matrix().clone()
    reference_row = initial_weights[:, ~is_new].mean(1, keepdim=True)
    if matrix.bias is not None:
        reference_row[..., -1] -= _TARGET_LOGIT_MARGIN / int((~is_new).sum())  # the mean includes the target logit
    matrix.write_matrix(torch.where(is_new[:, None], reference_row, initial_weights))
    try:
        yield
    finally:
        matrix.write_matrix(initial_weights)


def _get_parameter_signatures(parameters: Mapping[str, Tensor]) -> list[tuple[Any, ...]]:
    """Returns the properties that `to` or an assignment to `.data` can change without replacing the parameter."""
    return [(parameter.shape, parameter.dtype, parameter.device) for parameter in parameters.values()]
