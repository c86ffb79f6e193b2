"""The class paths and attribute keys in pickles are fixed, whatever the code calls them."""

import pickle
import pickletools
import zipfile
from importlib import import_module

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint

from avalanche_sparsegpm import GPMPlugin, Hard, ProjectionMemory, Ridge, save_checkpoint
from avalanche_sparsegpm.formats import pickle_support
from avalanche_sparsegpm.formats.aliases import ALIASES, PACKAGE_NAME
from avalanche_sparsegpm.formats.pickle_support import Stored, collect_stored_fields
from avalanche_sparsegpm.formats.versions import CHECKPOINT_VERSION
from tests import stored_runs as runs

from . import plain_loop_fixtures, retention_fixtures
from .fixture_files import FIXTURE_DIRECTORY, get_fixture_path, load_fixture

ALIASED_PATHS = {f"{module}:{name}" for module, names in ALIASES.items() for name in names}


def read_pickled_paths(path):
    """The package's classes and functions that a torch file refers to, as "module:name"."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    references = [argument for opcode, argument, _ in pickletools.genops(content) if opcode.name == "GLOBAL"]
    prefix = f"{PACKAGE_NAME}."
    return {name.removeprefix(prefix).replace(" ", ":") for name in references if name.startswith(prefix)}


def import_path(path):
    module, _, name = path.partition(":")
    return getattr(import_module(f"{PACKAGE_NAME}.{module}"), name)


def get_current_path(stored_path):
    module, _, name = stored_path.partition(":")
    return ALIASES[module][name]


def find_undeclared_attributes(instance):
    excluded = {name for cls in type(instance).__mro__ for name in vars(cls).get("not_stored", ())}
    return vars(instance).keys() - collect_stored_fields(type(instance)).values() - excluded


def test_every_alias_resolves_to_the_defining_module():
    for stored_path in ALIASED_PATHS:
        current_path, value = get_current_path(stored_path), import_path(stored_path)
        assert f"{value.__module__}:{value.__name__}" == f"{PACKAGE_NAME}.{current_path}", stored_path


def test_alias_table_lists_every_path_in_the_fixtures():
    assert set().union(*map(read_pickled_paths, FIXTURE_DIRECTORY.rglob("*.pt"))) - ALIASED_PATHS == set()


def test_mid_task_checkpoint_holds_exactly_the_expected_paths(tmp_path):
    """Live helpers, such as constraints and budgets, are not among them."""
    strategy = runs.build_online_strategy("iht-hard")
    strategy.train(runs.list_chunks()[: runs.SAVED_CHUNK_COUNT])
    save_checkpoint(strategy, tmp_path / "run.pt")
    expected = {
        "core.gates.gate:Gate",
        "core.gates.gate_set:refuse_scripting",
        "core.gates.hook:ModuleGates",
        "core.notices:Notices",
        "core.projection.memory:ProjectionMemory",
        "core.rules.hard:Hard",
        "core.thresholding.budget:HardThreshold",
        "formats.versions:check_checkpoint_version",
        "plugins.dropout:HeterogeneousDropoutPlugin",
        "plugins.gpm:GPMPlugin",
        "plugins.iht:IHTPlugin",
        "plugins.kwinners:KWinnersPlugin",
        "plugins.mac_metric:MACMetric",
    }
    assert read_pickled_paths(tmp_path / "run.pt") == set(map(get_current_path, expected))


def test_there_is_one_upgrade_per_older_version():
    assert len(pickle_support._UPGRADES) == CHECKPOINT_VERSION - 1


@pytest.fixture
def restored_objects(monkeypatch):
    objects, restore = [], Stored.__setstate__
    monkeypatch.setattr(Stored, "__setstate__", lambda self, state: (objects.append(self), restore(self, state)))
    return objects


def test_every_attribute_of_a_resumed_run_is_declared(restored_objects):
    """An attribute that is renamed without its entry in `stored_fields` shows here, also a public one."""
    for name in runs.ONLINE_RUNS:
        runs.finish_online_training(
            maybe_load_checkpoint(runs.build_online_strategy(name), get_fixture_path(f"online-{name}"))[0]
        )
    for name in retention_fixtures.ONLINE_RUNS:
        path = get_fixture_path(f"blobs-{name}-checkpoint")
        retention_fixtures.finish_training(maybe_load_checkpoint(runs.build_online_strategy("hard"), path)[0], name)
    for name in ("models", "plain-memories"):
        load_fixture(name, CHECKPOINT_VERSION, weights_only=False)
    new_rules = [create_rule() for create_rule in plain_loop_fixtures.MEMORY_RULES.values()]
    objects = [*restored_objects, *new_rules, *runs.build_online_strategy("iht-hard").plugins[:4]]
    assert {(type(item), name) for item in objects for name in find_undeclared_attributes(item)} == set()


def test_renamed_attribute_receives_the_value_of_its_stored_key(monkeypatch):
    monkeypatch.setitem(GPMPlugin.stored_fields, "_paused", "_renamed")
    plugin = maybe_load_checkpoint(runs.build_online_strategy("hard"), get_fixture_path("online-hard", 2))[0].plugins[0]
    assert plugin._renamed["steps"] > 0
    assert plugin.__getstate__()["_paused"] is plugin._renamed


def test_renamed_stored_key_fails_to_load(monkeypatch):
    fields = {key.replace("_paused", "_renamed"): name for key, name in GPMPlugin.stored_fields.items()}
    strategy = runs.build_online_strategy("hard")
    monkeypatch.setattr(GPMPlugin, "stored_fields", fields)
    with pytest.raises(ValueError, match=r"Cannot unpickle GPMPlugin.*'_paused'"):
        maybe_load_checkpoint(strategy, get_fixture_path("online-hard", 2))


def test_undeclared_private_attribute_of_built_in_class_fails_to_save():
    rule = Hard(0.9)
    rule.note = "public"
    assert pickle.loads(pickle.dumps(rule)).note == "public"
    rule._renamed = 1
    with pytest.raises(ValueError, match=r"Cannot pickle Hard.*'_renamed'"):
        pickle.dumps(rule)


def test_subclass_of_built_in_rule_has_its_own_identifier():
    class Custom(Ridge):
        pass

    assert [ProjectionMemory(rule).state_dict()["rule"] for rule in (Ridge(1), Custom(1))] == ["Ridge", "Custom"]


def test_constraint_state_requires_every_key():
    stored, model = load_fixture("plain-norm-ridge-states", 2), plain_loop_fixtures.build_model("norm-ridge")
    model.load_state_dict(stored["model"])
    memory = ProjectionMemory(Ridge(1))
    memory.load_state_dict(stored["memory"], model)
    memory.accept(model)
    del stored["constraints"]["constraints"]["0.weight"]["accepted"]
    with pytest.raises(ValueError, match=r"'0\.weight' lacks accepted"):
        memory.begin(model, torch.optim.SGD(model.parameters(), 0.1), stored["constraints"])
