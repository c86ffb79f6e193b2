"""Fitting, merging and truncating low-rank Gaussian components."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..hyperparameters import MIN_SAMPLE_COUNT
from ..linalg.eigendecomposition import Covariance
from ..objective import IGNORED_LABEL

_SAMPLES_PER_COMPONENT = 200
_SAMPLES_PER_FACTOR = 4  # with a higher rank, the factors approach the samples themselves
_MAX_RANK = 32
_LLOYD_ITERATION_COUNT = 3


class Component(NamedTuple):
    """A Gaussian with covariance factorsᵀ·factors + diag(variance), for samples of one task and label."""

    task: int
    label: int
    sample_count: float
    mean: Tensor
    factors: Tensor
    variance: Tensor


def fit_components(inputs: Tensor, tasks: Tensor, labels: Tensor, weights: Tensor) -> Iterator[Component]:
    """Clusters the rows of each task and label. Labels with too few rows are pooled, or dropped if still too few."""
    for task in tasks.unique().tolist():
        in_task = tasks == task
        values, counts = labels[in_task].unique(return_counts=True)
        pooled_labels = labels.masked_fill(torch.isin(labels, values[counts < MIN_SAMPLE_COUNT]), IGNORED_LABEL)
        for label in pooled_labels[in_task].unique().tolist():
            indices = (in_task & (pooled_labels == label)).nonzero().flatten()
            for cluster in _split_into_clusters(inputs, indices) if len(indices) >= MIN_SAMPLE_COUNT else ():
                yield _fit_component(task, label, float(weights[cluster].sum()), inputs[cluster])


def _split_into_clusters(inputs: Tensor, indices: Tensor) -> list[Tensor]:
    """Bisecting k-means, which starts each split at the first principal component."""
    if len(indices) < 2 * _SAMPLES_PER_COMPONENT:
        return [indices]
    rows = inputs[indices] - inputs[indices].mean(0)
    is_left = rows @ Covariance(rows, is_factored=True).approximate_leading_eigenpairs(1)[1][:, 0] > 0
    for _ in range(_LLOYD_ITERATION_COUNT):
        left_mean, right_mean = rows[is_left].mean(0), rows[~is_left].mean(0)
        is_left = (rows - (left_mean + right_mean) / 2) @ (left_mean - right_mean) > 0
    if min(int(is_left.sum()), int((~is_left).sum())) < _SAMPLES_PER_COMPONENT // 10:
        return [indices]
    return [*_split_into_clusters(inputs, indices[is_left]), *_split_into_clusters(inputs, indices[~is_left])]


def _fit_component(task: int, label: int, count: float, rows: Tensor) -> Component:
    deviations = rows - rows.mean(0)
    # An outlier would become a factor of its own, so the longest deviations are clipped to a common norm.
    norms = deviations.norm(dim=1, keepdim=True)
    deviations *= (norms.topk(MIN_SAMPLE_COUNT, dim=0).values[-1] / norms.clamp(min=1e-30)).clamp(max=1)
    max_rank = min(_MAX_RANK, len(rows) // _SAMPLES_PER_FACTOR)
    return Component(task, label, count, rows.mean(0), *_factorize_covariance(deviations / len(rows) ** 0.5, max_rank))


def _factorize_covariance(rows: Tensor, max_rank: int) -> tuple[Tensor, Tensor]:
    """Returns the leading scaled eigenvectors of rowsᵀ·rows, and the diagonal of the remainder."""
    eigenvalues, eigenvectors = Covariance(rows, is_factored=True).approximate_leading_eigenpairs(max_rank)
    factors = (eigenvectors * eigenvalues.sqrt()).T
    return factors, (rows.square().sum(0) - factors.square().sum(0)).clamp(min=0)


def _merge_pair(first: Component, second: Component) -> Component:
    """Moment matching."""
    count = first.sample_count + second.sample_count
    fraction = second.sample_count / count
    mean_difference = (first.mean - second.mean)[None] * (fraction * (1 - fraction)) ** 0.5
    rows = torch.cat([first.factors * (1 - fraction) ** 0.5, second.factors * fraction**0.5, mean_difference])
    factors, variance = _factorize_covariance(rows, _MAX_RANK)
    variance += first.variance.lerp(second.variance, fraction)
    return Component(first.task, first.label, count, first.mean.lerp(second.mean, fraction), factors, variance)


def merge_components(components: list[Component], max_count: int) -> list[Component]:
    """Merges the pairs of one task and label with the lowest Ward cost, until `max_count` are left or no pair is."""
    if len(components) <= max_count:
        return components
    remaining = dict(enumerate(components))
    means = torch.stack([component.mean for component in components])
    counts = torch.tensor([component.sample_count for component in components])
    groups = torch.tensor([component[:2] for component in components]).unique(dim=0, return_inverse=True)[1]

    def compute_costs(rows: Tensor) -> Tensor:
        costs = torch.cdist(means[rows], means).square() / (1 / counts[rows, None] + 1 / counts)
        is_mergeable = (groups[rows, None] == groups) & (rows[:, None] != torch.arange(len(groups)))
        return costs.masked_fill(~is_mergeable, torch.inf)

    costs = compute_costs(torch.arange(len(components)))
    while len(remaining) > max_count and costs.min() < torch.inf:
        kept, removed = divmod(int(costs.argmin()), len(costs))
        remaining[kept] = merged = _merge_pair(remaining[kept], remaining.pop(removed))
        means[kept], counts[kept], groups[removed] = merged.mean, merged.sample_count, -1
        costs[removed] = costs[:, removed] = torch.inf
        costs[kept] = costs[:, kept] = compute_costs(torch.tensor([kept]))[0]
    return list(remaining.values())


def truncate_components(components: list[Component], factor_count: int) -> list[Component]:
    """Keeps the `factor_count` factors that explain the most variance. The others move to the diagonals."""
    scores = torch.cat([component.sample_count * component.factors.square().sum(1) for component in components])
    is_kept = torch.zeros(len(scores), dtype=torch.bool)
    is_kept[scores.topk(min(factor_count, len(scores))).indices] = True
    masks = (is_kept & (scores > 0)).split([len(component.factors) for component in components])
    return [
        component._replace(
            factors=component.factors[mask], variance=component.variance + component.factors[~mask].square().sum(0)
        )
        for component, mask in zip(components, masks, strict=True)
    ]
