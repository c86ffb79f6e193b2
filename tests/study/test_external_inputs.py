"""A result is not reused after a file or an environment variable that the user's code reads has changed."""

import json
import shutil

import pytest

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.dry_run import identify_runs
from avalanche_sparsegpm.study.run.input_checksums import load_run_code
from avalanche_sparsegpm.study.run.user_code import USER_CODE

from .commands import STUDY_HEADER, invoke_cli, read_results, read_table, run_study_file, write_files

PREAMBLE = """import dataclasses, functools, os, pathlib
import numpy as np
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn
DIRECTORY = pathlib.Path(__file__).parent
def read_scale(): return float((DIRECTORY / "scale").read_text())
read_once = functools.cache(read_scale)
"""
PLUGIN = """class Part(SupervisedPlugin):
    {member}
    def before_backward(self, strategy, **kwargs): strategy.loss = strategy.loss * {scale}
"""
CLASS_ATTRIBUTE_PLUGIN = PLUGIN.format(member="scale = read_scale()", scale="self.scale")
PART_SOURCES = {
    "class attribute": CLASS_ATTRIBUTE_PLUGIN,
    "global": "SCALE = np.loadtxt(DIRECTORY / 'scale').item()\n" + PLUGIN.format(member="", scale="SCALE"),
    "read in hook": PLUGIN.format(member="", scale="read_scale()"),
    "cached read": PLUGIN.format(member="", scale="read_once()"),
    "environment": PLUGIN.format(member="", scale="float(os.getenv('STUDY_SCALE'))"),
    "strategy": "def Part(model, optimizer, **options):\n"
    "    optimizer.param_groups[0]['lr'] *= read_scale()\n"
    "    return Naive(model=model, optimizer=optimizer, **options)",
}
MODEL = """@dataclasses.dataclass(slots=True)
class Config:
    scale: float
class Net(nn.Linear):
    {member}
    def forward(self, x): return super().forward(x) * {scale}
def make():
    global SCALE
    model = Net(2, 2)
    {statement}
    return model
"""
MODEL_SOURCES = {
    "class attribute": MODEL.format(member="scale = read_scale()", scale="self.scale", statement=""),
    "slot": MODEL.format(member="", scale="self.config.scale", statement="model.config = Config(read_once())"),
    "assigned class attribute": MODEL.format(member="", scale="self.scale", statement="Net.scale = read_scale()"),
    "assigned global": MODEL.format(member="", scale="SCALE", statement="SCALE = read_scale()"),
}
HEADER = STUDY_HEADER.replace("experiences: 2", "experiences: 1")
PART_STUDY = f"{HEADER}model_options: {{sizes: [2, 2]}}\nmethods: user.py:Part\n"
MODEL_STUDY = f"{HEADER}model: user.py:make\nmethods: naive\n"


@pytest.mark.parametrize(
    ("study", "source"),
    [pytest.param(PART_STUDY, source, id=f"part {name}") for name, source in PART_SOURCES.items()]
    + [pytest.param(MODEL_STUDY, source, id=f"model {name}") for name, source in MODEL_SOURCES.items()],
)
def test_changed_value_retrains_and_archives_old_result(study, source, tmp_path, training_spy, monkeypatch):
    for scale, expected_task_count in (("1", 1), ("1", 0), ("2", 1)):
        write_files(tmp_path, {"user.py": PREAMBLE + source, "scale": "" if "getenv" in source else scale})
        monkeypatch.setenv("STUDY_SCALE", scale)
        run_study_file(tmp_path, study)
        assert training_spy.pop_task_count() == expected_task_count
    assert len(read_results(tmp_path / "out")) == len(list((tmp_path / "out/outdated").iterdir())) == 1


def test_change_archives_seeds_that_are_not_run_again(tmp_path):
    for scale, seed_count in (("1", 2), ("2", 1)):
        write_files(tmp_path, {"user.py": PREAMBLE + PART_SOURCES["cached read"], "scale": scale})
        run_study_file(tmp_path, PART_STUDY, "--seeds", seed_count)
        assert [list(result["external_inputs"]) for result in read_results(tmp_path / "out")] == [
            ["./scale"]
        ] * seed_count
    assert [row["n"] for row in read_table(tmp_path / "out")] == ["1"]


@pytest.mark.parametrize(("scale", "expected_task_count"), [("1", 1), ("2", 2)])
def test_checkpoint_resumes_only_with_unchanged_inputs(scale, expected_task_count, tmp_path, training_spy):
    write_files(tmp_path, {"user.py": PREAMBLE + PART_SOURCES["read in hook"], "scale": "1"})
    training_spy.interrupt_at(1)
    run_study_file(tmp_path, PART_STUDY, "--experiences", 2, status=1)
    training_spy.pop_task_count()
    write_files(tmp_path, {"scale": scale})
    run_study_file(tmp_path, PART_STUDY, "--experiences", 2)
    assert training_spy.pop_task_count() == expected_task_count


def test_own_log_and_moved_directory_do_not_retrain(tmp_path, training_spy):
    log_hook = "def after_update(self, *_, **__): (log := DIRECTORY / 'log').write_text(log.read_text() + 'step')"
    source = PREAMBLE + PLUGIN.format(member=log_hook, scale="read_scale()")
    write_files(tmp_path / "before", {"user.py": source, "scale": "1", "log": ""})
    run_study_file(tmp_path / "before", PART_STUDY)
    moved = shutil.move(tmp_path / "before", tmp_path / "after")
    invoke_cli("run", moved / "study.yaml", "--out", moved / "out")
    assert training_spy.pop_task_count() == 1


@pytest.mark.parametrize(("scale", "expected_task_count"), [("1.0", 1), ("read_scale()", 2)])
def test_result_without_recorded_inputs_is_reused_if_code_reads_none(
    scale, expected_task_count, tmp_path, training_spy
):
    source = PREAMBLE + PLUGIN.format(member=f"scale = {scale}", scale="self.scale")
    write_files(tmp_path, {"user.py": source, "scale": "1"})
    run_study_file(tmp_path, PART_STUDY)
    (path,) = (tmp_path / "out/runs").iterdir()
    stored = json.loads(path.read_text())
    del stored["external_inputs"], stored["model_values"]
    path.write_text(json.dumps(stored))
    run_study_file(tmp_path, PART_STUDY)
    assert training_spy.pop_task_count() == expected_task_count


def identify_part_run(directory, source):
    write_files(directory, {"user.py": PREAMBLE + source, "scale": "1", "study.yaml": PART_STUDY})
    study = load_study(str(directory / "study.yaml"), {})
    return identify_runs([study.create_run(study.rows[0], 0)])[0]


def test_worker_imports_code_again_after_its_input_changed(tmp_path):
    run = identify_part_run(tmp_path, CLASS_ATTRIBUTE_PLUGIN)
    write_files(tmp_path, {"scale": "2"})
    load_run_code(run)
    assert USER_CODE.load_callable("user.py:Part", tmp_path).scale == 2


@pytest.mark.parametrize(("plugin", "expected"), [("GPMPlugin(0.9)", 1), ("RetentionPlugin()", 2)])
def test_revision_follows_built_in_plugins_of_user_strategy(plugin, expected, tmp_path):
    source = "import avalanche_sparsegpm as sg\ndef Part(model, optimizer, plugins, **options):\n"
    source += f"    return Naive(model=model, optimizer=optimizer, plugins=[sg.{plugin}, *plugins], **options)"
    assert identify_part_run(tmp_path, source).revision == expected
