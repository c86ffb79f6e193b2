"""Stored `Retention` memories and closed-form heads load completely and protect as well as they did."""

import pytest
from avalanche.checkpointing import maybe_load_checkpoint

from avalanche_sparsegpm import save_checkpoint

from . import retention_fixtures as fixtures
from .fixture_files import VERSIONS_SINCE_2, get_fixture_path, load_fixture

pytestmark = pytest.mark.parametrize("version", VERSIONS_SINCE_2)


def assert_matches_stored_result(model, name, version):
    expected = load_fixture("blobs-expected", version)[name]
    assert min(expected["accuracy"]) > 0.7  # without protection, the first two experiences are forgotten
    for accuracy, stored_accuracy in zip(fixtures.measure_accuracy(model), expected["accuracy"], strict=True):
        assert accuracy >= stored_accuracy - 0.03


@pytest.mark.parametrize("name", fixtures.OFFLINE_RUNS)
def test_plugin_state_resumes_to_stored_result(name, version):
    """The checkpoint supplies the optimizer's momentum. Its plugin is replaced by a new one."""
    checkpoint = get_fixture_path(f"blobs-{name}-checkpoint", version)
    strategy, _ = maybe_load_checkpoint(fixtures.build_blob_strategy(name), checkpoint)
    strategy.plugins[0] = fixtures.build_blob_strategy(name).plugins[0]
    model_state, plugin_state = load_fixture(f"blobs-{name}-states", version)
    strategy.model.load_state_dict(model_state)
    strategy.plugins[0].load_state_dict(plugin_state)
    assert_matches_stored_result(fixtures.finish_training(strategy, name), name, version)


@pytest.mark.parametrize("name", [*fixtures.OFFLINE_RUNS, *fixtures.ONLINE_RUNS])
def test_checkpoint_resumes_to_stored_result(name, version, tmp_path):
    checkpoint = get_fixture_path(f"blobs-{name}-checkpoint", version)
    resumed, experience_count = maybe_load_checkpoint(fixtures.build_blob_strategy(name), checkpoint)
    assert experience_count == len(fixtures.list_experiences(name)[0])
    save_checkpoint(resumed, tmp_path / "resaved.pt")
    resumed, _ = maybe_load_checkpoint(fixtures.build_blob_strategy(name), tmp_path / "resaved.pt")
    assert_matches_stored_result(fixtures.finish_training(resumed, name), name, version)


def test_plain_loop_states_resume_to_stored_result(version):
    parts = fixtures.build_plain_loop()
    for part, state in zip(parts, load_fixture("blobs-plain-states", version), strict=True):
        part.load_state_dict(state)
    assert_matches_stored_result(fixtures.train_plain_task(*parts, 2), "plain", version)


def test_plain_loop_objects_resume_to_stored_result(version):
    parts = load_fixture("blobs-plain-objects", version, weights_only=False)
    assert_matches_stored_result(fixtures.train_plain_task(*parts, 2), "plain", version)
