"""The predictions in a model's output, as opposed to its loss, hidden states, attention weights and caches."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from torch import Tensor

_LOSS_PATTERN = re.compile(r"(^|[_.])loss(es)?($|[_.])")
_BY_PRODUCT_PATTERN = re.compile(
    r"(^|[_.])(hidden_states|attentions|(attention|attn)_weights|cache|past_key_values|kv_states|mems"
    r"|router_(logits|probs)|(?<=_)last_hidden_state)($|[_.])"
)
# The output of a backbone, or a recurrent cache. Only a model without logits predicts it.
_BACKBONE_OUTPUT_PATTERN = re.compile(r"(^|[_.])(last_hidden_state|hidden_state|state)($|[_.])")
_LOGITS_PATTERN = re.compile(r"(^|[_.])(?<!coord_)logits($|_[^.]*$)")


class Prediction(NamedTuple):
    """One output tensor, and whether the model returns it under a name that marks class logits."""

    tensor: Tensor
    is_logits: bool


def _iterate_named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with the keys and field names that lead to it, joined by dots."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iterate_named_tensors(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        yield from _iterate_named_tensors(value._asdict(), path)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_named_tensors(item, path)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _iterate_named_tensors({field.name: getattr(value, field.name) for field in fields(value)}, path)


def find_predictions(output: Any) -> list[Prediction]:
    """Returns the predictions in a model's `output`: the main logits first, and then the others in their order."""
    if isinstance(output, Tensor):
        return [Prediction(output, False)]
    named = [(name, tensor) for name, tensor in _iterate_named_tensors(output) if not _LOSS_PATTERN.search(name)]
    named = [
        (name, tensor)
        for name, tensor in named
        if tensor.is_floating_point() and tensor.dim() and not _BY_PRODUCT_PATTERN.search(name)
    ] or named
    logit_names = [name for name, _ in named if _LOGITS_PATTERN.search(name)]
    if logit_names:
        named = [(name, t) for name, t in named if name in logit_names or not _BACKBONE_OUTPUT_PATTERN.search(name)]
    if len(named) == 1:
        return [Prediction(named[0][1], named[0][0] == "logits")]
    main_name = "logits" if "logits" in logit_names else next((name for name in logit_names if "aux" not in name), None)
    named.sort(key=lambda item: item[0] != main_name)
    return [Prediction(tensor, name in logit_names) for name, tensor in named]
