"""Replacements for Avalanche's evaluator and data loader, whose overhead exceeds a small model's step time."""

import math
from collections.abc import Iterator
from typing import Any

from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from avalanche.core import SupervisedPlugin
from torch import Tensor
from torch.utils.data import DataLoader

from ...benchmarks.loading.batched import BatchedDataset
from ...formats.pickle_support import Stored
from ...plugins.strategy import Strategy

_CPU_GATHER_BYTES = 2**19  # fits in the cache
_GPU_GATHER_BYTES = 2**26  # amortizes the kernel launches of augmentation


class LoggingOnly(Stored, SupervisedPlugin):
    """An evaluator without metrics. Avalanche's copies the experience eight times in every step."""

    stored_fields = {"metrics": "metrics", "loggers": "loggers"}

    def __init__(self) -> None:
        super().__init__()
        self.metrics: list[Any] = []
        self.loggers: list[Any] = []

    def publish_metric_value(self, value: Any) -> None:
        for logger in self.loggers:
            logger.log_metrics([value])

    def get_last_metrics(self) -> dict[str, Any]:
        return {}


class _GatheredBatches:
    """Yields the same shuffled batches as Avalanche's loader, but reads many batches per dataset access."""

    def __init__(self, dataset: BatchedDataset, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        sample = self.dataset[0][0]
        byte_count = _CPU_GATHER_BYTES if sample.is_cpu else _GPU_GATHER_BYTES
        batch_count = max(1, byte_count // (self.batch_size * sample.nbytes))
        indices: Any = range(len(self.dataset))
        for gathered in DataLoader(
            indices, batch_count * self.batch_size, shuffle=True, collate_fn=self.dataset.gather_batch
        ):
            parts = (part.to(sample.device).split(self.batch_size) for part in gathered)
            for x, y, task in zip(*parts, strict=True):
                yield [x, y, task]


class GatherBatches(Stored, SupervisedPlugin):
    """Replaces Avalanche's training loader if it loads a single task of a built-in benchmark."""

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        loader = strategy.dataloader
        if type(loader) is TaskBalancedDataLoader and len(loader.datasets) == 1:
            (dataset,) = loader.datasets
            if isinstance(dataset, BatchedDataset) and dataset.is_batched:
                strategy.dataloader = _GatheredBatches(dataset, strategy.train_mb_size)
