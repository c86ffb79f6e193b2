"""A head that the user replaces, reinitializes or resizes between two tasks."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import GPMPlugin, Hard, Kronecker, ProjectionMemory, ProjectionNotice, Retention
from tests.helpers import build_mlp, compute_outputs, compute_relative_error, make_random_tasks, train_on_tasks

(OLD, _), (NEW, LABELS), _ = TASKS = make_random_tasks()


def build_protected_model(rule, **options):
    model, memory = build_mlp(), ProjectionMemory(rule, **options)
    memory.update(model, [OLD] * 10)
    return model, memory


def train_protected(model, memory, x):
    """Trains on two classes, and returns the final loss."""
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    with memory.protecting(model.train(), optimizer):
        for _ in range(40):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), torch.arange(len(x)) % 2)).backward()
            optimizer.step()
    return loss.item()


def slice_head(model, rows):
    head = nn.Linear(32, len(rows))
    head.load_state_dict({name: values[rows] for name, values in model[4].state_dict().items()})
    model[4] = head


EDITS = {
    "same_shape": lambda model: model.__setitem__(4, nn.Linear(32, 3)),
    "smaller": lambda model: model.__setitem__(4, nn.Linear(32, 2)),
    "larger": lambda model: model.__setitem__(4, nn.Linear(32, 5)),
    "without_bias": lambda model: model.__setitem__(4, nn.Linear(32, 3, bias=False)),
    "in_place": lambda model: model[4].reset_parameters(),
    "zeros": lambda model: nn.init.zeros_(model[4].weight),
}


@pytest.mark.parametrize("edit", EDITS)
def test_new_head_relabels_protected_inputs_while_features_stay_fixed(edit):
    model, memory = build_protected_model(Hard(1))
    memory.load_state_dict(memory.state_dict())
    features = compute_outputs(model[:4], OLD)
    EDITS[edit](model)
    with pytest.warns(ProjectionNotice, match=r"new head.*4\.weight"):
        assert train_protected(model, memory, OLD) < 0.3
    assert compute_relative_error(compute_outputs(model[:4], OLD), features) < 1e-4
    memory.update(model, [OLD])
    memory.load_state_dict(memory.state_dict(), model)
    outputs = compute_outputs(model, OLD)
    train_protected(model, memory, NEW)
    assert compute_relative_error(compute_outputs(model, OLD), outputs) < 1e-4


@pytest.mark.parametrize("hidden_size", [32, 16])
def test_head_of_two_layers_is_released(hidden_size):
    model, memory = build_protected_model(Retention())
    model[2], model[4] = nn.Linear(32, hidden_size), nn.Linear(hidden_size, 2)
    train_protected(model, memory, NEW)
    assert {name for name, mode in memory.treatment(model).items() if mode != "free"} == {"0.weight", "0.bias"}


def test_reinitialized_hidden_layer_stays_protected_with_warning():
    model, memory = build_protected_model(Hard(1))
    model[2].reset_parameters()
    outputs = compute_outputs(model[:3], OLD)
    with pytest.warns(ProjectionNotice, match=r"2\.weight.*free="):
        train_protected(model, memory, NEW)
    assert compute_relative_error(compute_outputs(model[:3], OLD), outputs) < 1e-4


def test_release_head_frees_head_with_unchanged_weights():
    model, memory = build_protected_model(Hard(1))
    memory.release_head(model, "4.weight")
    assert train_protected(model, memory, OLD) < 0.3


def test_accept_protects_replaced_head():
    model, memory = build_protected_model(Hard(1))
    EDITS["same_shape"](model)
    memory.accept(model)
    outputs = compute_outputs(model, OLD)
    train_protected(model, memory, NEW)
    assert compute_relative_error(compute_outputs(model, OLD), outputs) < 1e-4


@pytest.mark.parametrize("rows", [[0, 1], [2, 0], [2, 0, 1]])
@pytest.mark.parametrize(("rule", "max_drift"), [(Hard(1), 1e-4), (Kronecker(1e7), 0.1)], ids=["hard", "kronecker"])
def test_retained_rows_stay_protected(rows, rule, max_drift):
    model, memory = build_protected_model(rule)
    slice_head(model.requires_grad_(False), rows)
    outputs, weight = compute_outputs(model, OLD), model[4].weight.detach().clone()
    train_protected(model, memory, NEW)
    assert compute_relative_error(compute_outputs(model, OLD), outputs) < max_drift
    assert not torch.equal(model[4].weight, weight)
    memory.update(model, [NEW])
    memory.load_state_dict(memory.state_dict(), model)


def test_head_with_one_retained_row_is_not_replaced():
    model, memory = build_protected_model(Hard(1))
    model[4].weight.data[1:] *= -10
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unrelated")
        train_protected(model, memory, NEW)
    assert memory.treatment(model)["4.weight"] == "projected"


def test_head_trained_since_its_fingerprint_stays_protected_after_resuming():
    model, memory = build_protected_model(Hard(1))
    outputs, optimizer = compute_outputs(model, OLD), torch.optim.SGD(model[4].parameters(), 100)
    with memory.protecting(model, optimizer) as constraint_set:
        F.cross_entropy(model(NEW), LABELS).backward()
        optimizer.step()
        memory_state, resumed = copy.deepcopy((memory.state_dict(), constraint_set.state_dict()))
    memory.load_state_dict(memory_state, model)
    with memory.protecting(model, optimizer, resumed):
        optimizer.step()
    assert compute_relative_error(compute_outputs(model, OLD), outputs) < 1e-3


def test_free_tensors_may_change_shape():
    model, memory = build_protected_model(Hard(1), free=["2", "4"])
    model[2], model[4] = nn.Linear(32, 8), nn.Linear(8, 2)
    features = compute_outputs(model[:2], OLD)
    assert train_protected(model, memory, NEW) < 0.1
    assert compute_relative_error(compute_outputs(model[:2], OLD), features) < 1e-4
    memory.update(model, [NEW])
    memory.load_state_dict(memory.state_dict(), model)


def test_rejected_model_and_failed_update_leave_head_protected():
    model, memory = build_protected_model(Hard(1))
    other = build_mlp(seed=1)
    with pytest.raises(ValueError, match="not the model"):
        train_protected(other, memory, NEW)
    old_head, model[4] = model[4], nn.Linear(32, 2)
    with pytest.raises(ValueError, match="no samples"):
        memory.update(model, [])
    model[4] = old_head
    assert memory.treatment(model)["4.weight"] == "projected"


@pytest.mark.parametrize("edit", ["same_shape", "smaller"])
def test_plugin_releases_replaced_head(edit):
    model, gpm = build_mlp(), GPMPlugin(threshold=1)
    train_on_tasks(model, [gpm], TASKS[:1])
    EDITS[edit](model)
    features, outputs = compute_outputs(model[:4], OLD), compute_outputs(model, OLD)
    train_on_tasks(model, [gpm], [(NEW, LABELS % 2)])
    assert compute_relative_error(compute_outputs(model[:4], OLD), features) < 1e-4
    assert compute_relative_error(compute_outputs(model, OLD), outputs) > 0.1
