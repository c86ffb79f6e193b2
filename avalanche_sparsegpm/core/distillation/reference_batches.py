"""Minibatches of reference inputs, in the format of the user's own."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .mixture import Samples


def get_batch_fields(batch: Any) -> list[Tensor] | None:
    """Returns a batch as [inputs, ...], or None unless it is a tensor or a sequence of tensors of equal length."""
    fields = list(batch) if isinstance(batch, list | tuple) else [batch]
    if fields and all(isinstance(field, Tensor) and field.dim() for field in fields):
        return fields if len({len(field) for field in fields}) == 1 else None
    return None


def create_batch(template: list[Tensor], inputs: Tensor) -> list[Tensor]:
    """Returns `template` with other inputs. Its remaining fields repeat their first row."""
    return [inputs.to(template[0]), *(field[:1].expand(len(inputs), *field.shape[1:]) for field in template[1:])]


def split_into_batches(template: list[Tensor], samples: Samples, batch_size: int) -> Iterator[list[Tensor]]:
    return (create_batch(template, inputs) for inputs in samples.inputs.split(batch_size))
