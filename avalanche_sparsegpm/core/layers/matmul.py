"""`x @ W`, `x @ W.T` and `W @ x`, as operators, torch functions or tensor methods."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .matrix import INPUTS_FIRST
from .registry import Function, LayerKind, Observer, Product, cast_to_weight_dtype, register


@register
class Matmul(LayerKind):
    functions = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        if kwargs or len(args) != 2 or observer.is_weight(args[0]) == observer.is_weight(args[1]):
            return NotImplemented
        is_weight_on_right = observer.is_weight(args[1])
        inputs, weight = args if is_weight_on_right else args[::-1]
        if weight.dim() != 2:
            observer.record_unsupported(args)
            return func(*args)
        inputs = cast_to_weight_dtype(weight, inputs)
        if is_weight_on_right:
            return observer.product(Product(inputs, weight, layout=INPUTS_FIRST), func(inputs, weight))
        if inputs.dim() == 1:
            return observer.product(Product(inputs, weight), func(weight, inputs))
        return observer.product(Product(inputs.mT, weight), func(weight, inputs).mT).mT.contiguous()
