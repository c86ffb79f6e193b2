"""Ridge regression and linear discriminant analysis from sufficient statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg.eigendecomposition import compute_eigenpairs
from .sufficient_statistics import SufficientStatistics

_RIDGES = tuple(10 ** (power / 2) for power in range(-12, 3))
_BIAS_UNIT = 1e3  # in this unit, the ridge has next to no effect on the bias
_CHOLESKY_JITTER = 1e-12
_MAX_MARGIN = 30.0  # between logits; a larger one would change no probability
_MIN_WITHIN_CLASS_RATIO = 0.02  # of a direction's total variance


class Solution(NamedTuple):
    """Centered logits of shape (width, classes), the ridge, and the column whose output is closest to a constant 1."""

    logits: Tensor
    ridge: float
    constant: Tensor


def solve_classifier(
    statistics: SufficientStatistics, feature_count: int, epsilon: float, discriminant: bool, ridge: float | None = None
) -> Solution:
    """Every class must have samples. The logits have the scale of a Gaussian model.

    Args:
        feature_count: The number of rows apart from the bias.
        epsilon: The rounding error of the dtype that the head is stored in.
        discriminant: Measure distances to the class means by the within-class covariance, not by the total one.
        ridge: That of another `Solution`. By default it is selected by cross-validation.
    """
    class_sums, sample_count = statistics.class_sums, statistics.class_counts.sum()
    ridge_unit = float(statistics.compute_mean_variance(feature_count))
    units = torch.full_like(class_sums[:, 0], ridge_unit**-0.5)
    units[feature_count:] = _BIAS_UNIT / sample_count.sqrt()
    gram = statistics.gram * units * units[:, None]
    if ridge is None:
        eigenvalues, eigenvectors = compute_eigenpairs(gram)
        eigenvectors *= units[:, None]
        explained = (eigenvectors.T @ class_sums).square().sum(1)
        ridge = ridge_unit * max(_select_ridge(eigenvalues, explained, statistics), epsilon**2)
        whitening = eigenvectors * (eigenvalues + ridge / ridge_unit).rsqrt()
    else:  # a Cholesky factor is several times faster
        gram.diagonal().mul_(1 + _CHOLESKY_JITTER).add_(ridge / ridge_unit)
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), units.diag(), upper=False).T
    scores = whitening @ (whitening.T @ class_sums)
    constant = scores.sum(1)
    if discriminant:
        slopes, offsets = _solve_discriminant(whitening, statistics)
        return Solution(center_logits(slopes + constant[:, None] * offsets), ridge, constant)
    scores = center_logits(scores)
    return Solution(_estimate_logit_scale(scores, statistics) * scores, ridge, constant)


def center_logits(head: Tensor) -> Tensor:
    return head - head.mean(1, keepdim=True)


def _solve_discriminant(whitening: Tensor, statistics: SufficientStatistics) -> tuple[Tensor, Tensor]:
    """Returns the slopes and offsets of the logits of Gaussian classes with one covariance."""
    sample_count = statistics.class_counts.sum()
    priors, center = statistics.class_counts / sample_count, statistics.class_sums.sum(1, keepdim=True) / sample_count
    means = sample_count.sqrt() * whitening.T @ (statistics.class_sums / statistics.class_counts - center)
    directions, between_deviations, _ = torch.linalg.svd(means * priors.sqrt(), full_matrices=False)
    coordinates = directions.T @ means
    scaled = coordinates / (1 - between_deviations.square()).clamp(min=_MIN_WITHIN_CLASS_RATIO)[:, None]
    slopes = sample_count.sqrt() * whitening @ (directions @ scaled)
    return slopes, priors.log() - (coordinates * scaled).sum(0) / 2 - (center * slopes).sum(0)


def _select_ridge(eigenvalues: Tensor, explained: Tensor, statistics: SufficientStatistics) -> float:
    """Minimizes the generalized cross-validation error (Golub et al., 1979), which needs no samples."""
    ridges = eigenvalues.new_tensor(_RIDGES)[:, None]
    fitted = (explained * (eigenvalues + 2 * ridges) / (eigenvalues + ridges).square()).sum(1)
    degrees_of_freedom = 1 - (eigenvalues / (eigenvalues + ridges)).sum(1) / statistics.effective_sample_count
    errors = (statistics.class_counts.sum() - fitted) / degrees_of_freedom.square()
    errors[degrees_of_freedom <= 0.2] = torch.inf
    return _RIDGES[int(errors.argmin())] if errors.isfinite().any() else _RIDGES[-1]


def _estimate_logit_scale(scores: Tensor, statistics: SufficientStatistics) -> float:
    """If scores are a margin times the one-hot label plus Gaussian noise, the scale is margin / variance."""
    class_count, sample_count = scores.shape[1], float(statistics.class_counts.sum())
    signal = float((scores * statistics.class_sums).sum()) / sample_count
    if class_count == 1 or signal <= 0:
        return 1.0
    margin = signal / (1 - 1 / class_count)
    mean_square = float((scores * (statistics.gram @ scores)).sum()) / sample_count
    return margin / max((mean_square - margin * signal) / (class_count - 1), margin**2 / _MAX_MARGIN)
