"""Selection of the gate sites in a model's dataflow graph."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ...argument_validation import create_unknown_name_error
from ..tracing.dataflow_graph import (
    NON_MONOTONIC_ACTIVATIONS,
    POSITIVE_ACTIVATIONS,
    ZERO_PRESERVING_ACTIVATIONS,
    DataflowGraph,
    DataflowNode,
)
from .gate import Site


def _create_site(
    graph: DataflowGraph,
    key: tuple[str, int],
    node: DataflowNode,
    *,
    precedes_activation: bool = False,
    on_input: bool = False,
) -> Site:
    shape = node.tensor.shape
    axis = -1
    if node.sources and len(shape) > 2:
        source = node.sources[0]
        unit_count = source.tensor.shape[source.unit_axis]
        axis = next((a for a in (source.unit_axis, -source.unit_axis) if shape[a] == unit_count), source.unit_axis)
    activation = node.activation if precedes_activation and node.activation in NON_MONOTONIC_ACTIVATIONS else None
    module, call_index = key
    rectified = node.activation == "relu"
    return Site(
        module, call_index, graph.call_counts[module], shape[axis], axis, rectified, on_input, activation, node.options
    )


def _find_activation_site(graph: DataflowGraph, node: DataflowNode) -> Site | None:
    """The site of the module that returns this activation, or else of the one whose output only it consumes."""
    producer = node.parents[0] if node.parents and node.activation in ZERO_PRESERVING_ACTIVATIONS else None
    if node.returned_by:
        key = node.returned_by[0]
        on_input = producer is not None and node.in_place and key[0] in graph.leaf_names
        return _create_site(graph, key, node, precedes_activation=on_input, on_input=on_input)
    if producer is not None and producer.returned_by and producer.consumers == [node]:
        return _create_site(graph, producer.returned_by[0], node, precedes_activation=True)
    return None


def _find_activation_sites(graph: DataflowGraph) -> dict[DataflowNode, Site]:
    hidden = [node for node in graph.nodes if node.activation and node.is_hidden and node.sources]
    return {node: site for node in hidden if (site := _find_activation_site(graph, node))}


def _filter_default_sites(candidates: dict[DataflowNode, Site]) -> list[Site]:
    """The activations of dense layers, or else the widest feature maps, preferably inside residual blocks."""
    nodes = list(candidates)
    for is_preferred in (
        lambda node: node.activation not in POSITIVE_ACTIVATIONS,  # these usually scale other values
        lambda node: candidates[node].axis == -1 and node.sources[0].unit_axis == -1,
    ):
        nodes = [node for node in nodes if is_preferred(node)] or nodes
    if nodes and nodes[0].sources[0].unit_axis != -1:
        nodes = [node for node in nodes if len(node.sources) == 1] or nodes
        max_width = max(candidates[node].width for node in nodes)
        nodes = [node for node in nodes if candidates[node].width == max_width]
    return [candidates[node] for node in nodes]


def _find_named_sites(graph: DataflowGraph, candidates: dict[DataflowNode, Site], name: str) -> list[Site]:
    keys = [key for key in graph.outputs if key[0] and name in (key[0], f"{key[0]}#{key[1]}")]
    if not keys:
        raise create_unknown_name_error("module in at=:", name, filter(None, graph.call_counts))
    sites = []
    for key in keys:
        node = graph.outputs[key]
        if node is None or node.tensor.dim() == 0:
            raise ValueError(f"Module '{name}' does not return one tensor, so it cannot be gated.")
        # A layer and the activation it feeds are the same site, whichever of them is named.
        equivalent_nodes = [node, *node.consumers] if len(node.consumers) == 1 else [node]
        if node.is_hidden:
            sites.append(
                next((candidates[v] for v in equivalent_nodes if v in candidates), _create_site(graph, key, node))
            )
    if not sites:
        raise ValueError(f"Module '{name}' returns the model's output, which is never gated. Name a hidden module.")
    return sites


def select_default_sites(graph: DataflowGraph) -> list[Site]:
    """The sites for `at=None`. The list may be empty."""
    return _filter_default_sites(_find_activation_sites(graph))


def select_sites(graph: DataflowGraph, at: Sequence[str] | None) -> list[Site]:
    """The sites for `at`: module names, `name#call`, or wildcards over the hidden activations."""
    candidates = _find_activation_sites(graph)
    sites = _filter_default_sites(candidates) if at is None else []
    for pattern in at or ():
        if not any(wildcard in pattern for wildcard in "*?["):
            sites += _find_named_sites(graph, candidates, pattern)
        elif matched := [
            s for s in candidates.values() if fnmatchcase(s.name, pattern) or fnmatchcase(s.module, pattern)
        ]:
            sites += matched
        else:
            raise create_unknown_name_error("activation in at=:", pattern, [site.name for site in candidates.values()])
    if not sites:
        raise create_no_site_error()
    return list({site.name: site for site in sites}.values())


def create_no_site_error() -> ValueError:
    return ValueError(
        "The model has no hidden activation to gate. Add one such as nn.ReLU between two layers, "
        "or name a hidden module with at=."
    )
