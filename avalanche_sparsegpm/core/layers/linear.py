"""`nn.Linear` and `F.linear`."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from .registry import Function, LayerKind, Observer, Product, bind_arguments, cast_to_weight_dtype, register


@register
class Linear(LayerKind):
    functions = (F.linear,)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        arguments = bind_arguments(("input", "weight", "bias"), args, kwargs)
        weight, bias = arguments["weight"], arguments.get("bias")
        inputs = cast_to_weight_dtype(weight, arguments["input"])
        return observer.product(Product(inputs, weight, bias), func(inputs, weight, bias))
