"""Builds an Avalanche scenario from a store, with all attributes that standard strategies and metrics read."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from avalanche.benchmarks import CLScenario, benchmark_from_datasets
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.data_attribute import TaskLabels
from avalanche.benchmarks.utils.flat_data import ConstantSequence

from ...argument_validation import validate_number
from .batched import BatchedDataset, Store


class CompactIntList(list[int]):
    """Ids or labels, pickled as one array: a replay buffer refers to every old task's, and dill is slow on a list."""

    def __reduce__(self) -> tuple[Any, ...]:
        return naturals, (np.array(self, np.min_scalar_type(max(self, default=0))),)


def naturals(values: np.ndarray) -> CompactIntList:
    return CompactIntList(values.tolist())


class Split(NamedTuple):
    """One experience's samples."""

    ids: range | CompactIntList
    targets: CompactIntList
    task_label: int = 0


def draw_validation_mask(sample_count: int, validation: float, rng: np.random.Generator) -> np.ndarray:
    """Returns a mask of the training samples to hold out. It is all False only if `validation` is 0."""
    size = round(sample_count * validate_number("validation", validation, "[0, 1)"))
    if validation and not 0 < size < sample_count:
        raise ValueError(f"validation={validation} of {sample_count} samples leaves one of the streams empty.")
    return rng.permutation(sample_count) < size


def build_scenario(store: Store, streams: Mapping[str, Sequence[Split]]) -> CLScenario:
    def create_dataset(split: Split) -> BatchedDataset:
        labels = TaskLabels(ConstantSequence(split.task_label, len(split.ids)))
        return BatchedDataset.from_store(store, split.ids, [DataAttribute(split.targets, "targets"), labels])

    streams = {name: splits for name, splits in streams.items() if any(split.ids for split in splits)}
    for name, splits in streams.items():
        if not all(split.ids for split in splits):
            raise ValueError(
                f"A task has no samples in the {name} stream. It needs more data, or a larger validation fraction."
            )
    benchmark = benchmark_from_datasets(**{name: list(map(create_dataset, splits)) for name, splits in streams.items()})
    for name, splits in streams.items():
        stream = benchmark.streams[name]
        stream.benchmark = benchmark
        _add_class_timeline(stream, splits)
        for experience in stream:
            experience.benchmark = benchmark
    benchmark.normalization = store.normalization
    benchmark.n_experiences = len(benchmark.train_stream)
    benchmark.n_classes = 1 + max(benchmark.train_stream[-1].classes_seen_so_far)
    return benchmark


def _add_class_timeline(stream: Any, splits: Sequence[Split]) -> None:
    """Replaces Avalanche's helper, which reads labels one by one and stores sets that its heads cannot index with."""
    classes = [set(split.targets) for split in splits]
    all_classes: set[int] = set().union(*classes)
    seen: set[int] = set()
    for experience, split, current in zip(stream, splits, classes, strict=True):
        experience.task_label, experience.task_labels = split.task_label, [split.task_label]
        experience.classes_in_this_experience, experience.previous_classes = sorted(current), sorted(seen)
        seen |= current
        experience.classes_seen_so_far, experience.future_classes = sorted(seen), sorted(all_classes - seen)
