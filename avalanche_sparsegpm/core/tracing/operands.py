"""The operands of a torch call: which it consumes, and which are parameters of the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import (
    INPUTS_FIRST,
    OUTPUTS_FIRST,
    PER_UNIT,
    STACKED_INPUTS_FIRST,
    STACKED_OUTPUTS_FIRST,
    Product,
    StackedProduct,
)
from .forward_pass import iterate_tensors
from .model_inspection import get_named_parameters

_READS_FIRST_ARGUMENT_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_READS_INTO_PYTHON = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__"}
_TRANSPOSES = {"t", "T", "mT", "transpose", "permute", "swapaxes"}


def get_function_name(func: Callable[..., Any]) -> str:
    """The name of a function, or of the tensor property that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(getattr(func, "__self__", None), "__name__", name) if name == "__get__" else name


def find_consumed_tensors(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> list[Tensor]:
    """The tensors whose values a call consumed, as opposed to their shape, type or device."""
    name = getattr(func, "__name__", "")
    if name.startswith("new_") or name.endswith("_like"):
        return []
    if name in _READS_FIRST_ARGUMENT_ONLY:
        return [] if result is args[0] else [args[0]]
    if name == "__setitem__" or name in _READS_INTO_PYTHON or next(iterate_tensors(result), None) is not None:
        return list(iterate_tensors([args, kwargs]))
    return []


class _ParameterView(NamedTuple):
    tensor: Tensor  # kept alive, so that its id is not reused
    name: str
    transposed: bool
    stack: Tensor | None = None  # the 3-D parameter, if this is a selection or a transpose of its matrices
    blocks: Sequence[int] = ()  # the index in `stack` of each matrix of `tensor`


class ParameterIndex:
    """Maps tensors to parameter names, also after they were detached or, as in `x @ W.T`, transposed."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = {id(p): _ParameterView(p, name, False) for name, p in get_named_parameters(model).items()}
        self.clear_views()

    def clear_views(self) -> None:
        self._views = dict(self._parameters)

    def get_name(self, value: Any) -> str | None:
        view = self._views.get(id(value))
        return None if view is None else view.name

    def is_stack(self, value: Any) -> bool:
        """Whether `value` is a 3-D parameter, or a 3-D view of its matrices."""
        return id(value) in self._views and value.dim() == 3

    def is_stack_view(self, value: Any) -> bool:
        return id(value) in self._views and self._views[id(value)].stack is not None

    def is_transposed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._views and self._views[id(tensor)].transposed

    def detach_parameter(self, tensor: Tensor) -> Tensor:
        """Detaches a parameter and keeps the result in the index. Returns any other tensor unchanged."""
        view = self._views.get(id(tensor))
        if view is None or not tensor.requires_grad:
            return tensor
        detached = tensor.detach()
        self._views[id(detached)] = view._replace(tensor=detached)
        return detached

    def trace_transpose(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Calls `func` and indexes the result if it only transposes a weight matrix. Otherwise returns None."""
        view = self._views.get(id(args[0])) if args else None
        if view is None or view.tensor.dim() != 2 or get_function_name(func) not in _TRANSPOSES:
            return None
        result = func(*args, **kwargs)
        if result.stride() != view.tensor.stride()[::-1] or result.shape != view.tensor.shape[::-1]:
            return None
        self._views[id(result)] = view._replace(tensor=result, transposed=not view.transposed)
        return result

    def get_blocks(self, stack: Tensor) -> Sequence[int]:
        """For each matrix of `stack`, its index in the parameter."""
        return self._views[id(stack)].blocks if self.is_stack_view(stack) else range(len(stack))

    def _add_stack_view(
        self, stack: Tensor, result: Tensor, entries: Sequence[int], transposes: bool = False
    ) -> Tensor:
        view, blocks = self._views[id(stack)], self.get_blocks(stack)
        parameter = stack.detach() if view.stack is None else view.stack
        self._views[id(result)] = _ParameterView(
            result, view.name, view.transposed != transposes, parameter, [blocks[entry] for entry in entries]
        )
        return result

    def select_matrix(self, stack: Tensor, entry: int) -> Tensor:
        return self._add_stack_view(stack, stack[entry], [entry])

    def transpose_view(self, stack: Tensor) -> Tensor:
        return self._add_stack_view(stack, stack.mT, range(len(stack)), transposes=True)

    def trace_stack_view(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the indexed result of a call that only selects or transposes matrices of a stack. Otherwise None."""
        if not args or not self.is_stack(stack := args[0]):
            return None
        name = get_function_name(func)
        if name in _TRANSPOSES:
            probe = torch.empty(2, 3, 4, device="meta")
            return self.transpose_view(stack) if func(probe, *args[1:], **kwargs).shape == (2, 4, 3) else None
        if name == "unbind" and [*args[1:], *kwargs.values()] in ([], [0]):
            return tuple(self.select_matrix(stack, entry) for entry in range(len(stack)))
        if name != "__getitem__":
            return None
        key = args[1]
        is_index_tensor = isinstance(key, Tensor) and key.dtype in (torch.int32, torch.int64) and key.dim() <= 1
        if not is_index_tensor and type(key) is not int:
            return None
        return self._add_stack_view(stack, func(*args), key.flatten().tolist() if is_index_tensor else [key])

    def restore_stack(self, product: Product) -> Product | None:
        """The equivalent of a product with a stack view, or None unless it applies one matrix as a dense layer."""
        if type(product) is not Product or product.weight.dim() != 2 or product.layout is PER_UNIT:
            return None
        view, product = self._views[id(product.weight)], self.undo_transpose(product)
        if view.stack is None or product.blocks != 1:
            return None
        layout = STACKED_OUTPUTS_FIRST if product.layout is OUTPUTS_FIRST else STACKED_INPUTS_FIRST
        return StackedProduct(product.inputs, view.stack, None, layout, len(view.stack), view.blocks[0])

    def undo_transpose(self, product: Product) -> Product:
        """The equivalent product with the weight in the orientation that the model stores."""
        if not self.is_transposed(product.weight):
            return product
        layout = INPUTS_FIRST if product.layout is OUTPUTS_FIRST else OUTPUTS_FIRST
        return replace(product, weight=product.weight.T, layout=layout)
