"""`nn.MultiheadAttention`: query, key, value and output projections inside one call."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .registry import Function, LayerKind, Observer, Product, cast_to_weight_dtype, register

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


@register
class Attention(LayerKind):
    functions = (F.multi_head_attention_forward,)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        """Computes the four projections here, and calls `func` with identity projection weights."""
        arguments = _SIGNATURE.bind(*args, **kwargs).arguments
        packed_weight, packed_bias = arguments["in_proj_weight"], arguments["in_proj_bias"]
        out_weight, out_bias = arguments["out_proj_weight"], arguments["out_proj_bias"]
        identity = torch.eye(out_weight.shape[1], dtype=out_weight.dtype, device=out_weight.device)
        biases = [None] * 3 if packed_bias is None else packed_bias.chunk(3)
        for block, role in enumerate(("query", "key", "value")):
            inputs = cast_to_weight_dtype(out_weight, arguments[role].transpose(0, -2))  # samples first
            if arguments.get("use_separate_proj_weight"):
                weight = arguments[f"{role[0]}_proj_weight"]
                observer.record_other_use(packed_bias)
                output = observer.product(Product(inputs, weight), F.linear(inputs, weight, biases[block]))
            else:
                product = Product(inputs, packed_weight, packed_bias, blocks=3, block=block)
                output = observer.product(product, F.linear(inputs, packed_weight.chunk(3)[block], biases[block]))
            observer.record_other_use(arguments[role])
            arguments[role], arguments[f"{role[0]}_proj_weight"] = output.transpose(0, -2), identity
        arguments.update(in_proj_weight=None, in_proj_bias=None, use_separate_proj_weight=True)
        arguments.update(out_proj_weight=identity, out_proj_bias=None)
        observer.record_other_use(arguments)
        attention_output, attention_weights = func(**arguments)
        attention_output = attention_output.transpose(0, -2)
        output = observer.product(
            Product(attention_output, out_weight, out_bias), F.linear(attention_output, out_weight, out_bias)
        )
        return output.transpose(0, -2).contiguous(), attention_weights
