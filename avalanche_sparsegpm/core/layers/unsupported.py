"""Layers without a matrix representation. Gate site selection counts them as layers, and their weights are frozen."""

from collections.abc import Sequence
from typing import Any

import torch

from .registry import Function, LayerKind, Observer, register


@register
class Unsupported(LayerKind):
    functions = (torch.einsum,)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        observer.record_unsupported([args, kwargs])
        return func(*args, **kwargs)
