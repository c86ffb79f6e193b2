"""The sufficient statistics of a linear classifier, and their transport to features that have drifted."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .feature_extraction import Features

_TRANSPORT_RIDGE = 1e-3
_MAX_ROW_STRIDE = 8
_MIN_RESIDUAL_DEGREES_OF_FREEDOM = 0.2  # as a fraction of the samples
STORED_KEYS = ("moment", "targets", "classes", "labelled", "squared_weights")  # in field order


class SufficientStatistics(NamedTuple):
    """Weighted sums over samples, in float64, for features φ and one-hot labels y.

    Attributes:
        gram: Σ φφᵀ.
        class_sums: Σ φyᵀ.
        class_counts: Σ y.
        labelled_counts: Σ y without the samples whose label is the model's own prediction.
        squared_weight_sum: The sum of the squared sample weights.
    """

    gram: Tensor
    class_sums: Tensor
    class_counts: Tensor
    labelled_counts: Tensor
    squared_weight_sum: Tensor

    @classmethod
    def create_empty(cls, width: int, class_count: int) -> "SufficientStatistics":
        shapes = [(width, width), (width, class_count), (class_count,), (class_count,), ()]
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))

    @classmethod
    def from_features(cls, features: Features, class_count: int) -> "SufficientStatistics":
        weighted, labels, weights = features.current.T * features.weights, features.labels, features.weights
        class_sums = weighted.new_zeros(len(weighted), class_count).index_add_(1, labels, weighted)
        counts = weights.new_zeros(class_count).index_add_(0, labels, weights)
        return cls(weighted @ features.current, class_sums, counts, counts * features.is_labelled, weights @ weights)

    @property
    def effective_sample_count(self) -> float:
        return float(self.class_counts.sum().square() / self.squared_weight_sum)

    @property
    def has_unlabelled_classes(self) -> bool:
        """Whether the model has predicted classes for which no label has been seen."""
        return bool(self.class_counts[self.labelled_counts == 0].any())

    def find_known_classes(self) -> Tensor:
        """Returns the classes that have had labels, or that the model has predicted often."""
        mean_count = self.class_counts[self.class_counts > 0].mean()
        return ((self.labelled_counts > 0) | (self.class_counts >= mean_count / 4)).nonzero().flatten()

    def add_statistics(self, other: "SufficientStatistics") -> "SufficientStatistics":
        return SufficientStatistics(*(first + second for first, second in zip(self, other, strict=True)))

    def scale_weights(self, factor: float) -> "SufficientStatistics":
        scaled = SufficientStatistics(*(factor * tensor for tensor in self))
        return scaled._replace(squared_weight_sum=factor * scaled.squared_weight_sum)

    def expand_classes(self, class_count: int, device: torch.device) -> "SufficientStatistics":
        """Returns the statistics on `device`, for a head that may have grown."""
        padded = [F.pad(tensor, (0, class_count - len(self.class_counts))) for tensor in self[1:4]]
        return SufficientStatistics(*(tensor.to(device) for tensor in (self.gram, *padded, self.squared_weight_sum)))

    def compute_mean_variance(self, feature_count: int) -> Tensor:
        """The mean variance of a feature, times the sample count. A ridge in this unit ignores offset and scale."""
        sample_count, mean_square = self.class_counts.sum(), self.gram.diagonal()[:feature_count].mean()
        variance = mean_square - self.class_sums.sum(1)[:feature_count].square().mean() / sample_count
        return variance.maximum(1e-4 * mean_square) if mean_square > 0 else sample_count

    def draw_features(self, sample_count: int, generator: torch.Generator) -> Features:
        """Samples from Gaussian classes that have these means and their pooled covariance."""
        means = self.class_sums / self.class_counts.clamp(min=1e-300)
        within = self.gram - self.class_sums @ means.T
        within.diagonal().add_(1e-9 * self.gram.diagonal().mean() + 1e-300)
        factor = torch.linalg.cholesky(within / self.class_counts.sum())
        labels = self.class_counts.cpu().multinomial(sample_count, True, generator=generator).to(means.device)
        noise = torch.randn(sample_count, len(factor), generator=generator).to(factor)
        return Features(means.T[labels] + noise @ factor.T, None, labels, means.new_ones(sample_count))


def transport_statistics(
    old: SufficientStatistics, new: Features, reference: Features | None, reference_weight: float, feature_count: int
) -> SufficientStatistics:
    """Fits a linear map to the drift of the features, and applies it to `old`. The residuals add their covariance.

    Args:
        reference: Features of the mixture's samples. They have `reference_weight`, and the new data the remainder.
    """
    sources = [(new, 1.0)] if reference is None else [(new, 1 - reference_weight), (reference, reference_weight)]
    sources = [(source, weight) for source, weight in sources if source.previous is not None and len(source.labels)]
    if len(sources) > 1:  # new rows beyond their share of the weight would add time, but little precision
        stride = int(min(_MAX_ROW_STRIDE, 1 / max(1 - reference_weight, 1e-6)))
        sources[0] = (new.select_rows(torch.arange(0, len(new.labels), stride)), sources[0][1])
    if not sources or not old.class_counts.any():
        return old
    previous = torch.cat([source.previous for source, _ in sources])  # type: ignore[misc]
    drift = torch.cat([source.current for source, _ in sources]) - previous
    weights = torch.cat([source.weights * (weight + 1e-6) / source.weights.sum() for source, weight in sources])
    weights /= weights.sum()
    old_count, effective_count = old.class_counts.sum(), 1 / float(weights @ weights)
    weighted = previous.T * weights
    gram = weighted @ previous
    # The prior is that old data have not drifted, with the weight of one sample for each feature.
    regularized = gram + (1 - reference_weight) * len(gram) / effective_count * old.gram / old_count
    regularized.diagonal().add_(1e-12 * regularized.diagonal().mean() + 1e-300)
    regularized.diagonal()[:feature_count] += _TRANSPORT_RIDGE * old.compute_mean_variance(feature_count) / old_count
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(regularized))
    slope = inverse @ (weighted @ drift)
    residuals = drift - previous @ slope
    offsets = torch.zeros_like(old.class_sums)
    if reference is not None and reference.previous is not None:
        # Each class drifts further by the mean residual of its own samples.
        rows = len(residuals) - len(reference.labels) + (reference.labels >= 0).nonzero().flatten()
        labels = reference.labels[reference.labels >= 0]
        offsets.index_add_(1, labels, residuals[rows].T)
        offsets *= reference_weight / (torch.bincount(labels, minlength=offsets.shape[1]) + 1)
        residuals[rows] -= offsets.T[labels]
    # Residuals on the fitted samples underestimate those on others, as in generalized cross-validation.
    residuals /= (1 - (inverse * gram).sum() / effective_count).clamp(min=_MIN_RESIDUAL_DEGREES_OF_FREEDOM)
    slope.diagonal().add_(1)
    mapped_sums = slope.T @ old.class_sums
    class_sums = mapped_sums + offsets * old.class_counts
    gram = slope.T @ old.gram @ slope + mapped_sums @ offsets.T + offsets @ class_sums.T
    return old._replace(gram=gram + old_count * (residuals.T * weights) @ residuals, class_sums=class_sums)
