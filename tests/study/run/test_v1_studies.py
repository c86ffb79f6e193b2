"""Version-1 output directories can be reported, and their unfinished runs resume."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.dry_run import identify_runs
from avalanche_sparsegpm.study.run import legacy_run_names
from avalanche_sparsegpm.study.run.legacy_run_names import apply_stored_names

from ..commands import invoke_cli, read_results, read_scores, read_table

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "stored" / "v1-study"
STUDY_ARGUMENTS = [FIXTURE_DIRECTORY / "study.yaml", "--set", "kron_strength=10"]  # the version-1 default


def read_tokens(path):
    return path.read_text(encoding="utf-8").split()


def test_report_reproduces_stored_tables(tmp_path):
    output_directory = shutil.copytree(
        FIXTURE_DIRECTORY / "finished", tmp_path / "out", ignore=shutil.ignore_patterns("table.*")
    )
    invoke_cli("report", output_directory)
    assert read_table(output_directory) == read_table(FIXTURE_DIRECTORY / "finished")
    for name in ("table.md", "table.tex"):
        assert read_tokens(output_directory / name) == read_tokens(FIXTURE_DIRECTORY / "finished" / name)


def test_finished_runs_are_not_repeated(tmp_path, training_spy):
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / "finished", tmp_path / "out")
    invoke_cli("run", *STUDY_ARGUMENTS, "--out", output_directory)
    assert (training_spy.pop_task_count(), read_results(output_directory)) == (
        0,
        read_results(FIXTURE_DIRECTORY / "finished"),
    )


@pytest.mark.slow
def test_checkpoints_resume_to_stored_results(tmp_path, training_spy, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURE_DIRECTORY / "checkpoints", tmp_path / "resumed" / "unfinished")
    completed_count = sum(int(path.read_text()) for path in FIXTURE_DIRECTORY.glob("checkpoints/*/progress"))
    invoke_cli("run", *STUDY_ARGUMENTS, "--out", "resumed")
    assert training_spy.pop_task_count() == 4 * 3 - completed_count
    resumed, expected = read_scores(tmp_path / "resumed"), read_scores(FIXTURE_DIRECTORY / "finished")
    assert len(resumed.keys() & expected.keys()) == 2
    assert sorted(resumed.values()) == sorted(expected.values())
    assert [path.name for path in tmp_path.iterdir()] == ["resumed"]


def test_legacy_run_is_reused_only_if_newer_than_data_files(tmp_path, mnist_root):
    name = "gpm_5fb64980fd"  # the version-1 name of this run
    study = load_study("permuted-mnist", {"methods": "gpm", "experiences": 2, "data_root": mnist_root})
    runs = identify_runs([study.create_run(study.rows[0], 0)])
    (checkpoint := tmp_path / "unfinished" / f"{name}_seed0" / "checkpoint.pt").parent.mkdir(parents=True)
    checkpoint.touch()
    assert apply_stored_names(runs, tmp_path)[0].group == name
    os.utime(checkpoint, (0, 0))
    assert apply_stored_names(runs, tmp_path)[0].group != name


def test_legacy_run_with_changed_behavior_is_repeated(tmp_path, monkeypatch):
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / "finished", tmp_path / "out")
    study = load_study(str(STUDY_ARGUMENTS[0]), {"kron_strength": 10})
    runs = identify_runs([study.create_run(row, 0) for row in study.rows])
    monkeypatch.setattr(legacy_run_names, "PRESETS", {runs[0].benchmark: SimpleNamespace(sized_model=True)})
    reused = {run.method: run.stored_group is not None for run in apply_stored_names(runs, output_directory)}
    assert reused == {method: not {"gpm", "kron"} & set(method.split("+")) for method in reused}
    assert len(set(reused.values())) == 2
