"""The fast path: project a Linear layer's inputs instead of its step.

The gradient is δᵀX, so its projection is δᵀ(X·P), which costs batch·width² instead of outputs·width².
The SGD update is linear in the gradient, so the resulting weights are the same. The preconditions are
checked on every step, and a step that fails one takes the standard path.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from ..layers import OUTPUTS_FIRST, append_ones_column
from ..linalg.matmul import apply_linear, multiply_rows
from ..linalg.spectral_filter import SpectralFilter
from ..optimizers import find_group_index
from ..torch_internals import get_step_hooks, has_gradient_hooks
from ..transient_hook import TransientHook
from .base import CompositeConstraint, Constraint
from .step_projection import StepProjection

# On a GPU, a smaller product takes less time than the Python overhead of the fast path.
_MIN_GPU_MULTIPLY_COUNT = 2**32


class _DeferredLinear(torch.autograd.Function):
    """`F.linear` whose backward pass can pass δ and X to `owner` instead of computing δᵀX."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, owner: "FastPath") -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.owner = owner
        return apply_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        input_gradient = multiply_rows(delta, weight) if ctx.needs_input_grad[0] else None
        return input_gradient, *ctx.owner.collect_gradients(delta, inputs), None


class PathState(IntEnum):
    """Whether the momentum buffers are filtered, and whether the projection's accepted weights are current.

        State               Momentum    Accepted weights  Fast step   Synchronize        Restore momentum
        STANDARD (initial)  unfiltered  current           FAST_STALE  -                  -
        FAST_STALE          filtered    stale             -           FAST_SYNCHRONIZED  STANDARD
        FAST_SYNCHRONIZED   filtered    current           FAST_STALE  -                  STANDARD

    Every use of the accepted weights synchronizes first. A standard step with a gradient restores the momentum.
    A zero filter never modifies the momentum.
    """

    STANDARD = auto()
    FAST_STALE = auto()
    FAST_SYNCHRONIZED = auto()


class FastPath(CompositeConstraint):
    """Wraps a `StepProjection`, and replaces its step by a projection of the inputs where the two are equivalent.

    Attributes:
        defers_gradient: The backward pass stores δ and X in `factors`, and leaves `.grad` unset. It is true only
            from the start of the training backward pass until the step, so other backward passes are unaffected.
    """

    def __init__(self, projection: StepProjection, module: Any, optimizer: Optimizer, group_index: int) -> None:
        super().__init__([projection])
        self.projection, self._module = projection, module
        self._optimizer, self._group_index = optimizer, group_index
        self._protected_weights: list[Tensor] | None = None
        self._state = PathState.STANDARD
        self.defers_gradient = False
        self.factors: list[tuple[Tensor, Tensor]] = []

    @staticmethod
    def supports_module(module: nn.Module | None) -> bool:
        return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward

    @staticmethod
    def supports_optimizer(projection: StepProjection, optimizer: Optimizer) -> bool:
        return type(optimizer) is SGD

    def _supports_options(self, options: dict[str, Any]) -> bool:
        return not options["weight_decay"] or (self.projection.spectral_filter.is_projector and not options["maximize"])

    @classmethod
    def wrap_constraint(cls, constraint: Constraint, module: nn.Module | None, optimizer: Optimizer) -> Constraint:
        """Returns `constraint` wrapped in this class if that is exact and faster, and otherwise unchanged."""
        matrix = constraint.matrix
        if type(constraint) is not StepProjection or not cls.supports_optimizer(constraint, optimizer):
            return constraint
        if module is None or not cls.supports_module(module):
            return constraint
        if module.weight is not matrix.weight or module.bias is not matrix.bias or matrix.bias_permanently_frozen:
            return constraint
        if matrix.layer.layout is not OUTPUTS_FIRST:
            return constraint
        if matrix.weight.dtype != constraint.reference_weights.dtype:
            return constraint
        if matrix.weight.is_cuda and matrix.weight.numel() * matrix.layer.width < _MIN_GPU_MULTIPLY_COUNT:
            return constraint
        group_indices = {find_group_index(optimizer, parameter) for parameter in matrix.parameters}
        group_index = group_indices.pop()
        return constraint if group_indices or group_index is None else cls(constraint, module, optimizer, group_index)

    def has_only_builtin_step_hooks(self) -> bool:
        return all(isinstance(hook, TransientHook) for hook in get_step_hooks(self._optimizer))

    def intercept_forward(self) -> None:
        """Overrides the module's `forward` until the step, which includes recomputation by gradient checkpointing."""
        self.defers_gradient, self.factors = False, []
        is_supported = self._supports_options(self._optimizer.param_groups[self._group_index])
        has_unhooked_gradients = all(p.requires_grad and not has_gradient_hooks(p) for p in self.matrix.parameters)
        if is_supported and has_unhooked_gradients and "forward" not in vars(self._module):
            vars(self._module)["forward"] = self._run_forward

    @property
    def _is_intercepting(self) -> bool:
        return vars(self._module).get("forward") == self._run_forward

    def restore_forward(self) -> None:
        self.defers_gradient = False
        if self._is_intercepting:
            del vars(self._module)["forward"]

    def _is_faster(self, input: Tensor) -> bool:
        """With more input rows than outputs, projecting the step is cheaper."""
        return input.numel() <= self.matrix.weight.numel() or self.projection.spectral_filter.is_zero

    def _apply_fast_linear(self, rows: Tensor) -> Tensor:
        return _DeferredLinear.apply(rows, self.matrix.weight.flatten(1), self.matrix.bias, self)

    def _run_standard_forward(self, input: Tensor) -> Tensor:
        return type(self._module).forward(self._module, input)

    def _run_forward(self, input: Tensor) -> Tensor:
        if not self._is_faster(input) or torch.is_autocast_enabled(input.device.type) or torch.compiler.is_compiling():
            return self._run_standard_forward(input)
        return self._run_fast_forward(input)

    def _run_fast_forward(self, input: Tensor) -> Tensor:
        if input.dim() == 2:
            return self._apply_fast_linear(input)
        output = self._apply_fast_linear(input.reshape(-1, input.shape[-1]))
        return output.view(*input.shape[:-1], output.shape[-1])

    def collect_gradients(self, delta: Tensor, inputs: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients of the weight and the bias, or None for both if their factors are kept instead."""
        if self.defers_gradient:
            self.factors.append((delta, inputs.detach()))
            return None, None
        return delta.T @ inputs, None if self.matrix.bias is None else delta.sum(0)

    def before_step(self, optimizer: Optimizer | None) -> None:
        """Takes a fast step from `factors`, or a standard step if anything else has contributed to the gradient."""
        is_deferred = self.defers_gradient and bool(self.factors)
        self.restore_forward()
        if len(self.factors) > 1:
            deltas, inputs = zip(*self.factors, strict=True)
            self.factors = [(torch.cat(deltas), torch.cat(inputs))]
        if self.matrix.has_gradient() or (is_deferred and optimizer not in (None, self._optimizer)):
            self._restore_momentum()
            self._materialize_gradient(accumulate=True)
        elif is_deferred:
            self._take_fast_step()
            return
        self._synchronize_projection()
        self.projection.before_step(optimizer)

    def after_step(self) -> None:
        if self._state is PathState.FAST_STALE:  # `before_step` has taken a fast step
            self.projection.step_count += 1
        else:
            self.projection.after_step()

    def _synchronize_projection(self) -> None:
        if self._state is PathState.FAST_STALE:
            self.projection.accept_current_weights()
            self._state = PathState.FAST_SYNCHRONIZED

    def flush_pending_updates(self) -> None:
        self._materialize_gradient()
        self._synchronize_projection()

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        self._synchronize_projection()
        super().constrain_external_edits(before_reprojection=before_reprojection)

    def reproject_weights(self, *, sparse: bool = False) -> None:
        self._synchronize_projection()
        super().reproject_weights(sparse=sparse)

    def restore_optimizer_state(self) -> None:
        self.restore_forward()
        self._restore_momentum()

    def restore_finite_weights(self) -> None:
        self.factors = []
        super().restore_finite_weights()

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        state, factors, self.factors = self._state, self.factors, []  # a flush would write the factors to `.grad`
        try:
            with super().preserve_state():
                yield
        finally:
            self._state, self.factors = state, factors

    def state_dict(self) -> dict[str, Any]:
        self._synchronize_projection()
        is_filtered = self._state is not PathState.STANDARD and not self.projection.spectral_filter.is_zero
        return self.projection.state_dict() | {"momentum_projected": is_filtered}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.projection.load_state_dict(state)
        self._state = PathState.FAST_SYNCHRONIZED if state.get("momentum_projected") else PathState.STANDARD

    def _take_fast_step(self) -> None:
        spectral_filter = self.projection.spectral_filter
        if spectral_filter.is_zero:
            self._state = PathState.FAST_STALE
            return
        if self._state is PathState.STANDARD:
            self._filter_momentum(spectral_filter)
        self._state = PathState.FAST_STALE
        self._take_projected_step(*self.factors[0])

    def _take_projected_step(self, delta: Tensor, inputs: Tensor) -> None:
        bias = self.matrix.bias
        rows = inputs if bias is None else append_ones_column(inputs)
        projected = self.projection.spectral_filter(rows)
        if self.projection.is_measurement_step:
            self.projection.record_update_norms(delta.T @ rows, delta.T @ projected)
        columns = [projected] if bias is None else [projected[:, :-1], projected[:, -1]]
        options = self._optimizer.param_groups[self._group_index]
        if not self._try_step_in_place(delta.T, columns, options):
            self._set_gradients([delta.T @ part for part in columns], options["weight_decay"])

    def _try_step_in_place(self, left: Tensor, columns: list[Tensor], options: dict[str, Any]) -> bool:
        """Applies plain or momentum SGD without forming the gradient, which saves two passes over memory."""
        momentum, rate = options["momentum"], -float(options["lr"])
        momentum_buffers = self._get_momentum_buffers() if momentum else columns
        if options["weight_decay"] or options["nesterov"] or options["maximize"] or momentum_buffers is None:
            return False
        if momentum and not momentum_buffers[0].is_contiguous():
            return False
        for parameter, right, momentum_buffer in zip(self.matrix.parameters, columns, momentum_buffers, strict=True):
            accumulate, shape = (Tensor.addmm_, (len(left), -1)) if right.dim() == 2 else (Tensor.addmv_, (-1,))
            if momentum:
                accumulate(momentum_buffer.view(shape), left, right, beta=momentum, alpha=1 - options["dampening"])
                parameter.detach().add_(momentum_buffer, alpha=rate)
            else:
                accumulate(parameter.detach().view(shape), left, right, alpha=rate)
        return True

    def _set_gradients(self, gradients: list[Tensor], weight_decay: float) -> None:
        if weight_decay:
            # SGD will add decay·W. The protected component of W is constant, so subtract its decay in advance.
            if self._protected_weights is None:
                reference = self.projection.reference_weights
                self._protected_weights = self.matrix.split_matrix(
                    reference - self.projection.spectral_filter(reference)
                )
            for gradient, protected in zip(gradients, self._protected_weights, strict=True):
                gradient.view(protected.shape).sub_(protected, alpha=weight_decay)
        for parameter, gradient in zip(self.matrix.parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def _materialize_gradient(self, *, accumulate: bool = False) -> None:
        """Writes the unprojected gradient δᵀX to `.grad`, or adds it if `accumulate`."""
        for delta, inputs in self.factors:
            for parameter, gradient in zip(self.matrix.parameters, (delta.T @ inputs, delta.sum(0)), strict=False):
                gradient = gradient.view_as(parameter)
                parameter.grad = gradient + parameter.grad if accumulate and parameter.grad is not None else gradient
        self.factors = []

    def _restore_momentum(self) -> None:
        """Inverts a non-projector filter on the momentum, so that the standard path does not apply it twice."""
        self._synchronize_projection()
        if self._state is not PathState.STANDARD and not self.projection.spectral_filter.is_projector:
            self._filter_momentum(self.projection.spectral_filter.compute_pseudoinverse())
        self._state = PathState.STANDARD

    def _get_momentum_buffers(self) -> list[Tensor] | None:
        buffers = [self._optimizer.state.get(p, {}).get("momentum_buffer") for p in self.matrix.parameters]
        return None if any(buffer is None for buffer in buffers) else buffers

    def _filter_momentum(self, spectral_filter: SpectralFilter) -> None:
        if buffers := self._get_momentum_buffers():
            filtered_buffers = self.matrix.split_matrix(spectral_filter(self.matrix.join_tensors(buffers)))
            for buffer, filtered in zip(buffers, filtered_buffers, strict=True):
                buffer.copy_(filtered)
