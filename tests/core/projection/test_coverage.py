"""`Coverage` classifies each tensor as projected or frozen from its traced uses."""

import pytest
import torch

from avalanche_sparsegpm.core.projection.coverage import Coverage
from avalanche_sparsegpm.core.projection.protection_plan import ProtectionPlan
from avalanche_sparsegpm.core.tracing.parameter_usage import LayerSignature, ParameterUsage

TENSORS = {"w": torch.ones(3, 4), "v": torch.ones(3, 4), "b": torch.ones(3), "c": torch.ones(3)}


def make_usage(others=(), lookups=(), **weights):
    """Each keyword maps a weight to its uses: a bias name, "" for none, or "T" for use as `x @ W`."""
    forms = {
        name: {
            LayerSignature(None, 1, "inputs first") if use == "T" else LayerSignature(use or None, 1, "outputs first")
            for use in uses
        }
        for name, uses in weights.items()
    }
    return ParameterUsage(forms, {name: torch.tensor([True, False, False]) for name in lookups}, set(others))


@pytest.mark.parametrize(
    ("passes", "projected", "frozen"),
    [
        ([make_usage(w=["b"])], "bw", ""),
        ([make_usage(w=["b"], others="w")], "", "bw"),
        ([make_usage(w=["b"], others="b")], "w", "b"),
        ([make_usage(w=["b", "c"])], "w", "bc"),
        ([make_usage(w=["b"], v=["b"])], "vw", "b"),
        ([make_usage(w=["", "T"])], "", "w"),
        ([make_usage(w=["b"]), make_usage(w=[""])], "w", "b"),
        ([make_usage(w=["b"]), make_usage(v=["b"])], "vw", "b"),
        ([make_usage(w=["b"]), make_usage(others="w")], "", "bw"),
        ([make_usage(others="w"), make_usage(w=["b"])], "", "bw"),
        ([make_usage(w=["b"]), make_usage(v=["c"])], "bcvw", ""),
        ([make_usage(w=[""], lookups="w")], "w", ""),
        ([make_usage(w=["T"], lookups="w")], "", "w"),
    ],
)
def test_tensor_is_projected_only_if_all_uses_agree(passes, projected, frozen):
    coverage = Coverage()
    for usage in passes:
        coverage = coverage.merge_usage(usage, TENSORS, set(), {})
    model = torch.nn.ParameterDict(TENSORS)
    treatment = ProtectionPlan(Coverage.from_state_dict(coverage.state_dict()), model, ()).treatment
    assert "".join(sorted(name for name, mode in treatment.items() if mode == "projected")) == projected
    assert "".join(sorted(name for name, mode in treatment.items() if mode == "frozen")) == frozen


def test_uncaptured_weight_is_permanently_frozen():
    coverage = Coverage().merge_usage(make_usage(w=["b"]), TENSORS, set(), {}, skipped={"w"})
    assert coverage.merge_usage(make_usage(w=["b"]), TENSORS, set(), {}).permanently_frozen == {"w", "b"}
