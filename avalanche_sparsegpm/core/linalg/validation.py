"""Tensor checks that reject a corrupt state at load time."""

from torch import Tensor

from ..precision import use_full_precision
from .weight_fingerprint import get_projection_matrix


def require_condition(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_shape(tensor: Tensor, shape: tuple[int, ...], description: str) -> None:
    require_condition(tensor.shape == shape, f"{description} has shape {tuple(tensor.shape)}, not {shape}")


def require_orthonormal(basis: Tensor, length: int, description: str) -> None:
    """Checks UᵀU = I for a `basis` U with `length` rows on 16 pseudo-random vectors, at a cost linear in its size."""
    require_condition(
        basis.dim() == 2 and len(basis) == length,
        f"{description} has shape {tuple(basis.shape)} but must have {length} rows",
    )
    test_vectors = get_projection_matrix(basis.shape[1]).double()
    with use_full_precision("cpu"):
        columns = basis.cpu().double()
        error = (columns.T @ (columns @ test_vectors) - test_vectors).norm()
    require_condition(
        error <= 1e-4 * test_vectors.norm(),
        f"{description} is not orthonormal, possibly because it was stored in low precision",
    )
