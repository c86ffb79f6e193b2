"""A step either is a pure tensor function, or refuses to be captured in a CUDA graph."""

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import Distillation, Hard, Kronecker
from avalanche_sparsegpm.core.step_coordinator import get_active_coordinator
from tests.core.training_loops import NEW, OLD, build_protected_model
from tests.helpers import build_mlp, compute_relative_error, flatten_weights


def simulate_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def test_proximal_step_refuses_capture_before_changing_weights(monkeypatch):
    model, memory = build_protected_model(Kronecker(100))
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), flatten_weights(model).clone()
    with memory.protecting(model, optimizer), monkeypatch.context() as patch:
        model(NEW[0]).sum().backward()
        simulate_capture(patch)
        with pytest.raises(RuntimeError, match=r"proximal step .* torch\.cuda\.graph"):
            optimizer.step()
    assert torch.equal(flatten_weights(model), weights)


def test_distillation_refuses_capture(monkeypatch):
    model, distillation = build_mlp(), Distillation()
    distillation.update(model, [OLD])
    distillation.begin(model, [NEW], nn.functional.cross_entropy)
    simulate_capture(monkeypatch)
    with pytest.raises(RuntimeError, match=r"distillation loss .* torch\.cuda\.graph"):
        distillation.compute_outputs_and_loss(model, NEW)


def test_step_projection_compiles_as_one_graph():
    def project_random_step(wrap):
        model, memory = build_protected_model(Hard(0.8))
        with memory.protecting(model, torch.optim.SGD(model.parameters(), 0.1)), torch.no_grad():
            (constraint_set,) = get_active_coordinator(model).constraint_sets
            layer = constraint_set.constraints["0.weight"].projection
            model[0].weight += torch.randn(model[0].weight.shape, generator=torch.Generator().manual_seed(0))
            wrap(layer.project_update)()
            return flatten_weights(model).clone()

    compiled = project_random_step(lambda function: torch.compile(function, backend="aot_eager", fullgraph=True))
    assert compute_relative_error(compiled, project_random_step(lambda function: function)) < 1e-6
