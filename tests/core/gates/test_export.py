"""A compiled or exported gated model matches the eager model, or the export raises an error."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import KWinners, to_sparse_inference
from tests.core.gates.helpers import TwoLayers, build_identity_model, make_dropout
from tests.helpers import (
    build_mlp,
    compute_outputs,
)


@pytest.mark.slow
def test_gates_compile_without_graph_breaks_when_attached_after_compile():
    model, x = TwoLayers("shared", nn.ReLU()), torch.randn(5, 8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    dense = compiled(x)
    KWinners(k=2).attach(compiled)
    assert torch.allclose(compiled(x), model(x))
    assert not torch.allclose(compiled(x), dense)
    dropout_model = make_dropout(torch.tensor([0, 0, 0, 1]), 30).attach(build_identity_model(4))
    assert torch.compile(dropout_model, backend="aot_eager", fullgraph=True)(torch.ones(1, 4)).tolist() == [
        [1, 1, 1, 0]
    ]


pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
EXPORTS = {
    "trace": torch.jit.trace,
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "forward": lambda model, _: model.forward,
    "vmap": lambda model, _: torch.vmap(model),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "data_parallel": lambda model, _: nn.DataParallel(model),
}


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(inplace=True), F.gelu], ids=["relu", "in_place", "gelu"])
def test_exported_model_recomputes_top_k_for_new_inputs(export, activation):
    model = KWinners(3).attach(TwoLayers("shared", copy.deepcopy(activation))).eval()
    example, x = torch.randn(2, 4, 8)
    with torch.no_grad():
        torch.testing.assert_close(EXPORTS[export](model, example)(x), model(x))


def test_traced_sparse_model_recomputes_top_k_for_new_inputs():
    model, (example, x) = KWinners(16).attach(build_mlp(hidden_size=512)), torch.randn(2, 1, 24)
    torch.testing.assert_close(torch.jit.trace(to_sparse_inference(model), example)(x), compute_outputs(model, x))


def build_deferred_gate_model():
    model = nn.Sequential(nn.Unflatten(1, (2, 12)), nn.Linear(12, 8), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    return KWinners(2).attach(model.eval())


@pytest.mark.parametrize("make", [lambda: KWinners(3).attach(build_mlp()), build_deferred_gate_model])
def test_jit_script_raises_and_names_alternatives(make):
    with pytest.raises(ValueError, match=r"torch\.jit\.script cannot.*torch\.export"):
        torch.jit.script(make())


@pytest.mark.parametrize("export", ["trace", "export", "fx", "forward"])
def test_export_raises_until_deferred_gates_are_attached(export):
    model, x = build_deferred_gate_model(), torch.randn(4, 24)
    with pytest.raises(ValueError, match="gates are not installed yet"):
        EXPORTS[export](model, x)(x)
    expected = model(x)
    assert model[:3](x).count_nonzero(2).max() == 2
    torch.testing.assert_close(EXPORTS[export](model, x + 1)(x), expected)


@pytest.mark.slow
def test_model_with_deferred_gates_compiles():
    model, x = build_deferred_gate_model(), torch.randn(4, 24)
    expected = copy.deepcopy(model)(x)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), expected)
