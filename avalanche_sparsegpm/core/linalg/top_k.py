"""Top-k masks. On the CPU, `numpy.partition` is several times faster than `torch.topk`."""

import numpy as np
import torch
from torch import Tensor

from ..torch_internals import is_eager

_INTEGER_VIEW_DTYPES = {torch.float32: np.int32, torch.float64: np.int64}
_CHUNK_ELEMENT_COUNT = 2**16  # small enough that the partitioned copy fits in the CPU cache
_MAX_ZERO_BITS = 1023  # positive floats up to this bit pattern, 1.5e-42 in float32, count as zero
_DISTINCT_ZEROS = np.arange(_MAX_ZERO_BITS + 1, dtype=np.int32)


def is_numpy_compatible(scores: Tensor) -> bool:
    return is_eager(scores) and scores.is_cpu and scores.dtype in _INTEGER_VIEW_DTYPES


def _partition_bits(bits: np.ndarray, k: int) -> None:
    """Partitions each row of contiguous `bits` in place. Entries that count as zero get distinct values first.

    numpy's vectorized selection is ten times slower if most entries are equal, as they are after dropout or pruning.
    """
    flat, block_size = bits.reshape(-1), len(_DISTINCT_ZEROS)
    blocks = flat[: len(flat) - len(flat) % block_size].reshape(-1, block_size)
    np.maximum(blocks, _DISTINCT_ZEROS, out=blocks)
    bits.partition(-k - 1)


def compute_top_k_mask(scores: Tensor, k: int, *, positive: bool = False) -> Tensor:
    """Returns a 0/1 mask of the k largest entries along the last axis, in the dtype of `scores`.

    Ties never select more than k entries. Entries that tie at exactly zero may all be excluded.

    Args:
        positive: Exclude non-positive entries, which is faster.
    """
    width = scores.shape[-1]
    if is_numpy_compatible(scores) and 0 < k < width:
        rows, chunk_row_count = scores.numpy().reshape(-1, width), max(1, _CHUNK_ELEMENT_COUNT // width)
        if positive:
            rows = rows.view(_INTEGER_VIEW_DTYPES[scores.dtype])
        cutoffs = np.empty((len(rows), 1), rows.dtype)
        if all(
            _fill_cutoffs(rows[start : start + chunk_row_count], k, cutoffs[start : start + chunk_row_count])
            for start in range(0, len(rows), chunk_row_count)
        ):
            cutoff = torch.from_numpy(cutoffs.reshape(*scores.shape[:-1], 1)).view(scores.dtype)
            return torch.gt(scores, cutoff, out=torch.empty_like(scores))
    values, indices = scores.topk(min(k, width), sorted=False)
    mask_values = values.gt(0).to(scores.dtype) if positive else torch.ones_like(values)
    return torch.zeros_like(scores).scatter_(-1, indices, mask_values)


def find_top_k_cutoff(magnitudes: Tensor, k: int) -> float | None:
    """Returns a value that only the k largest entries of the vector exceed, or None if a tie prevents that.

    It overwrites `magnitudes`, which must be non-negative and compatible with numpy.
    """
    bits = magnitudes.numpy().view(_INTEGER_VIEW_DTYPES[magnitudes.dtype])
    _partition_bits(bits, k)
    if bits[-k - 1] <= _MAX_ZERO_BITS:
        bits[-k - 1] = _MAX_ZERO_BITS
    elif bits[-k - 1] == bits[-k:].min():
        return None
    return float(magnitudes[-k - 1])


def compute_positive_top_k_mask(rows: np.ndarray, k: int) -> np.ndarray:
    """`compute_top_k_mask(positive=True)` for a numpy matrix, with a boolean result and less call overhead."""
    bits: np.ndarray = rows.view(np.int32 if rows.itemsize == 4 else np.int64)
    if len(rows) == 1 and k < rows.size:  # call overhead dominates for a single row
        partitioned = bits.flatten()
        partitioned.partition(-k - 1)
        mask = bits > max(int(partitioned[-k - 1]), _MAX_ZERO_BITS)
        if np.count_nonzero(mask) == k:
            return mask
    if rows.size > _CHUNK_ELEMENT_COUNT and len(rows) > 1:
        return np.concatenate([compute_positive_top_k_mask(half, k) for half in np.array_split(rows, 2)])
    if k < rows.shape[1]:
        top_values, cutoffs = _partition_rows(bits, k)
        mask = bits > cutoffs
        # Only a row with fewer than k selected entries can have a tie.
        if np.count_nonzero(mask) == k * len(rows) or not _has_tie(top_values, cutoffs):
            return mask
    return compute_top_k_mask(torch.from_numpy(rows), k, positive=True).numpy() > 0


def _fill_cutoffs(rows: np.ndarray, k: int, cutoffs: np.ndarray) -> bool:
    """Fills `cutoffs`, and returns whether they separate the top k entries of each row from the others."""
    top_values, cutoffs[:] = _partition_rows(rows, k)
    return not _has_tie(top_values, cutoffs)


def _partition_rows(rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the k largest entries of each row, and the cutoff that a selected entry must exceed.

    Integer `rows` are the bit patterns of floats, of which only the positive ones are selected. Positive floats
    sort like their bit patterns, and integers partition twice as fast.
    """
    partitioned = rows.copy()
    next_largest = partitioned[:, -k - 1, None]
    if rows.dtype.kind != "i":
        partitioned.partition(-k - 1)
        return partitioned[:, -k:], next_largest
    _partition_bits(partitioned, k)
    return partitioned[:, -k:], np.maximum(next_largest, _MAX_ZERO_BITS)


def _has_tie(top_values: np.ndarray, cutoffs: np.ndarray) -> bool:
    """Whether the smallest top-k entry of any row equals a nonzero cutoff."""
    tied_cutoffs = cutoffs[top_values.min(1, keepdims=True) == cutoffs]
    return bool((tied_cutoffs != (_MAX_ZERO_BITS if cutoffs.dtype.kind == "i" else 0)).any())
