"""The affine parameters of normalization layers, and any other vector that scales an activation elementwise.

Each unit is an output with one input, its normalized value. All units share one memory of those inputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .matrix import PER_UNIT
from .registry import Function, LayerKind, Observer, Product, bind_arguments, register


@dataclass
class ScaleProduct(Product):
    """An elementwise product, whose rows hold one input per unit along `axis`."""

    axis: int = -1

    def input_rows(self) -> Iterator[Tensor]:
        yield self.output_rows(self.inputs.detach())

    def output_rows(self, outputs: Tensor) -> Tensor:
        return super().output_rows(outputs.movedim(self.axis, -1))


_ARGUMENT_NAMES: dict[Function, tuple[str, ...]] = {
    F.layer_norm: ("input", "normalized_shape", "weight", "bias", "eps"),
    F.rms_norm: ("input", "normalized_shape", "weight", "eps"),
    F.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    F.batch_norm: ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
}


@register
class Normalization(LayerKind):
    functions = tuple(_ARGUMENT_NAMES)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        arguments = bind_arguments(_ARGUMENT_NAMES[func], args, kwargs)
        if (
            not observer.traces_scales
            or not observer.is_weight(arguments.get("weight"))
            or arguments["weight"].dim() != 1
        ):
            return NotImplemented
        weight, bias = arguments.pop("weight"), arguments.pop("bias", None)
        observer.record_other_use(arguments)
        normalized = func(**arguments, weight=None)
        axis = -1 if "normalized_shape" in arguments else 1
        shape = (-1, *[1] * (normalized.dim() - 2)) if axis == 1 else (-1,)
        output = normalized * weight.view(shape)
        output = output if bias is None else output + bias.view(shape)
        return observer.product(ScaleProduct(normalized, weight, bias, PER_UNIT, axis=axis), output.to(normalized))


@register
class Multiplication(LayerKind):
    """`weight * x`, the last operation in the custom normalization layers of many language models."""

    functions = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        if (
            not observer.traces_scales
            or kwargs
            or len(args) != 2
            or observer.is_weight(args[0]) == observer.is_weight(args[1])
        ):
            return NotImplemented
        weight, inputs = args if observer.is_weight(args[0]) else args[::-1]
        if not isinstance(inputs, Tensor) or inputs.dim() < 2 or weight.shape != inputs.shape[-1:]:
            return NotImplemented
        return observer.product(ScaleProduct(inputs, weight, None, PER_UNIT), func(*args))
