"""The fast path for Adam: defer the projection of a Linear layer's steps, and project its inputs meanwhile.

With accepted weights A, unprojected weights W and the projector P, the layer's weights are A + (W − A)·P. Their
product with inputs X is (X − X·P)·Aᵀ + X·P·Wᵀ, which for a small batch costs less than projecting W − A. Adam's update
does not read the weights, and a decoupled weight decay commutes with P, so the result is that of projecting each step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from ..layers import append_ones_column
from ..linalg.matmul import apply_linear, multiply_rows
from ..precision import use_full_precision
from .fast_path import FastPath, PathState
from .step_projection import StepProjection

_MIN_SAVED_MULTIPLY_COUNT = 2**23  # a smaller saving is less than the Python overhead


class _ProjectedLinear(torch.autograd.Function):
    """`F.linear` with the projected weights of `owner`. Their gradient is passed on as that of `weight` and `bias`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, owner: "DeferredProjection") -> Tensor:
        ctx.save_for_backward(inputs, weight, bias)
        ctx.owner, width = owner, inputs.shape[1]
        rows = inputs if bias is None else append_ones_column(inputs)
        projected = owner.projection.spectral_filter(rows)
        outputs = apply_linear(rows - projected, owner.projection.accepted_weights[0])
        outputs += apply_linear(projected[:, :width], weight)
        return outputs if bias is None else outputs.addr_(projected[:, width], bias)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight, bias), projection, input_gradient = ctx.saved_tensors, ctx.owner.projection, None
        if ctx.needs_input_grad[0]:
            accepted, current = multiply_rows(delta, projection.accepted_weights[0]), multiply_rows(delta, weight)
            current = current if bias is None else torch.column_stack([current, delta @ bias])
            input_gradient = (accepted + projection.spectral_filter(current - accepted))[:, : inputs.shape[1]]
        return input_gradient, *ctx.owner.collect_gradients(delta, inputs), None


class DeferredProjection(FastPath):
    """In the state `FAST_STALE`, the parameters hold unprojected steps, and the module's `forward` corrects for them.

    Deferral ends for good once the weight gets a gradient from any other operation, which would read those steps.
    """

    _is_shared = False

    @staticmethod
    def supports_optimizer(projection: StepProjection, optimizer: Optimizer) -> bool:
        spectral_filter = projection.spectral_filter
        return type(optimizer) in (Adam, AdamW) and spectral_filter.is_projector and not spectral_filter.is_zero

    def _supports_options(self, options: dict[str, Any]) -> bool:
        return not self._is_shared and (not options["weight_decay"] or options["decoupled_weight_decay"])

    def intercept_forward(self) -> None:
        super().restore_forward()
        super().intercept_forward()
        if not self._is_intercepting:
            self._synchronize_projection()

    def restore_forward(self) -> None:
        self._synchronize_projection()
        super().restore_forward()

    def _is_faster(self, input: Tensor) -> bool:
        row_count, (_, output_count, width) = input.numel() // max(1, input.shape[-1]), self.matrix.shape
        filter_count = self.projection.spectral_filter.multiplies_per_row
        extra_count = row_count * (1 + input.requires_grad) * (filter_count + output_count * width)
        return output_count * filter_count - extra_count >= _MIN_SAVED_MULTIPLY_COUNT

    def _apply_fast_linear(self, rows: Tensor) -> Tensor:
        if self._state is not PathState.FAST_STALE:
            return super()._apply_fast_linear(rows)
        return _ProjectedLinear.apply(rows, self.matrix.weight, self.matrix.bias, self)

    def _run_standard_forward(self, input: Tensor) -> Tensor:
        if self._state is not PathState.FAST_STALE:
            return super()._run_standard_forward(input)
        change = self.matrix.read_matrix() - self.projection.accepted_weights
        with use_full_precision(change.device.type):
            corrections = self.matrix.split_matrix(self.projection.spectral_filter(change) - change)
        return F.linear(input, *map(torch.add, self.matrix.parameters, corrections))

    def before_step(self, optimizer: Optimizer | None) -> None:
        has_factors, self.defers_gradient = bool(self.factors), False
        self._is_shared |= has_factors and self.matrix.has_gradient()
        self._materialize_gradient(accumulate=True)
        if (
            has_factors
            and optimizer is self._optimizer
            and not self._is_shared
            and not self.projection.is_measurement_step
        ):
            self._state = PathState.FAST_STALE
        else:
            self.restore_forward()
            self.projection.before_step(optimizer)

    def _synchronize_projection(self) -> None:
        if self._state is PathState.FAST_STALE:
            with use_full_precision(self.matrix.weight.device.type):
                self.projection.project_update()
            self._state = PathState.STANDARD

    def restore_finite_weights(self) -> None:
        self._state = PathState.STANDARD
        super().restore_finite_weights()

    def state_dict(self) -> dict[str, Any]:
        return self.projection.state_dict()  # after loading, the deferred steps are projected as an external edit
