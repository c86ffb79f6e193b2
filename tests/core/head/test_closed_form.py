import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import ClosedFormHead, ProjectionNotice
from avalanche_sparsegpm.core.head.head_detection import find_head
from tests.helpers import (
    assert_same_state,
    build_mlp,
    compute_accuracy,
    compute_outputs,
    compute_relative_error,
    get_layer_matrix,
    make_blobs,
)


def split_batches(x, y, size=32):
    return list(zip(x.split(size), y.split(size), strict=True))


def make_zero_head(class_count):
    head = nn.Linear(24, class_count)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


def solve_head(model, tasks, **options):
    head = ClosedFormHead(**options)
    for task in tasks:
        head.begin(model)
        head.update(model, split_batches(*task))
    return head


def assert_proportional(actual, expected):
    """The scale and the biases are calibrated on held-out data, so only the slopes have a closed form."""
    expected = expected - expected.mean(0)
    scale = (actual * expected).sum() / expected.square().sum()
    assert scale > 0
    assert compute_relative_error(actual, scale * expected) < 1e-4


def test_solved_slopes_match_ridge_regression_on_all_tasks():
    model = build_mlp(output_size=6).double()
    tasks = [make_blobs([0, 1], [60, 20]), make_blobs([2, 3, 4], [30, 30, 90], 1), make_blobs([5, 0], [40, 10], 2)]
    head = solve_head(model, [(x.double(), y) for x, y in tasks])
    x, y = (torch.cat(parts) for parts in zip(*tasks, strict=True))
    features = F.pad(compute_outputs(model[:-1], x.double()), (0, 1), value=1.0)
    ridge = head.figures["ridge"] ** 0.5 * torch.eye(32, 33, dtype=torch.float64)
    targets = F.pad(F.one_hot(y).double(), (0, 0, 0, len(ridge)))
    expected = torch.linalg.lstsq(torch.cat([features, ridge]), targets).solution.T
    assert_proportional(model[-1].weight.detach(), expected[:, :-1])


def test_discriminant_slopes_match_lda():
    model = make_zero_head(6).double()
    tasks = [make_blobs([0, 1, 2], [80] * 3, spread=2.0), make_blobs([3, 4, 5], [80] * 3, 1, 2.0)]
    head = solve_head(model, [(x.double(), y) for x, y in tasks], discriminant=True)
    x, y = (torch.cat(parts) for parts in zip(*tasks, strict=True))
    means = torch.stack([x[y == c].double().mean(0) for c in range(6)])
    within_class_covariance = (x - means[y]).T.cov(correction=0) + head.figures["ridge"] / len(x) * torch.eye(24)
    assert_proportional(model.weight.detach(), torch.linalg.solve(within_class_covariance, means.T).T)


@pytest.mark.parametrize("discriminant", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_probabilities_are_calibrated_and_zero_for_unseen_classes(bias, discriminant):
    model = build_mlp(hidden_size=64, output_size=10, bias=bias)
    tasks = [make_blobs([0, 1], [300, 300], spread=1.5), make_blobs([2, 3], [300, 300], 1, 1.5)]
    solve_head(model, tasks, discriminant=discriminant)
    x, y = make_blobs([0, 1, 2, 3], [250] * 4, 2, 1.5)
    probabilities = compute_outputs(model, x).softmax(1)
    assert float(probabilities[:, 4:].sum(1).mean()) < 1e-3
    assert float(probabilities.amax(1).mean()) == pytest.approx(compute_accuracy(model, x, y), abs=0.05)
    assert compute_accuracy(model, x, y) > 0.8


@pytest.mark.parametrize("discriminant", [False, True])
def test_predictions_follow_class_priors(discriminant):
    model = make_zero_head(3)
    tasks = [make_blobs([0, 1], [2000, 100], spread=4.0), make_blobs([2], [2000], 1, 4.0)]
    solve_head(model, tasks, discriminant=discriminant)
    probabilities = compute_outputs(model, make_blobs([0, 1, 2], [2000, 100, 2000], 2, 4.0)[0]).softmax(1)
    assert float(probabilities[:, 1].mean()) == pytest.approx(100 / 4100, rel=0.3)


def test_class_with_few_samples_is_omitted_until_a_task_has_enough():
    model = make_zero_head(3)
    with pytest.warns(ProjectionNotice, match="at least 5 samples.*: 2"):
        head = solve_head(model, [make_blobs([0, 1, 2], [40, 40, 4])])
    assert head.statistics.class_counts.tolist() == [40, 40, 0]
    for size in (5, 1):
        head.update(model, split_batches(*make_blobs([2], [size], size)))
    assert head.statistics.class_counts.tolist() == [40, 40, 6]


@pytest.mark.parametrize("shape", [(8193, 2), (2, 8193)])
def test_oversized_head_is_rejected(shape):
    with pytest.raises(ValueError, match="_features=8193"):
        ClosedFormHead().update(nn.Linear(*shape), [(torch.randn(8, shape[0]), torch.arange(8) % 2)])


def test_sufficient_statistics_track_feature_drift():
    def measure_class_mean_error(call_begin):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 4))
        x, y = make_blobs([0, 1], [200, 200])
        head = solve_head(model, [(x, y)])
        if call_begin:
            head.begin(model)
        model[0].bias.data += 3 * torch.randn(24)
        head.update(model, split_batches(x, y + 2))
        return compute_relative_error(
            head.statistics.class_sums[:-1, :2].T.float() / 200,
            compute_outputs(model[0], make_blobs([0, 1], [1, 1], spread=0)[0]),
        )

    assert measure_class_mean_error(call_begin=True) < 0.4 * measure_class_mean_error(call_begin=False)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_predictions_are_invariant_to_feature_scale(scale):
    x, y = make_blobs([0, 1, 2], [100] * 3, spread=2.0)
    plain, scaled = make_zero_head(3), make_zero_head(3)
    solve_head(plain, [(x + 3, y)])
    solve_head(scaled, [(scale * (x + 3), y)])
    assert compute_relative_error(compute_outputs(scaled, scale * (x + 3)), compute_outputs(plain, x + 3)) < 1e-4


def test_begin_restores_trained_head_unless_user_replaced_weights():
    model = build_mlp()
    trained = get_layer_matrix(model[-1])
    head = solve_head(model, [make_blobs([0, 1, 2], [20] * 3)])
    other, other_head = copy.deepcopy((model, head))
    head.begin(model)
    assert torch.equal(get_layer_matrix(model[-1]), trained)
    other[-1].reset_parameters()
    edited = get_layer_matrix(other[-1])
    other_head.begin(other)
    assert torch.equal(get_layer_matrix(other[-1]), edited)


def test_unlabelled_update_keeps_head_weights():
    torch.manual_seed(0)
    model, x, head = nn.Linear(24, 3), 10 * torch.randn(2000, 24), ClosedFormHead()
    before = get_layer_matrix(model)
    head.update(model, list(x.split(500)))
    assert torch.equal(get_layer_matrix(model), before)
    assert head.statistics.class_counts.sum() == 2000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no samples"),
        ([(torch.full((4, 24), torch.nan), torch.zeros(4, dtype=torch.long))], "not finite"),
        ([(torch.zeros(4, 24), torch.full((4,), 7))], "Label 7"),
        ([(torch.zeros(4, 24), torch.full((4,), 0.5))], "one class per sample"),
    ],
)
def test_invalid_data_raise_and_leave_state_unchanged(data, message):
    model = build_mlp()
    head = solve_head(model, [make_blobs([0, 1], [20, 20])])
    before = copy.deepcopy([head.state_dict(), dict(model.state_dict())])
    with pytest.raises(ValueError, match=message):
        head.update(model, data)
    assert_same_state([head.state_dict(), dict(model.state_dict())], before)


def test_begin_rejects_different_model():
    head = solve_head(build_mlp(), [make_blobs([0, 1], [20, 20])])
    with pytest.raises(ValueError, match="not the model"):
        head.begin(build_mlp(seed=1))
    with pytest.raises(ValueError, match="does not match"):
        head.begin(build_mlp(hidden_size=16))


@pytest.mark.parametrize(
    "corrupt_state",
    [
        lambda state: state.update(version=9),
        lambda state: state.update(solved=None),
        lambda state: state.update(trained=torch.zeros(3, 2)),
        lambda state: state["sums"].pop("labelled"),
        lambda state: state["sums"]["moment"].fill_(torch.nan),
        lambda state: state["sums"].update(moment=state["sums"]["moment"].half()),
    ],
)
def test_load_state_dict_rejects_corrupt_state(corrupt_state):
    head = solve_head(build_mlp(), [make_blobs([0, 1], [20, 20])])
    valid_state, state = head.state_dict(), head.state_dict()
    corrupt_state(state)
    with pytest.raises(ValueError, match=r"is corrupt|format version"):
        head.load_state_dict(state)
    assert_same_state(head.state_dict(), valid_state)


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(24, 3), nn.Linear(24, 3)

    def forward(self, x):
        return self.first(x) + self.second(x)


def build_tied_model():
    model = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 24))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (build_mlp, "4"),
        (lambda: nn.Sequential(build_mlp(), nn.LogSoftmax(1)), "0.4"),
        (lambda: nn.Sequential(build_mlp(), nn.Tanh()), None),
        (lambda: build_mlp(output_size=1), None),
        (lambda: build_mlp().requires_grad_(False), None),
        (lambda: nn.Sequential(nn.Unflatten(1, (4, 6)), nn.Linear(6, 3)), None),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(24, 3)), None),
        (TwoPaths, None),
        (build_tied_model, None),
    ],
)
def test_find_head_requires_single_layer_that_outputs_logits(build, expected):
    torch.manual_seed(0)
    model = build()
    assert find_head(model, lambda: model(torch.ones(2, 24))) == expected
