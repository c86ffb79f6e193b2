"""The interface of a per-layer constraint, its composites, and the freezing of layers and tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...formats.pickle_support import collect_stored_fields
from ..layers import LayerMatrix
from ..weight_overlay import compute_checksum
from .schedule_free import LayerIterate, get_initial_iterate, get_iterate


class Constraint:
    """Constrains the updates of one layer during one experience. This base class changes nothing.

    The lifecycle methods are called in this order:

    1. `observe_gradients` and `constrain_external_edits`: when the optimizers are attached.
    2. In each step: `before_step`, the optimizer's update, `after_step`, and `accept_stage_output` if thresholding
       or a later constraint in a chain follows.
    3. At the end of an epoch, and when loaded weights replace the training weights: `flush_pending_updates` and
       `constrain_external_edits`.
    4. At the end: `flush_pending_updates`, `constrain_external_edits(before_reprojection=True)`,
       `reproject_weights` and `report`. Without thresholding, `reproject_weights` also runs periodically in training.
    5. `restore_optimizer_state`: when the constraint is rebound to new parameters, or a plugin discards it.

    A read of the model runs the methods of 3 or 4 inside `preserve_state`, on temporary copies of the weights. They
    may therefore modify in place only the weights and the tensors in `stored_fields`.

    Attributes:
        reference_weights: The layer's matrix at the start of the experience.
        iterate: The layer's state in a schedule-free optimizer, which must be constrained like the weights.
        stored_fields: Maps each key of `state_dict` to its attribute. Merged over the base classes.
    """

    iterate: LayerIterate | None = None
    stored_fields: ClassVar[dict[str, str]] = {
        "anchor": "reference_weights",
        "proposed_and_kept": "_squared_update_norms",
    }

    def __init__(self, matrix: LayerMatrix) -> None:
        self.matrix = matrix
        self.reference_weights = matrix.read_matrix().clone()
        self._squared_update_norms = self.reference_weights.new_zeros(2)

    @property
    def has_protected_subspace(self) -> bool:
        """Whether the weight change is guaranteed to be zero on some subspace."""
        return False

    def bind_schedule_free_optimizer(self, optimizer: Optimizer) -> None:
        if self.iterate is None:
            self.iterate = LayerIterate(optimizer, self.matrix)

    def observe_gradients(self, is_enabled: bool) -> None:
        """Registers or removes the constraint's gradient hooks, if it needs any."""

    def constrain_objective(self, optimizer: Optimizer) -> float:
        """Makes `.grad` the gradient of the constrained problem, and returns the term to add to the loss.

        Called after each closure call of L-BFGS, whose line search and history assume that its steps are not altered.
        """
        return 0.0

    def before_step(self, optimizer: Optimizer | None) -> None:
        """Called when the gradients are final. If `optimizer` is None, the weights are already updated."""

    def after_step(self) -> None:
        """Called after the weights are updated."""

    def accept_stage_output(self) -> None:
        """Called after a later stage has changed the weights. That change is not part of the next step.

        Unlike an external edit, it must not be filtered: that would undo the zeros of thresholding.
        """

    def flush_pending_updates(self) -> None:
        """Completes deferred work."""

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        """Constrains changes made outside a step. If `before_reprojection`, `reproject_weights` follows."""

    def reproject_weights(self, *, sparse: bool = False) -> None:
        """Enforces the invariant exactly. If `sparse`, zero weights must remain zero."""

    def restore_optimizer_state(self) -> None:
        """Reverts this constraint's changes to the optimizer's state."""

    def restore_finite_weights(self) -> None:
        """Writes the most recent finite weights that the constraint holds, and clears its non-finite statistics."""
        self.matrix.write_matrix(self.reference_weights)
        self._squared_update_norms.zero_()

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Reverts the changes of this constraint's attributes on exit, and hides the optimizer's state from it."""
        attributes = dict(vars(self))
        try:
            for name in collect_stored_fields(type(self)).values():
                if isinstance(value := attributes.get(name), Tensor) and value is not self.reference_weights:
                    setattr(self, name, value.clone())
            self.iterate = None
            yield
        finally:
            self.__dict__ = attributes

    def record_update_norms(self, proposed: Tensor, retained: Tensor) -> None:
        self._squared_update_norms += torch.stack([proposed.square().sum(), retained.square().sum()])

    def report(self) -> dict[str, float]:
        """Returns the metrics to log for the experience."""
        proposed, retained = self._squared_update_norms.tolist()
        return {"kept_share": (retained / proposed) ** 0.5} if proposed > 0 else {}

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in collect_stored_fields(type(self)).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Requires every key of `stored_fields`. A value of None leaves its attribute unchanged."""
        fields = collect_stored_fields(type(self))
        if missing := [key for key in fields if key not in state]:
            raise ValueError(
                f"The stored constraint state of '{self.matrix.layer.weight}' lacks {', '.join(missing)}. "
                "Resume with the rule that saved it, or load an earlier copy."
            )
        for key, name in fields.items():
            value, current = state[key], getattr(self, name)
            if value is not None:
                setattr(self, name, overlay_saved_values(current, value) if isinstance(current, Tensor) else value)
        if self.iterate is not None:  # the resumed optimizer's state is already constrained
            self.iterate.accept_current_values()


def overlay_saved_values(current: Tensor, saved: Tensor) -> Tensor:
    """Returns a copy of `current` with `saved` at its leading indices. A classifier may have gained rows since."""
    result = current.clone()
    result[tuple(map(slice, saved.shape))] = saved.to(current)
    return result


class ConstraintGroup:
    """Forwards each lifecycle method of `Constraint` to the members, in order."""

    def get_members(self) -> Iterable[Constraint]:
        raise NotImplementedError

    def observe_gradients(self, is_enabled: bool) -> None:
        for member in self.get_members():
            member.observe_gradients(is_enabled)

    def constrain_objective(self, optimizer: Optimizer) -> float:
        return sum(member.constrain_objective(optimizer) for member in self.get_members())

    def before_step(self, optimizer: Optimizer | None) -> None:
        for member in self.get_members():
            member.before_step(optimizer)

    def after_step(self) -> None:
        for member in self.get_members():
            member.after_step()

    def accept_stage_output(self) -> None:
        for member in self.get_members():
            member.accept_stage_output()

    def flush_pending_updates(self) -> None:
        for member in self.get_members():
            member.flush_pending_updates()

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        for member in self.get_members():
            member.constrain_external_edits(before_reprojection=before_reprojection)

    def reproject_weights(self, *, sparse: bool = False) -> None:
        for member in self.get_members():
            member.reproject_weights(sparse=sparse)

    def restore_optimizer_state(self) -> None:
        for member in self.get_members():
            member.restore_optimizer_state()

    def restore_finite_weights(self) -> None:
        for member in self.get_members():
            member.restore_finite_weights()


class CompositeConstraint(ConstraintGroup, Constraint):
    """A group on a single layer, which is itself a `Constraint`. It allocates no copy of the weights."""

    def __init__(self, constraints: Sequence[Constraint]) -> None:
        self.matrix, self.constraints = constraints[0].matrix, constraints

    def get_members(self) -> Iterable[Constraint]:
        return self.constraints

    @property
    def reference_weights(self) -> Tensor:  # type: ignore[override]
        return self.constraints[0].reference_weights

    @property
    def has_protected_subspace(self) -> bool:
        return any(member.has_protected_subspace for member in self.constraints)

    def bind_schedule_free_optimizer(self, optimizer: Optimizer) -> None:
        for member in self.constraints:
            member.bind_schedule_free_optimizer(optimizer)

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.constraints:
                stack.enter_context(member.preserve_state())
            yield

    def report(self) -> dict[str, float]:
        return {name: value for member in self.constraints for name, value in member.report().items()}


class ConstraintChain(CompositeConstraint):
    """Several constraints on one layer, each applied to the output of the previous one."""

    def __init__(self, constraints: Sequence[Constraint]) -> None:
        # A constraint with a protected subspace runs last, so that no other can violate its invariant.
        super().__init__(sorted(constraints, key=lambda member: member.has_protected_subspace))

    def _synchronize_earlier_constraints(self) -> None:
        for member in self.constraints[:-1]:
            member.accept_stage_output()

    def after_step(self) -> None:
        super().after_step()
        self._synchronize_earlier_constraints()

    def flush_pending_updates(self) -> None:
        for member in self.constraints:
            member.constrain_external_edits()  # the previous member's flush is an external edit to this one
            member.flush_pending_updates()
        self._synchronize_earlier_constraints()

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        super().constrain_external_edits(before_reprojection=before_reprojection)
        self._synchronize_earlier_constraints()

    def reproject_weights(self, *, sparse: bool = False) -> None:
        super().reproject_weights(sparse=sparse)
        self._synchronize_earlier_constraints()

    def restore_finite_weights(self) -> None:
        super().restore_finite_weights()
        self._synchronize_earlier_constraints()

    def state_dict(self) -> dict[str, Any]:
        return {"links": [member.state_dict() for member in self.constraints]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for member, member_state in zip(self.constraints, state["links"], strict=True):
            member.load_state_dict(member_state)


class FrozenTensor:
    """Stores the current values of `tensor`, or of the rows selected by the mask `rows`, to restore them."""

    def __init__(self, tensor: Tensor, rows: Tensor | None = None) -> None:
        self.tensor = tensor
        self._row_indices = None if rows is None else rows.nonzero().flatten().to(tensor.device)
        # A frozen base model would otherwise take twice the GPU memory.
        self.values = self._copy_values(tensor, tensor.device if tensor.requires_grad else torch.device("cpu"))
        self._checksum: list[int] | None = None
        self._frozen_iterate: tuple[Optimizer, Tensor] | None = None

    @property
    def is_trainable(self) -> bool:
        """Whether an optimizer step can change the tensor."""
        return self.tensor.requires_grad or self.tensor.grad is not None

    def _copy_values(self, source: Tensor, device: torch.device) -> Tensor:
        source = source.detach()
        return source.to(device, copy=True) if self._row_indices is None else source[self._row_indices]

    def _write_values(self, target: Tensor, values: Tensor) -> None:
        # Through `.data`, so that a backward pass that has saved the tensor stays valid.
        if self._row_indices is None:
            target.data.copy_(values)
        else:
            target.data.index_copy_(0, self._row_indices, values)

    def load_values(self, saved: Tensor) -> None:
        self.values, self._checksum = overlay_saved_values(self.values, saved), None

    def restore_values(self) -> None:
        self._write_values(self.tensor, self.values)

    def restore_if_changed(self) -> None:
        """Like `restore_values`, but compares checksums first if the stored values may need an upload."""
        if self.is_trainable or self._row_indices is not None or type(self.values) is not Tensor:
            self.restore_values()
        elif self._checksum is None or compute_checksum(self.tensor) != self._checksum:
            self.restore_values()
            self._checksum = compute_checksum(self.tensor)

    def bind_schedule_free_optimizer(self, optimizer: Optimizer) -> None:
        if self._frozen_iterate is None and self.is_trainable:
            initial = get_initial_iterate(optimizer, self.tensor)
            values = self.values if initial is self.tensor else self._copy_values(initial, initial.device)
            self._frozen_iterate = optimizer, values

    def restore_iterate(self) -> None:
        """Reverts the change of the tensor's state in a schedule-free optimizer."""
        if self._frozen_iterate is not None:
            optimizer, values = self._frozen_iterate
            if (iterate := get_iterate(optimizer, self.tensor)) is not None:
                self._write_values(iterate, values)

    def get_nonzero_mask(self) -> Tensor:
        """Returns the mask of the entries that are frozen at a nonzero value."""
        if self._row_indices is None:
            return (self.values != 0).to(self.tensor.device)
        return torch.zeros_like(self.tensor, dtype=torch.bool).index_copy_(0, self._row_indices, self.values != 0)


class FrozenLayerConstraint(Constraint):
    """Reverts every update of the layer."""

    @property
    def has_protected_subspace(self) -> bool:
        return True

    def after_step(self) -> None:
        self.matrix.write_matrix(self.reference_weights)
        if self.iterate is not None:
            self.iterate.filter_change(torch.zeros_like)

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        self.after_step()

    def report(self) -> dict[str, float]:
        return {"kept_share": 0.0}
