"""A method with its own `model` or `model_options` shares a table with the others."""

from .commands import STUDY_HEADER, invoke_cli, read_results, read_table, run_study_file, write_files

MODEL_SOURCE = "from torch import nn\ndef make(bias=True): return nn.Sequential(nn.Linear(2, 2, bias))\n"
STUDY = f"""{STUDY_HEADER}model_options: {{sizes: [2, 8, 2]}}
seeds: 2
columns: acc, p, macs
compare_to: naive
methods:
  - naive
  - {{method: naive, model: net.py:make, model_options: {{bias: false}}}}
  - {{method: naive, label: Wide, model_options: {{sizes: [2, 16, 2]}}}}
"""


def test_rows_with_own_model_are_marked_compared_and_reused(tmp_path, training_spy):
    write_files(tmp_path, {"net.py": MODEL_SOURCE})
    run_study_file(tmp_path, STUDY)
    rows = [(row["method"], float(row["macs"]), bool(row["p"]), row["status"]) for row in read_table(tmp_path / "out")]
    assert rows == [
        ("naive", 32, False, ""),
        ("naive (model=net.py:make, bias=False)", 4, True, ""),
        ("Wide (model=avalanche_sparsegpm.benchmarks:MLP, sizes=[2, 16, 2])", 64, True, ""),
    ]
    training_spy.pop_task_count()
    write_files(tmp_path, {"net.py": MODEL_SOURCE + "EDIT = 1"})
    run_study_file(tmp_path, STUDY)
    assert training_spy.pop_task_count() == 4
    assert [row["status"] for row in read_table(tmp_path / "out")] == ["outdated", "", "", ""]


def test_tuned_study_keeps_own_model(tmp_path):
    write_files(tmp_path, {"net.py": MODEL_SOURCE})
    study = f"{STUDY_HEADER}methods: [{{method: naive, model: net.py:make}}]"
    run_study_file(tmp_path, study, "--budget", 1, command="tune")
    invoke_cli("run", tmp_path / "out/tuned.yaml", "--set", "model_options={sizes: [2, 8, 2]}")
    assert [result["macs"] for result in read_results(tmp_path / "out")] == [4]
