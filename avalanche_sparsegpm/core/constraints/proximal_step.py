"""The constraint of the quadratic penalty rules: a proximal step towards the reference weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Optimizer

from ..graph_capture import reject_graph_capture
from ..layers import LayerMatrix
from ..linalg.matmul import multiply_matrices
from ..linalg.subspace import get_complement_dimension
from ..optimizers import GroupLookup, unscale_gradient
from ..tracing.model_inspection import get_layer_name
from .base import Constraint
from .external_steps import GradientObserver

_RATE_DECAY = 0.99  # per step; the averaging window must exceed the time constant of the optimizer's momentum
DEFAULT_INTERVAL = 16  # optimizer steps
# The state between two intervals. Release 0.2.0 stored no other state, and so lacks these keys.
_INTERVAL_BOUNDARY_STATE = {
    "pending_steps": 0,
    "measured_steps": 0,
    "rate_sum": 0.0,
    "has_optimizer": False,
    "external_steps": 0,
    "external_gradient_sum": None,
}


class Curvature(NamedTuple):
    """Per block: the eigenbases U (inputs) and V (outputs) of the K-FAC factors, and the EKFAC eigenvalues."""

    input_basis: Tensor
    output_basis: Tensor
    eigenvalues: Tensor

    def scale_in_eigenbasis(self, change: Tensor, coefficients: Tensor) -> Tensor:
        """Multiplies each coordinate of `change` in the Kronecker eigenbasis by its entry in `coefficients`."""
        u, v = self.input_basis, self.output_basis
        rank = u.shape[2]
        if not get_complement_dimension(u):
            return _multiply_blocks(_apply_output_filter(v, _multiply_blocks(change, u), coefficients), u.mT)
        # Apply the coefficients of U's orthogonal complement everywhere, then add the difference on U's span.
        correction = _apply_output_filter(
            v, _multiply_blocks(change, u), coefficients[..., :rank] - coefficients[..., rank:]
        )
        return _apply_output_filter(v, change, coefficients[..., rank:]) + _multiply_blocks(correction, u.mT)


def _multiply_blocks(left: Tensor, right: Tensor) -> Tensor:
    return multiply_matrices(left, right[0]) if len(right) == 1 else left @ right


def _apply_output_filter(basis: Tensor, change: Tensor, coefficients: Tensor) -> Tensor:
    """Scales each column of `change` by its `coefficients` in the output eigenbasis `basis`."""
    rank = basis.shape[2]
    if not rank:
        return change * coefficients
    coordinates = _multiply_blocks(change.mT, basis).mT
    if not get_complement_dimension(basis):
        return _multiply_blocks(basis, coordinates * coefficients)
    return change * coefficients[:, rank:] + _multiply_blocks(
        basis, coordinates * (coefficients[:, :rank] - coefficients[:, rank:])
    )


class _IdleCheck(Enum):
    """The check that an optimizer's first step without a gradient leaves the layer unchanged."""

    NOT_STARTED = auto()
    RUNNING = auto()
    DONE = auto()


class ProximalStep(Constraint):
    """The proximal operator of the penalty: with W = W₀ + V·D·Uᵀ, it sets D ← D / (1 + rate·eigenvalues).

    One proximal step covers `interval` updates, for nearly the same accuracy at a lower cost. The rate is
    known for plain SGD. Otherwise it is measured, as the norm of the weight change over that of the gradients.

    Until an optimizer has stepped the weight, each iteration with a gradient is a possible *external* step. Those of
    an interval count only if the weights have changed by its end.
    """

    stored_fields = {
        "start": "_interval_start_weights",
        "gradient_sum": "_gradient_sum",
        "step_sum": "_step_sum",
        "pending_steps": "_pending_step_count",
        "measured_steps": "_measured_step_count",
        "rate_sum": "_rate_sum",
        "has_optimizer": "_has_optimizer",
        "external_steps": "_external_step_count",
        "external_gradient_sum": "_external_gradient_sum",
    }

    def __init__(self, matrix: LayerMatrix, curvature: Curvature, interval: int = DEFAULT_INTERVAL) -> None:
        super().__init__(matrix)
        self._curvature, self._interval = curvature, interval
        self._group_lookup, self._observer = GroupLookup(matrix.weight), GradientObserver(matrix)
        self._pending_step_count = self._measured_step_count = self._external_step_count = 0
        self._rate_sum = 0.0
        self._interval_start_weights = self.reference_weights.clone()  # always finite
        self._gradient_sum: Tensor | None = None
        self._step_sum: Tensor | None = None
        self._external_gradient_sum: Tensor | None = None
        self._bias_before_step: Tensor | None = None
        self._has_optimizer = False
        self._idle_check = _IdleCheck.NOT_STARTED

    def observe_gradients(self, is_enabled: bool) -> None:
        self._observer.set_enabled(is_enabled and not self._has_optimizer)

    def _compute_penalty_and_gradient(self) -> tuple[Tensor, Tensor]:
        change = self.matrix.read_matrix() - self.reference_weights
        gradient = self._curvature.scale_in_eigenbasis(change, self._curvature.eigenvalues)
        return (change * gradient).sum() / 2, gradient

    def constrain_objective(self, optimizer: Optimizer) -> float:
        if self.matrix.weight.grad is None or self._group_lookup.find_group(optimizer) is None:
            return 0.0
        penalty, gradient = self._compute_penalty_and_gradient()
        for parameter, part in zip(self.matrix.parameters, self.matrix.split_matrix(gradient), strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(part)
        return float(penalty)

    def before_step(self, optimizer: Optimizer | None) -> None:
        reject_graph_capture("The proximal step of Kronecker and Retention")
        weight, bias = self.matrix.weight, self.matrix.bias
        group = None if optimizer is None else self._group_lookup.find_group(optimizer)
        if group is not None and weight.grad is not None:
            self._count_optimizer_step(optimizer, group, weight.grad)
        elif not weight.requires_grad:
            if optimizer is not None and bias is not None and bias.grad is not None and self._bias_before_step is None:
                self._bias_before_step = bias.detach().clone()  # the operator needs to change the weight too
        elif self._observer.gradients or (optimizer is None and weight.grad is not None):
            self._count_external_step()
        elif self._is_between_intervals:
            if optimizer is None and self._has_changed():
                self._reject_update_without_gradient()
            if group is not None and not self._has_optimizer and self._idle_check is _IdleCheck.NOT_STARTED:
                self._idle_check = _IdleCheck.RUNNING
                self._start_interval()

    @property
    def _is_between_intervals(self) -> bool:
        return not (self._pending_step_count or self._external_step_count)

    def _has_changed(self) -> bool:
        return not torch.equal(self.matrix.read_matrix(), self._interval_start_weights)

    def _start_interval(self) -> None:
        weights, start = self.matrix.read_matrix(), self._interval_start_weights
        torch.where(weights.sum().abs() < torch.inf, weights, start, out=start)

    def _count_optimizer_step(self, optimizer: Optimizer | None, group: dict[str, Any], gradient: Tensor) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            self._observer.set_enabled(False)
            if self._external_step_count <= 1:  # another optimizer's step in this iteration may have counted one
                self._external_step_count, self._external_gradient_sum = 0, None
            self._confirm_external_steps()
        if not self._pending_step_count:
            self._start_interval()
        if type(optimizer) is SGD:
            self._pending_step_count += 1
            self._rate_sum += _compute_effective_sgd_rate(group)
        elif not isinstance(optimizer, LBFGS):  # its objective includes the penalty
            self._count_measured_steps(unscale_gradient(optimizer, gradient), 1)

    def _count_measured_steps(self, gradient_sum: Tensor, step_count: int) -> None:
        if self._gradient_sum is None:
            self._gradient_sum, self._step_sum = self.reference_weights.new_zeros(2, *gradient_sum.shape)
        self._gradient_sum += gradient_sum
        self._pending_step_count += step_count
        self._measured_step_count += step_count

    def _count_external_step(self) -> None:
        if self._external_gradient_sum is None:
            self._external_gradient_sum = torch.zeros_like(self.reference_weights)
        self._external_gradient_sum += self._observer.pop_gradient()
        self._external_step_count += 1

    def _confirm_external_steps(self) -> None:
        """Makes the external steps pending if they have changed the weights, and otherwise discards them."""
        if self._observer.gradients:
            self._count_external_step()
        step_count, gradient_sum = self._external_step_count, self._external_gradient_sum
        self._external_step_count, self._external_gradient_sum = 0, None
        if gradient_sum is None:
            return
        changes = self.matrix.split_matrix(self.matrix.read_matrix() - self._interval_start_weights)
        gradients = self.matrix.split_matrix(gradient_sum)
        if changes[0].any():
            self._count_measured_steps(gradients[0], step_count)
        elif changes[-1].any():  # only the bias is updated
            self._pending_step_count += step_count
            self._rate_sum += step_count * float((changes[-1].norm() / gradients[-1].norm()).nan_to_num(0, 0))

    def _reject_update_without_gradient(self) -> NoReturn:
        raise ValueError(
            f"Layer '{get_layer_name(self.matrix.layer.weight)}' was updated without a gradient, so this rule cannot "
            "estimate the learning rate for its proximal step. Train it by backpropagation, or use Hard, Scaled or "
            "Ridge."
        )

    def after_step(self) -> None:
        if self._bias_before_step is not None:
            self.matrix.parameters[-1].detach().copy_(self._bias_before_step)
            self._bias_before_step = None
        if self._idle_check is _IdleCheck.RUNNING:
            self._idle_check = _IdleCheck.DONE
            if self._is_between_intervals and not self._observer.gradients and self._has_changed():
                self._reject_update_without_gradient()
        if self._pending_step_count + self._external_step_count >= self._interval:
            self.flush_pending_updates()

    def accept_stage_output(self) -> None:
        if self._is_between_intervals and not self._observer.gradients:
            self._start_interval()

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        self.accept_stage_output()  # the next proximal step penalizes an edit like any other change

    def _estimate_cumulative_rate(self, proposed: Tensor) -> float | Tensor:
        """Returns the sum of the effective learning rates since the last proximal step."""
        if not self._measured_step_count or self._gradient_sum is None or self._step_sum is None:
            return self._rate_sum
        self._step_sum += self.matrix.split_matrix(proposed)[0]
        rate = self._measured_step_count * (self._step_sum.norm() / self._gradient_sum.norm()).nan_to_num(0, 0)
        for total in (self._step_sum, self._gradient_sum):
            total.mul_(_RATE_DECAY**self._measured_step_count)
        return rate + self._rate_sum

    def _apply_proximal_operator(self, weights: Tensor, rate: float | Tensor) -> Tensor:
        coefficients = (1 + rate * self._curvature.eigenvalues).reciprocal_()
        return self.reference_weights + self._curvature.scale_in_eigenbasis(
            weights - self.reference_weights, coefficients
        )

    def flush_pending_updates(self) -> None:
        self._confirm_external_steps()
        if not self._pending_step_count:
            return
        weights = self.matrix.read_matrix()
        proposed = weights - self._interval_start_weights
        rate = self._estimate_cumulative_rate(proposed)
        new_weights = self._apply_proximal_operator(weights, rate)
        self.record_update_norms(proposed, new_weights - self._interval_start_weights)
        self.matrix.write_matrix(new_weights)
        if self.iterate is not None:
            self.iterate.write_matrix(self._apply_proximal_operator(self.iterate.read_matrix(), rate))
        self._pending_step_count, self._measured_step_count, self._rate_sum = 0, 0, 0.0
        if not self._has_optimizer:  # otherwise its next step starts the interval
            self._start_interval()

    def restore_finite_weights(self) -> None:
        super().restore_finite_weights()
        self.matrix.write_matrix(self._interval_start_weights)
        self._pending_step_count = self._measured_step_count = self._external_step_count = 0
        self._gradient_sum = self._step_sum = self._external_gradient_sum = None
        self._rate_sum, self._observer.gradients = 0.0, {}

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        gradients = self._observer.gradients
        try:
            with super().preserve_state():
                yield
        finally:
            self._observer.gradients = gradients

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state.keys() & _INTERVAL_BOUNDARY_STATE.keys():
            state = {**state, **_INTERVAL_BOUNDARY_STATE}
        if state.get("gradient_sum") is not None:
            self._gradient_sum, self._step_sum = self.reference_weights.new_zeros(2, *self.matrix.weight.shape)
        if state.get("external_gradient_sum") is not None:
            self._external_gradient_sum = torch.zeros_like(self.reference_weights)
        super().load_state_dict(state)


def _compute_effective_sgd_rate(group: dict[str, Any]) -> float:
    """Returns SGD's total displacement per unit of gradient, including momentum."""
    momentum = group["momentum"]
    return float(group["lr"]) * ((1 - group["dampening"]) / (1 - momentum) if momentum else 1)
