"""Trains and scores the baselines, and a list of plugins, on one problem."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from . import generator
from .generator import Problem, Samples

_BATCH_SIZE, _EPOCH_COUNT = 32, 2
_RIDGES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)


class _SlicingStrategy(Naive):
    """Slices its minibatches from tensors, in an order that is the same for every method."""

    tensors: Sequence[tuple[Tensor, ...]]

    def training_epoch(self, **kwargs: Any) -> None:
        tensors = self.tensors[self.clock.train_exp_counter]
        seed = _EPOCH_COUNT * self.clock.train_exp_counter + self.clock.train_exp_epochs
        order = torch.randperm(len(tensors[0]), generator=torch.Generator().manual_seed(seed))
        batches = order.tensor_split(max(1, round(len(order) / _BATCH_SIZE)))
        self.dataloader = [[tensor[rows] for tensor in tensors] for rows in batches]
        super().training_epoch(**kwargs)


class Trial:
    """A problem with its data."""

    def __init__(self, problem: Problem, train: Samples, test: Samples) -> None:
        self.problem = problem
        self.experiences, self.test = generator.build_stream(problem, train, test)
        self.all_samples = generator.concatenate_samples(self.experiences)
        self.class_weights = generator.compute_class_weights(problem, self.all_samples.labels)

    def train_model(self, experiences: Sequence[Samples], plugins: Sequence[Any] = ()) -> nn.Sequential:
        problem = self.problem
        model = generator.build_network(problem, self.test.inputs.shape[1:])
        strategy = _SlicingStrategy(
            model=model,
            optimizer=generator.build_optimizer(problem, model),
            criterion=generator.build_criterion(problem, self.class_weights),
            plugins=list(plugins),
            evaluator=EvaluationPlugin(loggers=[]),
            train_mb_size=_BATCH_SIZE,
            train_epochs=_EPOCH_COUNT,
        )
        strategy.tensors = [(x, generator.encode_targets(problem, y), torch.zeros_like(y)) for x, y in experiences]
        datasets = [
            AvalancheDataset([TensorDataset(*tensors)], data_attributes=[DataAttribute(labels.tolist(), "targets")])
            for tensors, (_, labels) in zip(strategy.tensors, experiences, strict=True)
        ]
        strategy.train(benchmark_from_datasets(train=datasets).train_stream)
        return model.eval()

    def score_outputs(self, outputs: Tensor) -> float:
        return generator.compute_score(self.problem, outputs, self.test.labels, self.class_weights)

    def score_plugins(self, plugins: Sequence[Any]) -> float:
        try:
            model = self.train_model(self.experiences, plugins)
        except FloatingPointError:
            return 0.0
        return self.score_outputs(_predict_outputs(model, self.test.inputs))

    def score_joint_training(self) -> float:
        return self.score_outputs(_predict_outputs(self.train_model([self.all_samples]), self.test.inputs))

    def score_frozen_backbone(self) -> float:
        """Ridge regression on all data, over the first experience's backbone. Every fifth sample selects the ridge."""
        problem, labels = self.problem, self.all_samples.labels
        backbone = self.train_model(self.experiences[:1])[:-1]
        features, test_features = (
            F.pad(_predict_outputs(backbone, part.inputs).nan_to_num(0, 0, 0), (0, 1), value=1).double()
            for part in (self.all_samples, self.test)
        )
        is_regression = problem.loss == "regression"
        targets = generator.encode_targets(problem, labels) if is_regression else F.one_hot(labels, problem.class_count)
        weighted, is_held_out = features * self.class_weights[labels, None], torch.arange(len(labels)) % 5 == 0

        def solve_head(rows: Tensor | slice, ridge: float) -> Tensor:
            gram = weighted[rows].T @ features[rows]
            gram.diagonal().add_(ridge * gram.diagonal().mean())
            return torch.linalg.solve(gram, weighted[rows].T @ targets[rows].double())

        def score_ridge(ridge: float) -> float:
            outputs = features[is_held_out] @ solve_head(~is_held_out, ridge)
            return generator.compute_score(problem, outputs, labels[is_held_out], self.class_weights)

        return self.score_outputs(test_features @ solve_head(slice(None), max(_RIDGES, key=score_ridge)))


BASELINES: dict[str, Callable[[Trial], float]] = {
    "naive": lambda trial: trial.score_plugins([]),
    "frozen": Trial.score_frozen_backbone,
    "joint": Trial.score_joint_training,
}


@torch.no_grad()
def _predict_outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in inputs.split(512)])
