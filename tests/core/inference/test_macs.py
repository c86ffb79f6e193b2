import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from avalanche_sparsegpm import KWinners, count_macs
from tests.helpers import build_mlp


def test_count_macs_skips_zero_inputs_and_weights():
    x, model = torch.randn(10, 24), build_mlp()
    assert count_macs(model, x) == 24 * 32 + 32 * 32 + 32 * 3
    assert count_macs(KWinners(k=2).attach(build_mlp()), x) == 24 * 32 + 2 * 32 + 2 * 3
    model[2].weight.data[:, 8:] = 0
    assert count_macs(model, x) == 24 * 32 + 8 * 32 + 32 * 3
    assert count_macs(nn.Conv2d(4, 6, 3, groups=2), torch.randn(2, 4, 5, 5)) == 9 * 6 * 2 * 9


def test_count_macs_uses_effective_weight_of_reparametrised_layer():
    x, model = torch.randn(10, 24), build_mlp()
    prune.l1_unstructured(model[0], "weight", amount=700)
    parametrizations.weight_norm(model[2])
    assert count_macs(model, x) == (24 * 32 - 700) + 32 * 32 + 32 * 3
