"""Files stored by one release load in every later release. tests/stored_runs.py generates them."""

import pickle

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint

from avalanche_sparsegpm import GPMPlugin, save_checkpoint
from avalanche_sparsegpm.formats import pickle_support
from avalanche_sparsegpm.formats.versions import CHECKPOINT_VERSION
from avalanche_sparsegpm.plugins import checkpoint
from tests import stored_runs as runs
from tests.helpers import compute_relative_error

from .fixture_files import get_fixture_path, load_fixture

VERSIONS = pytest.mark.parametrize("version", range(1, CHECKPOINT_VERSION + 1))


@VERSIONS
@pytest.mark.parametrize("rule", runs.RULES)
def test_states_and_checkpoints_resume_to_stored_weights(rule, version):
    stored, strategy = load_fixture(f"{rule}-states", version), runs.build_offline_strategy(rule)
    for part, state in zip([strategy.model, *strategy.plugins[:4]], stored["states"], strict=True):
        part.load_state_dict(state)
    assert compute_relative_error(runs.train_task(strategy, 1), stored["continued"]) < 1e-5
    resumed, experience_count = maybe_load_checkpoint(
        runs.build_offline_strategy(rule), get_fixture_path(f"{rule}-checkpoint", version)
    )
    assert compute_relative_error(runs.train_task(resumed, experience_count), stored["continued"]) < 1e-5


@pytest.mark.slow
@VERSIONS
@pytest.mark.parametrize("name", runs.ONLINE_RUNS)
def test_mid_task_checkpoints_resume_to_stored_weights(name, version, tmp_path):
    resumed, experience_count = maybe_load_checkpoint(
        runs.build_online_strategy(name), get_fixture_path(f"online-{name}", version)
    )
    assert experience_count == runs.SAVED_CHUNK_COUNT
    save_checkpoint(resumed, tmp_path / "resaved.pt")  # an upgraded strategy can be saved before it trains
    resumed, _ = maybe_load_checkpoint(runs.build_online_strategy(name), tmp_path / "resaved.pt")
    assert compute_relative_error(runs.finish_online_training(resumed), load_fixture("expected", version)[name]) < 1e-5


@VERSIONS
def test_pickled_models_reproduce_stored_outputs(version):
    models = load_fixture("models", version, weights_only=False)
    assert len(models) == 4
    for name, model in models.items():
        torch.testing.assert_close(runs.compute_mode_outputs(model), load_fixture("expected", version)[name])


def test_rejects_checkpoint_and_pickle_of_newer_version(tmp_path, monkeypatch):
    strategy = runs.build_offline_strategy("hard")
    with monkeypatch.context() as later_release:
        later_release.setattr(checkpoint, "CHECKPOINT_VERSION", 99)
        save_checkpoint(strategy, tmp_path / "run.pt")
        later_release.setattr(pickle_support, "CHECKPOINT_VERSION", 99)
        plugin = pickle.dumps(GPMPlugin(0.9))
    model = strategy.model
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        maybe_load_checkpoint(strategy, tmp_path / "run.pt")
    assert strategy.model is model
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        pickle.loads(plugin)


def test_alias_modules_export_only_listed_names():
    with pytest.raises(ImportError):
        from avalanche_sparsegpm.core.subspace import extend  # noqa: F401
    with pytest.raises(ImportError):
        import avalanche_sparsegpm.core.watcher  # noqa: F401
