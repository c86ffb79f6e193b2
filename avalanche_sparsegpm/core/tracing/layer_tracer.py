"""Traces how a forward pass uses each parameter.

Layers are recognized by the torch functions that receive their weights, not by module class, so
functional, shared and tied weights need no special cases, and any other use of a parameter is traced too.
Every traced call receives detached weights. A parameter that is still in the autograd graph was therefore
used by untraced code, such as TorchScript or `vmap`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..layers import PER_UNIT, Product, get_layer_kind
from ..torch_internals import is_higher_order_operator, is_transformed
from .forward_pass import iterate_tensors
from .model_inspection import get_model_device, get_named_tensors
from .operands import ParameterIndex, find_consumed_tensors
from .snapshot import get_direct_values
from .stacked_weights import run_stacked_product


class LayerCall(NamedTuple):
    """A product whose weight and bias are the parameters with these names."""

    weight: str
    bias: str | None
    product: Product


class LayerTracer(TorchFunctionMode):
    """While active, passes each layer call to `on_layer(layer_call, output)`, whose result replaces `output`.

    Args:
        traces_scales: Report the scales of normalization layers too. Otherwise they go into `other_uses`.

    Attributes:
        lookups: For each embedding table, a mask of the rows that were read.
        other_uses: The names of the parameters and persistent buffers that were used in any other way.
        read_tensor_ids: The `id` of each tensor attribute of a module that was used in such a way.
    """

    def __init__(
        self, model: nn.Module, on_layer: Callable[[LayerCall, Tensor], Tensor], *, traces_scales: bool = False
    ) -> None:
        super().__init__()
        self.traces_scales = traces_scales
        self._parameter_index = ParameterIndex(model)
        self._name_by_tensor_id = {id(tensor): name for name, tensor in get_named_tensors(model).items()}
        self._module_tensors = {
            id(t): t for module in model.modules() for t in iterate_tensors(get_direct_values(module))
        }
        self._device_type = get_model_device(model).type
        self._on_layer = on_layer
        self._visited_nodes: set[Any] = set()
        self.lookups: dict[str, Tensor] = {}
        self.other_uses: set[str] = set()
        self.read_tensor_ids: set[int] = set()
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # its buffers do not appear in the autograd graph either
                self.record_other_use([*module.parameters(), *module.buffers()])

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return self.__torch_function__(func, types, args, kwargs)
        if (transposed := self._parameter_index.trace_transpose(func, args, kwargs)) is not None:
            return transposed
        is_plain_call = not any(map(is_transformed, iterate_tensors([args, kwargs])))
        if is_plain_call and (view := self._parameter_index.trace_stack_view(func, args, kwargs)) is not None:
            self.record_other_use(args[1:])
            return view
        if is_higher_order_operator(func):
            args = [_HigherOrderTracer(self).wrap_function(value) if callable(value) else value for value in args]
        first_argument = args[0] if args else None
        args = self._detach_parameters(tuple(args))
        kwargs = {name: self._detach_parameters(value) for name, value in kwargs.items()}
        if is_plain_call:
            result = run_stacked_product(func, args, kwargs, self._parameter_index, self._trace_matmul)
            if result is not None:
                self.record_other_use([value for value in args if not self._parameter_index.is_stack(value)])
                return result
        if is_plain_call and (kind := get_layer_kind(func)) is not None:
            result = kind.run(func, args, kwargs, self)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        self.record_other_use(find_consumed_tensors(func, args, kwargs, result))
        return first_argument if args and result is args[0] else result

    def _trace_matmul(self, rows: Tensor, matrix: Tensor) -> Tensor:
        return self.__torch_function__(torch.matmul, (), (rows, matrix))

    def _detach_parameters(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._detach_parameters, value))
        return self._parameter_index.detach_parameter(value) if isinstance(value, Tensor) else value

    def is_weight(self, value: Any) -> bool:
        return self._parameter_index.get_name(value) is not None

    def record_other_use(self, values: Any) -> None:
        for tensor in iterate_tensors(values):
            if name := self._parameter_index.get_name(tensor) or self._name_by_tensor_id.get(id(tensor)):
                self.other_uses.add(name)
            if id(tensor) in self._module_tensors:
                self.read_tensor_ids.add(id(tensor))

    def record_unsupported(self, values: Any) -> None:
        self.record_other_use(values)

    def record_lookup(self, table: Tensor, indices: Tensor) -> None:
        name = self._parameter_index.get_name(table)
        if name is None or self._parameter_index.is_transposed(table) or self._parameter_index.is_stack_view(table):
            self.record_other_use(table)
            return
        if name not in self.lookups:
            self.lookups[name] = torch.zeros(len(table), dtype=torch.bool, device=table.device)
        self.lookups[name][indices.flatten().long()] = True

    def product(self, product: Product, output: Tensor) -> Tensor:
        self.record_other_use(product.inputs)
        weight, bias = self._parameter_index.get_name(product.weight), self._parameter_index.get_name(product.bias)
        if weight is None or (product.weight.dim() < 2 and product.layout is not PER_UNIT):
            self.record_other_use([product.weight, product.bias])
            return output
        if self._parameter_index.is_stack_view(product.weight):
            stacked = self._parameter_index.restore_stack(product)
            self.record_other_use([product.weight, product.bias] if stacked is None else product.bias)
            if stacked is None:
                return output
            product, bias = stacked, None
        if product.bias is not None and (bias is None or product.bias.shape != (product.outputs,)):
            self.record_other_use(product.bias)
            bias = None
        if product.inputs.numel() == 0:
            return output
        return self._on_layer(LayerCall(weight, bias, self._parameter_index.undo_transpose(product)), output)

    def traverse_autograd_graph(self, tensors: Iterable[Tensor]) -> None:
        """Adds the parameters in the autograd graph of `tensors` to `other_uses`."""
        stack: list[Any] = [tensor.grad_fn for tensor in tensors]
        while stack:
            node = stack.pop()
            if node is not None and node not in self._visited_nodes:
                self._visited_nodes.add(node)
                self.record_other_use(getattr(node, "variable", None))
                stack += [next_node for next_node, _ in node.next_functions]

    def end_batch(self) -> None:
        self._visited_nodes.clear()
        self._parameter_index.clear_views()


class _HigherOrderTracer(TorchFunctionMode):
    """Records every parameter that a wrapped function uses as not projectable."""

    def __init__(self, tracer: LayerTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_traced(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return call_traced

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._tracer.record_other_use([args, kwargs])
        return func(*args, **(kwargs or {}))
