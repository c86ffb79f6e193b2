"""The gradients of a layer that is updated by something other than a torch optimizer."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..layers import LayerMatrix
from ..transient_hook import TransientHook


class GradientObserver:
    """Records a layer's gradients through tensor hooks, because a manual update may clear `.grad` before it is seen.

    Attributes:
        gradients: By index in `matrix.parameters`, the sum of the gradients since the last `pop_gradient`.
    """

    def __init__(self, matrix: LayerMatrix) -> None:
        self._matrix = matrix
        self._hooks: list[RemovableHandle] = []
        self.gradients: dict[int, Tensor] = {}

    def set_enabled(self, is_enabled: bool) -> None:
        if not is_enabled:
            self.gradients = {}
            while self._hooks:
                self._hooks.pop().remove()
        elif not self._hooks:
            self._hooks = [
                parameter.register_hook(TransientHook(partial(self._record_gradient, index)))
                for index, parameter in enumerate(self._matrix.parameters)
                if parameter.requires_grad
            ]

    def _record_gradient(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            previous = self.gradients.get(index)
            self.gradients[index] = gradient.detach() if previous is None else previous + gradient.detach()

    def pop_gradient(self) -> Tensor:
        """Returns the layer's gradient as a matrix. A nonzero `.grad` takes precedence, since it may be clipped."""
        recorded, self.gradients, parts = self.gradients, {}, []
        for index, parameter in enumerate(self._matrix.parameters):
            gradient = recorded[index] if index in recorded else torch.zeros_like(parameter)
            current = parameter.grad
            parts.append(gradient if current is None else torch.where(current.any(), current, gradient))
        return self._matrix.join_tensors(parts)
