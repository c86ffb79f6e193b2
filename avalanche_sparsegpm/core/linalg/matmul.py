"""Matrix products without autograd, dispatched to the faster of torch's two CPU backends.

The default backend, MKL, uses AVX-512 only on Intel processors. oneDNN uses it on all that have it, and torch passes
convolutions to it without a copy, so there large products run as 1×1 convolutions. Under AVX2 it is no faster.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU_CAPABILITIES: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # absent in older torch
_ONEDNN_IS_FASTER = (
    "AMD" in _CPU_CAPABILITIES.get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
)
_MIN_MAC_COUNT, _MIN_ROW_COUNT = 2**23, 8
# Dilating a 1×1 kernel does not change the result, but prevents torch's single-thread fallback to MKL.
_DILATION = 2


def _should_use_onednn(rows: Tensor, matrix: Tensor) -> bool:
    if not _ONEDNN_IS_FASTER:
        return False
    row_count = rows.numel() // max(1, rows.shape[-1])
    is_large = row_count >= _MIN_ROW_COUNT and row_count * matrix.numel() >= _MIN_MAC_COUNT
    return is_large and rows.is_cpu and rows.dtype == torch.float32 and matrix.is_contiguous()


def _reshape_to_image(rows: Tensor) -> Tensor:
    """Returns a channels-last view with one pixel per row."""
    return rows.contiguous().view(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)


def _reshape_to_filters(matrix: Tensor) -> Tensor:
    return matrix.reshape(-1, matrix.shape[-1], 1, 1)


def apply_linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear(rows, matrix, bias)`."""
    if not _should_use_onednn(rows, matrix):
        return F.linear(rows, matrix, bias)
    shape = (*rows.shape[:-1], len(matrix))
    if 2 * rows.numel() > matrix.numel():
        pixels = F.conv2d(_reshape_to_image(rows), _reshape_to_filters(matrix), bias, dilation=_DILATION)
        return pixels.permute(0, 2, 3, 1).reshape(shape).detach()  # autograd forbids in-place changes to a view
    # oneDNN repacks the filters at every call, so they should be the smaller operand.
    product = (
        F.conv2d(_reshape_to_image(matrix), _reshape_to_filters(rows), dilation=_DILATION).reshape(shape).contiguous()
    )
    return product if bias is None else product.add_(bias)


def multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """Computes `rows @ matrix` without the transposed copy of `matrix` that `multiply_matrices` makes."""
    if not _should_use_onednn(rows, matrix):
        return rows @ matrix
    return F.conv_transpose2d(_reshape_to_image(rows), _reshape_to_filters(matrix), dilation=_DILATION)[0, :, :, 0].T


def add_linear(total: Tensor, rows: Tensor, matrix: Tensor) -> None:
    """Adds `F.linear(rows, matrix)` to the matrix `total` in place."""
    if _should_use_onednn(rows, matrix):
        total += apply_linear(rows, matrix)
    else:
        total.addmm_(rows, matrix.T)


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Computes `left @ right` with the faster backend."""
    return apply_linear(left, right.T.contiguous()) if _ONEDNN_IS_FASTER and left.is_cpu else left @ right
