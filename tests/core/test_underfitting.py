import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import Hard, ProjectionMemory, ProjectionNotice
from avalanche_sparsegpm.core.underfitting import UnderfittingMonitor, compute_mean_errors


class IdentityModel(nn.Module):
    """Its inputs are its logits, so a test chooses the predictions."""

    def forward(self, logits, labels=None):
        return {"logits": logits.requires_grad_() * 1}


class LanguageModel(nn.Module):
    def get_output_embeddings(self):
        return self

    def forward(self, loss, labels=None):
        return {"loss": torch.tensor(loss)}


def collect_notices(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ProjectionNotice)
        function()
    return " ".join(str(warning.message) for warning in caught if "has not learned" in str(warning.message))


def monitor_classifier(predict, criterion=None, *, class_count=3, pass_count=40):
    """Passes the labels to the model if `criterion` is None."""
    torch.manual_seed(0)
    monitor = UnderfittingMonitor(model := IdentityModel())
    with monitor.register_hook():
        for index in range(pass_count):
            labels = torch.randint(class_count, (8, 4))
            logits = 4 * F.one_hot(predict(labels, index), class_count) + 0.3 * torch.randn(8, 4, class_count)
            labels[:, 0] = -100
            if criterion is None:
                model(logits, labels=labels)
            else:
                criterion(model(logits)["logits"].flatten(0, 1), labels.flatten()).backward()
    return collect_notices(lambda: monitor.warn_if_underfitted("The cause."))


@pytest.mark.parametrize(
    "criterion",
    [None, F.cross_entropy, partial(F.cross_entropy, weight=torch.tensor([1.0, 50, 0.1]), reduction="sum")],
    ids=["labels", "gradient", "weighted gradient"],
)
def test_monitor_reports_chance_score_and_missing_label(criterion):
    assert not monitor_classifier(lambda labels, _: labels, criterion)
    assert "near chance level. The cause." in monitor_classifier(lambda labels, _: 0 * labels, criterion)
    assert "is 0% for label 2. The cause." in monitor_classifier(lambda labels, _: labels % 2, criterion)


def test_monitor_judges_only_the_end_of_a_sufficiently_long_run():
    assert not monitor_classifier(lambda labels, index: labels * (index > 220), pass_count=300)
    assert monitor_classifier(lambda labels, index: labels * (index < 220), pass_count=300)
    assert not monitor_classifier(lambda labels, _: 0 * labels, pass_count=20)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "criterion",
    [partial(F.cross_entropy, label_smoothing=0.1), lambda logits, _: logits.square().mean()],
    ids=["label smoothing", "squared error"],
)
def test_monitor_infers_no_wrong_labels_from_other_losses(criterion, class_count):
    assert not monitor_classifier(lambda labels, _: labels, criterion, class_count=class_count)


@pytest.mark.parametrize(("slope", "is_reported"), [(0.0, True), (0.9, False)])
def test_monitor_scores_regression(slope, is_reported):
    torch.manual_seed(0)
    monitor = UnderfittingMonitor(model := IdentityModel())
    with monitor.register_hook():
        for labels in torch.randn(40, 8):
            model(slope * labels[:, None], labels=labels)
    assert bool(collect_notices(lambda: monitor.warn_if_underfitted(""))) == is_reported


@pytest.mark.parametrize(
    ("initial", "final", "is_resumed", "is_reported"),
    [(3.0, 3.0, False, True), (3.0, 2.8, False, False), (3.0, 3.0, True, False), (0.01, 0.01, False, False)],
)
def test_monitor_reports_constant_language_model_loss(initial, final, is_resumed, is_reported):
    monitor = UnderfittingMonitor(model := LanguageModel(), is_resumed=is_resumed)
    with monitor.register_hook():
        for loss in torch.linspace(initial, final, 40).tolist():
            model(loss, labels=torch.zeros(1))
            model(0.0)
    assert bool(collect_notices(lambda: monitor.warn_if_underfitted(""))) == is_reported


def test_chance_error_equals_mean_over_all_pairs():
    torch.manual_seed(0)
    predictions, labels = torch.randn(2, 9, 3, dtype=torch.float64)
    errors = torch.cdist(predictions + 1, labels).square()
    assert compute_mean_errors([predictions + 1], [labels]).tolist() == pytest.approx(
        [float(errors.diagonal().mean()), float(errors.mean())]
    )
    predictions, labels = torch.randint(4, (2, 9, 1))
    errors = (predictions != labels.T).double()
    assert compute_mean_errors([predictions], [labels]).tolist() == pytest.approx(
        [float(errors.diagonal().mean()), float(errors.mean())]
    )


@pytest.mark.parametrize(("protected_columns", "is_reported"), [([0, 1, 2], True), ([3, 4, 5], False)])
def test_plain_loop_reports_task_that_protection_blocks(protected_columns, is_reported):
    """The labels depend on columns 0 to 2."""
    torch.manual_seed(0)
    model, memory, inputs = nn.Linear(6, 3, bias=False), ProjectionMemory(Hard(1)), torch.randn(2000, 6)
    nn.init.constant_(model.weight, 0.1)
    memory.update(model, [torch.eye(6)[protected_columns]])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def train_task():
        with memory.protecting(model, optimizer):
            for _ in range(40):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), inputs[:, :3].argmax(1)).backward()
                optimizer.step()

    assert ("near chance level" in collect_notices(train_task)) == is_reported
