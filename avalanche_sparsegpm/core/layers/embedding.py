"""Embedding tables, whose rows are indexed and not multiplied."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from .registry import Function, LayerKind, Observer, bind_arguments, register


@register
class Embedding(LayerKind):
    functions = (F.embedding, F.embedding_bag)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        result = func(*args, **kwargs)
        arguments = bind_arguments(("input", "weight"), args, kwargs)
        observer.record_lookup(arguments.pop("weight"), arguments["input"])
        observer.record_other_use([arguments, args[2:]])
        return result
