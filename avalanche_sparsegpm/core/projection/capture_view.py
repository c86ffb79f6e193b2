"""Temporary edits of a model that keep its outputs and make its base weights visible to the layer tracer."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tracing.model_inspection import get_logical_shape, is_quantized, unwrap_model
from .lora import list_peft_wrappers


class _QuantizedLinearView(nn.Module):
    """Adds a product with a zero weight to a quantized layer, whose own kernel the tracer cannot recognize.

    The product has the layer's inputs and output gradients, which are all that a capture records. The zero weight is
    one expanded element, so nothing is dequantized.
    """

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        zero = torch.zeros((), dtype=dtype, device=layer.weight.device)
        self.weight = nn.Parameter(zero.expand(get_logical_shape(layer.weight)), requires_grad=False)
        vars(self.weight)["stored_byte_count"] = layer.weight.nbytes
        self.bias = layer.bias
        # In eval mode, bitsandbytes repacks a weight on some CPUs for a kernel that has no backward pass.
        layer_copy = copy.copy(layer)
        layer_copy.training = True
        self._run_layer = layer_copy.forward

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._run_layer(inputs)
        return outputs + F.linear(inputs.to(self.weight.dtype), self.weight).to(outputs.dtype)


def is_quantized_view(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a quantized weight inside `expose_base_weights`."""
    return hasattr(tensor, "stored_byte_count")


@contextmanager
def _merge_parameter_adapters(layer: Any) -> Iterator[None]:
    """Merges into a copy of the weight. Unmerged, `target_parameters` computes a new weight in each forward pass."""
    parameter = layer.get_param()
    original_values = parameter.data
    try:
        parameter.data = original_values.clone()
        layer.merge()
        yield
    finally:
        parameter.data = original_values
        layer.merged_adapters.clear()


@contextmanager
def expose_base_weights(model: nn.Module) -> Iterator[None]:
    """Inside the context, quantized layers and weights with `target_parameters` adapters are traced as plain layers."""
    root = unwrap_model(model)
    dtypes = (p.dtype for p in root.parameters() if p.is_floating_point() and not is_quantized(p))
    dtype = next(dtypes, torch.float32)
    with ExitStack() as stack:
        for layer in list_peft_wrappers(root):
            if "parameter_name" in vars(layer) and not (layer.merged or layer.disable_adapters):
                stack.enter_context(_merge_parameter_adapters(layer))
        for parent in list(root.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.Linear) and is_quantized(dict(child.named_parameters()).get("weight")):
                    setattr(parent, name, _QuantizedLinearView(child, dtype))
                    stack.callback(setattr, parent, name, child)
        yield
