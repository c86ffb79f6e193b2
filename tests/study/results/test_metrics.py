import pytest

from avalanche_sparsegpm.study.results import metrics

from ..commands import read_results, run_small_study

MATRIX = [[90], [94, 95], [60, 85, 98]]


def test_metrics_match_closed_form():
    assert metrics.compute_final_accuracy(MATRIX) == 81
    assert metrics.compute_backward_transfer(MATRIX) == ((60 - 90) + (85 - 95)) / 2
    assert metrics.compute_forgetting(MATRIX) == ((94 - 60) + (95 - 85)) / 2
    assert metrics.compute_incremental_accuracy(MATRIX) == (90 + 94.5 + 81) / 3
    assert metrics.compute_learning_accuracy(MATRIX) == (90 + 95 + 98) / 3
    assert metrics.compute_forward_transfer([30, 10], [10, 20]) == 5


def test_missing_evaluations_give_none_or_raise():
    joint, partial = [[70, 80]], [[90], [None, 95], [60, 85, 98]]
    for metric in (metrics.compute_forgetting, metrics.compute_incremental_accuracy):
        assert (metric(joint), metric(partial)) == (None, None)
    assert (metrics.compute_backward_transfer(joint), metrics.compute_learning_accuracy(joint)) == (None, None)
    with pytest.raises(ValueError, match="Task 1 was not evaluated after task 1"):
        metrics.compute_backward_transfer([[90], [80], [60, 85, 98]])
    with pytest.raises(ValueError, match="Task 2 was not evaluated after task 2"):
        metrics.compute_final_accuracy([[90], [80, 95], [60, 85]])


def test_forward_transfer_is_opt_in_and_does_not_change_accuracy(tmp_path):
    run_small_study("--methods", "gpm+k+hd", out=tmp_path)
    (default,) = read_results(tmp_path)
    run_small_study("--methods", "gpm+k+hd", "--columns", "acc,fwt", out=tmp_path)
    (measured,) = read_results(tmp_path)
    assert (default["untrained"], len(measured["untrained"]), measured["accuracy"]) == ([], 2, default["accuracy"])
    assert measured["before_training"] != measured["untrained"]
    run_small_study("--methods", "naive", "--columns", "fwt", "--set", "lr=1e-30", out=tmp_path / "untrained")
    (untrained,) = read_results(tmp_path / "untrained")
    assert untrained["before_training"] == untrained["untrained"] == untrained["accuracy"][-1][1:]
