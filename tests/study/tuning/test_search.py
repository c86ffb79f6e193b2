import math

import pytest
import yaml

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.tuning.axes import build_axes
from avalanche_sparsegpm.study.tuning.search import MethodSearch, Trial

from ..commands import SMALL_STUDY_ARGUMENTS, invoke_cli, read_results


def run_search(entry, score, budget):
    study = load_study("permuted-mnist", {"methods": [entry]})
    search = MethodSearch(study.rows[0], build_axes(study, study.rows[0]), budget)
    points = search.propose_initial_points()
    while points:
        search.trials += [Trial(point, score(**point)) for point in points]
        points = list(filter(None, [search.propose_next_point()]))
    return search


def make_unimodal_score(best_lambda, best_lr):
    return lambda ewc_lambda, lr: -abs(math.log(ewc_lambda / best_lambda)) - abs(math.log(lr / best_lr))


def test_search_extends_grid_and_varies_learning_rate():
    search = run_search(
        {"method": "ewc", "grid": {"ewc_lambda": [1, 10]}}, make_unimodal_score(1000, 0.0125), budget=12
    )
    assert (search.best.point, search.list_boundary_settings()) == ({"ewc_lambda": 1000, "lr": 0.0125}, [])
    assert len({str(trial.point) for trial in search.trials}) == len(search.trials) == 12


def test_reports_best_value_at_grid_boundary():
    assert run_search({"method": "ewc"}, make_unimodal_score(1e30, 0.05), budget=8).list_boundary_settings() == [
        "ewc_lambda"
    ]


def test_single_value_fixes_setting_and_costly_settings_stay_in_grid():
    grid = {"lr": [0.1], "epochs": [1, 2], "ewc_lambda": [1, 10]}
    search = run_search({"method": "ewc", "grid": grid}, lambda epochs, **_: epochs, budget=10)
    assert {(trial.point["lr"], trial.point["epochs"]) for trial in search.trials} == {(0.1, 1), (0.1, 2)}


@pytest.mark.parametrize("direction", [1, -1])
def test_thresholds_stay_in_range_and_are_rounded(direction):
    search = run_search({"method": "gpm", "grid": {"lr": [0.1]}}, lambda threshold, lr: direction * threshold, budget=8)
    values = [trial.point["threshold"] for trial in search.trials]
    assert len(set(values)) == 8
    assert all(0 < value < 1 and len(str(value)) <= 8 for value in values)


def test_learning_rate_decreases_after_divergence():
    search = run_search({"method": "naive"}, lambda lr: None if lr > 0.01 else lr, budget=5)
    assert search.best.point == {"lr": 0.00625}


def test_large_grid_is_subsampled():
    grid = {name: [0.1 * n for n in range(1, 10)] for name in ("lr", "momentum", "weight_decay", "threshold")}
    assert len(run_search({"method": "gpm", "grid": grid}, lambda **_: 0, budget=6).trials) == 6


@pytest.mark.slow
def test_methods_get_equal_trials_on_validation_data_and_tuned_study_runs(tmp_path, training_spy):
    methods = "methods=[{method: gpm, grid: {threshold: [0.5, 0.9, 0.99]}}, ewc, naive, {method: er, tune: false}]"
    arguments = ["tune", *SMALL_STUDY_ARGUMENTS, "--experiences", 2, "--set", methods, "--budget", 4, "--out", tmp_path]
    invoke_cli(*arguments)
    trials = read_results(tmp_path / "tuning")
    assert sorted(result["run"]["method"] for result in trials) == ["ewc"] * 4 + ["gpm"] * 4 + ["naive"] * 4
    assert all(
        round(score) % 10 == 0 for result in trials for score in result["accuracy"][-1]
    )  # 10 validation samples per task
    assert len({result["run"]["settings"]["lr"] for result in trials if result["run"]["method"] == "ewc"}) > 1
    invoke_cli(*arguments)
    assert training_spy.pop_task_count() == 12 * 2
    tuned = yaml.safe_load((tmp_path / "tuned.yaml").read_text())["methods"][0]
    gpm_trials = [
        (result["run"]["settings"], sum(result["accuracy"][-1])) for result in trials if "gpm" in result["group"]
    ]
    sums = {(settings["threshold"], settings["lr"]): total for settings, total in gpm_trials}
    assert sums[tuned["threshold"], tuned["lr"]] == max(sums.values())
    invoke_cli("run", tmp_path / "tuned.yaml")
    assert [result["run"]["scored_on"] for result in read_results(tmp_path)] == ["test"] * 4
