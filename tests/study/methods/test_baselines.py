import pickletools
import zipfile

import pytest
import torch
from avalanche.training.plugins import GEMPlugin

from avalanche_sparsegpm.study.methods.avalanche_variants import GEM
from avalanche_sparsegpm.study.run import checkpoints

from ..commands import read_results, run_small_study, run_study_file, write_files

# The second task has two new classes, or the same inputs with their labels swapped.
BLOBS_SOURCE = """import torch
from tests.helpers import build_benchmark
def make(new_classes):
    centres, labels = torch.randn(4, 8) + 1.5, torch.arange(96) % 2
    points = [centres[labels + 2 * task * new_classes] + torch.randn(96, 8) / 4 for task in (0, 1)]
    return build_benchmark([(points[0], labels), (points[1], labels + 2 if new_classes else 1 - labels)])
"""
STUDY = """benchmark: blobs.py:make
model: avalanche_sparsegpm.benchmarks:MLP
model_options: {sizes: [8, 32, 4]}
epochs: 6
batch_size: 16
"""


def test_gem_solver_matches_avalanche():
    variant, stock, gradient = GEM(1, 0.5), GEMPlugin(1, 0.5), torch.randn(30)
    variant.G = stock.G = torch.randn(5, 30) / 4
    assert torch.allclose(variant.solve_quadprog(gradient), stock.solve_quadprog(gradient), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "new_classes", "stored_bytes"),
    [
        ("method: lwf, lwf_alpha: 5", False, 4 * 420),
        ("method: si, si_lambda: 100", False, 2 * 4 * 420),
        ("method: DER++, er_memory: 8", True, 8 * (4 * 8 + 8 + 4 * 4)),  # a buffer smaller than a batch
        ("method: er-ace, er_memory: 8", True, 8 * (4 * 8 + 8)),
    ],
)
def test_baselines_forget_less_than_naive_and_report_stored_bytes(entry, new_classes, stored_bytes, tmp_path):
    write_files(tmp_path, {"blobs.py": BLOBS_SOURCE})
    run_study_file(tmp_path, f"{STUDY}benchmark_options: {{new_classes: {new_classes}}}\nmethods: [naive, {{{entry}}}]")
    baseline, naive = sorted(read_results(tmp_path / "out"), key=lambda result: result["run"]["method"] == "naive")
    assert baseline["accuracy"][1][0] > naive["accuracy"][1][0] + 30
    assert baseline["stored_bytes"] == stored_bytes


@pytest.mark.slow
@pytest.mark.parametrize("method", ["der", "er", "agem"])
def test_checkpoint_does_not_pickle_objects_per_old_sample(method, tmp_path, monkeypatch):
    opcode_counts = []

    def save_and_count_opcodes(strategy, job, completed_count):
        save(strategy, job, completed_count)
        with zipfile.ZipFile(job.checkpoint_path) as archive:
            opcode_counts.append(sum(1 for _ in pickletools.genops(archive.read("archive/data.pkl"))))

    save = checkpoints.save_job_checkpoint
    monkeypatch.setattr(checkpoints, "save_job_checkpoint", save_and_count_opcodes)
    buffer_options = ["--set", "er_memory=4"] if method != "agem" else ["--set", "agem_patterns=2"]
    dataset_options = [
        "--set",
        "benchmark_options={train_size: 2000, test_size: 64}",
        "--experiences",
        4,
        "--epochs",
        1,
    ]
    run_small_study("--methods", method, *buffer_options, *dataset_options, out=tmp_path)
    assert opcode_counts[3] - opcode_counts[2] < 2000
