"""The benchmark cifar100-classes, the settings of its protocol, and the part frozen."""

import copy
from pathlib import Path

import pytest
import torch

from avalanche_sparsegpm import benchmarks
from avalanche_sparsegpm.benchmarks.cifar100 import CLASSES
from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.dry_run import identify_runs
from avalanche_sparsegpm.study.run import training
from avalanche_sparsegpm.study.run.factories import build_model, build_streams

from ..helpers import HookPlugin, flatten_weights
from .commands import invoke_cli, read_results, read_scores, write_files

UNMEASURED_STUDIES = sorted((Path(__file__).parents[2] / "experiments/studies/unmeasured").glob("*.yaml"))
TINY_RESNET = {"n_classes": 30, "widths": [4, 8], "blocks_per_stage": 1, "stem_stride": 4}
SWISS_ROLL = {"experiences": 2, "benchmark_options": {"train_size": 16}, "model_options": {"sizes": [2, 8, 2]}}


@pytest.fixture(scope="module")
def cifar_root(tmp_path_factory, photos):
    root = tmp_path_factory.mktemp("cifar100")
    photos(root / "train", CLASSES, 5, size=2)
    photos(root / "test", CLASSES, 1, size=2)
    return root


def create_run(target, **overrides):
    study = load_study(str(target), overrides)
    return study.create_run(study.rows[0], 0)


def train_stages(run, *plugins):
    """Yields the strategy after each stage."""
    strategy, streams = training.create_strategy(run, build_model(run), "cpu"), build_streams(run, "cpu")
    strategy.plugins += plugins
    for tasks in training.list_stages(run, streams):
        training.run_stage(strategy, run, streams, tasks)
        yield strategy


def test_each_experience_has_the_next_ten_labels_and_seed_permutes_classes(cifar_root):
    first, second = (benchmarks.cifar100_classes(seed=seed, root=cifar_root) for seed in (0, 1))
    for stream in (first.train_stream, second.train_stream, second.test_stream):
        assert [e.classes_in_this_experience for e in stream] == torch.arange(100).view(10, 10).tolist()
        assert {e.dataset[0][2] for e in stream} == {0}
    assert set(first.train_stream[0].dataset._ids) != set(second.train_stream[0].dataset._ids)


def test_resnet_has_the_published_parameter_count():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in benchmarks.ResNet18().parameters()) == 11_220_132
    with pytest.raises(ValueError, match="widths must be a list"):
        benchmarks.ResNet18(widths=[])


def test_explicit_setting_replaces_benchmark_default_for_first_experience(tmp_path):
    def get_first_settings(target, **overrides):
        return {name: value for name, value in create_run(target, **overrides).settings.items() if "first" in name}

    assert get_first_settings("cifar100-classes") == {"first_epochs": 200, "first_lr": 0.1, "first_weight_decay": 5e-4}
    assert get_first_settings("cifar100-classes", epochs=1, lr=0, weight_decay=0, first_lr=1) == {"first_lr": 1}
    write_files(tmp_path, {"study.yaml": "benchmark: swiss-roll\nfirst_epochs: 9\nfirst_lr: 1\nepochs: 2"})
    assert get_first_settings(tmp_path / "study.yaml") == {"first_epochs": 9, "first_lr": 1}
    assert get_first_settings(tmp_path / "study.yaml", epochs=1, lr=2) == {"first_lr": 1}
    assert create_run("cifar100-classes", optimizer="adam").settings["momentum"] == 0


@pytest.mark.parametrize(("schedule", "second_lr"), [("constant", 0.4), ("cosine", 0.2)])
def test_first_experience_has_its_own_settings_and_gradients_are_clipped(schedule, second_lr):
    def record_step(strategy):
        group = strategy.optimizer.param_groups[0]
        norm = torch.cat([parameter.grad.flatten() for parameter in group["params"]]).norm()
        steps.append((group["lr"], group["weight_decay"], float(norm)))

    steps, first = [], {"first_epochs": 2, "first_lr": 0.4, "first_weight_decay": 0.5}
    settings = {"epochs": 1, "lr": 0.1, "schedule": schedule, "gradient_clip_norm": 0.01}
    run = create_run("swiss-roll", methods="naive", **SWISS_ROLL, **first, **settings)
    list(train_stages(run, HookPlugin(after_update=record_step)))
    expected = [(0.4, 0.5, 0.01), (second_lr, 0.5, 0.01), (0.1, 0, 0.01)]
    assert steps == [pytest.approx(step, rel=1e-3) for step in expected]


@pytest.mark.parametrize("method", ["naive", "gpm", "head", "retain"])
def test_zero_learning_rate_leaves_backbone_unchanged(method):
    run = create_run("swiss-roll", methods=method, lr=0, epochs=1, **SWISS_ROLL)
    *_, strategy = train_stages(run)
    assert torch.equal(flatten_weights(strategy.model.fc1), flatten_weights(build_model(run).fc1))


def test_frozen_trains_backbone_on_first_experience_only(cifar_root):
    options = {"data_root": cifar_root, "experiences": 2, "model_options": TINY_RESNET}
    run = create_run("cifar100-classes", methods="frozen", epochs=2, **options)
    states = [build_model(run).state_dict()]
    for strategy in train_stages(run):
        states.append(copy.deepcopy(strategy.model.state_dict()))
    initial, first, second = states
    assert all(not torch.equal(initial[name], first[name]) for name in first)
    assert {name for name in first if not torch.equal(first[name], second[name])} == {"head.weight", "head.bias"}
    assert training.get_recorder(strategy).record.steps == 2
    assert strategy.plugins[0].head.statistics.class_counts.count_nonzero() == 20


@pytest.mark.slow
@pytest.mark.parametrize("method", ["frozen", "er", "der"])
def test_augmented_run_resumes_to_the_same_weights(method, cifar_root, tmp_path, training_spy, monkeypatch):
    weights, measure = [], training.measure_trained_model

    def record_weights(strategy, run, streams):
        weights.append(flatten_weights(strategy.model))
        measure(strategy, run, streams)

    monkeypatch.setattr(training, measure.__name__, record_weights)
    arguments = ["run", "cifar100-classes", "--methods", method, "--experiences", 2, "--data-root", cifar_root]
    arguments += ["--epochs", 1, "--set", "first_epochs=2", "--set", f"model_options={TINY_RESNET}"]
    invoke_cli(*arguments, "--out", tmp_path / "whole")
    training_spy.interrupt_at(1)
    invoke_cli(*arguments, "--out", tmp_path / "resumed", status=1)
    training_spy.pop_task_count()
    invoke_cli(*arguments, "--out", tmp_path / "resumed")
    assert training_spy.pop_task_count() == 1
    assert torch.equal(*weights)
    assert read_scores(tmp_path / "resumed") == read_scores(tmp_path / "whole")
    assert read_results(tmp_path / "whole")[0]["run"]["images"] == {"augmentation": ["crop", "flip", "autoaugment"]}


@pytest.mark.slow
@pytest.mark.parametrize("path", UNMEASURED_STUDIES, ids=lambda path: path.stem)
def test_unmeasured_study_passes_dry_run(path, cifar_root):
    study = load_study(str(path), {"data_root": cifar_root})
    study = study.model_copy(update={"model_options": study.model_options | {"widths": [4, 8]}})
    runs = identify_runs([study.create_run(row, 0) for row in study.rows])
    assert len({run.name for run in runs}) == len(study.rows) >= 8
