import copy
import gc
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainerState

from avalanche_sparsegpm import Combined, Hard, Kronecker, ProjectionMemory
from avalanche_sparsegpm.huggingface import ProjectionCallback
from avalanche_sparsegpm.huggingface.checkpoint_state import CheckpointState
from tests.helpers import assert_same_state, compute_relative_error, flatten_weights

from .families import build_family_model, make_batch
from .trainers import build_protected_llama, build_trainer

pytestmark = pytest.mark.slow

RULE = Combined(Hard(0.5), Kronecker(3))
OPTIONS = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}


@pytest.fixture(autouse=True, scope="module")
def freeze_imported_objects():
    """Each `train` calls `gc.collect`, which would otherwise take most of these tests' time."""
    gc.freeze()
    yield
    gc.unfreeze()


def run_training(output_directory, checkpoint=None, *, task=0, lora=False, callbacks=(), **options):
    """A resumed run starts with an empty memory, so it depends on the checkpoint alone."""
    model = build_protected_llama(RULE, lora)[0] if lora else build_family_model("llama")
    memory = ProjectionMemory(RULE)
    if checkpoint is None:
        memory.update(model, [make_batch("llama", task)])
    trainer = build_trainer(model, output_directory, [*callbacks, ProjectionCallback(memory)], **OPTIONS | options)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return flatten_weights(model)


@pytest.fixture(scope="module")
def finished_runs(tmp_path_factory):
    """The output directory and the final weights of two runs that protect different tasks."""
    directories = [tmp_path_factory.mktemp("run") for _ in range(2)]
    return [(directory, run_training(directory, task=3 * index)) for index, directory in enumerate(directories)]


@pytest.fixture
def checkpoint(finished_runs, tmp_path):
    return Path(shutil.copytree(finished_runs[0][0] / "checkpoint-2", tmp_path / "copy"))


def list_shared_files(directory):
    return sorted(directory.rglob("projection-*.pt"))


def test_run_killed_at_each_point_of_a_save_resumes(finished_runs, tmp_path, monkeypatch):
    """A copy of the output directory is what a kill at that point leaves: no cleanup code has run."""
    output_directory, snapshots = tmp_path / "output", {}

    def take_snapshot():
        if (output_directory / "checkpoint-4").exists() and not (output_directory / "checkpoint-5").exists():
            paths = tuple(sorted(output_directory.rglob("*")))
            if paths not in snapshots:
                snapshots[paths] = shutil.copytree(output_directory, tmp_path / f"killed-{len(snapshots)}")

    def wrap_operation(operation):
        def call_between_snapshots(*args, **kwargs):
            take_snapshot()
            result = operation(*args, **kwargs)
            take_snapshot()
            return result

        return call_between_snapshots

    with monkeypatch.context() as patch:
        for owner, name in [(torch, "save"), (os, "link"), (os, "replace"), (os, "unlink"), (shutil, "rmtree")]:
            patch.setattr(owner, name, wrap_operation(getattr(owner, name)))
        run_training(output_directory, save_total_limit=1)

    resumed_names = []
    for directory in snapshots.values():
        latest = max(directory.glob("checkpoint-*/trainer_state.json")).parent
        resumed_names.append(latest.name)
        weights = run_training(directory, latest, save_strategy="no")
        assert compute_relative_error(weights, finished_runs[0][1]) < 1e-6
    assert resumed_names.count("checkpoint-2") >= 8
    assert resumed_names.count("checkpoint-4") >= 3


def test_hub_upload_starts_with_complete_checkpoint(finished_runs, tmp_path, monkeypatch):
    def copy_upload(*, folder_path, path_in_repo=None, **_):
        if path_in_repo is not None:
            shutil.copytree(folder_path, tmp_path / "hub" / path_in_repo)
        return mock.Mock()

    monkeypatch.setattr(Trainer, "init_hf_repo", lambda self, *_, **__: setattr(self, "push_in_progress", None))
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: mock.Mock(upload_folder=copy_upload))
    run_training(tmp_path / "output", push_to_hub=True, hub_strategy="all_checkpoints")
    shutil.rmtree(tmp_path / "output")
    weights = run_training(tmp_path / "resumed", tmp_path / "hub" / "checkpoint-4")
    assert compute_relative_error(weights, finished_runs[0][1]) < 1e-6


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_resume_ignores_other_run_in_output_directory(restores_callbacks, finished_runs, checkpoint, tmp_path):
    (_, expected), (other_directory, other_weights) = finished_runs
    output_directory = shutil.copytree(other_directory, tmp_path / "output")
    weights = run_training(output_directory, checkpoint, restore_callback_states_from_checkpoint=restores_callbacks)
    assert compute_relative_error(weights, expected) < 1e-6 < 1e-3 < compute_relative_error(other_weights, expected)
    assert len(list_shared_files(output_directory / "checkpoint-4")) == 1


@pytest.mark.parametrize(
    ("file_name", "message"),
    [
        ("projection.pt", "belongs to another run"),
        ("trainer_state.json", "belongs to another run"),
        ("model.safetensors", "saved with other values of model"),
    ],
)
def test_resume_rejects_file_of_other_run(file_name, message, finished_runs, checkpoint, tmp_path):
    shutil.copy(finished_runs[1][0] / "checkpoint-2" / file_name, checkpoint)
    with pytest.raises(ValueError, match=message):
        run_training(tmp_path, checkpoint)


def test_resume_rejects_replaced_truncated_or_missing_memory(finished_runs, checkpoint, tmp_path):
    (path,) = list_shared_files(checkpoint)
    shutil.copy(list_shared_files(finished_runs[1][0])[0], path)
    with pytest.raises(ValueError, match="does not have the checksum"):
        run_training(tmp_path, checkpoint)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=f"Cannot read .*{path.name}"):
        run_training(tmp_path, checkpoint)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        run_training(tmp_path, checkpoint)


def test_adapter_checkpoint_rejects_other_base_model(tmp_path):
    run_training(tmp_path, lora=True, max_steps=2)
    model, memory = build_protected_llama(RULE, lora=True)
    for parameter in model.parameters():
        parameter.data.mul_(1.01)
    with pytest.raises(ValueError, match="Build the same base model"):
        build_trainer(model, tmp_path, [ProjectionCallback(memory)]).train(resume_from_checkpoint=True)


def test_unchanged_memory_is_stored_once(finished_runs):
    paths = list_shared_files(finished_runs[0][0])
    assert len(paths) == 3
    assert all(path.samefile(paths[0]) for path in paths)


def test_memory_is_written_where_links_are_unsupported(finished_runs, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    run_training(tmp_path)
    assert [path.stat().st_nlink for path in list_shared_files(tmp_path)] == [1, 1, 1]
    assert compute_relative_error(run_training(tmp_path, tmp_path / "checkpoint-4"), finished_runs[0][1]) < 1e-6


def test_memory_updated_during_training_is_saved(tmp_path):
    model, memory = build_protected_llama(RULE)

    class UpdateCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                memory.update(model, [make_batch("llama", 1)])

    build_trainer(model, tmp_path, [UpdateCallback(), ProjectionCallback(memory)], **OPTIONS).train()
    assert len({path.name for path in list_shared_files(tmp_path)}) == 2
    weights = run_training(tmp_path, tmp_path / "checkpoint-4")
    assert compute_relative_error(weights, flatten_weights(model)) < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {"save_strategy": "epoch"},
        {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"},
    ],
    ids=lambda options: options["save_strategy"],
)
def test_save_strategy_resumes_to_same_weights(options, finished_runs, tmp_path):
    run_training(tmp_path, **options)
    weights = run_training(tmp_path, tmp_path / "checkpoint-2", **options)
    assert compute_relative_error(weights, finished_runs[0][1]) < 1e-6


def test_callbacks_with_same_name_keep_separate_states(tmp_path):
    class StateCallback(TrainerCallback):
        def __init__(self, value):
            self.value, self.files = value, CheckpointState("example", "Trainer protection")

        def on_train_begin(self, args, state, control, model, **_):
            self.saved = self.files.attach(args, state, model, lambda: {"shared": self.value})

        def on_save(self, args, state, control, **_):
            duplicate = copy.deepcopy(state)
            duplicate.save_to_json(tmp_path / "state.json")
            assert TrainerState.load_from_json(tmp_path / "state.json") == state

        def on_train_end(self, args, state, control, **_):
            self.files.detach(state)

    values = [{"values": torch.arange(count)} for count in (0, 3)]
    callbacks = [StateCallback(value) for value in values]
    trainer = build_trainer(build_family_model("llama"), tmp_path, callbacks, **OPTIONS)
    trainer.train()
    assert [callback.saved for callback in callbacks] == [None, None]
    assert "save_to_json" not in vars(trainer.state)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    for callback, value in zip(callbacks, values, strict=True):
        assert_same_state(callback.saved["shared"], value)
