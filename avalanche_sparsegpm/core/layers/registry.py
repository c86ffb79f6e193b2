"""The registry of layer kinds, used by capture, gate site selection, thresholding and MAC counting."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from torch import Tensor

from .matrix import OUTPUTS_FIRST, Layout

Function = Callable[..., Any]


@dataclass
class Product:
    """One application of a weight to a batch whose last axis holds the inputs.

    A layer kind with another input layout overrides `input_rows` and `output_rows`.

    Attributes:
        block: The index of the block that this product covers, or None for all blocks.
    """

    inputs: Tensor
    weight: Tensor
    bias: Tensor | None = None
    layout: Layout = OUTPUTS_FIRST
    blocks: int = 1
    block: int | None = None

    @property
    def covered(self) -> slice:
        return slice(None) if self.block is None else slice(self.block, self.block + 1)

    @property
    def outputs(self) -> int:
        return self.layout.count_outputs(self.weight.shape, self.blocks)

    @property
    def width(self) -> int:
        """The number of inputs to each output."""
        return self.weight.numel() // self.outputs

    def geometry(self) -> Any:
        """A key: products of equal class and geometry yield the same rows from the same inputs."""
        return self.width

    def row_count(self) -> int:
        return sum(rows.shape[1] * rows.shape[2] for rows in self.input_rows())

    def rows_at(self, indices: Tensor) -> Iterator[Tensor]:
        """Chunks of shape (blocks, rows, inputs) with the rows at `indices`, flat over samples and positions."""
        (rows,) = self.input_rows()
        yield rows.flatten(1, 2)[:, indices]

    def input_rows(self) -> Iterator[Tensor]:
        """Chunks of shape (blocks, samples, positions, inputs), small enough to bound peak memory."""
        yield _reshape_to_rows(self.inputs.detach())

    def output_rows(self, outputs: Tensor) -> Tensor:
        """Reshapes a tensor shaped like the layer's output to (blocks, samples, positions, outputs)."""
        return _reshape_to_rows(outputs)

    def multiplications(self, *, skip_zero_inputs: bool) -> int:
        """The number of scalar multiplications of a nonzero weight by an input."""
        weights_per_input = self.layout.to_matrix(self.weight, self.blocks).ne(0).sum(1)[self.covered]
        total = 0
        for rows in self.input_rows():
            input_counts = rows.ne(0).sum((1, 2)) if skip_zero_inputs else rows.shape[1] * rows.shape[2]
            total += int((weights_per_input * input_counts).sum())
        return total


class StackedProduct(Product):
    """The product with one matrix of a stacked `weight`. Its rows are a data-dependent subset of the batch."""


def _reshape_to_rows(tensor: Tensor) -> Tensor:
    sample_count = len(tensor) if tensor.dim() > 1 else 1
    return tensor.reshape(1, sample_count, -1, tensor.shape[-1])


class Observer(Protocol):
    """Receives the reports of a `LayerKind`. Every tensor in a call must be reported through one of these methods.

    Attributes:
        traces_scales: Whether to report the scales of normalization layers as products.
    """

    traces_scales: bool

    def is_weight(self, value: Any) -> bool:
        """Whether this operand is a weight, as opposed to an activation."""

    def product(self, product: Product, output: Tensor) -> Tensor:
        """Reports a product, and returns the output with which the forward pass continues."""

    def record_lookup(self, table: Tensor, indices: Tensor) -> None:
        """Reports that the rows of `table` at `indices` were read."""

    def record_unsupported(self, values: Any) -> None:
        """Reports the operands of a layer that has no matrix form."""

    def record_other_use(self, values: Any) -> None:
        """Reports tensors that were used in any other way."""


class LayerKind(ABC):
    """A family of torch functions that apply weights.

    Attributes:
        functions: The torch functions that this kind handles.
        unit_axis: The output axis that indexes the units.
    """

    functions: ClassVar[Sequence[Function]]
    unit_axis: ClassVar[int] = -1

    @abstractmethod
    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        """Calls `func` and reports it to `observer`, or returns `NotImplemented` if the call is not a layer."""


Kind = TypeVar("Kind", bound=type[LayerKind])
_KIND_BY_FUNCTION: dict[Function, LayerKind] = {}


def register(kind: Kind) -> Kind:
    """A class decorator that registers `kind` for each of its `functions`."""
    _KIND_BY_FUNCTION.update(dict.fromkeys(kind.functions, kind()))
    return kind


def get_layer_kind(func: Function) -> LayerKind | None:
    return _KIND_BY_FUNCTION.get(func)


def bind_arguments(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, where `names` are the names of its positional parameters."""
    return dict(zip(names, args, strict=False)) | kwargs


def cast_to_weight_dtype(weight: Tensor, inputs: Tensor) -> Tensor:
    """Casts floating-point `inputs` to `weight.dtype`, because autocast is disabled during tracing."""
    return inputs.to(weight.dtype) if inputs.is_floating_point() and weight.is_floating_point() else inputs
