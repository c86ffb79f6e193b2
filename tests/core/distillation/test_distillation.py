import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.models import MTSimpleMLP
from torch import nn

from avalanche_sparsegpm import ClosedFormHead, Distillation, ProjectionMemory, Retention
from avalanche_sparsegpm.core.distillation.loss import _mask_gradient
from tests.helpers import assert_same_state, build_mlp, compute_accuracy, compute_outputs, flatten_weights
from tests.scenarios import HELD_OUT, TASKS, make_classifier, train_model


def split_batches(x, y):
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return [(x[rows], y[rows]) for rows in order.split(16)]


def train_task(model, distillation, batches, criterion=F.cross_entropy):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    distillation.begin(model, batches, criterion)
    for batch in 8 * batches:
        optimizer.zero_grad()
        outputs, distillation_loss = distillation.compute_outputs_and_loss(model, batch)
        (criterion(outputs, batch[1]) + distillation_loss).backward()
        optimizer.step()
    distillation.update(model, batches)


def train_stream(model, strength, tasks=TASKS, **options):
    distillation = Distillation(strength)
    for task in tasks:
        train_task(model, distillation, split_batches(*task), **options)
    return distillation


def test_distillation_alone_retains_classes():
    distilled, plain = make_classifier(), make_classifier()
    train_stream(distilled, 1), train_stream(plain, 0)
    assert compute_accuracy(distilled, *HELD_OUT) > 0.95
    assert compute_accuracy(plain, *HELD_OUT) < 0.8


def test_plain_loop_combines_distillation_penalty_and_head():
    model, distillation = make_classifier(), Distillation()
    memory, head = ProjectionMemory(Retention()), ClosedFormHead(discriminant=True)
    optimizer, penalty_scales = torch.optim.SGD(model.parameters(), 0.05), []
    for batches in (split_batches(*task) for task in TASKS):
        head.begin(model)
        distillation.begin(model, batches, F.cross_entropy, has_penalty=True)
        penalty_scales.append(distillation.compute_penalty_scale(model))
        with memory.protecting(model, optimizer, strength=penalty_scales[-1]):
            for batch in 3 * batches:
                optimizer.zero_grad()
                outputs, distillation_loss = distillation.compute_outputs_and_loss(model, batch)
                (F.cross_entropy(outputs, batch[1]) + distillation_loss).backward()
                optimizer.step()
        memory.update(model, [x for x, _ in batches], outputs_are_logits=True)
        head.update(model, batches, distillation=distillation)
        distillation.update(model, batches)
    assert compute_accuracy(model, *HELD_OUT) > 0.95
    assert penalty_scales[0] == pytest.approx(1)
    assert penalty_scales[-1] < 0.2


class NoiseSensitiveClassifier(nn.Module):
    """Its outputs on other inputs than `known_inputs` are those of another class, as on samples of a poor mixture."""

    def __init__(self, known_inputs):
        super().__init__()
        self.body, self.known_inputs = train_model([], tasks=TASKS[:1]), known_inputs

    def forward(self, x):
        is_known = (x[:, None] == self.known_inputs).all(2).any(1, keepdim=True)
        logits = self.body(x)
        return torch.where(is_known, logits, logits.roll(1, dims=1))


@pytest.mark.parametrize(
    ("has_penalty", "next_task", "is_distilled"), [(True, 0, False), (True, 1, True), (False, 0, True)]
)
def test_unrealistic_mixture_leaves_old_classes_to_the_penalty(has_penalty, next_task, is_distilled):
    model, distillation = NoiseSensitiveClassifier(torch.cat([x for x, _ in TASKS])), Distillation()
    distillation.begin(model, split_batches(*TASKS[0]), F.cross_entropy)
    distillation.update(model, split_batches(*TASKS[0]))
    assert distillation.mixture is not None
    assert distillation.realism == 0
    batches = split_batches(*TASKS[next_task])
    distillation.begin(model, batches, F.cross_entropy, has_penalty=has_penalty)
    assert bool(distillation.compute_outputs_and_loss(model, batches[0])[1]) == is_distilled
    assert is_distilled or distillation.compute_penalty_scale(model) == pytest.approx(1)


def test_realistic_mixture_is_distilled_beside_the_penalty():
    model, batches = make_classifier(), split_batches(*TASKS[0])
    distillation = train_stream(model, 1, TASKS[:1])
    distillation.begin(model, batches, F.cross_entropy, has_penalty=True)
    assert distillation.compute_outputs_and_loss(model, batches[0])[1] > 0


def test_multi_head_model_is_rejected_without_penalty():
    with pytest.raises(ValueError, match="multi-head model"):
        Distillation().begin(MTSimpleMLP(24, 32), split_batches(*TASKS[0]), F.cross_entropy)


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = build_mlp(output_size=6)

    def forward(self, x):
        return dict(zip(("boxes", "scores"), self.body(x).chunk(2, dim=1), strict=True))


@pytest.mark.parametrize("name", ["boxes", "scores"])
def test_every_output_of_a_regression_model_is_distilled(name):
    tasks = [(x, (1 - 2 * index) * x[:, :3]) for index, (x, _) in enumerate(TASKS[:2])]

    def criterion(outputs, targets):
        return F.mse_loss(outputs["boxes"], targets) + F.mse_loss(outputs["scores"], -targets)

    def measure_drift(strength):
        model = TwoOutputs()
        distillation = train_stream(model, strength, tasks[:1], criterion=criterion)
        before = model(tasks[0][0])[name].detach()
        train_task(model, distillation, split_batches(*tasks[1]), criterion)
        return (model(tasks[0][0])[name] - before).norm()

    assert measure_drift(1) < 0.5 * measure_drift(0)


class IndexModel(nn.Sequential):
    def forward(self, ids):
        return super().forward(ids.long())


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
def test_token_ids_get_no_mixture_and_distill_on_the_minibatch(dtype):
    tasks = []
    for first in (0, 2):
        labels = first + torch.arange(64) % 2
        tasks.append((torch.stack([labels, torch.randint(4, 8, (64,))], dim=1).to(dtype), labels))

    def measure_old_accuracy(strength):
        torch.manual_seed(0)
        model = IndexModel(nn.Embedding(8, 16), nn.Flatten(), nn.Linear(32, 4))
        assert train_stream(model, strength, tasks).mixture is None
        return float(compute_outputs(model, tasks[0][0]).softmax(1).gather(1, tasks[0][1][:, None]).mean())

    assert measure_old_accuracy(1) > measure_old_accuracy(0) + 0.05


def test_masked_gradient_equals_gradient_without_absent_classes_except_for_their_own_rows():
    logits, labels = torch.randn(4, 5, requires_grad=True), torch.tensor([3, 4, 3, 0])
    is_absent = torch.arange(5) < 3
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels), logits)
    mask = is_absent & ~is_absent[labels, None]
    (expected,) = torch.autograd.grad(F.cross_entropy(logits.masked_fill(mask, -torch.inf), labels), logits)
    torch.testing.assert_close(_mask_gradient(logits.detach(), is_absent, "softmax", gradient), expected)


def test_state_dict_resumes_exactly_and_leaves_global_random_state():
    model, loaded = make_classifier(), Distillation()
    random_state = torch.get_rng_state()
    distillation = train_stream(model, 1, TASKS[:2])
    assert torch.equal(torch.get_rng_state(), random_state)
    loaded.load_state_dict(distillation.state_dict())
    resumed = copy.deepcopy(model)
    train_task(model, distillation, split_batches(*TASKS[2]))
    train_task(resumed, loaded, split_batches(*TASKS[2]))
    assert torch.equal(flatten_weights(resumed), flatten_weights(model))


@pytest.mark.parametrize(
    "corrupt_state",
    [
        lambda state: state["mixture"]["means"].fill_(torch.nan),
        lambda state: state["mixture"]["ranks"].add_(1),
        lambda state: state.update(sample_count=0.0),
    ],
)
def test_corrupt_state_is_rejected_atomically(corrupt_state):
    distillation = train_stream(make_classifier(), 1, TASKS[:1])
    valid_state, state = distillation.state_dict(), distillation.state_dict()
    corrupt_state(state)
    with pytest.raises(ValueError, match="corrupt"):
        distillation.load_state_dict(state)
    assert_same_state(distillation.state_dict(), valid_state)


def test_step_before_begin_raises():
    with pytest.raises(RuntimeError, match="Call begin"):
        Distillation().compute_outputs_and_loss(make_classifier(), TASKS[0])


def test_penalty_stays_weak_for_an_untrained_network_that_is_sensitive_to_noise():
    inputs, labels = torch.randn(300, 8) @ torch.randn(8, 64) + torch.randn(300, 64), torch.arange(3).repeat(100)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64, momentum=1.0), nn.ReLU()) for _ in range(14)]
    model, distillation = nn.Sequential(*blocks, nn.Linear(64, 3)), Distillation()
    model(inputs)
    distillation.begin(model, [(inputs, labels)], nn.CrossEntropyLoss())
    distillation.update(model, [(inputs, labels)])
    distillation.begin(model, [(inputs, labels)], nn.CrossEntropyLoss())
    assert distillation.realism < 0.1
    assert distillation.compute_penalty_scale(model) < 0.4
