"""Uncentered covariance matrices, dense or factored, and their leading eigenpairs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .matmul import apply_linear, multiply_matrices
from .weight_fingerprint import generate_seeded_noise

_POWER_ITERATION_COUNT, _OVERSAMPLING_COUNT = 2, 32


def compute_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the descending eigenvalues and the eigenvectors (columns) of a positive semi-definite matrix."""
    try:
        values, vectors = torch.linalg.eigh(matrix)
        if vectors.isfinite().all():
            return values.flip(-1).clamp(min=0), vectors.flip(-1)
    except torch.linalg.LinAlgError:
        pass
    vectors, values, _ = torch.linalg.svd(matrix)  # slower, but converges with many repeated eigenvalues
    return values, vectors


def get_noise_floor(dtype: torch.dtype) -> float:
    """Returns the fraction of a covariance's trace below which an eigenvalue is rounding error in `dtype`."""
    return max((4 * torch.finfo(dtype).eps) ** 2, 1e-14)


def compute_required_rank(
    eigenvalues: Tensor, trace: Tensor, threshold: float, noise_floor: float, discarded_trace: float = 0.0
) -> int:
    """Returns the smallest rank that leaves a residual of at most (1 − threshold)·trace.

    Args:
        eigenvalues: In descending order. Those at or below noise_floor·trace are never counted.
        discarded_trace: The part of `trace` that is missing from `eigenvalues`.
    """
    residual_traces = eigenvalues.flip(0).cumsum(0).flip(0) + discarded_trace
    return int(((residual_traces > (1 - threshold) * trace) & (eigenvalues > noise_floor * trace)).sum())


def orthonormalize_columns(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q


@dataclass(frozen=True)
class Covariance:
    """The uncentered covariance E[xxᵀ] of one block.

    Attributes:
        values: The dense matrix or, if `is_factored`, a factor R such that the covariance is RᵀR.
        discarded_trace: The part of the trace that low-rank compression has dropped from `values`.
    """

    values: Tensor
    is_factored: bool = False
    discarded_trace: float = 0.0

    @classmethod
    def from_tensor(cls, covariance: "Tensor | Covariance") -> "Covariance":
        return covariance if isinstance(covariance, Covariance) else cls(covariance)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def to_matrix(self) -> Tensor:
        return multiply_matrices(self.values.T, self.values) if self.is_factored else self.values

    def compute_trace(self) -> Tensor:
        return (self.values.square().sum() if self.is_factored else self.values.trace()) + self.discarded_trace

    def compute_rayleigh_quotients(self, basis: Tensor) -> Tensor:
        image = multiply_matrices(self.values, basis)
        return image.square().sum(0) if self.is_factored else (image * basis).sum(0).clamp(min=0)

    def project_onto_basis(self, basis: Tensor) -> "Covariance":
        """Returns the covariance of the coordinates in the orthonormal `basis`."""
        image = multiply_matrices(self.values, basis)
        return Covariance(
            image if self.is_factored else multiply_matrices(image.T, basis), self.is_factored, self.discarded_trace
        )

    def project_onto_complement(self, basis: Tensor) -> "Covariance":
        """Returns the covariance of the component orthogonal to the orthonormal `basis`."""
        residual = self.values - apply_linear(multiply_matrices(self.values, basis), basis)
        if not self.is_factored:
            residual = residual.T - apply_linear(multiply_matrices(residual.T, basis), basis)
        return Covariance(residual, self.is_factored, self.discarded_trace)

    def add_eigenpairs(self, basis: Tensor, eigenvalues: Tensor) -> "Covariance":
        """Returns the sum with basis·diag(eigenvalues)·basisᵀ."""
        if self.is_factored:
            return Covariance(torch.cat([self.values, (basis * eigenvalues.sqrt()).T]), True, self.discarded_trace)
        return Covariance(self.values + apply_linear(basis * eigenvalues, basis), False, self.discarded_trace)

    def compute_leading_eigenpairs(self, select_rank: Callable[[Tensor], int]) -> tuple[Tensor, Tensor, int]:
        """Returns the descending eigenvalues, at least `select_rank(eigenvalues)` eigenvectors, and that rank.

        A factor R with fewer rows than columns is decomposed through the smaller Gram matrix RRᵀ.
        """
        if not self.is_factored or len(self.values) >= self.width:
            values, vectors = compute_eigenpairs(self.to_matrix())
            return values, vectors, select_rank(values)
        values, gram_eigenvectors = compute_eigenpairs(apply_linear(self.values, self.values))
        rank = select_rank(values)
        return values, orthonormalize_columns(multiply_matrices(self.values.T, gram_eigenvectors[:, :rank])), rank

    def approximate_leading_eigenpairs(self, max_rank: int) -> tuple[Tensor, Tensor]:
        """Returns at most `max_rank` eigenpairs, by randomized subspace iteration if that is under half of them."""
        if 2 * max_rank >= min(self.values.shape):
            values, vectors, rank = self.compute_leading_eigenpairs(lambda values: min(max_rank, len(values)))
            return values[:rank], vectors[:, :rank]
        range_basis = generate_seeded_noise(self.width, max_rank + _OVERSAMPLING_COUNT).to(self.values)
        for _ in range(_POWER_ITERATION_COUNT):
            range_basis = multiply_matrices(self.values, range_basis)
            range_basis = orthonormalize_columns(
                multiply_matrices(self.values.T, range_basis) if self.is_factored else range_basis
            )
        values, vectors = compute_eigenpairs(self.project_onto_basis(range_basis).to_matrix())
        return values[:max_rank], multiply_matrices(range_basis, vectors[:, :max_rank])
