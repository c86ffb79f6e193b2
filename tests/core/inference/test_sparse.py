import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import KWinnersPlugin, count_macs, to_sparse_inference
from avalanche_sparsegpm.core.inference.sparse import KWinnersReLU, SparseInputLinear
from avalanche_sparsegpm.core.linalg import matmul
from tests.helpers import build_mlp, compute_outputs, start_python, wait_for_success


def build_wide_model(k=32):
    return KWinnersPlugin(k=k).attach(build_mlp(hidden_size=1024))


@pytest.mark.parametrize("shape", [(24,), (1, 24), (64, 24), (3, 5, 24), (0, 24)])
def test_sparse_model_matches_gated_model(shape):
    model, x = build_wide_model(), torch.randn(shape)
    sparse = to_sparse_inference(model)
    assert [type(layer) for layer in sparse[::2]] == [nn.Linear, SparseInputLinear, nn.Linear]
    assert torch.allclose(sparse(x), compute_outputs(model, x), atol=1e-6)
    assert type(model[2]) is nn.Linear
    assert list(sparse.state_dict()) == list(model.state_dict())


def test_sparse_layer_reads_only_weights_of_nonzero_inputs():
    sparse, x = to_sparse_inference(build_wide_model()), torch.randn(1, 24)
    expected = sparse(x)
    sparse[2].weight[:, sparse[:2](x)[0] == 0] = float("nan")
    assert torch.equal(sparse(x), expected)


def test_dense_product_is_used_where_sparse_is_slower():
    for model in (build_wide_model(k=512), build_mlp(hidden_size=1024), KWinnersPlugin(k=2).attach(build_mlp())):
        assert not any(isinstance(layer, SparseInputLinear) for layer in to_sparse_inference(model))
    model, x = build_wide_model(), torch.randn(3, 1024) * torch.tensor([[1], [0], [1]])
    assert torch.allclose(to_sparse_inference(model)[2](x), model[2](x), atol=1e-5)


@pytest.mark.slow
def test_sparse_inference_does_not_import_avalanche(tmp_path):
    torch.save(build_wide_model(), tmp_path / "model.pt")
    program = (
        "import sys, torch; from avalanche_sparsegpm import to_sparse_inference;"
        "model = to_sparse_inference(torch.load(sys.argv[1], weights_only=False));"
        "print(int(model[:4](torch.randn(1, 24)).count_nonzero()), 'avalanche' in sys.modules)"
    )
    assert wait_for_success(start_python("-c", program, tmp_path / "model.pt")).split() == ["32", "False"]


def test_large_dense_layers_match_on_convolution_kernel(monkeypatch):
    model, x = build_mlp(input_size=600, hidden_size=512), torch.randn(2, 40, 600)
    monkeypatch.setattr(matmul, "_ONEDNN_IS_FASTER", True)
    with patch.object(nn.functional, "conv2d", wraps=nn.functional.conv2d) as kernel:
        assert torch.allclose(to_sparse_inference(model)(x), model(x), atol=1e-6)
    assert kernel.call_count == 2


def test_inlined_gate_matches_the_hook_outside_the_cpu_kernel(tmp_path):
    model, x = build_wide_model(), torch.randn(3, 24)
    torch.save(to_sparse_inference(model), tmp_path / "sparse.pt")
    sparse = to_sparse_inference(torch.load(tmp_path / "sparse.pt", weights_only=False))
    assert type(sparse[1]) is KWinnersReLU
    assert torch.allclose(sparse(x), compute_outputs(model, x), atol=1e-6)
    assert torch.allclose(sparse.double()(x.double()), compute_outputs(model.double(), x.double()))


def test_single_sample_runs_hooks_and_uses_the_weights_of_a_copy():
    model, x = build_wide_model(), torch.randn(1, 24)
    sparse, calls = to_sparse_inference(model), []
    edited = copy.deepcopy(sparse)
    edited[4].bias += 1
    assert torch.allclose(edited(x), sparse(x) + 1, atol=1e-6)
    assert count_macs(sparse, x) == count_macs(model, x)
    assert torch.allclose(torch.export.export(sparse, (x,)).module()(2 * x), sparse(2 * x), atol=1e-6)
    sparse[2].register_forward_hook(lambda *_: calls.append(1))
    sparse(x)
    assert calls == [1]
    with pytest.raises(RuntimeError, match="shapes"):
        edited(torch.randn(1, 25))
