"""The dataflow graph of a dry run: its layers, activations and module calls."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, jit, nn
from torch.overrides import TorchFunctionMode

from ..layers import Product, get_layer_kind
from .forward_pass import enter_inspection_mode, initialize_lazy_model, iterate_tensors
from .model_inspection import get_named_modules, get_named_parameters, unwrap_model
from .operands import ParameterIndex, find_consumed_tensors
from .snapshot import simulate_train_mode

MONOTONIC_ACTIVATIONS = {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "tanh", "hardtanh", "prelu", "softsign"}
NON_MONOTONIC_ACTIVATIONS = {"gelu", "silu", "mish", "hardswish"}
ZERO_PRESERVING_ACTIVATIONS = MONOTONIC_ACTIVATIONS | NON_MONOTONIC_ACTIVATIONS
POSITIVE_ACTIVATIONS = {"sigmoid", "hardsigmoid", "softplus"}


class TracedProduct(NamedTuple):
    """A traced product, with the names of the parameters that its weight and bias are, or are computed from."""

    product: Product
    weight_names: list[str]
    bias_names: list[str]
    has_computed_weight: bool


@dataclass(eq=False)
class DataflowNode:
    """One tensor of the traced pass.

    Attributes:
        weight_names: The matrices and kernels of the layer that computed it. Empty if no layer did.
        products: The products of that layer.
        parameter_names: The parameters that it depends on without an intermediate layer.
        is_constant: It does not depend on the model's input.
        sources: The nearest upstream layer outputs. More than one means that branches were merged.
        returned_by: The (module name, call index) pairs that computed and returned it unconsumed, innermost first.
        function_name: The name of the torch function that computed it.
        scalar_factor: The scalar by which its parent was multiplied, if that is the whole operation.
        is_hidden: Another layer depends on it, so it is not an output of the model.
    """

    tensor: Tensor
    parents: list["DataflowNode"]
    consumers: list["DataflowNode"] = field(default_factory=list)
    weight_names: list[str] = field(default_factory=list)
    products: list[TracedProduct] = field(default_factory=list)
    parameter_names: list[str] = field(default_factory=list)
    is_constant: bool = False
    unit_axis: int = -1
    sources: list["DataflowNode"] = field(default_factory=list)
    activation: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False
    returned_by: list[tuple[str, int]] = field(default_factory=list)
    function_name: str = ""
    scalar_factor: float | None = None
    is_hidden: bool = False


class DataflowGraph(TorchFunctionMode):
    """Calls `run()`, a forward pass of `model`, and records its dataflow.

    Args:
        training: Trace in train mode. The model's state is restored afterwards.

    Attributes:
        nodes: In order of creation.
        products: Every product of a layer, in execution order.
        outputs: By (module name, call index), the node that the call returned, or None if it was not a tensor.
    """

    traces_scales = False

    def __init__(self, model: nn.Module, run: Callable[[], Any], *, training: bool = False) -> None:
        super().__init__()
        initialize_lazy_model(model, run)
        root, modules = unwrap_model(model), get_named_modules(model)
        self.nodes: list[DataflowNode] = []
        self.products: list[TracedProduct] = []
        self.outputs: dict[tuple[str, int], DataflowNode | None] = {}
        self.call_counts: Counter[str] = Counter()
        self.leaf_names = {name for name, module in modules.items() if not list(module.children())}
        self._parameter_index = ParameterIndex(model)
        self._matrix_names = {name for name, parameter in get_named_parameters(model).items() if parameter.dim() > 1}
        self._buffer_ids = {id(buffer) for buffer in root.buffers()}
        self._node_by_tensor_id: dict[int, DataflowNode] = {}
        self._entry_node_counts: list[int] = []
        self._layer_weights: list[Tensor] = []
        handles = []
        for name, module in modules.items():
            if not isinstance(module, jit.ScriptModule):
                handles.append(module.register_forward_pre_hook(self._record_module_entry))
                handles.append(module.register_forward_hook(partial(self._record_module_output, name)))
        try:
            with enter_inspection_mode(root), simulate_train_mode(root) if training else nullcontext(), self:
                run()
        finally:
            for handle in handles:
                handle.remove()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (transposed := self._parameter_index.trace_transpose(func, args, kwargs)) is not None:
            return transposed
        kind, first_product_index = get_layer_kind(func), len(self.products)
        self._layer_weights = []
        result = NotImplemented if kind is None else kind.run(func, args, kwargs, self)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        consumed = find_consumed_tensors(func, args, kwargs, result)
        if "dropout" in name and consumed and result is consumed[0]:
            return result
        parents = [self._node_by_tensor_id[id(tensor)] for tensor in consumed if id(tensor) in self._node_by_tensor_id]
        is_constant = bool(consumed) and all(map(self._is_constant, consumed))
        for tensor in iterate_tensors(args[0] if name == "__setitem__" else result):
            node = DataflowNode(
                tensor, parents, is_constant=is_constant, in_place=any(tensor is source for source in consumed)
            )
            node.function_name, node.scalar_factor = name, _get_scalar_factor(name, args)
            if kind is not None and self._layer_weights and not is_constant:
                node.weight_names = [
                    name for name in self._find_source_parameters(self._layer_weights) if name in self._matrix_names
                ]
                node.products = self.products[first_product_index:]
                node.sources, node.unit_axis = [node], kind.unit_axis
                _mark_hidden(parents)
            else:
                node.parameter_names = self._find_source_parameters(consumed)
                node.sources = list(dict.fromkeys(source for parent in parents for source in parent.sources))
            if name.removesuffix("_") in ZERO_PRESERVING_ACTIVATIONS | POSITIVE_ACTIVATIONS:
                node.activation = name.removesuffix("_")
                node.options = {key: option for key, option in kwargs.items() if key == "approximate"}
            for parent in parents:
                parent.consumers.append(node)
            self.nodes.append(node)
            self._node_by_tensor_id[id(tensor)] = node
        return result

    def _is_constant(self, tensor: Tensor) -> bool:
        if self._parameter_index.get_name(tensor) is not None or id(tensor) in self._buffer_ids:
            return True
        return id(tensor) in self._node_by_tensor_id and self._node_by_tensor_id[id(tensor)].is_constant

    def _find_source_parameters(self, tensors: Iterable[Tensor]) -> list[str]:
        names = []
        for tensor in tensors:
            if (name := self._parameter_index.get_name(tensor)) is not None:
                names.append(name)
            elif id(tensor) in self._node_by_tensor_id:
                names += self._node_by_tensor_id[id(tensor)].parameter_names
        return list(dict.fromkeys(names))

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._is_constant(value) and bool(self._find_source_parameters([value]))

    def product(self, product: Product, output: Tensor) -> Tensor:
        self._layer_weights.append(product.weight)
        weights = self._find_source_parameters([product.weight])
        biases = self._find_source_parameters(iterate_tensors(product.bias))
        has_computed_weight = self._parameter_index.get_name(product.weight) is None
        self.products.append(
            TracedProduct(self._parameter_index.undo_transpose(product), weights, biases, has_computed_weight)
        )
        return output

    def record_lookup(self, table: Tensor, indices: Tensor) -> None:
        self._layer_weights.append(table)

    def record_unsupported(self, values: Any) -> None:
        self._layer_weights += [
            tensor for tensor in iterate_tensors(values) if self.is_weight(tensor) and tensor.dim() > 1
        ]

    def record_other_use(self, values: Any) -> None:
        pass

    def _record_module_entry(self, module: nn.Module, args: Any) -> None:
        self._entry_node_counts.append(len(self.nodes))

    def _record_module_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        key = (name, self.call_counts[name])
        self.call_counts[name] += 1
        node = self.outputs[key] = self._node_by_tensor_id.get(id(output))
        inner_nodes = self.nodes[self._entry_node_counts.pop() :]
        if node is not None and not node.consumers and node in reversed(inner_nodes):
            node.returned_by.append(key)
            if name in self.leaf_names and not list(module.parameters()) and args:
                _merge_composite_activation(node, inner_nodes, self._node_by_tensor_id.get(id(args[0])))

    def find_output_weights(self) -> set[str]:
        """The weight names of the layers on which no other layer depends."""
        hidden = {name for node in self.nodes if node.is_hidden for name in node.weight_names}
        return {name for node in self.nodes for name in node.weight_names} - hidden


def _get_scalar_factor(function_name: str, args: Sequence[Any]) -> float | None:
    scalars = [value for value in args if isinstance(value, int | float)]
    return float(scalars[0]) if function_name.strip("_") in ("mul", "rmul") and scalars else None


def _merge_composite_activation(
    result: DataflowNode, inner_nodes: Sequence[DataflowNode], input_node: DataflowNode | None
) -> None:
    """Marks a module that composes its activation from primitives, as GPT-2's does, as a single activation."""
    if (
        input_node is None
        or result.activation
        or any(node.tensor.shape != input_node.tensor.shape for node in inner_nodes)
    ):
        return
    if any(node.activation or node.function_name == "erf" for node in inner_nodes):
        for node in inner_nodes:
            node.activation = None
        result.activation = "composite"


def _mark_hidden(nodes: Sequence[DataflowNode]) -> None:
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if not node.is_hidden:
            node.is_hidden = True
            stack.extend(node.parents)
