from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from avalanche_sparsegpm.core.linalg import matmul


@pytest.mark.parametrize("count", [64, 400], ids=["few_rows", "many_rows"])
def test_convolution_kernel_matches_matmul(count, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN_IS_FASTER", True)
    rows, square, bias = torch.randn(count, 384), torch.randn(384, 384) / 20, torch.randn(384)
    with (
        patch.object(F, "conv2d", wraps=F.conv2d) as conv_spy,
        patch.object(F, "conv_transpose2d", wraps=F.conv_transpose2d) as transposed_conv_spy,
    ):
        torch.testing.assert_close(matmul.apply_linear(rows, square, bias), F.linear(rows, square, bias))
        torch.testing.assert_close(matmul.multiply_rows(rows, square), rows @ square)
    assert conv_spy.call_count == transposed_conv_spy.call_count == 1
