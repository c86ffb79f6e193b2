"""Sample capture works for each data format and model wrapper."""

import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche import training
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from avalanche.training import plugins as stock
from torch import nn
from torch.utils.data import DataLoader, default_collate

from avalanche_sparsegpm import (
    GPMPlugin,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    save_checkpoint,
)
from tests.helpers import (
    assert_same_state,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    flatten_weights,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)


def test_captured_samples_include_rare_class():
    common = torch.randn(2, 24).repeat(150, 1)
    x, y = torch.cat([common, torch.randn(1, 24)]), torch.tensor([0, 1] * 150 + [2])
    model, tasks = build_mlp(), [(x, y), make_random_tasks()[0]]
    strategy = build_strategy(model, [GPMPlugin(threshold=1, samples=10)], train_mb_size=100)
    assert measure_drift_and_loss_ratios(strategy, tasks)[0] < 1e-5


def test_joint_training_captures_and_counts_all_experiences():
    gpm, k_winners = GPMPlugin(threshold=1), KWinnersPlugin(k=2)
    strategy = build_strategy(build_mlp(), [gpm, k_winners], strategy_class=training.JointTraining, train_epochs=1)
    strategy.train(build_benchmark(make_random_tasks()).train_stream)
    assert gpm.memory.summary()["0"]["rank"] == 18
    assert k_winners.counts["1"].sum() == 2 * 18


@pytest.mark.parametrize(
    ("criterion", "probe"),
    [
        (F.cross_entropy, "softmax"),
        (lambda output, y: -output.log_softmax(1).gather(1, y[:, None]).mean(), "softmax"),
        (lambda output, y: F.mse_loss(output, F.one_hot(y, 3).float()), "gaussian"),
    ],
)
def test_probe_is_inferred_from_criterion(criterion, probe):
    def compute_states(rule):
        train_on_tasks(build_mlp(), [gpm := GPMPlugin(rule=rule)], make_random_tasks(task_count=1), criterion=criterion)
        return gpm.memory.states

    assert_same_state(compute_states(Kronecker(10)), compute_states(Kronecker(10, probe=probe)))


def make_all_plugins():
    return [
        GPMPlugin(threshold=1),
        KWinnersPlugin(k=12),
        HeterogeneousDropoutPlugin(alpha=0.1),
        IHTPlugin(sparsity=0.1),
    ]


def assert_learns_without_drift(strategy, tasks, benchmark=None):
    drift, loss_ratios = measure_drift_and_loss_ratios(strategy, tasks, benchmark)
    assert drift < 1e-4
    assert max(loss_ratios) < 1


class DictionaryBatchStrategy(training.Naive):
    """Uses a collate function that returns a dictionary and reverses the input features."""

    def make_train_dataloader(self, **_):
        self.dataloader = DataLoader(self.adapted_dataset, 3, collate_fn=self.collate_samples)

    @staticmethod
    def collate_samples(samples):
        x, y, _ = default_collate(samples)
        return {"inputs": x.flip(1), "labels": y}

    def _unpack_minibatch(self):
        pass

    def forward(self):
        return self.model(self.mbatch["inputs"])

    mb_x = property(lambda self: self.mbatch["inputs"])
    mb_y = property(lambda self: self.mbatch["labels"])


def test_supports_dictionary_batches_from_custom_collate_function():
    tasks, strategy = (
        make_random_tasks(),
        build_strategy(build_mlp(), make_all_plugins(), strategy_class=DictionaryBatchStrategy),
    )
    assert_learns_without_drift(strategy, [(x.flip(1), y) for x, y in tasks], build_benchmark(tasks))


def test_supports_lazy_layers():
    model = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))
    assert_learns_without_drift(build_strategy(model, make_all_plugins()), make_random_tasks())


def test_supports_data_parallel():
    assert_learns_without_drift(build_strategy(nn.DataParallel(build_mlp()), make_all_plugins()), make_random_tasks())


def test_growing_cosine_head_preserves_old_class_logits():
    tasks = [(x, y + 2 * task) for task, (x, y) in enumerate(make_random_tasks(class_count=2))]
    model = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), CosineIncrementalClassifier(32, 0))
    strategy, reference_outputs = build_strategy(model, [GPMPlugin(threshold=1)]), []
    for task, experience in enumerate(build_benchmark(tasks).train_stream):
        strategy.train(experience)
        reference_outputs.append(compute_outputs(model, tasks[task][0]))
    for (x, _), logits in zip(tasks, reference_outputs, strict=True):
        assert compute_relative_error(compute_outputs(model, x)[:, : logits.shape[1]], logits) < 1e-4


@pytest.mark.parametrize("empty_index", [0, 1])
def test_empty_experience_does_not_change_weights(empty_index):
    def train_final_weights(with_empty):
        model, tasks = build_mlp(), make_random_tasks(task_count=2)
        strategy = build_strategy(model, make_all_plugins()[:3], strategy_class=UnshuffledStrategy)
        for index, experience in enumerate(build_benchmark(tasks).train_stream):
            if with_empty and index == empty_index:
                empty = copy.copy(experience)
                empty._dataset = experience.dataset.subset([])
                strategy.train(empty)
            torch.manual_seed(index)
            strategy.train(experience)
        return flatten_weights(model)

    assert torch.equal(train_final_weights(True), train_final_weights(False))


class UnshuffledStrategy(training.Naive):
    def make_train_dataloader(self, **_):
        self.dataloader = DataLoader(self.adapted_dataset, 3)


@pytest.mark.parametrize(
    "make_baseline", [lambda: stock.MIRPlugin(2, 8, 4), lambda: stock.RARPlugin(3, 8)], ids=["MIR", "RAR"]
)
def test_checkpoint_resumes_with_plugin_that_holds_an_iterator(make_baseline, tmp_path):
    model, stream = build_mlp(), build_benchmark(make_random_tasks()).train_stream
    strategy = build_strategy(model, [*make_all_plugins(), make_baseline()], train_epochs=1)
    strategy.train(stream[:2])
    save_checkpoint(strategy, tmp_path / "run.pt")
    reference_outputs = compute_outputs(model, make_random_tasks()[0][0])
    resumed, completed_count = maybe_load_checkpoint(build_strategy(build_mlp(), []), tmp_path / "run.pt")
    resumed.train(stream[completed_count])
    assert compute_relative_error(compute_outputs(resumed.model, make_random_tasks()[0][0]), reference_outputs) < 1e-4
