"""The curvature of a model with several outputs."""

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import Kronecker, ProjectionMemory, Retention


class Branches(nn.Module):
    """Each output has its own layers, so its curvature can be compared with that of a single-output model."""

    def __init__(self, output_names):
        super().__init__()
        torch.manual_seed(0)
        self.output_names = output_names
        branches = {name: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)) for name in output_names}
        self.branches = nn.ModuleDict(branches)
        for name, branch in branches.items():
            torch.manual_seed(len(name))
            branch[0].reset_parameters(), branch[2].reset_parameters()

    def forward(self, x):
        return {name: self.branches[name](x if "token" in name else x[:, 0]) for name in self.output_names}


def update_memory(rule, output_names, **options):
    model, memory = Branches(output_names), ProjectionMemory(rule)
    memory.update(model, [torch.randn(1000, 5, 6, generator=torch.Generator().manual_seed(0))], **options)
    return memory


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("names", [("tokens", "sentence"), ("boxes", "logits"), ("depth", "normals")], ids="-".join)
def test_each_output_has_the_curvature_that_it_has_alone(names, order):
    def compute_curvature(memory, layer):
        (state,) = memory.states[f"branches.{layer}.weight"]
        return float(memory.rule.compute_penalty_curvature(state).mean())

    joint = update_memory(Retention(), names[::order])
    for name in names:
        alone, depth = update_memory(Retention(), [name]), 1 if name == "tokens" else 4 / 3
        for layer in (f"{name}.0", f"{name}.2"):
            assert compute_curvature(joint, layer) == pytest.approx(depth * compute_curvature(alone, layer), rel=0.12)


@pytest.mark.parametrize("outputs_are_logits", [False, True])
def test_softmax_curvature_applies_only_to_logits(outputs_are_logits):
    memory = update_memory(Kronecker(1), ["boxes", "token_logits", "logits"], outputs_are_logits=outputs_are_logits)

    def is_shift_invariant(name):
        eigenvalues = memory.states[f"branches.{name}.2.weight"][0]["output_energy"]
        return bool(eigenvalues[-1] < 1e-4 * eigenvalues[0])

    assert [is_shift_invariant(name) for name in ("boxes", "token_logits", "logits")] == [False, True, True]


def test_heads_with_shared_features_add_one_feature_term():
    class SharedTrunk(nn.Module):
        def __init__(self, head_count):
            super().__init__()
            torch.manual_seed(0)
            self.trunk, self.heads = nn.Linear(6, 4), nn.ModuleList(nn.Linear(4, 2) for _ in range(head_count))

        def forward(self, x):
            features = self.trunk(x)
            return [head(features) for head in self.heads]

    def compute_importance(head_count):
        memory = ProjectionMemory(Retention())
        memory.update(SharedTrunk(head_count), [torch.randn(2000, 6)])
        return memory.summary()["trunk"]["mean_importance"]

    assert compute_importance(3) == pytest.approx(compute_importance(1), rel=0.15)
