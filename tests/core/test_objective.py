import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm.core.objective import convert_to_labels, measure_objective

LABELS = torch.arange(32) % 3
ONE_HOT = F.one_hot(LABELS, 5).float()
LOGITS = torch.randn(32, 5, generator=torch.Generator().manual_seed(1))


def compute_z_loss(logits, labels):
    return F.cross_entropy(logits, labels) + 1e-4 * logits.logsumexp(1).square().mean()


@pytest.mark.parametrize(
    ("criterion", "targets", "link", "scale"),
    [
        (F.cross_entropy, LABELS, "softmax", 1),
        (F.cross_entropy, ONE_HOT, "softmax", 1),
        (compute_z_loss, LABELS, "softmax", 1),
        (lambda logits, labels: 64 * F.cross_entropy(logits, labels[:, 0]), LABELS[:, None], "softmax", 64),
        (nn.CrossEntropyLoss(reduction="sum"), LABELS, "softmax", 32),
        (nn.CrossEntropyLoss(ignore_index=255), LABELS.masked_fill(LABELS == 2, 255), "softmax", 1),
        (F.binary_cross_entropy_with_logits, ONE_HOT, "sigmoid", 1 / 5),
        (F.mse_loss, ONE_HOT, None, 1),
        (lambda outputs, targets: 3 * F.mse_loss(outputs, targets), LOGITS.flip(0), None, 3),
    ],
)
def test_identifies_link_and_scale(criterion, targets, link, scale):
    objective = measure_objective(criterion, LOGITS, targets)
    assert (objective.link, objective.class_weights) == (link, None)
    assert objective.scale == pytest.approx(scale, rel=0.01)


def test_measures_weights_of_classes_that_the_batch_lacks():
    weights = torch.tensor([1.0, 2.0, 30.0, 0.0, 5.0])
    objective = measure_objective(nn.CrossEntropyLoss(weights), LOGITS, LABELS)
    torch.testing.assert_close(objective.class_weights, weights / weights.mean())
    assert objective.scale == pytest.approx(1, rel=1e-4)


def test_identifies_log_softmax_outputs_under_nll_loss():
    objective = measure_objective(F.nll_loss, LOGITS.log_softmax(1), LABELS)
    assert (objective.link, objective.scale) == ("softmax", pytest.approx(1, rel=1e-4))


def test_multi_label_targets_in_any_batch_rule_out_a_link():
    criterion = F.binary_cross_entropy_with_logits
    assert measure_objective(criterion, LOGITS, ONE_HOT, [ONE_HOT + ONE_HOT.roll(1, 1)]).link is None


@pytest.mark.parametrize("targets", [torch.rand(4), torch.rand(4, 2), torch.ones(4, 5), None])
def test_other_targets_are_not_labels(targets):
    assert convert_to_labels(targets, 5) is None
