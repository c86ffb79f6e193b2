import pytest
import torch
from torch import nn

from avalanche_sparsegpm import Kronecker, ProjectionMemory, Retention
from avalanche_sparsegpm.core.tracing.packing import PackingDetector


class TokenModel(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))

    def forward(self, x, position_ids=None, **kwargs):
        return super().forward(x)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"position_ids": [[0, 1, 0, 0], [0, 1, 2, 3]]}, [2, 1, 1, 4]),
        ({"position_ids": [[2, 3, 4, 2]]}, [3, 1, 3, 1]),
        ({"position_ids": [[7, 8, 0, 1], [2, 3, 4, 5]]}, [2, 2, 4]),
        ({"cu_seq_lens_q": [0, 3, 3, 8]}, [3, 5]),
        ({"position_ids": [[0, 1, 2, 3]]}, None),
        ({"position_ids": [[1, 1, 0, 1], [0, 1, 0, 0]], "attention_mask": [[0, 0, 1, 1], [1, 1, 0, 0]]}, None),
        ({}, None),
    ],
)
def test_sequence_lengths(arguments, expected):
    model = TokenModel()
    detector = PackingDetector(model)
    with detector.record_pass(row_count=2):
        model(torch.zeros(2, 4, 4), **{name: torch.tensor(value) for name, value in arguments.items()})
    assert (None if detector.sequence_lengths is None else detector.sequence_lengths.tolist()) == expected


@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize(
    ("rule", "lengths"), [(Kronecker(1), [3, 7, 3, 2]), (Retention(), [4, 4, 4])], ids=["kron", "retain"]
)
def test_packed_row_gives_the_state_of_its_sequences(rule, lengths, boundaries, monkeypatch):
    sequences = [torch.randn(1, length, 4) for length in lengths]
    packed = {"x": torch.cat(sequences, 1)}
    if boundaries == "position_ids":
        packed[boundaries] = torch.cat([torch.arange(length) for length in lengths])[None]
    else:
        packed[boundaries] = torch.tensor([0, *lengths]).cumsum(0)
    # Every token gets the same noise, so the estimates do not depend on the batch shape.
    monkeypatch.setattr(torch, "randn", lambda shape, **options: torch.arange(1.0, shape[-1] + 1).expand(shape).clone())
    actual, expected = ProjectionMemory(rule), ProjectionMemory(rule)
    actual.update(TokenModel(), [packed])
    expected.update(TokenModel(), sequences)
    for name, (state,) in expected.states.items():
        assert actual.states[name][0].get("samples") == state.get("samples")
        assert float(actual.states[name][0]["importance"].sum()) == pytest.approx(
            float(state["importance"].sum()), 1e-3
        )
