"""Random-projection fingerprints of weight tensors, which identify a model later."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..precision import get_working_dtype, use_full_precision

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
_ROW_FINGERPRINT_SIZE, _MAX_MOVED_ROW_COUNT = 8, 256
_CHANCE_DEVIATION_COUNT, _MAX_CHANCE_COSINE = 5, 0.8
_ROW_TOLERANCE = 0.01  # above the relative rounding error of bfloat16


@lru_cache(maxsize=256)
def get_projection_matrix(length: int) -> Tensor:
    """Returns a pseudo-random matrix of shape (length, 16) that is identical on every machine."""
    squares = torch.arange(1, length + 1, dtype=torch.float64, device="cpu").square()
    roots = torch.tensor(_PRIMES, dtype=torch.float64, device="cpu").sqrt()
    return torch.cos(2 * math.pi * torch.outer(squares, roots).frac()).float()


def generate_seeded_noise(row_count: int, column_count: int) -> Tensor:
    return torch.randn(row_count, column_count, generator=torch.Generator().manual_seed(0), device="cpu")


class Similarity(NamedTuple):
    """The result of comparing a tensor with a fingerprint."""

    cosine: float
    is_equal: bool


class WeightFingerprint(NamedTuple):
    """A fixed two-sided random projection of a tensor.

    Attributes:
        shape: The shape of the tensor.
        epsilon: The machine epsilon of its dtype.
    """

    shape: list[int]
    epsilon: float
    values: Tensor

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "WeightFingerprint":
        matrix = torch.atleast_1d(tensor.detach()).to(get_working_dtype(tensor))
        matrix = matrix.reshape(len(matrix), -1)
        with use_full_precision(matrix.device.type):
            values = (
                get_projection_matrix(matrix.shape[0]).to(matrix).T
                @ matrix
                @ get_projection_matrix(matrix.shape[1]).to(matrix)
            )
        return cls(list(tensor.shape), torch.finfo(tensor.dtype).eps, values.float().cpu())

    def get_chance_cosine(self) -> float:
        """Returns a cosine that an independent random tensor rarely exceeds. It is higher for a small tensor."""
        dimension = min(self.shape[0], len(_PRIMES)) * min(math.prod(self.shape[1:]), len(_PRIMES))
        return min(_MAX_CHANCE_COSINE, _CHANCE_DEVIATION_COUNT / math.sqrt(dimension))

    def compare_tensor(self, tensor: Tensor) -> Similarity | None:
        """Compares the leading `shape` slice of `tensor`. Returns None if there is none, or a value is not finite."""
        if tensor.dim() != len(self.shape) or any(
            current < stored_size for current, stored_size in zip(tensor.shape, self.shape, strict=True)
        ):
            return None
        current = WeightFingerprint.from_tensor(tensor[tuple(map(slice, self.shape))])
        if not (current.values.isfinite().all() and self.values.isfinite().all()):
            return None
        # A GPU may multiply in TF32, which has a 10-bit mantissa.
        tolerance = max(2 * self.epsilon, 2 * current.epsilon, 1e-5 if tensor.is_cpu else 2e-3)
        is_equal = bool((current.values - self.values).norm() <= tolerance * self.values.norm())
        cosine = float(torch.cosine_similarity(current.values.flatten(), self.values.flatten(), dim=0, eps=1e-30))
        return Similarity(1.0 if is_equal else cosine, is_equal)


def compute_fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, WeightFingerprint]:
    return {
        name: WeightFingerprint.from_tensor(tensor)
        for name, tensor in tensors.items()
        if tensor.is_floating_point() and tensor.numel()
    }


def compare_fingerprints(
    saved: Mapping[str, WeightFingerprint], tensors: Mapping[str, Tensor]
) -> dict[str, Similarity]:
    """Returns the similarity of each tensor that has a comparable fingerprint in `saved`."""
    similarities = {
        name: fingerprint.compare_tensor(tensors[name]) for name, fingerprint in saved.items() if name in tensors
    }
    return {name: similarity for name, similarity in similarities.items() if similarity is not None}


def compute_row_fingerprints(weight: Tensor) -> Tensor:
    """Returns a fixed random projection of each row of `weight`."""
    matrix = weight.detach().flatten(1).to(get_working_dtype(weight))
    with use_full_precision(matrix.device.type):
        return (matrix @ get_projection_matrix(matrix.shape[1])[:, :_ROW_FINGERPRINT_SIZE].to(matrix)).float().cpu()


def has_common_row(saved: Tensor, weight: Tensor) -> bool:
    """Whether `weight` has a nonzero row of `saved` at the same index, or anywhere among its leading rows."""
    current, tolerances = compute_row_fingerprints(weight), _ROW_TOLERANCE * saved.norm(dim=1)
    row_count = min(len(saved), len(current))
    is_in_place = (saved[:row_count] - current[:row_count]).norm(dim=1) < tolerances[:row_count]
    is_moved = torch.cdist(current[:_MAX_MOVED_ROW_COUNT].double(), saved.double()) < tolerances
    return bool(is_in_place.any() or is_moved.any())
