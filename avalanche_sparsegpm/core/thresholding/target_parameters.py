"""Finds the parameters that a sparsity budget applies to."""

from typing import NamedTuple

from torch import nn

from ..layers import OUTPUTS_FIRST, Layout
from ..tracing.dataflow_graph import DataflowGraph
from ..tracing.model_inspection import get_named_parameters


class Target(NamedTuple):
    """A matrix or kernel, by parameter name.

    Attributes:
        is_parametrized: The effective weight is a function of it, as with `torch.nn.utils.prune` or `parametrize`.
        is_row_normalized: That function divides each row by its norm, so no row may be all zero.
    """

    weight: str
    bias: str | None
    layout: Layout = OUTPUTS_FIRST
    is_parametrized: bool = False
    is_row_normalized: bool = False


class TargetIndex:
    """The layers that a dry run has traced. Layers that it did not reach are identified by parameter name.

    Attributes:
        output_weights: The weight names of the layers that no other layer follows.
    """

    def __init__(self, model: nn.Module, graph: DataflowGraph | None = None) -> None:
        self.output_weights = set() if graph is None else graph.find_output_weights()
        self._traced_targets: dict[str, Target] = {}
        self._scale_names: set[str] = set()
        sizes = (
            {}
            if graph is None
            else {name: parameter.numel() for name, parameter in get_named_parameters(model).items()}
        )
        for product, weights, biases, is_parametrized in () if graph is None else graph.products:
            if product.weight.dim() < 2:
                continue
            full_size_names = [name for name in weights if sizes[name] == product.weight.numel()]
            scale_names = {name for name in weights if sizes[name] in (1, *product.weight.shape[:2])} - set(
                full_size_names
            )
            bias = biases[0] if len(biases) == 1 and sizes[biases[0]] == product.outputs else None
            self._scale_names |= scale_names
            for name in full_size_names:
                self._traced_targets.setdefault(
                    name, Target(name, bias, product.layout, is_parametrized, bool(scale_names))
                )

    def list_targets(self, model: nn.Module) -> list[Target]:
        parameters, targets = get_named_parameters(model), []
        assigned_biases: set[str | None] = set()
        for name, parameter in parameters.items():
            module, dot, local_name = name.rpartition(".")
            if (
                parameter.dim() < 2
                or name in self._scale_names
                or not (name in self._traced_targets or "weight" in local_name)
            ):
                continue
            target = self._traced_targets.get(name, Target(name, None))
            named_bias = module + dot + local_name.replace("weight", "bias")
            bias = named_bias if named_bias in parameters and named_bias != name else target.bias
            targets.append(target._replace(bias=None if bias in assigned_biases else bias))
            assigned_biases.add(bias)
        return targets
