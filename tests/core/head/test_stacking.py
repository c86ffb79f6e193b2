"""The fit that combines the solved and the trained head."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import ClosedFormHead
from avalanche_sparsegpm.core.head.solvers import solve_classifier
from avalanche_sparsegpm.core.head.stacking import _minimize_cross_entropy
from tests.helpers import compute_accuracy


@pytest.mark.parametrize("seed", range(3))
def test_overconfident_logits_with_a_few_errors_get_small_biases_and_no_negative_coefficient(seed):
    torch.manual_seed(seed)
    labels = torch.arange(15).repeat(25)
    predicted = torch.where(torch.rand(len(labels)) < 0.01, (labels + 1) % 15, labels)
    scores = (F.one_hot(predicted, 15) + 0.1 * torch.randn(len(labels), 15)).double()
    candidates = torch.stack([500 * scores, 9 * scores + torch.randn_like(scores)])
    weights, prior = torch.ones(len(labels)).double(), torch.tensor([1.0, 0.0]).double()
    coefficients, biases = _minimize_cross_entropy(candidates, scores[:, :0], labels, weights, prior)
    assert coefficients.min() >= 0
    assert biases.abs().max() < 2
    assert F.cross_entropy(torch.tensordot(coefficients, candidates, 1) + biases, labels) < 0.2


def test_variation_of_kept_logits_does_not_decide_against_a_new_class():
    model, offset = nn.Linear(8, 5), F.one_hot(torch.tensor(7), 8) * 4.0
    with torch.no_grad():
        model.weight.zero_()[:4, :2] = 30 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    head, old_inputs = ClosedFormHead(discriminant=True), torch.randn(1000, 8)
    old_labels = model(old_inputs).argmax(1)
    head.update(model, [(old_inputs[:500],)])
    head.begin(model)
    head.update(model, [(torch.randn(500, 8) + offset, torch.full((500,), 4))])
    assert compute_accuracy(model, old_inputs[500:], old_labels[500:]) > 0.94
    assert compute_accuracy(model, torch.randn(500, 8) + offset, torch.full((500,), 4)) > 0.94


@pytest.mark.parametrize("discriminant", [False, True])
def test_given_ridge_reproduces_the_cross_validated_solution(discriminant):
    head, labels = ClosedFormHead(), torch.arange(3).repeat(20)
    head.update(nn.Linear(6, 3), [(torch.randn(60, 6) + labels[:, None], labels)])
    expected = solve_classifier(head.statistics, 6, 1e-7, discriminant)
    actual = solve_classifier(head.statistics, 6, 1e-7, discriminant, expected.ridge)
    torch.testing.assert_close(actual.logits, expected.logits)
