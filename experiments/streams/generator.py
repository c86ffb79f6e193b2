"""Draws a continual-learning problem from a seed: a stream, a network, an optimizer and a loss."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import InterpolationMode, rotate

CLASS_COUNT = 10
FIRST_VALIDATION_SEED = 1000
_SHIFTS = ("class pairs", "two-way pairs", "rotated", "permuted", "random classes", "none")
_LOSSES = ("cross-entropy", "one-hot", "binary", "scaled", "class weights", "regression")
_LOSS_SCALE = 16
_REGRESSION_OUTPUT_COUNT = 4
_MIN_EXPERIENCE_SIZE = 16


class Samples(NamedTuple):
    """Images of shape (samples, channels, height, width), and class indices."""

    inputs: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Problem:
    """One draw. The suite "dense" leaves the last four fields at their defaults."""

    seed: int
    shift: str
    experience_count: int
    sizes: str
    label_noise: float
    depth: int
    width: int
    norm: str
    optimizer: str
    dataset: str = "mnist"
    architecture: str = "dense"
    loss: str = "cross-entropy"
    imbalance: float = 1.0  # the frequency of the most common class over that of the rarest

    @property
    def class_count(self) -> int:
        return 2 if self.shift == "two-way pairs" else CLASS_COUNT


def draw_problem(suite: str, seed: int) -> Problem:
    """Consecutive seeds cycle through the kinds of shift. Every other choice is random."""
    choose = random.Random(f"{suite} {seed}").choice
    shift, is_wide = _SHIFTS[seed % len(_SHIFTS)], suite == "wide"
    counts = [5] if "pairs" in shift else [5, 10] if shift == "permuted" else [5, 10, 200 if is_wide else 40]
    common = (
        *(seed, shift, choose(counts), choose(["equal", "small first", "log-normal"]), choose([0.0, 0.02])),
        *(choose([1, 2, 4, 7]), choose([64, 128, 256]), choose(["none", "layer", "batch"])),
        choose(["sgd", "momentum", "adam"]),
    )
    if not is_wide:
        return Problem(*common)
    architecture = "dense" if shift == "permuted" else choose(["dense", "convolutional", "residual"])
    return Problem(*common, choose(["mnist", "cifar"]), architecture, choose(_LOSSES), choose([1.0, 20.0]))


def build_stream(problem: Problem, train: Samples, test: Samples) -> tuple[list[Samples], Samples]:
    """Returns the experiences, and a test set that has the distribution of all of them together."""
    generator, count = torch.Generator().manual_seed(problem.seed), problem.experience_count
    sizes = torch.randn(count, generator=generator).exp() if problem.sizes == "log-normal" else torch.ones(count)
    sizes[0] *= 0.03 if problem.sizes == "small first" else 1
    frequencies = problem.imbalance ** (-torch.randperm(CLASS_COUNT, generator=generator) / (CLASS_COUNT - 1))
    experiences, test_parts = [], []
    for index, fraction in enumerate((sizes / sizes.sum()).tolist()):
        classes = torch.arange(CLASS_COUNT)
        if "pairs" in problem.shift:
            classes = classes[2 * index : 2 * index + 2]
        elif problem.shift == "random classes":
            classes = torch.randperm(CLASS_COUNT, generator=generator)[:3]
        permutation = torch.randperm(train.inputs[0].numel(), generator=generator)
        for source, parts, min_size in ((train, experiences, _MIN_EXPERIENCE_SIZE), (test, test_parts, 1)):
            weights = frequencies[source.labels] * torch.isin(source.labels, classes)
            size = max(min_size, round(fraction * len(source.labels)))
            rows = weights.multinomial(size, replacement=size > int(weights.count_nonzero()) // 2, generator=generator)
            inputs = source.inputs[rows]
            if problem.shift == "rotated":
                angle, background = 150 * index / (count - 1), float(train.inputs[:, :, 0, 0].median())
                inputs = rotate(inputs, angle, InterpolationMode.BILINEAR, fill=[background] * inputs.shape[1])
            elif problem.shift == "permuted":
                inputs = inputs.flatten(1)[:, permutation].view_as(inputs)
            parts.append(Samples(inputs, source.labels[rows] % problem.class_count))
        labels = experiences[-1].labels
        is_noisy = torch.rand(len(labels), generator=generator) < problem.label_noise
        labels[is_noisy] = torch.randint(problem.class_count, labels.shape, generator=generator)[is_noisy]
    return experiences, concatenate_samples(test_parts)


def concatenate_samples(parts: list[Samples]) -> Samples:
    return Samples(*map(torch.cat, zip(*parts, strict=True)))


class _ResidualBlock(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return (input + super().forward(input)).relu()


def build_network(problem: Problem, input_shape: torch.Size) -> nn.Sequential:
    torch.manual_seed(problem.seed)
    output_count = _REGRESSION_OUTPUT_COUNT if problem.loss == "regression" else problem.class_count
    if problem.architecture == "dense":
        norm = {"none": nn.Identity, "layer": nn.LayerNorm, "batch": nn.BatchNorm1d}[problem.norm]
        widths = pairwise([input_shape.numel(), *[problem.width] * problem.depth])
        layers = [layer for shape in widths for layer in (nn.Linear(*shape), norm(shape[1]), nn.ReLU())]
        network = nn.Sequential(nn.Flatten(), *layers, nn.Linear(problem.width, output_count))
    else:
        network = _build_convolutional_network(problem, input_shape[0], output_count)
    for layer in list(network.modules())[:-1]:  # torch's default initialization does not train 7 layers under SGD
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return network


def _build_convolutional_network(problem: Problem, input_channels: int, output_count: int) -> nn.Sequential:
    def build_convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        norms = {"none": nn.Identity(), "layer": nn.GroupNorm(1, outputs), "batch": nn.BatchNorm2d(outputs)}
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), norms[problem.norm]]

    channels = 16 + problem.width // 16
    layers = [*build_convolution(input_channels, 16, 2), nn.ReLU(), *build_convolution(16, channels, 2), nn.ReLU()]
    for _ in range(math.ceil(problem.depth / 2)):
        block = [*build_convolution(channels, channels), nn.ReLU()]
        if problem.architecture == "residual":
            block = [_ResidualBlock(*block, *build_convolution(channels, channels))]
        layers += block
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, output_count))


def build_optimizer(problem: Problem, model: nn.Module) -> torch.optim.Optimizer:
    if problem.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), 0.001)
    rate, momentum = (0.03, 0.0) if problem.optimizer == "sgd" else (0.005, 0.9)
    return torch.optim.SGD(model.parameters(), rate / (_LOSS_SCALE if problem.loss == "scaled" else 1), momentum)


def encode_targets(problem: Problem, labels: Tensor) -> Tensor:
    """The targets that the loss takes. In a regression, each class has a fixed random vector."""
    if problem.loss == "regression":
        generator = torch.Generator().manual_seed(problem.seed)
        return torch.randn(problem.class_count, _REGRESSION_OUTPUT_COUNT, generator=generator)[labels]
    return F.one_hot(labels, problem.class_count).float() if problem.loss in ("one-hot", "binary") else labels


def compute_class_weights(problem: Problem, labels: Tensor) -> Tensor:
    if problem.loss != "class weights":
        return torch.ones(problem.class_count)
    return torch.bincount(labels, minlength=problem.class_count).clamp(min=1).rsqrt()


def build_criterion(problem: Problem, class_weights: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    if problem.loss == "scaled":
        return lambda outputs, targets: _LOSS_SCALE * F.cross_entropy(outputs, targets)
    others = {"binary": nn.BCEWithLogitsLoss(), "regression": nn.MSELoss()}
    return others.get(problem.loss, nn.CrossEntropyLoss(class_weights))


def compute_score(problem: Problem, outputs: Tensor, labels: Tensor, class_weights: Tensor) -> float:
    """In percent: the accuracy, weighted as the loss is, or the explained variance. A diverged model scores 0."""
    if not outputs.isfinite().all():
        return 0.0
    if problem.loss == "regression":
        targets = encode_targets(problem, labels)
        return max(0.0, 100 * float(1 - (outputs - targets).square().mean() / targets.var(0).mean()))
    weights = class_weights[labels]
    return 100 * float(weights[outputs.argmax(1) == labels].sum() / weights.sum())
