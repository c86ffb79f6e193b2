"""Each registered layer kind matches torch's output and reports the input rows that its weight multiplies."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from avalanche_sparsegpm import Hard, Kronecker, ProjectionMemory, Ridge, count_macs, describe
from avalanche_sparsegpm.core.layers import PER_UNIT
from avalanche_sparsegpm.core.tracing.forward_pass import iterate_tensors
from avalanche_sparsegpm.core.tracing.layer_tracer import LayerTracer


class FunctionModule(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.parts)


def make_packed_sequences():
    return pack_padded_sequence(torch.randn(5, 3, 4), [2, 5, 3], enforce_sorted=False)


def make_sequences():
    return torch.randn(5, 3, 4)


MATRICES = {
    "x @ W": (lambda: FunctionModule(lambda x, w: x @ w, (4, 6)), make_sequences),
    "x @ W.T": (lambda: FunctionModule(lambda x, w: torch.matmul(x, w.T), (6, 4)), make_sequences),
    "W @ x": (lambda: FunctionModule(lambda x, w: w @ x, (6, 3)), make_sequences),
    "addmm": (lambda: FunctionModule(lambda x, w, b: torch.addmm(b, x[0], w), (4, 6), (6,)), make_sequences),
    "transposed1d": (lambda: nn.ConvTranspose1d(3, 2, 3, stride=2, padding=1, output_padding=1), make_sequences),
    "transposed2d": (
        lambda: nn.ConvTranspose2d(4, 6, (2, 3), (2, 1), groups=2, dilation=2),
        lambda: torch.randn(2, 4, 3, 3),
    ),
    "transposed3d": (lambda: nn.ConvTranspose3d(2, 2, 2, 2, 1), lambda: torch.randn(1, 2, 2, 3, 2)),
    "lstm": (lambda: nn.LSTM(4, 6, 2, bidirectional=True), make_sequences),
    "lstm_projected": (lambda: nn.LSTM(4, 6, 2, bias=False, batch_first=True, proj_size=2), make_sequences),
    "lstm_packed": (lambda: nn.LSTM(4, 6, 2, bidirectional=True), make_packed_sequences),
    "gru": (lambda: nn.GRU(4, 6, 2, batch_first=True), make_sequences),
    "gru_packed": (lambda: nn.GRU(4, 6, bidirectional=True), make_packed_sequences),
    "gru_unbatched": (lambda: nn.GRU(4, 6), lambda: torch.randn(5, 4)),
    "rnn": (lambda: nn.RNN(4, 6, nonlinearity="relu"), make_sequences),
    "lstm_cell": (lambda: nn.LSTMCell(4, 6), lambda: torch.randn(3, 4)),
    "gru_cell": (lambda: nn.GRUCell(4, 6, bias=False), lambda: torch.randn(3, 4)),
}
SCALES = {
    "layer_norm": (lambda: nn.LayerNorm(4), make_sequences),
    "rms_norm": (lambda: nn.RMSNorm(4), make_sequences),
    "group_norm": (lambda: nn.GroupNorm(1, 3), make_sequences),
    "batch_norm": (lambda: nn.BatchNorm1d(3), make_sequences),
    "weight * x": (lambda: FunctionModule(lambda x, w: w * x, (4,)), make_sequences),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", MATRICES | SCALES)
def test_traced_output_equals_weight_matrix_times_input_rows(name):
    make_model, make_inputs = (MATRICES | SCALES)[name]
    model, x, traced_names = make_model().eval(), make_inputs(), set()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)

    def check_product(use, output):
        product = use.product
        (rows,) = product.input_rows()
        matrix = product.layout.to_matrix(product.weight, product.blocks)
        expected = rows * matrix.flatten() if product.layout is PER_UNIT else rows @ matrix.mT[:, None]
        expected = expected if product.bias is None else expected + product.bias.view(product.blocks, 1, 1, -1)
        torch.testing.assert_close(product.output_rows(output), expected, atol=1e-5, rtol=1e-5)
        row_indices = torch.tensor([0, product.row_count() - 1])
        torch.testing.assert_close(next(product.rows_at(row_indices)), rows.flatten(1, 2)[:, [0, -1]])
        traced_names.update({use.weight, use.bias} - {None})
        return output

    with LayerTracer(model, check_product, traces_scales=True) as tracer:
        traced_output = model(x)
    torch.testing.assert_close(list(iterate_tensors(traced_output)), list(iterate_tensors(model(x))))
    assert traced_names == dict(model.named_parameters()).keys()
    assert not tracer.other_uses & traced_names


@pytest.mark.parametrize("name", SCALES)
def test_scale_parameters_are_trainable_only_under_soft_rules(name):
    model, x = SCALES[name][0](), SCALES[name][1]()
    for rule, expected in [(Hard(0.5), "frozen"), (Ridge(1), "projected"), (Kronecker(1), "projected")]:
        treatment = describe(model, x, rule=rule).treatment
        assert {treatment[name] for name, _ in model.named_parameters()} == {expected}


def test_scale_parameters_have_per_unit_ekfac_eigenvalues(monkeypatch):
    model, x, noise = nn.LayerNorm(4).double(), make_sequences().double(), make_sequences().double()
    monkeypatch.setattr(torch, "randn", lambda *_, **__: noise)
    memory = ProjectionMemory(Kronecker(1))
    memory.update(model, [x])
    (state,) = memory.states["weight"]
    gradients = [torch.autograd.grad(model(x[n]), [model.weight, model.bias], 0.05 * noise[n]) for n in range(5)]
    expected = torch.stack([(torch.stack(pair, dim=1) @ state["inputs"]).square() for pair in gradients]).mean(0)
    torch.testing.assert_close(state["importance"], expected)


@pytest.mark.parametrize(
    ("name", "expected"), [("x @ W", 3 * 4 * 6), ("transposed1d", 4 * 3 * 2 * 3), ("gru", 3 * 18 * 22)]
)
def test_count_macs_supports_registered_layer_kinds(name, expected):
    assert count_macs(MATRICES[name][0](), make_sequences()) == expected


def test_embedding_bag_freezes_rows_read_by_previous_task():
    bag, memory, old_tokens = nn.EmbeddingBag(10, 4), ProjectionMemory(Hard(1)), torch.tensor([[0, 1], [1, 2]])
    memory.update(bag, [old_tokens])
    initial_weight, optimizer = bag.weight.detach().clone(), torch.optim.SGD(bag.parameters(), 1)
    with memory.protecting(bag, optimizer):
        bag(torch.tensor([[2, 3]])).sum().backward()
        optimizer.step()
    assert (bag.weight != initial_weight).any(1).nonzero().flatten().tolist() == [3]
