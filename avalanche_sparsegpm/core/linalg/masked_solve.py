"""Orthogonal projection of a weight update out of a subspace, subject to a sparsity mask."""

from typing import NamedTuple

import torch
from torch import Tensor

_RELATIVE_RESIDUAL_TOLERANCE = 1e-7


class ProtectedSubspace(NamedTuple):
    """A subspace, given by an orthonormal basis of itself or, if `is_complement`, of its orthogonal complement."""

    basis: Tensor
    is_complement: bool = False

    @property
    def rank(self) -> int:
        return len(self.basis) - self.basis.shape[1] if self.is_complement else self.basis.shape[1]

    def compute_coordinates(self, rows: Tensor) -> Tensor:
        """Returns a norm-preserving representation of each row's component in the subspace."""
        return rows - (rows @ self.basis) @ self.basis.T if self.is_complement else rows @ self.basis

    def reconstruct_vectors(self, coordinates: Tensor) -> Tensor:
        return coordinates if self.is_complement else coordinates @ self.basis.T


def project_on_support(update: Tensor, subspace: ProtectedSubspace, support: Tensor) -> Tensor:
    """Returns the nearest matrix to `update` that is zero outside `support` and orthogonal to `subspace`.

    Each row is an independent least-squares problem, and all are solved by a batched conjugate residual method. A row
    that does not converge has almost no degrees of freedom, and is set to zero, which satisfies both constraints.

    Args:
        update: Of shape (rows, width), in float64.
        support: A boolean mask with the shape of `update`.
    """
    if subspace.rank == update.shape[1]:
        return torch.zeros_like(update)
    if support.all():
        return update - subspace.reconstruct_vectors(subspace.compute_coordinates(update))
    iterate = update * support
    result = torch.zeros_like(update)
    row_indices = torch.arange(len(update), device=update.device)
    squared_tolerance = _RELATIVE_RESIDUAL_TOLERANCE**2 * iterate.square().sum(1)
    residual = subspace.compute_coordinates(iterate)
    squared_residual_norm = residual.square().sum(1)
    gradient = subspace.reconstruct_vectors(residual) * support
    direction, squared_gradient_norm = gradient, gradient.square().sum(1)
    for _ in range(4 * subspace.rank + 20):
        is_converged = squared_residual_norm <= squared_tolerance
        if is_converged.any():
            result[row_indices[is_converged]] = iterate[is_converged]
            is_active = ~is_converged
            row_indices, iterate, support, squared_tolerance = (
                row_indices[is_active],
                iterate[is_active],
                support[is_active],
                squared_tolerance[is_active],
            )
            residual, direction, squared_gradient_norm = (
                residual[is_active],
                direction[is_active],
                squared_gradient_norm[is_active],
            )
        if not len(row_indices):
            break
        direction_coordinates = subspace.compute_coordinates(direction)
        step_size = (squared_gradient_norm / direction_coordinates.square().sum(1).clamp(min=1e-300))[:, None]
        iterate = iterate - step_size * direction
        residual = residual - step_size * direction_coordinates
        gradient = subspace.reconstruct_vectors(residual) * support
        previous_squared_norm, squared_gradient_norm, squared_residual_norm = (
            squared_gradient_norm,
            gradient.square().sum(1),
            residual.square().sum(1),
        )
        direction = gradient + (squared_gradient_norm / previous_squared_norm.clamp(min=1e-300))[:, None] * direction
    return result
