"""A Gaussian mixture of all old inputs, whose size does not depend on the number of experiences."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linalg.validation import require_condition, require_shape
from .components import Component, fit_components, merge_components, truncate_components

MAX_INPUT_SIZE = 2**14
# The size limit, in vectors of the input's size. A component takes one each for its mean, variance and factors.
_MIN_VECTOR_COUNT, _VECTORS_PER_LABEL, _VECTORS_PER_COMPONENT = 1024, 16, 5
_STORED_KEYS = ("origin", "tasks", "labels", "counts", "ranks", "means", "deviations", "factors")  # in field order


class Samples(NamedTuple):
    """Model inputs, each with a task label and a class label. An unknown class is `IGNORED_LABEL`."""

    inputs: Tensor
    tasks: Tensor
    labels: Tensor


class GaussianMixture(NamedTuple):
    """The components as tensors on the CPU, with a row for each. Vectors are stored in bfloat16.

    Attributes:
        origin: Has the shape of one input. `means` are relative to it, so that an offset costs no precision.
        ranks: How many consecutive rows of `factors` each component has.
    """

    origin: Tensor
    tasks: Tensor
    labels: Tensor
    counts: Tensor
    ranks: Tensor
    means: Tensor
    deviations: Tensor
    factors: Tensor

    def list_components(self) -> list[Component]:
        scalars = (self.tasks.tolist(), self.labels.tolist(), self.counts.tolist())
        vectors = (self.means.float(), self.factors.float().split(self.ranks.tolist()), self.deviations.float() ** 2)
        return [Component(*fields) for fields in zip(*scalars, *vectors, strict=True)]

    def compute_explained_variance_ratio(self) -> float:
        """Returns the fraction of the inputs' variance that the means and the factors explain."""
        weights, means = self.counts / self.counts.sum(), self.means.float()
        explained = weights @ (means - weights @ means).square().sum(1)
        explained += weights.repeat_interleave(self.ranks) @ self.factors.float().square().sum(1)
        return float((explained / (explained + weights @ self.deviations.float().square().sum(1))).nan_to_num(1))

    def draw_samples(self, block_count: int, block_size: int, generator: torch.Generator) -> Samples:
        """Draws components in proportion to their counts. The samples of one block share a task label."""
        block_tasks = self.tasks[self.counts.multinomial(block_count, replacement=True, generator=generator)]
        probabilities = self.counts * (self.tasks == block_tasks[:, None])
        indices = probabilities.multinomial(block_size, replacement=True, generator=generator).flatten()
        coordinates = torch.randn(int(self.ranks[indices].sum()), generator=generator)
        return Samples(self._decode_inputs(indices, coordinates, generator), self.tasks[indices], self.labels[indices])

    def resample_inputs(self, samples: Samples, generator: torch.Generator) -> Tensor:
        """Keeps each input's coordinates along the factors of its nearest component, and draws the remainder anew."""
        rows, means = (samples.inputs - self.origin).flatten(1), self.means.float()
        distances = torch.cdist(rows, means)
        is_other_group = (samples.tasks[:, None] != self.tasks) | (samples.labels[:, None] != self.labels)
        indices = (distances + is_other_group * distances.max()).argmin(1)
        factors = self.factors.float()
        coordinates = (rows - means[indices]) @ factors.T / factors.square().sum(1).clamp(min=1e-30)
        is_own_factor = indices[:, None] == torch.repeat_interleave(self.ranks)
        return self._decode_inputs(indices, coordinates[is_own_factor], generator)

    def _decode_inputs(self, indices: Tensor, coordinates: Tensor, generator: torch.Generator) -> Tensor:
        """`coordinates` holds those of each sample in turn, along the factors of the component in `indices`."""
        rows = torch.randn(len(indices), self.origin.numel(), generator=generator)
        rows.mul_(self.deviations.float()[indices]).add_((self.means + self.origin.flatten())[indices])
        if len(coordinates):
            ranks = self.ranks[indices]
            offsets, first_factors = ranks.cumsum(0) - ranks, (self.ranks.cumsum(0) - self.ranks)[indices]
            factor_indices = torch.arange(len(coordinates)) + (first_factors - offsets).repeat_interleave(ranks)
            rows += F.embedding_bag(
                factor_indices, self.factors.float(), offsets, mode="sum", per_sample_weights=coordinates
            )
        return rows.view(-1, *self.origin.shape)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(zip(_STORED_KEYS, self, strict=True))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "GaussianMixture":
        mixture = cls(*(state[key].cpu() for key in _STORED_KEYS))
        count, size = len(mixture.counts), mixture.origin.numel()
        shapes = [mixture.origin.shape, *[(count,)] * 4, *[(count, size)] * 2, (int(mixture.ranks.sum()), size)]
        for key, tensor, shape in zip(_STORED_KEYS, mixture, shapes, strict=True):
            require_shape(tensor, tuple(shape), f"the mixture's '{key}'")
            require_condition(tensor.isfinite().all(), f"the mixture's '{key}' is not finite")
        require_condition((mixture.counts > 0).all(), "the mixture's 'counts' are not positive")
        return mixture


def extend_mixture(mixture: GaussianMixture | None, samples: Samples, weights: Tensor) -> GaussianMixture | None:
    """Adds components for `samples`, each of which represents `weights` samples. Returns None if there is none."""
    origin = samples.inputs.mean(0) if mixture is None else mixture.origin
    components = [] if mixture is None else mixture.list_components()
    components += fit_components((samples.inputs - origin).flatten(1), samples.tasks, samples.labels, weights)
    if not components:
        return None
    vector_count = max(_MIN_VECTOR_COUNT, _VECTORS_PER_LABEL * len({component[:2] for component in components}))
    components = merge_components(components, vector_count // _VECTORS_PER_COMPONENT)
    components = truncate_components(components, vector_count - 2 * len(components))
    tasks, labels, counts, means, factors, variances = zip(*components, strict=True)
    vectors = (torch.stack(means), torch.stack(variances).sqrt(), torch.cat(factors))
    scalars = (tasks, labels, counts, [len(rows) for rows in factors])
    return GaussianMixture(origin, *map(torch.tensor, scalars), *(rows.bfloat16() for rows in vectors))
