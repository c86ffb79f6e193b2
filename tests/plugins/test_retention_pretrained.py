"""RetentionPlugin on deep networks, and on heads that were trained without it."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_sparsegpm import ProjectionNotice, RetentionPlugin
from tests.helpers import (
    compute_accuracy,
    compute_outputs,
    flatten_weights,
    get_layer_matrix,
    make_blobs,
)
from tests.scenarios import HELD_OUT, TASKS, make_classifier, make_deep_classifier, train_model


@pytest.mark.parametrize("labelled", [True, False])
def test_protect_retains_pretrained_classes(labelled):
    model, plugin = train_model([], tasks=TASKS[:1]), RetentionPlugin()
    x, y = TASKS[0]
    plugin.protect(model, TensorDataset(x, y) if labelled else TensorDataset(x))
    train_model([plugin], model, TASKS[1:])
    assert compute_accuracy(model, *HELD_OUT) > 0.85


def test_protect_keeps_weights_and_ignores_labels():
    model, plugin = train_model([], tasks=[make_blobs([0, 1, 2], [48] * 3)]), RetentionPlugin()
    before = flatten_weights(model)
    plugin.protect(model, TensorDataset(HELD_OUT[0], HELD_OUT[1] + 100))
    assert torch.equal(flatten_weights(model), before)
    assert plugin.head.has_unlabelled_classes


def test_pretrained_head_rows_are_unchanged_by_training():
    model, plugin = train_model([], tasks=[make_blobs([0, 1, 2, 3], [48] * 4)]), RetentionPlugin()
    before = get_layer_matrix(model[-1])
    plugin.protect(model, make_blobs([0, 1, 2, 3], [100] * 4, 5)[0])
    train_model([plugin], model, TASKS[2:])
    assert torch.equal(get_layer_matrix(model[-1])[:4], before[:4])
    assert compute_accuracy(model, *HELD_OUT) > 0.8


def test_untrained_head_is_not_protected_and_is_solved_later():
    model, plugin, loaded = make_classifier(), RetentionPlugin(), RetentionPlugin()
    with pytest.warns(ProjectionNotice, match="treated as untrained"):
        plugin.protect(model, HELD_OUT[0])
    loaded.load_state_dict(plugin.state_dict())
    train_model([loaded], model)
    assert (loaded.memory.experiences, loaded.head.experiences) == (4, 3)
    assert compute_accuracy(model, *HELD_OUT) > 0.85


def test_probabilities_beside_kept_rows_are_calibrated():
    def make_task(classes, size, seed):
        return make_blobs(classes, [size] * len(classes), seed, 3.0)

    model, plugin = train_model([], tasks=[make_task([0, 1, 2, 3], 400, 0)], train_epochs=1), RetentionPlugin()
    plugin.protect(model, make_task([0, 1, 2, 3], 200, 1)[0])
    train_model([plugin], model, [make_task([4, 5], 200, 2)])
    x, y = make_task(list(range(6)), 300, 3)
    confidence = float(compute_outputs(model, x).softmax(1).amax(1).mean())
    assert confidence == pytest.approx(compute_accuracy(model, x, y), abs=0.06)


@pytest.mark.parametrize(("classes", "size"), [([0, 1, 2, 3, 4, 5], 5), ([0, 1], 10), ([0, 1], 40)])
def test_pretrained_head_survives_fine_tuning_without_protect(classes, size):
    def fine_tune(plugins):
        model = train_model([], tasks=[make_blobs(list(range(6)), [200] * 6, 0, 2.0)])
        train_model(plugins, model, [make_blobs(classes, [size] * len(classes), 1, 2.0)], train_epochs=1)
        return compute_accuracy(model, *make_blobs(list(range(6)), [200] * 6, 2, 2.0))

    assert fine_tune([RetentionPlugin()]) > fine_tune([]) - 0.03


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    "make_optimizer", [partial(torch.optim.SGD, lr=0.05, momentum=0.9), partial(torch.optim.Adam, lr=0.01)]
)
def test_deep_network_retains_classes_and_updates_its_running_statistics(incremental, make_optimizer):
    model, plugin = make_deep_classifier(incremental), RetentionPlugin()
    train_model([plugin], model, TASKS[:1], optimizer=make_optimizer(model.parameters()))
    running_mean = model[2].running_mean.clone()
    train_model([plugin], model, TASKS[1:], optimizer=make_optimizer(model.parameters()))
    assert not torch.equal(model[2].running_mean, running_mean)
    assert compute_accuracy(model, *HELD_OUT) > 0.8


def test_running_statistics_are_frozen_after_protect():
    model, plugin = train_model([], make_deep_classifier(), TASKS[:1]), RetentionPlugin()
    plugin.protect(model, TASKS[0][0])
    running_mean = model[2].running_mean.clone()
    train_model([plugin], model, TASKS[1:2])
    assert torch.equal(model[2].running_mean, running_mean)


@pytest.mark.parametrize("class_count", [2, 6])
def test_replaced_head_learns_relabelled_inputs(class_count):
    plugin, (x, y) = RetentionPlugin(), TASKS[0]
    model = train_model([plugin], tasks=TASKS[:2])
    model[-1] = nn.Linear(32, class_count)
    with pytest.warns(ProjectionNotice, match="train as a new head"):
        train_model([plugin], model, [(x, 1 - y)])
    assert compute_accuracy(model, x, 1 - y) > 0.95


def test_replaced_head_is_solved_for_old_and_new_classes():
    plugin = RetentionPlugin()
    model = train_model([plugin], tasks=TASKS[:2])
    model[-1] = nn.Linear(32, 6)
    assert compute_accuracy(train_model([plugin], model, TASKS[2:]), *HELD_OUT) > 0.9


def test_replaced_regression_head_is_not_distilled():
    (x, _), plugin = TASKS[0], RetentionPlugin()
    model = train_model([plugin], tasks=[(x, x[:, :6])], criterion=nn.MSELoss())
    model[-1] = nn.Linear(32, 6)
    train_model([plugin], model, [(x, -x[:, :6])], criterion=nn.MSELoss())
    assert plugin.distillation.experiences == 1
