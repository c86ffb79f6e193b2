import json
import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avalanche_sparsegpm import benchmarks
from avalanche_sparsegpm.benchmarks.cifar100 import CLASSES
from avalanche_sparsegpm.benchmarks.loading.class_list import read_class_list
from avalanche_sparsegpm.study import sweep
from avalanche_sparsegpm.study.methods.registry import PARTS
from avalanche_sparsegpm.study.report import figures
from avalanche_sparsegpm.study.results.rows import read_rows
from avalanche_sparsegpm.study.run import checkpoints
from avalanche_sparsegpm.study.run.executors import Workers

from ..helpers import start_python, wait_for_success
from .commands import (
    SMALL_STUDY_ARGUMENTS,
    invoke_cli,
    read_results,
    read_scores,
    read_statuses,
    read_table,
    run_small_study,
)


def test_help_and_usage_errors_do_not_import_torch():
    program = (
        "import sys; from click.testing import CliRunner; from avalanche_sparsegpm.cli import main\n"
        "for line in ('run --help', 'list', 'run swiss-rol'): print(CliRunner().invoke(main, line).output)\n"
        "print('torch' in sys.modules)"
    )
    output = wait_for_success(start_python("-c", program))
    assert "--data-root" in output
    assert re.search(r"er-ace +er_memory", output)
    assert "Did you mean 'swiss-roll'" in output
    assert output.endswith("False\n")


@pytest.mark.slow
def test_run_writes_tables_events_and_figures(tmp_path):
    output = run_small_study("--methods", "gpm,gpm+k,gpm+k+hd,joint", out=tmp_path)
    assert re.search(r"ACC +BWT", output)
    assert "The ranking depends on the threshold, here 0.99" in output
    assert "\r" not in output, "the progress bar must be disabled without a TTY"
    assert [row["method"] for row in read_table(tmp_path)] == ["gpm", "gpm+k", "gpm+k+hd", "joint"]
    names = ("accuracy_curves", "accuracy_matrices", "decision_boundaries", "subspaces", "overlap")
    figure_files = {path.name for path in (tmp_path / "figures").iterdir()}
    assert figure_files == {f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")}
    assert len(list((tmp_path / "tensorboard").glob("*/seed0"))) == 4
    events = EventAccumulator(str(next((tmp_path / "tensorboard").glob("gpm-k-hd_*/seed0")))).Reload()
    assert len(events.Scalars("GPM/rank/fc2")) == len(events.Scalars("Accuracy/tasks_seen")) == 3
    assert len(events.Scalars("Loss/train")) == 6
    assert events.Histograms("Gates/winner_counts/relu1")


def test_result_file_records_run_measurements(tmp_path):
    run_small_study("--methods", "gpm+er", "--set", "free=fc3", "--set", "er_memory=90", out=tmp_path)
    (result,) = read_results(tmp_path)
    assert [len(row) for row in result["accuracy"]] == [1, 2, 3]
    assert (result["steps"], result["effective_batch_size"]) == (3 * 2 * 2, 128)
    assert (result["treatment"]["fc1.weight"], result["treatment"]["fc3.bias"]) == ("projected", "free")
    assert len(result["ranks"]["fc2"]) == 3
    buffer = 90 * (8 + 8)
    assert buffer < result["stored_bytes"] <= buffer + 4 * (3**2 + 17**2) + 100
    assert result["macs"] == 2 * 16 + 16 * 16 + 16 * 2
    assert {"torch", "avalanche-lib"} <= result["versions"].keys()
    assert str(tmp_path) not in json.dumps(result)


@pytest.mark.slow
def test_seeds_without_curves_have_same_scores_and_are_excluded_from_curves(tmp_path, training_spy):
    def run_and_read_accuracy(*arguments, status=0):
        run_small_study("--methods", "gpm+k+hd+er", "--seeds", "2", *arguments, out=tmp_path, status=status)
        return [result["accuracy"] for result in read_results(tmp_path)]

    complete, partial = run_and_read_accuracy("--set", "curve_seeds=1")
    assert [row.count(None) for row in complete + partial] == [0, 0, 0, 0, 1, 0]
    (curve,) = figures.plot_accuracy_curves(read_rows(tmp_path)).axes[0].lines
    assert list(curve.get_ydata()) == pytest.approx([sum(row) / len(row) for row in complete])
    training_spy.interrupt_at(0, MemoryError)
    assert run_and_read_accuracy("--set", "curve_seeds=1") == run_and_read_accuracy(status=1) == [complete, partial]
    _, repeated = run_and_read_accuracy()
    assert None not in repeated[1]
    assert (repeated[1][1], repeated[2]) == (partial[1][1], partial[2])


@pytest.mark.slow
def test_methods_share_initial_weights_data_and_order(tmp_path):
    methods = "naive,ewc,er,gem,agem,lwf,si,der,gpm,sgp,ridge,kron,hd,rd"
    run_small_study("--methods", methods, "--seeds", 2, "--experiences", 2, "--set", "er_memory=40", out=tmp_path)
    first_rows = {(seed, tuple(matrix[0])) for (_, seed), matrix in read_scores(tmp_path).items()}
    assert len(first_rows) == 2
    assert [row["n"] for row in read_table(tmp_path)] == ["2"] * 14


@pytest.mark.slow
def test_each_registered_part_runs_on_images(tmp_path, mnist_root):
    options = ["--experiences", 2, "--set", "model_options={sizes: [784, 40, 10]}", "--data-root", mnist_root]
    invoke_cli("run", "split-mnist", "--methods", ",".join(PARTS), *options, "--out", tmp_path)
    assert read_statuses(tmp_path) == ["finished"] * len(PARTS)
    assert not [notice for result in read_results(tmp_path) for notice in result["notices"] if "be measured" in notice]


@pytest.fixture(scope="module")
def image_root(tmp_path_factory, photos):
    root = tmp_path_factory.mktemp("images")
    breeds = read_class_list(Path(benchmarks.__file__).with_name("superdog40.tsv")).names
    for split in ("train", "test"):
        photos(root / split, [*CLASSES, *breeds], 2 if split == "train" else 1)
    return root


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "methods"),
    [
        ("permuted-mnist", "gpm+k+hd+er"),
        ("rotated-mnist", "ewc"),
        ("pairs-mnist", "joint"),
        ("cifar100-shift", "rd"),
        ("split-cifar100", "er+agem+k+hd"),
        ("superdog40", "gem"),
    ],
)
def test_each_benchmark_runs_with_default_model(benchmark, methods, tmp_path, mnist_root, image_root, monkeypatch):
    monkeypatch.setattr(
        checkpoints, "save_job_checkpoint", lambda *_: None
    )  # AlexNet checkpoints are large; other tests cover saving
    root = mnist_root if benchmark.endswith("mnist") else image_root
    options = ["--experiences", 2, "--epochs", 1, "--set", "agem_sample_size=4", "--set", "validation=0.5"]
    options += ["--set", "benchmark_options={train_size: 20}"] if benchmark == "rotated-mnist" else []
    invoke_cli("run", benchmark, "--methods", methods, *options, "--data-root", root, "--out", tmp_path)
    assert read_statuses(tmp_path) == ["finished"]


@pytest.mark.slow
def test_diverged_and_failed_runs_are_reported_and_others_continue(tmp_path, training_spy):
    def raise_out_of_memory(run, task):
        if run.method == "er" and task == 2:
            raise MemoryError("out of memory")

    study = tmp_path / "study.yaml"
    study.write_text("benchmark: swiss-roll\nmethods: [{method: gpm, lr: 1e12}, er, naive]")
    training_spy.before_task = raise_out_of_memory
    assert "MemoryError: out of memory" in invoke_cli(
        "run", study, *SMALL_STUDY_ARGUMENTS[1:], "--out", tmp_path, status=1
    )
    rows = [(row["status"], row["n"]) for row in read_table(tmp_path)]
    assert rows == [("1 diverged", "0"), ("1 failed", "0"), ("", "1")]
    training_spy.before_task, _ = lambda run, task: None, training_spy.pop_task_count()
    invoke_cli("run", study, *SMALL_STUDY_ARGUMENTS[1:], "--out", tmp_path, status=1)
    assert [row["status"] for row in read_table(tmp_path)] == ["1 diverged", "", ""]
    assert training_spy.pop_task_count() == 1


def test_repeated_warnings_are_truncated_in_output(tmp_path):
    plugin = """import warnings
from avalanche.core import SupervisedPlugin
from avalanche_sparsegpm import ProjectionNotice
class WarningPlugin(SupervisedPlugin):
    def after_training_epoch(self, strategy, **kwargs):
        warnings.warn(f"At step {strategy.clock.train_iterations}.", ProjectionNotice)
"""
    (tmp_path / "warning_plugin.py").write_text(plugin)
    output = run_small_study("--methods", f"{tmp_path / 'warning_plugin.py'}:WarningPlugin", out=tmp_path)
    assert output.count("At step") == 4
    assert "All 6 notices are in the result files" in output
    assert len(read_results(tmp_path)[0]["notices"]) == 6


def test_rejects_second_study_in_same_output_directory(tmp_path):
    with sweep.lock_output_directory(tmp_path, Workers()):
        assert "Another study is running" in run_small_study(out=tmp_path, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["unfinished"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["swiss-roll", "--methods", "gpm+kk"], "Unknown method 'kk'. Did you mean 'k'"),
        (["swiss-roll", "--methods", "gpm+ridge"], "only one of gpm and ridge"),
        (["swiss-roll", "--methods", "der+er"], "only one of der and er"),
        (["swiss-roll", "--set", "treshold=0.9"], "Did you mean 'threshold'"),
        (["swiss-roll", "--set", "threshold=2"], "threshold: Input should be less than or equal to 1, not 2"),
        (["swiss-roll", "--set", "optimizer=adan"], "Did you mean 'adam'"),
        (["swiss-roll", "--methods", "gpm+k", "--set", "k=9999"], "gpm+k: k=9999 exceeds the 512 units"),
        (["swiss-roll", "--set", "benchmark_options={nois: 1}"], "Did you mean 'noise'"),
        (["swiss-roll", "--set", "model_options={sizes: [3, 4, 2]}"], "does not fit the benchmark"),
        (["swiss-roll", "--set", "model=nowhere:net"], "cannot be imported"),
        (["swiss-roll", "--methods", "agem", "--set", "agem_sample_size=9"], "at least the number of experiences"),
        (["swiss-roll", "--set", "optimizer=adam", "--set", "momentum=0.9"], "only to the optimizer sgd"),
        (["swiss-roll", "--data-root", "."], "has no argument root"),
        (["swiss-roll", "--set", "augmentation=flip"], "need a benchmark of images"),
        (["swiss-roll", "--set", "benchmark_options={train_size: 1000000000}"], "Swiss Roll can have"),
        (["swiss-roll", "--set", "model_options={sizes: [2, 1000000, 1000000, 2]}"], "An MLP can have"),
        (["swiss-roll", "--seeds", 1000, "--methods", ",".join(["naive"] * 21)], "can have 20,000 runs"),
        (["swiss-roll", "--device", "gpu"], "The device 'gpu' cannot be used"),
        (["permuted-mnist", "--data-root", "nowhere"], "MNIST is not in"),
        (["superdog40"], "--data-root"),
        (["CORe50"], "needs a model too"),
        (["missing.yaml"], "No such file"),
    ],
)
def test_invalid_arguments_fail_before_training(arguments, message, tmp_path):
    assert message in invoke_cli("run", *arguments, "--out", tmp_path, status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [[], ["run"], ["tune"]])
def test_help_says_that_resuming_runs_code(command):
    assert "unpickles the checkpoints in the output directory, which runs code" in " ".join(
        invoke_cli(*command, "--help").split()
    )
