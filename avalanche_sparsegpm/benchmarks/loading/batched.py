"""Avalanche datasets that fetch a batch at a time through Avalanche's standard loaders.

Those loaders request one sample at a time. Here they receive a lazy handle, which behaves as an ordinary
(x, y, task label) sample, and the collate function turns a list of handles into one gather operation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
from avalanche.benchmarks.utils.classification_dataset import TaskAwareSupervisedClassificationDataset
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from ...checksums import compute_checksum
from ...plugins.avalanche_internals import shallow_copy_dataset
from .augmentation import Augmentation

Normalization = tuple[Sequence[float], Sequence[float]]
FactoryCall = tuple[Callable[..., "Store"], tuple[Hashable, ...]]
_OPEN_STORES: WeakValueDictionary[FactoryCall, "Store"] = WeakValueDictionary()


class Store(ABC):
    """All the samples of a benchmark, addressed by integer id.

    Attributes:
        normalization: For images, the per-channel mean and standard deviation used to normalize them.
    """

    factory_call: FactoryCall
    normalization: Normalization | None = None

    @abstractmethod
    def fetch_batch(self, ids: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the inputs, labels and task labels of the samples `ids`."""

    @abstractmethod
    def get_checksum_inputs(self) -> Any:
        """Returns all values that determine the result of `fetch_batch`, independent of floating-point rounding."""

    @cached_property
    def checksum(self) -> str:
        return compute_checksum(self.get_checksum_inputs())

    def __reduce__(self) -> tuple[Any, ...]:
        # A replay buffer refers to the store, and a checkpoint should not contain the entire dataset.
        return _reopen, (self.factory_call,)


def open_store(factory: Callable[..., Any], *arguments: Hashable) -> Any:
    """Returns `factory(*arguments)`, and records the call so that the store can be pickled as it."""
    store = factory(*arguments)
    store.factory_call = (factory, arguments)
    _OPEN_STORES[store.factory_call] = store
    return store


def _reopen(factory_call: FactoryCall) -> Store:
    factory, arguments = factory_call
    return _OPEN_STORES.get(factory_call) or open_store(factory, *arguments)


class AugmentedStore(Store):
    """The samples of `source`, with a new random augmentation at every fetch."""

    def __init__(self, source: Store, steps: tuple[str, ...]) -> None:
        self.source, self.normalization = source, source.normalization
        self.augmentation = Augmentation(steps, *(source.normalization or ((0.0,), (1.0,))))

    def fetch_batch(self, ids: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        images, labels, task_labels = self.source.fetch_batch(ids)
        return self.augmentation(images), labels, task_labels

    def get_checksum_inputs(self) -> Any:
        return self.source.checksum, self.augmentation.steps


def _fetch_sample(store: Store, sample_id: int) -> list[Any]:
    x, y, task = store.fetch_batch(np.array([sample_id]))
    return [x[0], int(y), int(task)]


class Sample(Sequence[Any]):
    """(x, y, task label), read from the store when first used."""

    __slots__ = ("_values", "id", "store")
    _values: list[Any]
    id: int
    store: Store

    def _load_values(self) -> list[Any]:
        if not hasattr(self, "_values"):
            self._values = _fetch_sample(self.store, self.id)
        return self._values

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return self._load_values()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._load_values())

    def __repr__(self) -> str:
        return repr(self._load_values())


class _OnDevice(list[Tensor]):
    def pin_memory(self) -> Self:
        """Avalanche pins every batch of a CUDA strategy, which raises for a tensor that is already on the GPU."""
        return self


def collate(samples: Sequence[Any]) -> Any:
    store = getattr(samples[0], "store", None)
    ids = [sample.id for sample in samples if type(sample) is Sample and sample.store is store]
    if store is None or len(ids) != len(samples):
        return default_collate([list(sample) for sample in samples])
    batch = store.fetch_batch(np.array(ids))
    return list(batch) if batch[0].is_cpu else _OnDevice(batch)


class StoreView(Dataset[Any]):
    """A subset of a store as plain (x, y) pairs, the format that Avalanche's transforms expect."""

    # Before each epoch Avalanche looks for FFCV support by listing every sample, which takes longer than
    # loading them all. It skips the check for a dataset that has `transform` but no `target_transform`.
    transform = None

    def __init__(self, store: Store, ids: Sequence[int]) -> None:
        self.store, self.ids = store, ids

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> list[Any]:
        return _fetch_sample(self.store, self.ids[index])[:2]


class BatchedDataset(TaskAwareSupervisedClassificationDataset):
    """Stays batched under `subset` and concatenation. Operations that could modify a sample disable batching."""

    _augmented_store: AugmentedStore | None = None  # the store of the transform group "train"

    def __init__(self, datasets: Any, *, indices: Sequence[int] | None = None, **options: Any) -> None:
        super().__init__(datasets, indices=indices, **options)
        parts = [part for part in datasets if len(part)]
        stores = {getattr(part, "_store", None) for part in parts}
        self._store: Store | None = stores.pop() if len(stores) == 1 and not options else None
        self._ids: Sequence[int] = ()
        if self._store is not None:
            self._augmented_store = parts[0]._augmented_store
            ids = parts[0]._ids if len(parts) == 1 else [i for part in parts for i in part._ids]
            self._ids = ids if indices is None else [ids[index] for index in indices]

    @classmethod
    def from_store(cls, store: Store, ids: Sequence[int], attributes: list[Any]) -> Self:
        # Without explicit transform groups, the next subset would discard a transform that is set later.
        groups = {"train": None, "eval": None}
        dataset = cls([StoreView(store, ids)], data_attributes=attributes, transform_groups=groups, collate_fn=collate)
        dataset._store, dataset._ids = store, ids
        return dataset

    def __getitem__(self, index: Any) -> Any:
        if self._store is None or isinstance(index, slice):
            return super().__getitem__(index)
        sample = Sample()
        sample.store, sample.id = self._store, self._ids[index]
        return sample

    @property
    def is_batched(self) -> bool:
        return self._store is not None

    def with_augmentation(self, steps: tuple[str, ...]) -> Self:
        """Returns a batched copy whose transform group "train" applies `steps`. Requires `is_batched`."""
        store = _reopen((AugmentedStore, (self._store, steps)))
        assert isinstance(store, AugmentedStore)
        # Avalanche's own wrappers, such as DER++'s buffer, bypass the store and apply the transform to each sample.
        dataset = type(self)([self], transform_groups={"train": store.augmentation, "eval": None})
        dataset._store, dataset._augmented_store, dataset._ids = store, store, self._ids
        return dataset.train()

    def with_transforms(self, group_name: str) -> Self:
        dataset = super().with_transforms(group_name)
        if self._store is not None and (store := self._augmented_store) is not None:
            dataset._store = store if group_name == "train" else store.source
        return dataset

    def gather_batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the samples at `indices` as one batch. Requires `is_batched`."""
        assert self._store is not None
        return self._store.fetch_batch(np.array([self._ids[index] for index in indices]))

    def get_checksum_inputs(self) -> Any:
        """Identifies all samples without reading them. Returns None if a transform may have modified them."""
        return None if self._store is None else (self._store.checksum, np.array(self._ids))

    def subset(self, indices: Sequence[int]) -> Self:
        if isinstance(indices, range) and indices == range(len(self)):  # requested at each experience
            return shallow_copy_dataset(self)
        return super().subset(indices.tolist() if isinstance(indices, Tensor) else indices)

    def remove_current_transform_group(self) -> Self:
        return _disable_batching(super().remove_current_transform_group())

    def replace_current_transform_group(self, transform: Any) -> Self:
        return _disable_batching(super().replace_current_transform_group(transform))

    def update_data_attribute(self, name: str, new_value: Any) -> Self:
        return _disable_batching(super().update_data_attribute(name, new_value))


def _disable_batching(dataset: Any) -> Any:
    dataset._store = None
    return dataset
