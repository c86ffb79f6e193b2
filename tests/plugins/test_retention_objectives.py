"""RetentionPlugin under other losses, label distributions and evaluation schedules."""

import pytest
import torch
import torch.nn.functional as F
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_sparsegpm import RetentionPlugin
from tests.helpers import (
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_accuracy,
    compute_outputs,
    compute_relative_error,
    flatten_weights,
    make_blobs,
)
from tests.scenarios import HELD_OUT, TASKS, TRAIN_OPTIONS, make_classifier, train_model


def encode_one_hot(labels):
    return F.one_hot(labels, 6).float()


def compute_z_loss(logits, labels):
    return F.cross_entropy(logits, labels) + 1e-3 * logits.logsumexp(1).square().mean()


@pytest.mark.parametrize(
    ("encode_targets", "criterion"),
    [
        (encode_one_hot, F.cross_entropy),
        (lambda labels: 0.9 * encode_one_hot(labels) + 0.1 / 6, F.cross_entropy),
        (encode_one_hot, F.binary_cross_entropy_with_logits),
        (lambda labels: labels[:, None], lambda logits, labels: F.cross_entropy(logits, labels[:, 0])),
        (lambda labels: labels.index_fill(0, torch.arange(0, 96, 10), 255), nn.CrossEntropyLoss(ignore_index=255)),
        (lambda labels: labels.index_fill(0, torch.arange(0, 96, 32), 5), F.cross_entropy),
        (lambda labels: labels, compute_z_loss),
        (lambda labels: labels, nn.CrossEntropyLoss(label_smoothing=0.1)),
    ],
    ids=["one-hot", "soft", "binary", "column", "ignore_index", "stray labels", "z-loss", "smoothing"],
)
def test_retains_classes_under_other_losses(encode_targets, criterion):
    plugin = RetentionPlugin()
    model = train_model([plugin], tasks=[(x, encode_targets(y)) for x, y in TASKS], criterion=criterion)
    assert plugin.head.experiences == 3
    assert compute_accuracy(model, *HELD_OUT) > 0.9


def test_sigmoid_outputs_exceed_one_half_only_for_the_true_class():
    tasks = [(x, encode_one_hot(y)) for x, y in TASKS]
    model = train_model([RetentionPlugin()], tasks=tasks, criterion=F.binary_cross_entropy_with_logits)
    assert ((compute_outputs(model, HELD_OUT[0]) > 0) == encode_one_hot(HELD_OUT[1])).all(1).float().mean() > 0.8


def test_weights_are_invariant_to_loss_scale():
    def train_weights(scale):
        torch.manual_seed(0)
        model = make_classifier()
        optimizer = torch.optim.SGD(model.parameters(), 0.1 / scale)
        criterion = lambda logits, labels: scale * F.cross_entropy(logits, labels)  # noqa: E731
        return flatten_weights(train_model([RetentionPlugin()], model, optimizer=optimizer, criterion=criterion)[:-1])

    assert compute_relative_error(train_weights(64), train_weights(1)) < 1e-4


@pytest.mark.parametrize(("class_weights", "expected"), [([1.0, 1.0], 0.1), ([1.0, 9.0], 0.5)])
def test_uninformative_inputs_get_the_weighted_class_prior(class_weights, expected):
    tasks = [(torch.randn(400, 24), (torch.arange(400) % 10 == 0).long()) for _ in range(3)]
    criterion = nn.CrossEntropyLoss(torch.tensor(class_weights))
    model = train_model([RetentionPlugin()], build_mlp(output_size=2), tasks, criterion=criterion, train_epochs=1)
    probability = compute_outputs(model, torch.randn(2000, 24)).softmax(1)[:, 1].mean()
    assert float(probability) == pytest.approx(expected, rel=0.25)


def test_subsampling_preserves_class_counts():
    plugin = RetentionPlugin(samples=20)
    train_model([plugin], build_mlp(hidden_size=8), [make_blobs([0, 1], [570, 30])], train_epochs=1)
    assert plugin.head.statistics.class_counts.tolist() == pytest.approx([570, 30, 0])


def test_periodic_evaluation_scores_the_final_model_and_does_not_change_training():
    def train_and_evaluate(eval_every):
        model, benchmark = make_classifier(), build_benchmark([make_blobs([0, 1, 2], [40] * 3, 0, 3.0), *TASKS[1:]])
        evaluator = EvaluationPlugin(accuracy_metrics(stream=True), loggers=[])
        options = TRAIN_OPTIONS | {"evaluator": evaluator, "eval_every": eval_every}
        seeding = HookPlugin(before_training_epoch=lambda _: torch.manual_seed(0))  # evaluation draws random numbers
        strategy = build_strategy(model, [RetentionPlugin(), seeding], **options)
        key = "Top1_Acc_Stream/eval_phase/test_stream/Task000"
        logged = strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream]).get(key)
        return flatten_weights(model), logged, strategy.eval(benchmark.test_stream)[key]

    (weights, logged, actual), (expected_weights, _, _) = train_and_evaluate(1), train_and_evaluate(-1)
    assert logged == actual
    assert torch.equal(weights, expected_weights)


def test_oversized_head_is_rejected_before_training():
    model = nn.Sequential(nn.Linear(24, 8193), nn.ReLU(), nn.Linear(8193, 6))
    before = flatten_weights(model)
    with pytest.raises(ValueError, match="in_features=8193"):
        train_model([RetentionPlugin()], model)
    assert torch.equal(flatten_weights(model), before)
