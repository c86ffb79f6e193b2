"""Stored memories, gates, thresholds and user-defined rules load completely and continue as they did."""

import sys

import pytest
from avalanche.checkpointing import maybe_load_checkpoint

from avalanche_sparsegpm import Hard, ProjectionMemory
from tests.helpers import compute_relative_error, train_full_batch

from . import plain_loop_fixtures as fixtures
from .fixture_files import VERSIONS_SINCE_2, get_fixture_path, load_fixture

pytestmark = pytest.mark.parametrize("version", VERSIONS_SINCE_2)


@pytest.mark.parametrize("source", ["state", "pickle"])
@pytest.mark.parametrize("name", fixtures.MEMORY_RULES)
def test_memory_resumes_in_mid_task(name, source, version):
    stored, model = load_fixture(f"plain-{name}-states", version), fixtures.build_model(name)
    model.load_state_dict(stored["model"])
    optimizer = fixtures.build_optimizer(model)
    optimizer.load_state_dict(stored["optimizer"])
    if source == "pickle":
        memory = load_fixture("plain-memories", version, weights_only=False)[name]
    else:
        memory = ProjectionMemory(fixtures.MEMORY_RULES[name]())
        memory.load_state_dict(stored["memory"], model)
    memory.accept(model)
    with memory.protecting(model, optimizer, stored["constraints"]):
        train_full_batch(model, optimizer, fixtures.TASKS[1], step_count=5)
    assert compute_relative_error(fixtures.train_last_task(model, memory, optimizer), stored["continued"]) < 1e-4


def test_gate_states_and_objects_resume(version):
    expected, parts = load_fixture("plain-expected", version)["sparse"], fixtures.build_sparse_loop()
    for part, state in zip(parts[:3], load_fixture("plain-sparse-states", version), strict=True):
        part.load_state_dict(state)
    assert compute_relative_error(fixtures.train_sparse_task(*parts, 1), expected) < 1e-5
    parts = load_fixture("plain-sparse-objects", version, weights_only=False)
    assert compute_relative_error(fixtures.train_sparse_task(*parts, 1), expected) < 1e-5


@pytest.mark.parametrize("name", ["combined", "user-rule", "user-rule-by-value"])
def test_rule_checkpoint_resumes_with_user_attributes(name, version, monkeypatch):
    expected = load_fixture("plain-expected", version)
    if name == "user-rule-by-value" and expected["python"] != list(sys.version_info[:2]):
        pytest.skip("A class pickled by value holds the bytecode of one Python version.")
    if name == "user-rule":
        monkeypatch.setitem(sys.modules, fixtures.USER_MODULE_NAME, fixtures.create_user_module())
    checkpoint = get_fixture_path(f"{name}-checkpoint", version)
    resumed, _ = maybe_load_checkpoint(fixtures.build_rule_strategy(Hard(1)), checkpoint)
    assert resumed.plugins[0].note == "set by the user"
    if name != "combined":
        assert vars(resumed.plugins[0].memory.rule) == {"exponent": 0.5, "_update_count": 3}
    assert compute_relative_error(fixtures.train_experiences(resumed, [1, 2]), expected[name]) < 1e-4
