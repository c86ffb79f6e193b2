"""k-winners and heterogeneous dropout from a plain torch loop."""

import pytest
import torch
import torch.nn.functional as F

from avalanche_sparsegpm import Hard, HeterogeneousDropout, KWinners, ProjectionMemory
from avalanche_sparsegpm.core.gates.base import compute_jensen_shannon_divergence
from tests.core.gates.helpers import build_identity_model, make_dropout
from tests.helpers import (
    assert_same_state,
    build_mlp,
    compute_outputs,
    compute_relative_error,
    make_random_tasks,
    train_full_batch,
)


def test_jensen_shannon_matches_equation_3():
    assert compute_jensen_shannon_divergence(torch.tensor([1, 3]), torch.tensor([2, 6])) == pytest.approx(0, abs=1e-12)
    assert compute_jensen_shannon_divergence(torch.tensor([5, 0]), torch.tensor([0, 2])) == pytest.approx(0.693147)
    assert compute_jensen_shannon_divergence(torch.tensor([1, 1]), torch.tensor([1, 0])) == pytest.approx(
        0.215762, rel=1e-5
    )


def test_update_counts_activations_and_dropout_drops_frequent_units():
    model, dropout = KWinners(2).attach(build_identity_model(4)), HeterogeneousDropout(alpha=30)
    x = torch.tensor([[1.0, 2, 3, 4]])
    assert dropout.attach(model)(x).tolist() == [[0, 0, 3, 4]]
    dropout.update(model, iter([x, x, x]))
    assert dropout.counts["1"].tolist() == [0, 0, 3, 3]
    assert model.training
    assert model(x).tolist() == [[1, 2, 0, 0]]
    assert compute_outputs(model, x).tolist() == [[0, 0, 3, 4]]
    dropout.update(model, [(x.flip(1), "label")], forward=lambda batch: model(batch[0]))
    assert dropout.counts["1"].tolist() == [1, 1, 3, 3]


def test_failed_update_leaves_state_unchanged():
    model, dropout = build_identity_model(4), HeterogeneousDropout(alpha=1)
    dropout.update(model, [torch.ones(2, 4)])
    before = dropout.state_dict()
    with pytest.raises(ValueError, match="no samples"):
        dropout.update(model, iter([]))
    with pytest.raises(RuntimeError, match="shapes"):
        dropout.update(model, [torch.ones(2, 4), torch.ones(2, 5)])
    assert_same_state(dropout.state_dict(), before)
    assert dropout.gates["1"].counts is None


def test_projection_kwinners_and_dropout_preserve_outputs_in_plain_loop():
    model, memory, dropout = KWinners(12).attach(build_mlp()), ProjectionMemory(Hard(1)), HeterogeneousDropout(0.3)
    optimizer, tasks, reference_outputs = torch.optim.SGD(model.parameters(), 0.1), make_random_tasks(), []
    for x, y in tasks:
        before = F.cross_entropy(compute_outputs(model, x), y)
        with memory.protecting(model, optimizer):
            train_full_batch(model, optimizer, (x, y), 20)
        memory.update(model, [x])
        dropout.update(model, [x])
        reference_outputs.append(compute_outputs(model, x))
        assert F.cross_entropy(reference_outputs[-1], y) < before
    assert compute_relative_error(compute_outputs(model, tasks[0][0]), reference_outputs[0]) < 1e-4
    assert 0 < dropout.counts["1"].sum() <= 12 * 18


@pytest.mark.parametrize(
    "counts",
    [torch.tensor([1, -1, 0, 0]), torch.tensor([0.5, 1, 1, 1]), torch.full((4,), torch.nan), torch.ones(2, 2), [1] * 4],
)
def test_corrupt_counts_raise_and_leave_state_unchanged(counts):
    dropout = make_dropout(torch.arange(4), 1)
    before = dropout.state_dict()
    with pytest.raises(ValueError, match="is corrupt"):
        dropout.load_state_dict(before | {"counts": {"1": counts}})
    assert_same_state(dropout.state_dict(), before)


def test_load_state_dict_rejects_different_k():
    kwinners = KWinners(8)
    kwinners.update(build_mlp(), [torch.randn(4, 24)])
    equivalent = KWinners(fraction=0.25)
    equivalent.load_state_dict(kwinners.state_dict())
    assert_same_state(equivalent.counts, kwinners.counts)
    for other in (KWinners(7), KWinners(fraction=0.5)):
        with pytest.raises(ValueError, match="saved with k=8"):
            other.load_state_dict(kwinners.state_dict())
        assert not other.counts
