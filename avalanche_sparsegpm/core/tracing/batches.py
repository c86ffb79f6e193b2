"""Sample counts, micro-batches and progress bars for batches of any container type."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor
from tqdm import tqdm

from .forward_pass import iterate_tensors

T = TypeVar("T")
_PROGRESS_DELAY_SECONDS = 10


def show_progress(items: Iterable[T], title: str) -> Iterable[T]:
    """Shows a progress bar after `_PROGRESS_DELAY_SECONDS`, and only on a terminal."""
    return tqdm(items, title, delay=_PROGRESS_DELAY_SECONDS, leave=False, disable=None)


def count_samples(batch: Any) -> int:
    return next((len(tensor) for tensor in iterate_tensors(batch) if tensor.dim()), 1)


def split_into_micro_batches(batch: Any, target_size: int) -> Iterator[Any]:
    """Yields micro-batches of about `target_size` samples, or `batch` itself unless it is tensors of one length."""
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    sample_count = count_samples(batch)
    micro_batch_count = sample_count // max(2, target_size)  # some models squeeze a batch axis of size 1
    if micro_batch_count < 2 or not all(
        isinstance(value, Tensor) and value.shape[:1] == (sample_count,) for value in values
    ):
        yield batch
        return
    for parts in zip(*(value.tensor_split(micro_batch_count) for value in values), strict=True):
        if isinstance(batch, Mapping):
            yield dict(zip(batch, parts, strict=True))
        else:
            yield parts[0] if isinstance(batch, Tensor) else list(parts)
