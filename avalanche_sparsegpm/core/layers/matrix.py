"""Every projectable layer as a stack of matrices that multiply rows of inputs.

A layer has one *block* per set of outputs that read the same inputs: one for `Linear`, one per group
for a convolution, three for attention's packed projection, one per expert for a mixture of
experts. A bias is the last column, with a 1 appended to the inputs.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import get_working_dtype


class Layout:
    """The mapping between a weight tensor and its matrices. Stored states refer to a layout by `name`.

    The base class is torch's default layout, (outputs, inputs, *kernel).
    """

    by_name: ClassVar[dict[str, "Layout"]] = {}
    output_axis, input_axis = 0, 1

    def __init__(self, name: str) -> None:
        self.name = name
        Layout.by_name[name] = self

    def count_outputs(self, shape: Sequence[int], blocks: int) -> int:
        """The total output count over all blocks."""
        return shape[0]

    def to_matrix(self, weight: Tensor, blocks: int) -> Tensor:
        """The weight as (blocks, outputs, inputs)."""
        return weight.reshape(blocks, len(weight) // blocks, -1)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        return matrix.reshape(shape)


class _InputsFirst(Layout):
    """(inputs, outputs per block, *kernel), as in `x @ W` and transposed convolutions."""

    output_axis, input_axis = 1, 0

    def count_outputs(self, shape: Sequence[int], blocks: int) -> int:
        return blocks * shape[1]

    def to_matrix(self, weight: Tensor, blocks: int) -> Tensor:
        return weight.unflatten(0, (blocks, -1)).transpose(1, 2).flatten(2)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        return matrix.unflatten(2, (-1, *shape[2:])).transpose(1, 2).flatten(0, 1)


class _Stacked(Layout):
    """(blocks, outputs, inputs) or (blocks, inputs, outputs), as the experts of a mixture are stored."""

    def __init__(self, name: str, output_axis: int, input_axis: int) -> None:
        super().__init__(name)
        self.output_axis, self.input_axis = output_axis, input_axis

    def count_outputs(self, shape: Sequence[int], blocks: int) -> int:
        return shape[0] * shape[self.output_axis]

    def to_matrix(self, weight: Tensor, blocks: int) -> Tensor:
        return weight.movedim(self.output_axis, 1)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        return matrix.movedim(1, self.output_axis)


STACKED_OUTPUTS_FIRST = _Stacked("stacked, outputs first", 1, 2)
STACKED_INPUTS_FIRST = _Stacked("stacked, inputs first", 2, 1)
OUTPUTS_FIRST, INPUTS_FIRST = Layout("outputs first"), _InputsFirst("inputs first")
PER_UNIT = Layout("per unit")  # a vector of scales, as a matrix with one input
NO_BIAS = ""  # sentinel bias name: the memory has a bias column, but the layer has no bias


class Layer(NamedTuple):
    """A weight and its bias, by parameter name. `width` includes the bias column."""

    weight: str
    bias: str | None
    blocks: int
    width: int
    layout_name: str = OUTPUTS_FIRST.name

    @property
    def layout(self) -> Layout:
        return Layout.by_name[self.layout_name]

    def count_outputs(self, shape: Sequence[int]) -> int:
        """The total output count over all blocks, for a weight of this `shape`."""
        return self.layout.count_outputs(shape, self.blocks)


def append_ones_column(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 1), value=1.0)


class LayerMatrix:
    """Reads and writes a layer's parameters as one tensor of shape (blocks, outputs, width).

    Args:
        bias_permanently_frozen: The bias has a column but must not be written.
    """

    def __init__(
        self, layer: Layer, weight: Tensor, bias: Tensor | None, bias_permanently_frozen: bool = False
    ) -> None:
        if layer.bias == NO_BIAS:
            bias = weight.new_zeros(layer.count_outputs(weight.shape))
        self.layer, self.weight, self.bias, self.bias_permanently_frozen = layer, weight, bias, bias_permanently_frozen
        self.shape = (layer.blocks, layer.count_outputs(weight.shape) // layer.blocks, layer.width)
        self.parameters = [weight] if bias is None else [weight, bias]
        self._layout = layer.layout

    @property
    def is_bias_frozen(self) -> bool:
        return self.bias is not None and (self.bias_permanently_frozen or not self.bias.requires_grad)

    def has_gradient(self) -> bool:
        return self.weight.grad is not None or (self.bias is not None and self.bias.grad is not None)

    def join_tensors(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins tensors shaped like `parameters` into one matrix, which may share their storage."""
        matrix = self._layout.to_matrix(parts[0].detach(), self.layer.blocks)
        if len(parts) > 1:
            matrix = torch.cat([matrix, parts[1].detach().reshape(*self.shape[:2], 1)], dim=-1)
        return matrix.to(get_working_dtype(matrix))

    def split_matrix(self, matrix: Tensor) -> list[Tensor]:
        """The inverse of `join_tensors`."""
        if self.bias is None:
            return [self._layout.from_matrix(matrix, self.weight.shape)]
        return [self._layout.from_matrix(matrix[..., :-1], self.weight.shape), matrix[..., -1].reshape(self.bias.shape)]

    def read_matrix(self) -> Tensor:
        return self.join_tensors(self.parameters)

    def write_matrix(self, matrix: Tensor) -> None:
        parts = self.split_matrix(matrix)
        self.weight.detach().copy_(parts[0])
        if self.bias is not None and not self.is_bias_frozen:
            self.bias.detach().copy_(parts[1])
