"""Stored study directories still report and resume, and replay checkpoints find their samples."""

import shutil

import pytest
from avalanche.checkpointing import maybe_load_checkpoint

from avalanche_sparsegpm.study import report
from avalanche_sparsegpm.study.run import training
from tests.benchmarks.sources import make_replay_strategy, write_sources
from tests.helpers import compute_relative_error
from tests.study.commands import invoke_cli, read_results, read_scores, read_table

from .fixture_files import FIXTURE_DIRECTORY, VERSIONS_SINCE_2, get_fixture_path, load_fixture
from .study_fixtures import REPLAY_BENCHMARKS, STUDY_METHODS, train_replay_task

pytestmark = pytest.mark.parametrize("version", VERSIONS_SINCE_2)


@pytest.fixture(scope="module")
def data_parent(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    write_sources(directory / "data")
    return directory


@pytest.fixture
def training_calls(monkeypatch):
    """One entry for each experience that a study trains. Figures are not drawn."""
    calls, train = [], training.run_stage
    monkeypatch.setattr(training, train.__name__, lambda *arguments: calls.append(train(*arguments)))
    monkeypatch.setattr(report, report.draw_figures.__name__, lambda *_: None)
    return calls


@pytest.mark.parametrize("name", REPLAY_BENCHMARKS)
def test_replay_checkpoint_resumes(name, version, data_parent, monkeypatch):
    monkeypatch.chdir(data_parent)  # the checkpoints refer to ./data
    resumed, experience_count = maybe_load_checkpoint(
        make_replay_strategy(), get_fixture_path(f"replay-{name}", version)
    )
    assert experience_count == 1
    assert (
        compute_relative_error(train_replay_task(resumed, name, 1), load_fixture("replay-continued", version)[name])
        < 1e-5
    )


def copy_finished_study(name, version, tmp_path):
    study = FIXTURE_DIRECTORY / f"v{version}-{name}"
    return study, shutil.copytree(study / "finished", tmp_path / "out", ignore=shutil.ignore_patterns("table.*"))


@pytest.mark.parametrize("name", STUDY_METHODS)
def test_finished_study_is_reported_whole(name, version, tmp_path, training_calls):
    study, output_directory = copy_finished_study(name, version, tmp_path)
    output = invoke_cli("report", output_directory)
    assert read_table(output_directory) == read_table(study / "finished")
    assert ("earlier revision of their method: retain; ridge+head." in output) == (name == "study-retention")


def test_finished_study_is_not_trained_again(version, tmp_path, training_calls):
    study, output_directory = copy_finished_study("study", version, tmp_path)
    invoke_cli("run", study / "study.yaml", "--out", output_directory)
    assert training_calls == []
    assert read_results(output_directory) == read_results(study / "finished")


@pytest.mark.slow
def test_study_checkpoints_resume_to_stored_results(version, tmp_path, training_calls):
    study = FIXTURE_DIRECTORY / f"v{version}-study"
    shutil.copytree(study / "checkpoints", tmp_path / "unfinished")
    invoke_cli("run", study / "study.yaml", "--out", tmp_path)
    assert len(training_calls) == len(STUDY_METHODS["study"])
    assert read_scores(tmp_path) == read_scores(study / "finished")


@pytest.mark.slow
def test_revised_method_is_trained_in_a_new_row_and_old_rows_are_outdated(version, tmp_path, training_calls):
    study, output_directory = copy_finished_study("study-retention", version, tmp_path)
    shutil.copytree(study / "checkpoints", output_directory / "unfinished")  # these must not be resumed
    for _ in range(2):
        invoke_cli("run", study / "study.yaml", "--methods", "retain", "--out", output_directory)
    assert len(training_calls) == 3
    assert [(row["method"], row["n"], row["status"]) for row in read_table(output_directory)] == [
        ("retain (revision=1)", "1", "outdated"),
        ("ridge+head", "1", "outdated"),
        ("retain (revision=2)", "1", ""),
    ]
    assert all(result in read_results(output_directory) for result in read_results(study / "finished"))
