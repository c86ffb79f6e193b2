"""Stratified sampling of the data to capture, so that every class is represented."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset

from ...core.distributed import DistributedGroup
from ...core.torch_internals import map_tensors
from ..avalanche_internals import read_attribute_values
from ..strategy import Dataset

Collate = Callable[[list[Any]], Any]
_MAX_CACHED_ELEMENT_COUNT = 2**23
_GROUP_ID_CACHE: dict[int, np.ndarray | None] = {}
_MIN_CLASS_QUOTA_DIVISOR = 4  # each class gets at least sample_count / (4 * class count) samples


class SampleLoader(DataLoader):
    """A loader that reads a small sample only once, however often it is iterated.

    Attributes:
        sample_weights: How many samples of the dataset each loaded sample represents, in loading order.
    """

    sample_weights: Tensor
    _cached_batches: list[Any] | None = None

    def __iter__(self) -> Any:
        if self._cached_batches is not None:
            # A model may modify its input in place, and a strategy its minibatch.
            yield from (map_tensors(Tensor.clone, batch) for batch in self._cached_batches)
            return
        batches, element_count = [], 0.0
        for batch in super().__iter__():
            is_plain = type(batch) in (list, tuple) and all(type(field) is Tensor for field in batch)
            element_count += sum(field.numel() for field in batch) if is_plain else math.inf
            if element_count <= _MAX_CACHED_ELEMENT_COUNT:
                batches.append(map_tensors(Tensor.clone, batch))
            yield batch
        self._cached_batches = batches if element_count <= _MAX_CACHED_ELEMENT_COUNT else None


def create_sample_loader(
    dataset: Any,
    batch_size: int,
    process_group: DistributedGroup,
    sample_count: int | None = None,
    seed: int = 0,
    *,
    balanced: bool = True,
    **options: Any,
) -> SampleLoader:
    """Loads this rank's shard of `sample_count` random samples, without augmentation or the global RNG.

    Args:
        balanced: Stratify the sample so that it includes every class.
        options: Passed to the `DataLoader`, such as `collate_fn` and `num_workers`.
    """
    if isinstance(dataset, Mapping):
        dataset = StackDataset(**dataset)
    original_dataset, dataset = dataset, dataset.eval() if hasattr(dataset, "eval") else dataset
    generator = torch.Generator().manual_seed(seed)
    # Shuffled, because data sorted by class would skew a model that uses batch statistics.
    order = torch.randperm(len(dataset), generator=generator).numpy()
    weights = np.ones(len(order))
    if sample_count is not None and sample_count < len(order):
        group_ids = (
            _get_cached_group_ids(original_dataset, lambda: _compute_group_ids(dataset, options.get("num_workers", 0)))
            if balanced
            else None
        )
        order = (
            order[:sample_count]
            if group_ids is None
            else order[_select_stratified_indices(group_ids[order], sample_count)]
        )
        _, strata, sizes = np.unique(np.zeros(len(dataset)) if group_ids is None else group_ids, False, True, True)
        weights = sizes[strata[order]] / np.bincount(strata[order])[strata[order]]
    rank_indices = order[process_group.rank :: process_group.world_size].tolist()
    batches = [rank_indices[start : start + batch_size] for start in range(0, len(rank_indices), batch_size)]
    if len(batches) > 1 and len(batches[-1]) == 1:  # some models squeeze out a batch dimension of size 1
        batches[-2:] = [[*batches[-2], *batches[-1]]]
    options["collate_fn"] = options.get("collate_fn") or getattr(dataset, "collate_fn", None)
    loader = SampleLoader(dataset, batch_sampler=batches, generator=generator, **options)
    loader.sample_weights = torch.from_numpy(weights[process_group.rank :: process_group.world_size])
    return loader


def _get_cached_group_ids(dataset: Any, compute_group_ids: Callable[[], np.ndarray | None]) -> np.ndarray | None:
    """Caches the result for Avalanche datasets, which are immutable and slow to read labels from."""
    if not isinstance(dataset, AvalancheDataset):
        return compute_group_ids()
    if id(dataset) not in _GROUP_ID_CACHE:
        _GROUP_ID_CACHE[id(dataset)] = compute_group_ids()
        weakref.finalize(dataset, _GROUP_ID_CACHE.pop, id(dataset), None)
    return _GROUP_ID_CACHE[id(dataset)]


def _select_stratified_indices(group_ids: np.ndarray, sample_count: int) -> np.ndarray:
    """Returns the first `sample_count` indices, substituting later ones for underrepresented groups."""
    sorted_indices = np.argsort(group_ids, kind="stable")
    index_in_group = np.empty_like(sorted_indices)
    index_in_group[sorted_indices] = np.arange(len(group_ids)) - np.searchsorted(
        group_ids[sorted_indices], group_ids[sorted_indices]
    )
    min_per_group = max(1, sample_count // (_MIN_CLASS_QUOTA_DIVISOR * len(np.unique(group_ids))))
    is_required = index_in_group < min_per_group
    fill_indices = np.flatnonzero(~is_required)[: max(0, sample_count - int(is_required.sum()))]
    return np.union1d(np.flatnonzero(is_required), fill_indices)


def _compute_group_ids(dataset: Any, worker_count: int) -> np.ndarray | None:
    """Returns an integer id for each sample's (class, task) pair, or None if neither label is an integer."""
    classes = _convert_to_integer_array(_get_labels(dataset, worker_count), len(dataset))
    tasks = _convert_to_integer_array(getattr(dataset, "targets_task_labels", None), len(dataset))
    if classes is None or tasks is None:
        return tasks if classes is None else classes
    return classes * (np.ptp(tasks) + 1) + tasks


def _get_labels(dataset: Any, worker_count: int) -> Any:
    if hasattr(dataset, "targets"):
        return dataset.targets
    if isinstance(dataset, TensorDataset):
        return dataset.tensors[1] if len(dataset.tensors) > 1 else None
    if isinstance(dataset, Subset) and hasattr(dataset.dataset, "targets"):
        return [dataset.dataset.targets[index] for index in dataset.indices]
    with torch.random.fork_rng([]):  # a transform may draw random numbers
        return None if _extract_label(dataset[0]) is None else _read_labels(dataset, worker_count)


def _read_labels(dataset: Dataset, worker_count: int) -> list[Any]:
    loader: Any = DataLoader(dataset, 256, num_workers=worker_count, collate_fn=_collate_labels)  # type: ignore[arg-type]
    return [label for labels in loader for label in labels]


def _collate_labels(samples: Sequence[Any]) -> list[int | None]:
    return [_extract_label(sample) for sample in samples]


def _extract_label(sample: Any) -> int | None:
    if isinstance(sample, Mapping):
        label = next((sample[key] for key in ("label", "labels", "y", "target") if key in sample), None)
    else:
        label = sample[1] if isinstance(sample, Sequence) and len(sample) > 1 else None
    if isinstance(label, Tensor | np.ndarray) and math.prod(label.shape) == 1:
        label = label.item()
    return int(label) if isinstance(label, Integral) else None


def _convert_to_integer_array(labels: Any, length: int) -> np.ndarray | None:
    if labels is None:
        return None
    try:
        values = labels.cpu().numpy() if isinstance(labels, Tensor) else read_attribute_values(labels)
    except (ValueError, TypeError):  # ragged labels, as in object detection
        return None
    return values.reshape(-1).astype(np.int64) if values.dtype.kind in "iub" and values.size == length else None
