import pytest
import yaml

from ..commands import STUDY_HEADER, TINY_MODEL, invoke_cli, read_results, read_table, run_study_file, write_files

USER_SOURCE = """from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche_sparsegpm import Ridge

class Slow(SupervisedPlugin):
    def __init__(self, alpha=1.0):
        super().__init__()
        self.alpha = alpha
    def before_update(self, strategy, **kwargs):
        for parameter in strategy.model.parameters():
            parameter.grad *= self.alpha

class Rule(Ridge):
    pass

class Longer(Naive):
    def __init__(self, *, times, train_epochs, **training):
        super().__init__(train_epochs=times * train_epochs, **training)

class Unsaveable(SupervisedPlugin):
    def after_training_exp(self, strategy, **kwargs):
        self.numbers = (n for n in range(3))

def number():
    return 3
"""


@pytest.fixture
def run_methods(tmp_path):
    write_files(tmp_path, {"custom.py": USER_SOURCE})

    def run_methods(methods, *arguments, **options):
        return run_study_file(tmp_path, f"{STUDY_HEADER}{TINY_MODEL}lr: 0.5\nmethods: {methods}", *arguments, **options)

    return run_methods


@pytest.mark.parametrize(
    ("user_defined", "built_in"),
    [
        ("{method: custom.py:Slow, alpha: 0.25}", "{method: naive, lr: 0.125}"),
        ("{method: k+custom.py:Slow+gpm, options: {alpha: 0.25}}", "{method: gpm+k, lr: 0.125}"),
        ("{method: custom.py:Rule, strength: 3, samples: 9}", "{method: ridge, ridge_strength: 3, samples: 9}"),
        ("{method: gpm+custom.py:Longer, times: 3}", "{method: gpm, epochs: 6}"),
        ("{method: avalanche.training.plugins:EWCPlugin, ewc_lambda: 2}", "{method: ewc, ewc_lambda: 2}"),
    ],
)
def test_user_defined_part_matches_equivalent_built_in_method(user_defined, built_in, run_methods, tmp_path):
    run_methods(f"[{user_defined}]", out="user_defined")
    run_methods(f"[{built_in}]", out="built_in")
    (actual,), (expected,) = read_results(tmp_path / "user_defined"), read_results(tmp_path / "built_in")
    for key in ("accuracy", "steps", "boundary"):
        assert actual[key] == expected[key]


def test_user_defined_run_resumes_and_source_edit_reruns_only_its_row(run_methods, tmp_path, training_spy):
    training_spy.interrupt_at(1)
    run_methods("[custom.py:Slow, naive]", status=1)
    run_methods("[custom.py:Slow, naive]")
    assert training_spy.pop_task_count() == 4
    write_files(tmp_path, {"custom.py": USER_SOURCE.replace("*=", "/=")})
    run_methods("[custom.py:Slow, naive]")
    assert training_spy.pop_task_count() == 2
    assert [row["status"] for row in read_table(tmp_path / "out")] == ["outdated", "", ""]


def test_tunes_user_defined_grid_and_runs_tuned_study(run_methods, tmp_path):
    run_methods("[{method: gpm+custom.py:Slow, grid: {alpha: [0.5, 1]}}]", "--budget", 2, command="tune")
    assert sorted(result["run"]["options"]["alpha"] for result in read_results(tmp_path / "out/tuning")) == [0.5, 1]
    (chosen,) = yaml.safe_load((tmp_path / "out/tuned.yaml").read_text())["methods"]
    invoke_cli("run", tmp_path / "out/tuned.yaml")
    assert read_results(tmp_path / "out")[0]["run"]["options"] == chosen["options"]


def test_unpicklable_part_still_writes_result(run_methods, tmp_path):
    assert "cannot be resumed" in run_methods("custom.py:Unsaveable")
    assert [row["n"] for row in read_table(tmp_path / "out")] == ["1"]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ("custom.py:Slwo", "Did you mean 'Slow'"),
        ("[{method: custom.py:Slow, alpah: 1}]", "Unknown option 'alpah'. Did you mean 'alpha'"),
        ("[{method: custom.py:Slow, alpha: 1, options: {alpha: 2}}]", "'alpha' is given twice"),
        ("[{method: custom.py:Slow, samples: 5}]", "samples is a setting of rules"),
        ("[{method: naive, options: {alpha: 1}}]", "does not use options.alpha"),
        ("custom.py:Longer", "missing a required argument: 'times'"),
        ("custom.py:number", "must return a plugin, rule or strategy"),
        ("[{method: gpm+custom.py:Rule, strength: 1}]", "only one of gpm and custom.py:Rule"),
        ("other.py:Slow", "cannot be imported"),
    ],
)
def test_reports_invalid_user_defined_parts(methods, message, run_methods):
    assert message in run_methods(methods, status=1)
