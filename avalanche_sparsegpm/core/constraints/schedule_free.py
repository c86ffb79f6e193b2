"""The second iterate of a schedule-free optimizer (Defazio et al., 2024).

Such an optimizer stores an iterate z per parameter, and its `eval` and `train` methods interpolate the weights with z.
A constraint therefore holds in both modes only if it is applied to z too.
"""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from ..layers import LayerMatrix


def is_schedule_free(optimizer: Optimizer | None) -> bool:
    return hasattr(optimizer, "eval") and hasattr(optimizer, "train")


def get_iterate(optimizer: Optimizer, parameter: Tensor) -> Tensor | None:
    """Returns z, or None before the first step of `parameter`."""
    return optimizer.state.get(parameter, {}).get("z")


def get_initial_iterate(optimizer: Optimizer, parameter: Tensor) -> Tensor:
    """Returns the values from which z may change only as the constraint allows.

    In eval mode these are the weights, so that `train` cannot move them in a protected direction. In train mode z keeps
    its offset, so that `eval` returns to the protected components of the previous task's evaluation weights.
    """
    iterate = get_iterate(optimizer, parameter)
    is_train_mode = optimizer.param_groups[0].get("train_mode", True)
    return iterate if iterate is not None and is_train_mode else parameter


class LayerIterate:
    """Reads and writes the z of one layer as a matrix. A parameter without z is read as its weights."""

    def __init__(self, optimizer: Optimizer, matrix: LayerMatrix) -> None:
        self._optimizer, self._matrix = optimizer, matrix
        self._accepted = matrix.join_tensors([get_initial_iterate(optimizer, p) for p in matrix.parameters]).clone()

    def read_matrix(self) -> Tensor:
        iterates = ((p, get_iterate(self._optimizer, p)) for p in self._matrix.parameters)
        return self._matrix.join_tensors([p if iterate is None else iterate.to(p) for p, iterate in iterates])

    def write_matrix(self, values: Tensor) -> None:
        for parameter, part in zip(self._matrix.parameters, self._matrix.split_matrix(values), strict=True):
            if (iterate := get_iterate(self._optimizer, parameter)) is not None:
                iterate.copy_(part)

    def accept_current_values(self) -> None:
        self._accepted = self.read_matrix().clone()

    def filter_change(self, apply_filter: Callable[[Tensor], Tensor]) -> None:
        """Replaces the change of z since the last call by `apply_filter(change)`."""
        if get_iterate(self._optimizer, self._matrix.weight) is not None:
            self._accepted += apply_filter(self.read_matrix() - self._accepted)
            self.write_matrix(self._accepted)
