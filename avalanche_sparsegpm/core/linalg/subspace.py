"""Incremental updates of orthonormal bases.

A truncated basis has fewer columns than rows. Its eigenvalue vector has one entry per column, plus a last entry that
applies to every direction of the orthogonal complement.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .eigendecomposition import Covariance, compute_required_rank, orthonormalize_columns
from .matmul import apply_linear, multiply_matrices


def get_complement_dimension(basis: Tensor) -> int:
    """Returns the dimension of the orthogonal complement of a basis, or of each basis in a stack."""
    return basis.shape[-2] - basis.shape[-1]


def compute_complement_basis(basis: Tensor) -> Tensor:
    """Returns an orthonormal basis of the orthogonal complement."""
    selection = torch.eye(len(basis), dtype=basis.dtype, device=basis.device)[:, basis.shape[1] :]
    return torch.ormqr(*torch.geqrf(basis), selection) if 0 < basis.shape[1] < len(basis) else selection


def extend_basis(
    basis: Tensor, rank: int, covariance: Covariance, threshold: float, noise_floor: float
) -> tuple[Tensor, int]:
    """Adds the fewest eigenvectors that raise the protected fraction of the trace of `covariance` to `threshold`.

    Args:
        basis: Orthonormal. Its first `rank` columns span the protected subspace. It has either `rank` columns or is
            square, in which case only the remaining columns are rotated, so orthogonality holds by construction.

    Returns:
        A basis in one of those two forms, and the new rank.
    """
    if rank == len(basis):
        return basis, rank
    trace, protected, complement = covariance.compute_trace(), basis[:, :rank], basis[:, rank:]
    rotates_complement = rank > 0 and complement.numel() > 0
    residual = (
        covariance.project_onto_basis(complement)
        if rotates_complement
        else covariance.project_onto_complement(protected)
        if rank
        else covariance
    )
    if rank and residual.compute_trace() <= (1 - threshold) * trace:
        return basis, rank
    _, vectors, added_rank = residual.compute_leading_eigenpairs(
        lambda values: compute_required_rank(values, trace, threshold, noise_floor, covariance.discarded_trace)
    )
    added_rank = min(added_rank, len(basis) - rank)
    if rotates_complement:
        vectors = multiply_matrices(complement, vectors)
    elif rank:
        vectors = vectors[:, :added_rank]
        for _ in range(2):  # one Gram-Schmidt pass is inaccurate for a small eigenvalue
            vectors = orthonormalize_columns(
                vectors - apply_linear(multiply_matrices(vectors.T, protected), protected).T
            )
    return torch.cat([protected, vectors], dim=1), rank + added_rank


def accumulate_eigenpairs(
    basis: Tensor | None, eigenvalues: Tensor | None, covariance: Covariance, max_rank: int | None = None
) -> tuple[Tensor, Tensor]:
    """Adds `covariance` to an eigendecomposed sum. Returns the new eigenvalues and at most `max_rank` eigenvectors."""
    isotropic_eigenvalue = covariance.values.new_zeros(())
    if basis is not None and eigenvalues is not None:
        isotropic_eigenvalue = eigenvalues[-1] if get_complement_dimension(basis) else isotropic_eigenvalue
        covariance = covariance.add_eigenpairs(
            basis, (eigenvalues[: basis.shape[1]] - isotropic_eigenvalue).clamp(min=0)
        )
    values, vectors = covariance.approximate_leading_eigenpairs(covariance.width if max_rank is None else max_rank)
    if complement_dimension := get_complement_dimension(vectors):
        values = torch.cat(
            [values, ((covariance.compute_trace() - values.sum()).clamp(min=0) / complement_dimension)[None]]
        )
    return values + isotropic_eigenvalue, vectors


def compute_basis_overlap(new: Tensor, old: Tensor) -> Tensor:
    """Returns the squared cosines between the directions of `new` (rows) and `old` (columns), complements included."""
    overlap = multiply_matrices(new.T, old).square()
    if get_complement_dimension(new):
        overlap = torch.cat([overlap, (1 - overlap.sum(0, keepdim=True)).clamp(min=0) / get_complement_dimension(new)])
    if get_complement_dimension(old):
        overlap = torch.cat([overlap, (1 - overlap.sum(1, keepdim=True)).clamp(min=0)], dim=1)
    return overlap


def average_over_basis(basis: Tensor, values: Tensor) -> Tensor:
    """Averages `values`, whose first axis is indexed like the eigenvalues of `basis`, over the whole space."""
    if len(values) == len(basis):
        return values.mean(0)
    multiplicities = F.pad(values.new_ones(basis.shape[1]), (0, 1), value=get_complement_dimension(basis))
    return multiplicities @ values / len(basis)
