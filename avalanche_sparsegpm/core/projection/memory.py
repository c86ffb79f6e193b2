"""The projection memory: the per-layer state that protects earlier experiences."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...argument_validation import create_unknown_name_error, validate_integer, validate_number
from ...formats.pickle_support import Stored
from ...formats.state_utils import copy_to_cpu, report_corrupt_state
from ...formats.versions import create_header, read_versioned_state
from ..curvature.capture import Capture
from ..curvature.context import State
from ..layers import PER_UNIT, LayerMatrix
from ..linalg.covariance import require_finite
from ..precision import get_working_dtype, use_full_precision
from ..rules.base import Rule, cast_state
from ..step_coordinator import coordinate_plain_loop, get_active_coordinator, validate_optimizer
from ..tracing.dataflow_graph import DataflowGraph
from ..tracing.forward_pass import Forward
from ..tracing.model_fingerprint import ModelFingerprint
from ..tracing.model_inspection import (
    Patterns,
    get_layer_name,
    get_logical_shape,
    get_model_device,
    get_named_parameters,
    get_named_tensors,
    normalize_patterns,
)
from ..underfitting import UnderfittingMonitor
from ..user_warnings import WarningRegistry
from .added_parameters import find_used_parameters, protect_added_parameters
from .capture_view import expose_base_weights
from .constraint_set import ConstraintSet, SuspendedTask
from .coverage import Coverage
from .diagnostics import warn_blocked_adapters, warn_degenerate_ranks, warn_frozen_parameters, warn_head_changes
from .layer_selection import select_layers
from .loop_monitor import LoopMonitor
from .memory_budget import Forecast, forecast_bytes
from .memory_snapshot import MemorySnapshot, find_new_names
from .memory_validation import validate_consistency
from .merged_adapters import unmerge_temporarily
from .output_probe import OutputProbe
from .protection_plan import UNUSED, ProtectionPlan
from .replaced_heads import HeadChanges, apply_head_changes, find_head_changes

_FORMAT = "projection memory"
_HEAD_PARTS = ("weight", "bias")
_STATE_KEYS = ("rule", "experiences", "states", "identity", *Coverage().state_dict())


class ProjectionMemory(Stored):
    """Gradient projection for any torch model and optimizer.

    Train each task inside `with memory.protecting(model, optimizer):`, then call `update`.

    Args:
        rule: `Retention`, `Hard`, `Scaled`, `Ridge`, `Kronecker` or a user-defined rule.
        free: Shell-style patterns for parameters or modules to leave unconstrained.
        capture_frozen: Also capture layers that cannot train now, so that they can learn once they are unfrozen or
            get an adapter. Otherwise they stay frozen.

    Attributes:
        experiences: The number of protected experiences.
        states: The rule's state, by weight name and then by block.

    Raises:
        TypeError: `rule` is not a rule object.
    """

    stored_type = "ProjectionMemory"
    stored_fields = {"rule": "rule", "free": "free", "capture_frozen": "capture_frozen", "_notices": "_warnings"}
    not_stored = (
        "experiences",
        "coverage",
        "states",
        "fingerprint",
        "_active_context",
        "_traced_names",
        "_suspended_task",
    )

    capture_frozen = False
    _active_context: ExitStack | None = None
    _suspended_task: SuspendedTask | None = None  # lets a loop that restarts keep its reference weights
    _traced_names: frozenset[str] = frozenset()  # the parameters that a pass in this experience has used

    def __init__(self, rule: Rule, *, free: Patterns = (), capture_frozen: bool = False) -> None:
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be a rule object such as Ridge(strength=1), not {rule!r}.")
        self.rule, self.free, self.capture_frozen = rule, normalize_patterns(free), capture_frozen
        self.reset()

    def reset(self) -> None:
        """Clears the memory, for use with a new model."""
        self.end()
        self._discard_suspended_task()
        self.experiences = 0
        self.coverage = Coverage()
        self.states: dict[str, list[State]] = {}
        self.fingerprint = ModelFingerprint()
        self._warnings = WarningRegistry()

    def accept(self, model: nn.Module) -> None:
        """Accepts `model` as the protected model, regardless of changes to its weights.

        From now on, each layer's current outputs on its earlier inputs are protected.

        Args:
            model: The same network, with weights that you have edited.

        Raises:
            ValueError: Its shapes do not match the memory.
        """
        _, changes = self._match_heads(model)
        resized = [name for name in changes.replaced if not self._has_compatible_shape(model, name)]
        snapshot = apply_head_changes(self._create_snapshot(), changes._replace(replaced=resized), model)
        self.coverage, self.states = snapshot.coverage, snapshot.states
        self.fingerprint.accept_edited_weights(model, self.coverage.shapes)
        self._discard_suspended_task()

    def has_replaced_head(self, model: nn.Module) -> bool:
        return bool(self._match_heads(model)[1].replaced)

    def release_head(self, model: nn.Module, weight_name: str) -> None:
        """Drops the state of a head that the caller knows to be replaced. The next `update` protects the new one."""
        changes = HeadChanges([weight_name] * (weight_name in self.coverage.layers), [], set(), [], [])
        snapshot = apply_head_changes(self._create_snapshot(), changes, model)
        self.coverage, self.states = snapshot.coverage, snapshot.states
        warn_head_changes(changes)

    def _has_compatible_shape(self, model: nn.Module, name: str) -> bool:
        return self.coverage.is_compatible_shape(name, get_logical_shape(get_named_tensors(model)[name]))

    def _create_snapshot(self, strength: float = 1.0) -> MemorySnapshot:
        rule = self.rule if strength == 1 else self.rule.scale_penalty(strength)
        return MemorySnapshot(rule, self.free, self.capture_frozen, self.experiences, self.coverage, self.states)

    def _match_heads(self, model: nn.Module) -> tuple[MemorySnapshot, HeadChanges]:
        """Returns the memory as it applies to the current heads of `model`. Raises if any other shape differs."""
        self._update_parameter_names(model)
        changes = find_head_changes(self._create_snapshot(), self.fingerprint, model)
        snapshot = apply_head_changes(self._create_snapshot(), changes, model)
        snapshot.coverage.validate_tensors(get_named_tensors(model))
        return snapshot, changes

    def _match_model(self, model: nn.Module) -> tuple[MemorySnapshot, HeadChanges]:
        """As `_match_heads`, but also raises if the other weights are not the protected ones."""
        snapshot, changes = self._match_heads(model)
        self.fingerprint.check_model(model, ignored={*changes.replaced, *changes.free})
        return snapshot, changes

    @contextmanager
    def _open_capture(
        self, model: nn.Module, batches: Iterable[Any], forward: Forward | None, **options: Any
    ) -> Iterator[tuple[MemorySnapshot, Capture]]:
        snapshot, _ = self._match_model(model)
        options |= {"scales": self.rule.supports_norm_scales, "adapters": snapshot.coverage.adapters}
        with expose_base_weights(model):
            yield snapshot, Capture(model, batches, forward, **options)

    def preview_coverage(self, model: nn.Module, batch: Any, forward: Forward | None = None) -> Coverage:
        """Returns the coverage that `update` would give on `batch`. Raises if the settings do not match `model`."""
        with self._open_capture(model, [batch], forward) as (snapshot, capture):
            return select_layers(snapshot, capture, {}, capture_inputs=False)[0]

    def forecast_size(self, model: nn.Module, batch: Any, forward: Forward | None = None) -> tuple[Coverage, Forecast]:
        """Returns the result of `preview_coverage`, and the estimated size of the memory in bytes."""
        with self._open_capture(model, [batch], forward) as (snapshot, capture):
            coverage = select_layers(snapshot, capture, {}, capture_inputs=False)[0]
            return coverage, forecast_bytes(self.rule, list(coverage.layers.values()), capture)

    def update(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        forward: Forward | None = None,
        unused_rows: Mapping[str, Tensor] | None = None,
        outputs_are_logits: bool | Callable[[], bool] = False,
    ) -> None:
        """Protects the model's current outputs on `batches`. On any error the memory is unchanged.

        Args:
            model: The model, as trained on the task.
            batches: Model inputs: tensors, tuples of arguments or mappings of keyword arguments.
            forward: Runs the model on a batch, for batches of any other type.
            unused_rows: By the name of each growing head's weight, the mask of its rows that are not yet in use.
            outputs_are_logits: The model is trained with cross-entropy.

        Raises:
            ValueError: There are no samples, values are not finite, or `model` is not the protected model.
        """
        self.end()
        if (coordinator := get_active_coordinator(model)) is not None:
            coordinator.finalize_weights()
        with self._open_capture(model, batches, forward, outputs_are_logits=outputs_are_logits) as (snapshot, capture):
            capture.ranks.broadcast_tensors(model.buffers())  # as DDP will before its next pass
            coverage, contexts = select_layers(snapshot, capture, unused_rows or {}, capture_inputs=True)
            with use_full_precision(get_model_device(model).type):
                learned = capture.ranks.broadcast_object(self.rule.learn(snapshot.states, contexts, capture))
        states = dict(snapshot.states)
        for name in list(learned):
            weight = capture.tensors[name]
            require_finite(weight, f"The weights of layer '{get_layer_name(name)}'")
            states[name] = [
                cast_state(state, weight.new_empty(0, dtype=get_working_dtype(weight))) for state in learned.pop(name)
            ]
        states = {name: states[name] for name in coverage.layers}
        vars(self).update(states=states, coverage=coverage, experiences=self.experiences + 1)  # atomic
        self._discard_suspended_task()
        plan = self.create_protection_plan(model)
        head = plan.peft.base_weights.get(capture.last_layer or "", [capture.last_layer])[0]
        self.fingerprint.accept_weights(model, self.coverage.shapes, head)
        warn_frozen_parameters(self._warnings, plan)
        warn_degenerate_ranks(self._warnings, self.coverage, self.summary(), capture.sample_count)

    def _update_parameter_names(self, model: nn.Module) -> None:
        """Follows the tensors that PEFT has renamed or copied in `model`."""
        snapshot, fingerprint = self._create_snapshot(), self.fingerprint
        if new_names := find_new_names(self.coverage, model):
            superseded_names = self.coverage.find_superseded_names(new_names)
            snapshot = snapshot.rename_tensors(new_names)
            fingerprint = fingerprint.rename_weights(new_names, removed=superseded_names)
        if snapshot.coverage.shapes and snapshot.coverage.shapes.keys() <= get_named_tensors(model).keys():
            snapshot, sources = snapshot.extend_to_copies(model)
            self.coverage, self.states = snapshot.coverage, snapshot.states
            self.fingerprint = fingerprint.copy_weights(sources) if sources else fingerprint

    def meet_newcomers(self, model: nn.Module, run: Callable[[], Any]) -> bool:
        """Protects earlier tasks' outputs from parameters that were added since the last update, such as an adapter's.

        `protecting` and the plugins call this themselves.

        Args:
            model: The protected model.
            run: Calls the model on a batch of the new data.

        Returns:
            Whether the memory has changed.
        """
        if not self.experiences:
            return False
        previous_coverage, plan = self.coverage, self.create_protection_plan(model)
        parameters = get_named_parameters(model)
        added_names = self._find_uncovered_parameters(plan).keys()
        layers = [name for name, layer in self.coverage.layers.items() if layer.layout is not PER_UNIT]
        matrices = (parameters[name] for name in layers if name in parameters)
        if added_names or not all(matrix[0].any() or matrix.any() for matrix in matrices):
            graph = DataflowGraph(model, run)
            self._traced_names |= find_used_parameters(graph)
            self.coverage, self.states = protect_added_parameters(
                model, graph, set(added_names), self.coverage, self.states, self.rule
            )
            plan = self.create_protection_plan(model)
        warn_frozen_parameters(self._warnings, plan)
        return self.coverage is not previous_coverage

    def _find_uncovered_parameters(self, plan: ProtectionPlan) -> dict[str, Tensor]:
        """Returns the parameters that only a traced pass can show to be free. A replaced head is known to be."""
        heads = {f"{name.removesuffix('weight')}{part}" for name in self.fingerprint.head_names for part in _HEAD_PARTS}
        parameters = get_named_parameters(plan.model)
        return {name: p for name, p in parameters.items() if plan.entries[name] == UNUSED and name not in heads}

    def _find_untraced_parameters(self, model: nn.Module) -> dict[str, Tensor]:
        uncovered = self._find_uncovered_parameters(self.create_protection_plan(model)) if self.experiences else {}
        return {
            name: parameter
            for name, parameter in uncovered.items()
            if parameter.requires_grad and name not in self._traced_names and not nn.parameter.is_lazy(parameter)
        }

    def _find_free_names(self, model: nn.Module) -> set[str]:
        return {name for name, treatment in self.treatment(model).items() if treatment == "free"}

    def _extend_snapshot(self, model: nn.Module, strength: float, run: Callable[[], Any]) -> MemorySnapshot | None:
        """Calls `meet_newcomers`, and returns a new snapshot if the memory has changed."""
        return self._create_snapshot(strength) if self.meet_newcomers(model, run) else None

    def treatment(self, model: nn.Module, coverage: Coverage | None = None) -> dict[str, str]:
        """Returns the treatment of each parameter and running statistic.

        Args:
            model: The protected model.
            coverage: From `preview_coverage`, instead of the current coverage.

        Returns:
            By name: "projected", "frozen" or "free".
        """
        self._update_parameter_names(model)
        return ProtectionPlan(coverage or self.coverage, model, self.free).treatment

    def summary(self) -> dict[str, dict[str, float]]:
        """Summarizes how much of each layer's input space is protected.

        Returns:
            By layer, metrics such as its rank and free fraction, averaged over its blocks.
        """
        summaries = {}
        for name, blocks in self.states.items():
            block_metrics = [self.rule.summary(state) for state in blocks]
            summaries[get_layer_name(name)] = {
                key: sum(metrics[key] for metrics in block_metrics) / len(blocks) for key in block_metrics[0]
            }
        return summaries

    def basis(self, layer: str, block: int = 0) -> Tensor | None:
        """Returns a basis of a layer's protected subspace, on which its weights cannot change.

        Args:
            layer: The layer's name, as in `summary`.
            block: The group index in a grouped convolution.

        Returns:
            Orthonormal columns, or None if the rule has no protected subspace. The bias is the last coordinate.

        Raises:
            ValueError: The memory has no such layer.
        """
        for name, blocks in self.states.items():
            if layer in (name, get_layer_name(name)):
                return self.rule.get_protected_basis(blocks[block])
        raise create_unknown_name_error("layer", layer, map(get_layer_name, self.states))

    def count_free_directions(self, model: nn.Module) -> dict[str, int]:
        """By weight name, a lower bound on the number of unprotected directions within the current support."""
        parameters, counts = get_named_parameters(model), {}
        for name, layer in self.coverage.layers.items():
            if name not in parameters:  # it is quantized
                continue
            bases = [self.rule.get_protected_basis(state) for state in self.states[name]]
            ranks = torch.tensor([[0 if basis is None else basis.shape[1]] for basis in bases])
            support_sizes = (
                LayerMatrix(layer, parameters[name], parameters.get(layer.bias or "")).read_matrix().ne(0).sum(2)
            )
            counts[name] = int((support_sizes.cpu() - ranks).clamp(min=0).sum())
        return counts

    def check_shapes(self, model: nn.Module) -> None:
        """Raises if the shapes in `model` do not match the memory, apart from those of its head and of `free`."""
        self._match_heads(model)

    def check_model(self, model: nn.Module) -> None:
        """Raises if `model` is not the protected model."""
        self._match_model(model)

    def create_protection_plan(self, model: nn.Module) -> ProtectionPlan:
        self._update_parameter_names(model)
        return ProtectionPlan(self.coverage, model, self.free)

    def _create_shallow_copy(self) -> "ProjectionMemory":
        """Unlike `copy.copy`, bypasses `__getstate__`, which would serialize the state."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def create_constraint_set(self, model: nn.Module, optimizer: Optimizer, strength: float = 1.0) -> ConstraintSet:
        """Returns constraints with the current weights as reference, without modifying the memory.

        `model` must have passed `check_model`.
        """
        return ConstraintSet(
            self._create_snapshot(strength),
            model,
            optimizer,
            extend_memory=partial(self._extend_snapshot, model, strength),
            count_free_directions=partial(self.count_free_directions, model),
        )

    def start_experience(self, model: nn.Module, optimizer: Optimizer, strength: float = 1.0) -> ConstraintSet:
        """Records the start of an experience in the memory, and returns the constraint set for it.

        It records the fingerprint of an untrained model, and marks new classifier rows as initialized.
        """
        snapshot, changes = self._match_model(model)
        self.coverage, self.states, self._traced_names = snapshot.coverage, snapshot.states, frozenset()
        self.fingerprint.mark_training_started()
        warn_head_changes(changes)
        if not self.experiences:
            self.fingerprint.record_untrained_weights(model)
        constraint_set = self.create_constraint_set(model, optimizer, strength)
        self.mark_rows_initialized(model)  # only the first constraint set may initialize a new row
        plan = self.create_protection_plan(model)
        warn_frozen_parameters(self._warnings, plan)
        warn_blocked_adapters(self._warnings, plan, constraint_set.constraints)
        return constraint_set

    def mark_rows_initialized(self, model: nn.Module) -> None:
        """Marks a classifier's added rows as active, so that later constraints use their values as reference."""
        coverage, tensors = self.coverage, get_named_tensors(model)
        shapes = {name: get_logical_shape(tensors[name]) for name in coverage.shapes}
        # A head that has shrunk keeps its stored shape until `start_experience` adapts its state.
        shapes |= {
            name: old for name, old in coverage.shapes.items() if not coverage.is_compatible_shape(name, shapes[name])
        }
        rows = {
            name: torch.ones(layer.count_outputs(shapes[name]), dtype=torch.bool)
            for name, layer in coverage.layers.items()
        }
        self.coverage = replace(coverage, active_rows=rows, shapes=shapes)

    @contextmanager
    def protecting(
        self, model: nn.Module, optimizer: Optimizer, resumed: Mapping[str, Any] | None = None, *, strength: float = 1.0
    ) -> Iterator[ConstraintSet]:
        """Constrains every weight update inside this context, including when an exception ends it.

        Args:
            model: The protected model.
            optimizer: The optimizer that trains it.
            resumed: The `state_dict` of an earlier context's constraint set, to resume the same task.
            strength: Multiplies the penalty of `Retention` or `Kronecker` during this task.

        Yields:
            The constraint set, whose `state_dict` lets you resume in the middle of a task.

        Raises:
            ValueError: `model` is not the protected model.
            RuntimeError: At the exit, outputs have changed on a subspace that the rule protects exactly.
        """
        validate_optimizer(optimizer)
        self.end()
        strength = validate_number("strength", strength, "[0, inf)")
        underfitting_monitor = UnderfittingMonitor(model, is_resumed=resumed is not None)
        # `finalization` exits last, so that the weights are finalized and verified with every adapter unmerged.
        with ExitStack() as finalization, ExitStack() as hooks:
            with unmerge_temporarily(model):
                constraint_set = self.start_experience(model, optimizer, strength)
                if resumed is not None:
                    constraint_set.load_state_dict(resumed)
                elif self._suspended_task is not None:
                    constraint_set.resume_task(self._suspended_task)
                self._discard_suspended_task()
                finalization.callback(self._suspend_task, constraint_set)
                finders = partial(self._find_untraced_parameters, model), partial(self._find_free_names, model)
                monitor = hooks.enter_context(LoopMonitor(constraint_set, optimizer, *finders))
                hooks.enter_context(underfitting_monitor.register_hook())
                hooks.enter_context(coordinate_plain_loop(model, optimizer, constraint_set=constraint_set))
                probe = OutputProbe(self._create_snapshot(), model, self.treatment(model))
            try:
                yield constraint_set
            finally:
                finalization.enter_context(monitor.prepare_finalization())
            hooks.close()
            metrics = constraint_set.report()
            probe.verify_outputs()
        underfitting_monitor.warn_if_overconstrained(metrics)

    def _suspend_task(self, constraint_set: ConstraintSet) -> None:
        self._update_parameter_names(constraint_set.model)
        self.fingerprint.accept_weights(constraint_set.model, self.coverage.shapes)
        self._suspended_task = constraint_set.suspend_task()

    def _discard_suspended_task(self) -> None:
        vars(self).pop("_suspended_task", None)  # the class default keeps the checksum of a new memory stable

    def begin(
        self, model: nn.Module, optimizer: Optimizer, resumed: Mapping[str, Any] | None = None, *, strength: float = 1.0
    ) -> ConstraintSet:
        """Enters `protecting`, for a training loop that only offers callbacks. `end` and `update` exit it.

        The arguments and errors are as for `protecting`.

        Returns:
            The constraint set, as `protecting` yields it.
        """
        context = ExitStack()
        constraint_set = context.enter_context(self.protecting(model, optimizer, resumed, strength=strength))
        self._active_context = context
        return constraint_set

    @property
    def in_progress(self) -> bool:
        """Whether `begin` has been called and not yet `end`."""
        return self._active_context is not None

    def end(self) -> None:
        """Exits the context that `begin` entered, if any."""
        context, self._active_context = self._active_context, None
        if context is not None:
            context.close()

    def _build_state(self) -> dict[str, Any]:
        learned = {"experiences": self.experiences, "states": self.states, "identity": self.fingerprint.state_dict()}
        return create_header(_FORMAT) | {"rule": self.rule.get_stored_name()} | self.coverage.state_dict() | learned

    def state_dict(self) -> dict[str, Any]:
        """Returns the learned state, as CPU tensors and plain values. The settings are not included."""
        return copy_to_cpu(self._build_state())

    def load_state_dict(self, state: Mapping[str, Any], model: nn.Module | None = None) -> None:
        """Replaces the memory.

        Args:
            state: From `state_dict`.
            model: A model to check the state against.

        Raises:
            ValueError: The state is corrupt, is from another rule or a newer release, or does not match
                `model`. The memory is then unchanged.
        """
        state = read_versioned_state(state, _FORMAT, _STATE_KEYS)
        if state["rule"] != self.rule.get_stored_name():
            raise ValueError(f"This state was created by the rule {state['rule']}, not {self.rule.get_stored_name()}.")
        loaded = self._create_shallow_copy()
        with report_corrupt_state(_FORMAT):
            loaded._assign_state(copy_to_cpu(state))
            validate_consistency(loaded.coverage, loaded.states, self.rule)
        if model is not None:
            loaded.check_shapes(model)
        vars(self).update(vars(loaded))
        self._discard_suspended_task()

    def _assign_state(self, state: Mapping[str, Any]) -> None:
        self.experiences = validate_integer("experiences", state["experiences"], 0)
        self.coverage, self.states = Coverage.from_state_dict(state), state["states"]
        self.fingerprint = ModelFingerprint.from_state_dict(state["identity"])

    def get_stored_attributes(self) -> dict[str, Any]:
        return super().get_stored_attributes() | {"state": self._build_state()}

    def restore_attributes(self, attributes: dict[str, Any]) -> None:
        self._assign_state(read_versioned_state(attributes.pop("state"), _FORMAT))
        super().restore_attributes(attributes)
