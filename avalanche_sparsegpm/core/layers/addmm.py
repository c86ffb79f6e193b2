"""`torch.addmm(bias, x, W)`, which is how GPT-2's `Conv1D` applies its weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .matrix import INPUTS_FIRST
from .registry import Function, LayerKind, Observer, Product, bind_arguments, cast_to_weight_dtype, register


@register
class Addmm(LayerKind):
    functions = (torch.addmm, Tensor.addmm)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        arguments = bind_arguments(("input", "mat1", "mat2"), args, kwargs)
        bias, inputs, weight = (arguments.pop(name) for name in ("input", "mat1", "mat2"))
        is_scaled = any(not isinstance(value, int | float) or value != 1 for value in arguments.values())
        if is_scaled or len(args) > 3 or not observer.is_weight(weight):
            observer.record_unsupported([args, kwargs])
            return func(*args, **kwargs)
        inputs = cast_to_weight_dtype(weight, inputs)
        return observer.product(Product(inputs, weight, bias, INPUTS_FIRST), func(bias, inputs, weight))
