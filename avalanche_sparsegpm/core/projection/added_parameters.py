"""Protects parameters added to the model after the last memory update, such as those of an adapter.

An added parameter affects protected outputs if it feeds a protected layer, or is combined with the output of one. It
does not if it replaces a protected parameter that the forward pass no longer uses, as another task's head does. If it
affects them, it inherits the state of a protected layer with the same input, or is frozen if there is no such layer.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import NO_BIAS, Layer, Product
from ..tracing.dataflow_graph import ZERO_PRESERVING_ACTIVATIONS, DataflowGraph, DataflowNode
from ..tracing.model_inspection import get_named_parameters, get_named_tensors
from .coverage import Coverage

if TYPE_CHECKING:
    from ..rules.base import Rule

States = dict[str, list[dict[str, Tensor]]]
_CONCATENATION_FUNCTIONS = {"cat", "concat", "concatenate", "stack", "hstack", "__setitem__"}


class InheritingLayer(NamedTuple):
    """A layer that inherits the state of the protected layer `source`.

    Attributes:
        up: The up-projection that consumes its output, if the two form a zero-initialized adapter.
        scale: The factor that the model applies to their output.
    """

    layer: Layer
    source: str
    up: Layer | None
    scale: float


def _get_parameters_read(node: DataflowNode) -> set[str]:
    upstream_names = {name for parent in node.parents if not parent.is_constant for name in parent.parameter_names}
    biases = [name for graph_product in node.products for name in graph_product.bias_names]
    return {*node.weight_names, *biases, *node.parameter_names} - (set() if node.weight_names else upstream_names)


def find_used_parameters(graph: DataflowGraph) -> set[str]:
    return {name for node in graph.nodes for name in _get_parameters_read(node)}


def _is_sibling_name(new: str, old: str) -> bool:
    """Whether two names differ in exactly one component, as `heads.1.weight` and `heads.0.weight` do."""
    new_parts, old_parts = new.split("."), old.split(".")
    return len(new_parts) == len(old_parts) and sum(a != b for a, b in zip(new_parts, old_parts, strict=True)) == 1


def find_parameters_affecting_outputs(
    graph: DataflowGraph, protected: Mapping[str, Tensor], added: set[str]
) -> set[str]:
    """Returns the names in `added` that protected outputs may depend on."""
    dependencies: dict[DataflowNode, set[str]] = {}
    used: set[str] = set()
    upstream_of_protected: set[str] = set()
    combined_with_protected: set[str] = set()
    for node in graph.nodes:
        read_names = _get_parameters_read(node)
        used |= read_names
        dependencies[node] = (read_names & added).union(*(dependencies[parent] for parent in node.parents))
        independent_parents = [parent for parent in node.parents if parent.sources and not dependencies[parent]]
        if protected.keys() & set(node.weight_names):
            upstream_of_protected |= dependencies[node]
        elif independent_parents and not node.weight_names and node.function_name not in _CONCATENATION_FUNCTIONS:
            combined_with_protected |= dependencies[node]
    unused = protected.keys() - used
    has_unused_matrix = any(protected[name].dim() > 1 for name in unused)
    affecting = upstream_of_protected if has_unused_matrix else upstream_of_protected | combined_with_protected
    return {name for name in affecting if not any(_is_sibling_name(name, other) for other in unused)}


def _get_single_product(node: DataflowNode) -> tuple[str, str | None, Product] | None:
    if len(node.products) != 1 or node.products[0].has_computed_weight or node.products[0].product.blocks != 1:
        return None
    product, weights, biases, _ = node.products[0]
    return weights[0], biases[0] if biases else None, product


def _has_same_inputs(first: Product, second: Product) -> bool:
    has_same_geometry = type(first) is type(second) and first.geometry() == second.geometry()
    return has_same_geometry and torch.equal(first.inputs, second.inputs.to(first.inputs))


def _follow_scalar_multiplications(node: DataflowNode) -> tuple[DataflowNode, float]:
    scale = 1.0
    while len(node.consumers) == 1 and node.consumers[0].scalar_factor is not None:
        scale, node = scale * node.consumers[0].scalar_factor, node.consumers[0]
    return node, scale


def _find_zero_up_projection(down: DataflowNode, parameters: Mapping[str, Tensor]) -> tuple[Layer, float] | None:
    """Returns the up-projection of `down` and its output scale, or None if there is none.

    It has zero weights, is the only consumer of `down` after zero-preserving operations, and feeds an addition.
    """
    while len(down.consumers) == 1 and (
        down.consumers[0].activation in ZERO_PRESERVING_ACTIVATIONS or down.consumers[0].scalar_factor is not None
    ):
        down = down.consumers[0]
    if len(down.consumers) != 1 or (single_product := _get_single_product(down.consumers[0])) is None:
        return None
    name, _, product = single_product
    result, scale = _follow_scalar_multiplications(down.consumers[0])
    feeds_addition = len(result.consumers) == 1 and "add" in result.consumers[0].function_name
    is_pointwise = product.weight.shape[2:].numel() == 1
    if parameters[name].any() or not feeds_addition or not is_pointwise:
        return None
    return Layer(name, None, 1, product.width, product.layout.name), scale


def find_inheriting_layers(
    graph: DataflowGraph, coverage: Coverage, parameters: Mapping[str, Tensor], added: set[str]
) -> list[InheritingLayer]:
    """Returns the layers in `added` that can inherit a state, and the protected adapters that were reset to zero."""
    product_nodes = [
        (node, single_product) for node in graph.nodes if (single_product := _get_single_product(node)) is not None
    ]
    weight_uses = [name for graph_product in graph.products for name in graph_product.weight_names]
    source_products = [(name, product) for _, (name, _, product) in product_nodes if name in coverage.layers]
    inheriting_layers = []
    for node, (name, bias, product) in product_nodes:
        up_projection = _find_zero_up_projection(node, parameters)
        if weight_uses.count(name) != 1 or (
            up_projection is not None and weight_uses.count(up_projection[0].weight) != 1
        ):
            continue
        if name in added:
            candidates = [source for source, other in source_products if _has_same_inputs(product, other)]
            up_projection = up_projection if up_projection is not None and up_projection[0].weight in added else None
            up, scale = up_projection or (None, _follow_scalar_multiplications(node)[1])
            output_count = product.outputs if up is None else up.count_outputs(parameters[up.weight].shape)
            # Prefer a source with the same output count: it is probably a parallel branch with the same curvature.
            if source := min(
                candidates, key=lambda source: len(coverage.active_rows[source]) != output_count, default=None
            ):
                bias_name = None if coverage.layers[source].bias is None else bias or NO_BIAS
                layer = Layer(name, bias_name, 1, coverage.layers[source].width, product.layout.name)
                inheriting_layers.append(InheritingLayer(layer, source, up, scale))
        elif up_projection is not None and {name, up_projection[0].weight} <= coverage.layers.keys():
            inheriting_layers += (
                [InheritingLayer(coverage.layers[name], name, *up_projection)]
                if product.outputs < product.width
                else []
            )
    return inheriting_layers


def protect_added_parameters(
    model: nn.Module, graph: DataflowGraph, added: set[str], coverage: Coverage, states: States, rule: "Rule"
) -> tuple[Coverage, States]:
    """Returns the coverage and states extended to the parameters in `added` that affect protected outputs."""
    parameters, states = get_named_parameters(model), dict(states)
    added = find_parameters_affecting_outputs(
        graph, {name: parameters[name] for name in coverage.shapes.keys() & parameters.keys()}, added
    )
    for layer, source, up, scale in find_inheriting_layers(graph, coverage, parameters, added):
        output_layer = up or layer
        state = rule.inherit_state(
            states[source][0], output_layer.count_outputs(parameters[output_layer.weight].shape), scale
        )
        if source == layer.weight and state is not states[source][0]:
            # The curvature was estimated through a zero up-projection, so it is valid only for the up-projection.
            coverage = coverage.freeze_layer(source)
        elif state is not None:
            coverage, states[layer.weight] = coverage.add_layer(layer, up, parameters), [state]
            bias = parameters.get(f"{layer.weight.removesuffix('weight')}bias")
            if up is not None and layer.bias is None and bias is not None:
                bias.detach().zero_()  # it cannot be projected, and has no effect while the up-projection is zero
    if frozen := added - coverage.shapes.keys():
        module_names, tensors = {name.rpartition(".")[0] for name in frozen}, get_named_tensors(model)
        frozen |= {name for name in tensors.keys() - parameters.keys() if name.rpartition(".")[0] in module_names}
        coverage = coverage.replace_frozen_tensors({name: tensors[name] for name in frozen}, set())
    return coverage, {name: states[name] for name in coverage.layers}
