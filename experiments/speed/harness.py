"""Interleaved timing, and the data and training loops shared by the benchmark rows."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.data_attribute import TaskLabels
from avalanche.training import Naive
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from avalanche_sparsegpm.benchmarks import permuted_mnist, superdog40
from avalanche_sparsegpm.study.run.factories import subset_experience

from .tables import Measurement

Timer = Callable[[], float]
Row = Callable[["Harness"], Measurement]
MakeOptimizer = Callable[[Any], Optimizer]


def compute_next_token_loss(logits: Tensor, next_tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), next_tokens.flatten())


def make_token_tasks(sample_count: int, length: int) -> list[Tensor]:
    """Returns two tasks of random tokens."""
    return list(torch.randint(1000, 20_000, (2, sample_count, length), generator=torch.Generator().manual_seed(0)))


def make_sgd(parameters: Any) -> Optimizer:
    return torch.optim.SGD(parameters, 0.01)


def make_adam(parameters: Any) -> Optimizer:
    return torch.optim.Adam(parameters, 1e-4)


@dataclass(frozen=True)
class Harness:
    mnist: Path
    dogs: Path
    device: str
    scale: float
    job_round_count: int = 2

    def scale_count(self, count: int) -> int:
        return math.ceil(self.scale * count)

    def read_clock(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def measure_seconds(self, action: Callable[[], Any], repeat_count: int = 1) -> float:
        start = self.read_clock()
        for _ in range(repeat_count):
            action()
        return (self.read_clock() - start) / repeat_count

    def measure_interleaved(self, *timers: Timer, round_count: int = 7) -> list[list[float]]:
        """Returns each timer's values over interleaved rounds, after one warm-up round."""
        return [column[1:] for column in _run_rounds(timers, self.scale_count(round_count) + 1)]

    def measure_jobs(self, *timers: Timer) -> list[list[float]]:
        """Like `measure_interleaved`, for jobs that are too long to need a warm-up."""
        return _run_rounds(timers, self.job_round_count)

    def time_study(self, *arguments: Any) -> float:
        """Returns the wall-clock seconds of `sparsegpm run`, including interpreter startup."""
        with tempfile.TemporaryDirectory() as output_directory:
            options = ["--device", self.device, "--out", output_directory]
            command = [sys.executable, "-m", "avalanche_sparsegpm", "run", *arguments, *options]
            return self.measure_seconds(
                lambda: subprocess.run(list(map(str, command)), check=True, capture_output=True)
            )

    def build_seeded_model(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        torch.manual_seed(0)
        return make_model().to(self.device)

    def load_mnist_experiences(self, task_count: int, sample_count: int) -> list[Any]:
        """Returns Permuted MNIST experiences of `sample_count` samples each."""
        stream = permuted_mnist(task_count, root=self.mnist, device=self.device).train_stream
        return [subset_experience(experience, list(range(sample_count))) for experience in stream]

    def load_dog_experiences(self, task_count: int, sample_count: int, image_size: int) -> list[Any]:
        """Returns five-way experiences of `sample_count` random images, loading only as many breeds as needed."""
        stream = superdog40(
            min(8, math.ceil(task_count * sample_count / 600)), root=self.dogs, image_size=image_size
        ).train_stream
        x, y = (torch.cat(parts) for parts in zip(*map(load_tensors, stream), strict=True))
        task_indices = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[
            : task_count * sample_count
        ].chunk(task_count)
        return build_experiences([(x[indices], y[indices]) for indices in task_indices])

    def build_strategy(
        self, model: nn.Module, plugins: list[Any], batch_size: int, optimizer: MakeOptimizer = make_sgd, **options: Any
    ) -> Naive:
        options |= {"train_mb_size": batch_size, "device": self.device, "evaluator": None}
        return Naive(model=model, optimizer=optimizer(model.parameters()), plugins=plugins, **options)

    def make_reference_timer(
        self,
        model: nn.Module,
        experience: Any,
        batch_size: int,
        optimizer: MakeOptimizer = make_sgd,
        *,
        project: bool = True,
    ) -> Timer:
        """Returns a timer of seconds per plain torch step on in-memory batches, with `grad -= grad @ P`."""
        batches = list(zip(*(part.to(self.device).split(batch_size) for part in load_tensors(experience)), strict=True))
        weights = [parameter for parameter in model.parameters() if parameter.dim() > 1 and project]
        # The time of a dense product is independent of the projector's values.
        projectors = {weight: torch.eye(weight[0].numel(), device=self.device) / 2 for weight in weights}
        reference_optimizer = optimizer(model.parameters())

        def run_epoch() -> None:
            for x, y in batches:
                reference_optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                for weight, projector in projectors.items():
                    weight.grad -= (weight.grad.flatten(1) @ projector).view_as(weight)
                reference_optimizer.step()

        return lambda: self.measure_seconds(run_epoch) / len(batches)


def _run_rounds(timers: Sequence[Timer], round_count: int) -> list[list[float]]:
    rounds = [[timer() for timer in timers] for _ in range(round_count)]
    return [list(column) for column in zip(*rounds, strict=True)]


def load_tensors(experience: Any) -> tuple[Tensor, Tensor]:
    dataset = experience.dataset
    x, y, _ = dataset.collate_fn([dataset[index] for index in range(len(dataset))])
    return x, y


def build_experiences(tasks: Sequence[tuple[Tensor, Tensor]]) -> list[Any]:
    datasets = []
    for x, y in tasks:
        targets = DataAttribute(y.view(len(y), -1)[:, 0].tolist(), "targets")
        datasets.append(AvalancheDataset([TensorDataset(x, y)], data_attributes=[targets, TaskLabels([0] * len(y))]))
    return list(benchmark_from_datasets(train=datasets).train_stream)
