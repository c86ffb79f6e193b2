"""Gate attachment across model architectures."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_sparsegpm import KWinners, describe
from tests.core.gates.helpers import TwoLayers, keep_top_k
from tests.helpers import (
    build_mlp,
    compute_outputs,
)
from tests.zoo import Tokens


@pytest.mark.parametrize(
    ("style", "activation"),
    [
        ("shared", nn.ReLU()),
        ("shared", nn.ReLU(inplace=True)),
        ("discarded", nn.ReLU(inplace=True)),
        ("discarded", nn.SiLU(inplace=True)),
        ("shared", nn.GELU()),
        ("shared", nn.Sigmoid()),
        ("functional", F.relu),
        ("functional", torch.relu_),
        ("functional", F.gelu),
        ("functional", torch.tanh),
    ],
)
@pytest.mark.parametrize("shape", [(5, 8), (5, 3, 8)])
def test_gate_applies_to_every_activation_call_style(style, activation, shape):
    model, x = TwoLayers(style, copy.deepcopy(activation)), torch.randn(shape)
    expected = model.head(keep_top_k(activation(model.second(keep_top_k(activation(model.first(x)), 9))), 9)).sigmoid()
    KWinners(k=9).attach(model)
    assert torch.allclose(model(x), expected)
    model(x).sum().backward()


def test_transformer_encoder_stays_gated_in_eval_with_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), 2)
    x, mask = torch.randn(3, 5, 16), torch.arange(5) > torch.tensor([[2], [3], [4]])
    dense = encoder(x, src_key_padding_mask=mask)
    KWinners(k=3).attach(encoder)
    training_output = encoder(x, src_key_padding_mask=mask)
    with torch.no_grad():
        assert torch.allclose(encoder.eval()(x, src_key_padding_mask=mask), training_output, atol=1e-5)
    assert not torch.allclose(training_output, dense, atol=1e-2)


@pytest.mark.slow
def test_at_matches_module_names_call_indices_and_wildcards():
    model, x = torchvision.models.resnet18(), torch.randn(2, 3, 32, 32)
    assert list(describe(model, x, at="layer1.0.relu").gates) == ["layer1.0.relu#0", "layer1.0.relu#1"]
    assert list(describe(model, x, at=["layer2.1.relu#1", "maxpool"]).gates) == ["layer2.1.relu#1", "maxpool"]
    assert len(describe(model, x, at="layer3.*").gates) == 4
    assert len(describe(model, x, at="*").gates) == 17


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("make", [build_mlp, Tokens])
def test_copies_of_gated_model_are_gated_and_independent(clone, make):
    x = torch.randn(4, 24) if make is build_mlp else torch.randint(60, (4, 2))
    model, kwinners = make(), KWinners(k=3)
    dense = compute_outputs(model, x)
    model_copy = clone(kwinners.attach(model))  # Tokens defers gate attachment to its first forward pass
    gated = compute_outputs(model, x)
    assert not torch.allclose(gated, dense)
    for gate in kwinners.gates.values():
        gate.k = None
    assert torch.equal(compute_outputs(model_copy, x), gated)


class SharedActivationModel(nn.Module):
    """All blocks share one activation module."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.relu = nn.ModuleList(nn.Linear(24, 24) for _ in range(3)), nn.ReLU()
        self.head, self.reentrant = nn.Linear(24, 3), reentrant

    def forward(self, x):
        x = self.run_block(0, x)
        for index in (1, 2):
            direct = self.reentrant is None or not self.training
            x = (
                self.run_block(index, x)
                if direct
                else checkpoint(self.run_block, index, x, use_reentrant=self.reentrant)
            )
        return self.head(x)

    def run_block(self, index, x):
        return self.relu(self.layers[index](x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputation_uses_gate_of_same_call(reentrant):
    x, gradients = torch.randn(5, 24), []
    for model in (SharedActivationModel(), SharedActivationModel(reentrant)):
        for call, k in enumerate((9, 6, 3)):
            KWinners(k, at=f"relu#{call}").attach(model, x)
        (model(x).sum() + model(2 * x).sum()).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_interrupted_forward_resets_shared_gate_call_index():
    model, x = KWinners(2, at="relu#2").attach(SharedActivationModel()), torch.randn(5, 24)
    expected = model(x)
    with patch.object(model.layers[1], "forward", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    assert torch.equal(model(x), expected)


def test_second_attach_gates_added_layers():
    model, kwinners, x = build_mlp(), KWinners(3), torch.randn(4, 24)
    kwinners.attach(model).extend([nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 3)])
    kwinners.attach(model, x)
    assert list(kwinners.gates) == ["1", "3", "6"]
    assert model[:7](x).count_nonzero(1).max() == 3
