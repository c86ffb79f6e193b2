"""Streaming estimation of uncentered covariances."""

import torch
from torch import Tensor

from ..distributed import DistributedGroup
from ..precision import convert_to_float64
from .eigendecomposition import Covariance, compute_eigenpairs, compute_required_rank, get_noise_floor
from .matmul import apply_linear, multiply_matrices

MAX_DENSE_WIDTH = 8192  # the maximum width of a dense covariance, and the maximum rank of a wider, factored one
MAX_EXACT_WIDTH = 1024  # up to this width, dense float64 accumulation is cheap enough
_ROWS_PER_PRODUCT, _PANEL_WIDTH = 512, 768
_MIN_ROWS_FOR_WORKING_PRECISION, _MIN_RETAINED_RANK = 1024, 2048


class NonFiniteError(ValueError, FloatingPointError):
    """Training has diverged, or the data contain NaN or infinity."""


def require_finite(tensor: Tensor, description: str) -> None:
    if not tensor.isfinite().all():
        raise NonFiniteError(
            f"{description} are not finite, so the memory was not updated. "
            "Check the data for NaN, or lower the learning rate."
        )


class CovarianceAccumulator:
    """Accumulates E[xxᵀ] per block. A wide covariance stays factored, as its rows, while that form is smaller.

    Args:
        like: A tensor with the layer's device and working dtype.
        tolerance: The fraction of the trace that may be discarded. At 0 nothing is, and the dtype is float64.
        description: The name of the rows in error messages.
    """

    def __init__(self, block_count: int, width: int, like: Tensor, tolerance: float, description: str) -> None:
        self._width, self._tolerance, self._description = width, tolerance, description
        self._working_dtype, self._noise_floor = like.dtype, get_noise_floor(like.dtype)
        self._like = (
            convert_to_float64(like.new_empty(0)) if width <= MAX_EXACT_WIDTH or not tolerance else like.new_empty(0)
        )
        self._row_counts = torch.zeros(block_count, dtype=torch.float64)
        self._gram_matrices: Tensor | None = None
        self._pending_rows: list[Tensor] = []
        self._pending_row_count = 0
        self._block_slice = slice(None)
        self._discarded_trace = 0.0
        self._max_pending_rows = width if width <= MAX_DENSE_WIDTH else 2 * _MIN_RETAINED_RANK
        if block_count > 1 or width <= MAX_EXACT_WIDTH:
            self._allocate_gram_matrices()

    def _allocate_gram_matrices(self) -> None:
        self._gram_matrices = self._like.new_zeros(len(self._row_counts), self._width + 1, self._width + 1)
        self._max_pending_rows = _ROWS_PER_PRODUCT

    def add_rows(self, rows: Tensor, block_slice: slice, weight: float = 1.0) -> None:
        """Adds `rows` of shape (blocks, …, width) to the blocks in `block_slice`. Each row counts `weight` times."""
        if block_slice != self._block_slice:
            self._flush_pending_rows()
            self._block_slice = block_slice
        rows = rows.flatten(1, -2).to(self._like.device)
        # The Gram matrix of a large batch is computed in the working dtype. Only the running sum is in float64.
        uses_working_dtype = (
            self._tolerance and self._gram_matrices is not None and rows.shape[1] >= _MIN_ROWS_FOR_WORKING_PRECISION
        )
        dtype = self._working_dtype if uses_working_dtype else self._like.dtype
        augmented_rows = rows.new_ones(*rows.shape[:2], self._width + 1, dtype=dtype)  # the last column is for the bias
        augmented_rows[..., :-1] = rows
        self._pending_rows.append(augmented_rows if weight == 1 else augmented_rows.mul_(weight**0.5))
        self._pending_row_count += rows.shape[1]
        self._row_counts[block_slice] += weight * rows.shape[1]
        if self._pending_row_count < self._max_pending_rows:
            return
        if self._gram_matrices is None and self._width <= MAX_DENSE_WIDTH:
            self._allocate_gram_matrices()
        self._flush_pending_rows()

    def _pop_pending_rows(self) -> Tensor:
        rows = self._pending_rows[0] if len(self._pending_rows) == 1 else torch.cat(self._pending_rows, dim=1)
        self._pending_rows, self._pending_row_count = [], 0
        return rows

    def _flush_pending_rows(self) -> None:
        if not self._pending_rows:
            return
        rows = self._pop_pending_rows()
        if self._gram_matrices is None:
            for chunk in rows[0].split(2 * _MIN_RETAINED_RANK):
                self._compress_rows(chunk[None])
        elif len(rows) > 1 or (self._width <= MAX_EXACT_WIDTH and rows.dtype == torch.float64):
            self._gram_matrices[self._block_slice] += rows.mT @ rows
        else:
            columns = rows[0].T.contiguous()
            for start in range(0, len(columns), _PANEL_WIDTH):  # the lower triangle only
                stop = start + _PANEL_WIDTH
                self._gram_matrices[self._block_slice][0, start:stop, :stop] += apply_linear(
                    columns[start:stop], columns[:stop]
                )

    def _compress_rows(self, new_rows: Tensor) -> None:
        """Appends `new_rows` and, once the buffer is full, replaces it with a low-rank factor of its Gram matrix."""
        self._pending_rows.append(new_rows)
        self._pending_row_count += new_rows.shape[1]
        if self._pending_row_count < self._max_pending_rows:
            return
        rows = self._pop_pending_rows()[0]
        require_finite(rows, self._description)
        eigenvalues, gram_eigenvectors = compute_eigenpairs(apply_linear(rows, rows))
        trace = eigenvalues.sum() + self._discarded_trace
        required_rank = compute_required_rank(
            eigenvalues, trace, 1 - self._tolerance / 2, self._noise_floor, self._discarded_trace
        )
        retained_rank = (
            min(len(rows), max(required_rank, _MIN_RETAINED_RANK)) if self._tolerance < 1 else _MIN_RETAINED_RANK
        )
        if retained_rank > MAX_DENSE_WIDTH:
            raise ValueError(
                f"{self._description} need rank {retained_rank}, "
                f"but the limit at width {self._width} is {MAX_DENSE_WIDTH}. "
                "Lower the threshold, capture fewer samples, or use a soft rule."
            )
        self._discarded_trace += float(eigenvalues[retained_rank:].sum())
        self._pending_rows, self._pending_row_count = (
            [multiply_matrices(gram_eigenvectors[:, :retained_rank].T, rows)[None]],
            retained_rank,
        )
        self._max_pending_rows = retained_rank + max(_MIN_RETAINED_RANK, retained_rank // 2)

    def compute_covariances(self, group: DistributedGroup, *, append_ones: bool = False) -> list[Covariance]:
        """Returns each block's covariance over all ranks. Must be called only once.

        Args:
            append_ones: Append a constant 1 to each row, for the bias.
        """
        width = self._width + append_ones
        row_counts = torch.stack(group.all_gather_object(self._row_counts)).sum(0).clamp(min=1).to(self._like)
        if self._gram_matrices is None and group.world_size > 1 and self._width <= MAX_DENSE_WIDTH:
            self._allocate_gram_matrices()
        if self._gram_matrices is None:
            rows = self._pop_pending_rows()[0, :, :width] if self._pending_rows else self._like.new_zeros(1, width)
            if group.world_size > 1:
                rows = torch.cat(group.all_gather_object(rows.cpu())).to(rows)
            covariances = [
                Covariance(
                    rows / row_counts.sqrt(),
                    True,
                    sum(group.all_gather_object(self._discarded_trace)) / float(row_counts),
                )
            ]
        else:
            self._flush_pending_rows()
            lower_triangle = (
                group.all_reduce_sum(self._gram_matrices)[:, :width, :width].div_(row_counts[:, None, None]).tril_()
            )
            covariances = list(map(Covariance, lower_triangle + lower_triangle.tril(-1).mT))
        for covariance in covariances:
            require_finite(covariance.values, self._description)
        return covariances
