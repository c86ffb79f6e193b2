"""Forward and backward masking of a single gate."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_sparsegpm import KWinners
from avalanche_sparsegpm.core.gates.gate_set import GateSet
from tests.core.gates.helpers import build_identity_model, keep_top_k, make_dropout, record_inputs
from tests.helpers import (
    build_mlp,
    compute_outputs,
)


def test_gradients_flow_only_through_top_k_units():
    gated, plain, x = KWinners(k=5).attach(build_mlp()), build_mlp(), torch.randn(4, 24)
    gated(x).square().sum().backward()
    plain[4](keep_top_k(plain[2](keep_top_k(plain[0](x).relu(), 5)).relu(), 5)).square().sum().backward()
    for actual, expected in zip(gated.parameters(), plain.parameters(), strict=True):
        assert torch.allclose(actual.grad, expected.grad)


def test_conv_gates_select_across_channels_and_drop_whole_channels():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1))
    x = torch.randn(50, 3, 6, 6)
    plain, recorded_inputs = model[:2](x).detach(), record_inputs(model[2])
    dropout_model = copy.deepcopy(model)
    KWinners(fraction=0.25).attach(model)(x)
    assert torch.equal(recorded_inputs[-1], keep_top_k(plain, 2, dim=1))

    recorded_inputs = record_inputs(dropout_model[2])
    make_dropout(torch.ones(8), 0.7).attach(dropout_model)(x)
    is_channel_kept = (recorded_inputs[-1] == plain).flatten(2).all(2)
    assert (is_channel_kept | (recorded_inputs[-1] == 0).flatten(2).all(2)).all()
    assert 0.35 < is_channel_kept.float().mean() < 0.65


@pytest.mark.parametrize("uniform", [False, True])
def test_keep_frequencies_match_equation_2(uniform):
    counts = torch.tensor([0, 10, 25, 50, 100])
    model = make_dropout(counts, 1.5, uniform=uniform).attach(build_identity_model(5))
    keep_mask = model(torch.ones(40_001, 5)).detach()
    expected = torch.exp(-1.5 * counts / 100)
    assert torch.allclose(keep_mask.mean(0), expected.mean().expand(5) if uniform else expected, atol=0.01)
    assert set(keep_mask.unique().tolist()) == {0, 1}  # no rescaling
    assert compute_outputs(model, torch.ones(100, 5)).all()


@pytest.mark.parametrize("order", [1, -1])
def test_dropout_precedes_top_k_in_either_attach_order(order):
    model = build_identity_model(4)
    for plugin in [make_dropout(torch.tensor([0, 0, 0, 1]), 30), KWinners(k=2, at="0")][::order]:
        plugin.attach(model)
    assert model(torch.tensor([[1.0, 2, 3, 4]])).tolist() == [[0, 2, 3, 0]]


def build_double_gated_model(activation):
    model = nn.Sequential(nn.Linear(24, 32), activation, nn.Linear(32, 3))
    return make_dropout(torch.arange(32), 1.0).attach(KWinners(5).attach(model))


class ReLUSubclass(nn.ReLU):
    """Disables in-place masking, so autograd records the gate's mask multiplication."""


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("shape", [(24,), (9, 24), (2, 5, 24)])
def test_in_place_masking_matches_mask_multiplication(inplace, shape):
    results = []
    for activation_class in (nn.ReLU, ReLUSubclass):
        torch.manual_seed(0)
        model, x = build_double_gated_model(activation_class(inplace)), torch.randn(shape, requires_grad=True)
        with GateSet(model).count_activations() as counts:
            output = model(x)
        (input_gradient,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        (output.sum() + input_gradient.square().sum()).backward()
        results.append([output, counts, input_gradient, [parameter.grad for parameter in model.parameters()]])
    assert results[0][1]["1"].sum() > 0
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("inplace", [False, True])
def test_gradients_are_masked_in_every_autograd_mode(inplace):
    model, x = build_double_gated_model(nn.ReLU(inplace)).eval(), torch.randn(4, 24, requires_grad=True)
    (expected,) = torch.autograd.grad(model[2](keep_top_k(model[0](x).relu(), 5)).sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        from_copies = model(x)
    for output in (from_copies, model[2](checkpoint(model[:2], x, use_reentrant=False))):
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], expected)
    torch.testing.assert_close(torch.func.grad(lambda x: model(x).sum())(x), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = model(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x)))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent.sum(), expected.sum())


def test_nan_inputs_propagate_through_gate():
    x = torch.randn(3, 24)
    x[1, 0] = float("nan")
    assert compute_outputs(KWinners(3).attach(build_mlp()), x).isnan().all(1).tolist() == [False, True, False]
