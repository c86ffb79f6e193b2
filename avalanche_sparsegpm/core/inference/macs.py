"""Multiply-accumulate (MAC) counts of a forward pass."""

from typing import Any

from torch import nn

from ..gates.gate_set import GateSet
from ..tracing.dataflow_graph import DataflowGraph, DataflowNode
from ..tracing.forward_pass import call_model, extract_model_inputs, iterate_tensors
from ..tracing.model_inspection import unwrap_model


def _find_sparse_input_products(model: nn.Module, graph: DataflowGraph) -> set[int]:
    """The `id` of each traced product that consumes a k-winner gate's output."""
    sites = {
        (gate.site.module, gate.site.call_index)
        for gate in GateSet(model).get_named_gates().values()
        if gate.k is not None
    }
    stack = [node for key, node in graph.outputs.items() if key in sites and node is not None]
    visited: set[DataflowNode] = set()
    product_ids: set[int] = set()
    while stack:
        for consumer in set(stack.pop().consumers) - visited:
            visited.add(consumer)
            product_ids.update(map(id, consumer.products))
            if not consumer.weight_names:
                stack.append(consumer)
    return product_ids


def count_macs(model: nn.Module, batch: Any) -> float:
    """Multiply-accumulates per sample in linear, convolutional, recurrent and attention layers.

    A product is excluded if its weight is zero, or if its input is zero after a k-winner gate. The
    zeros of a plain ReLU count, because nothing bounds their number. A pruned or parametrised layer
    is counted by the weight that it applies.

    Args:
        model: Any torch model. It runs once in eval mode, and is not changed.
        batch: The model's input, or a batch from a loader.

    Returns:
        The mean over the batch's samples.
    """
    root = unwrap_model(model)
    inputs = extract_model_inputs(root, batch)
    graph = DataflowGraph(root, lambda: call_model(root, inputs))
    sparse_input_ids = _find_sparse_input_products(root, graph)
    total = sum(
        traced.product.multiplications(skip_zero_inputs=id(traced) in sparse_input_ids)
        for traced in graph.products
        if traced.product.weight.dim() > 1 and traced.product.inputs.numel()
    )
    return total / len(next(iterate_tensors(inputs)))
