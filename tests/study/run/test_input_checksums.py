"""A stored result is reused if and only if the run's inputs are unchanged."""

import json
import shutil

import pytest
import torch
from PIL import Image

from avalanche_sparsegpm.study.run.source_files import find_sources

from ..commands import STUDY_HEADER, invoke_cli, read_results, read_table, run_small_study, run_study_file, write_files

MODEL_SOURCE = "from torch import nn\ndef make(): return nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))\n"
DATA_SOURCE = """import pathlib, torch
from tests.helpers import build_benchmark
def make():
    x = torch.load(pathlib.Path(__file__).with_name("x.pt"))
    return build_benchmark([(x, torch.arange(len(x)) % 2)])
"""


def test_skips_finished_runs_and_separates_changed_settings(tmp_path, training_spy):
    run_small_study("--methods", "gpm", out=tmp_path)
    run_small_study("--methods", "GPM", "--set", "alpha=2", out=tmp_path)  # gpm does not read alpha
    assert training_spy.pop_task_count() == 3
    run_small_study("--methods", "gpm", "--set", "threshold=0.5", out=tmp_path)
    rows = [(row["method"], row["n"]) for row in read_table(tmp_path)]
    assert rows == [("gpm (threshold=0.99)", "1"), ("gpm (threshold=0.5)", "1")]


@pytest.mark.parametrize(
    ("model", "edited", "other_files"),
    [
        ("torch_net.py:make", "torch_net.py", {}),
        ("net.py:make", "blocks.py", {"net.py": "from blocks import make"}),
        ("net.py:make", "late.py", {"net.py": "def make():\n    import late\n    return late.make()"}),
        ("net.py:make", "named.py", {"net.py": "import importlib\nmake = importlib.import_module('named').make"}),
        ("nets.top:make", "nets/deep.py", {"nets/__init__.py": "", "nets/top.py": "from .deep import make"}),
    ],
)
def test_edit_to_imported_user_code_creates_new_row(model, edited, other_files, tmp_path, training_spy):
    study = f"{STUDY_HEADER}model: {model}\nmethods: naive"
    write_files(tmp_path, other_files | {edited: MODEL_SOURCE + "EDIT = 1"})
    run_study_file(tmp_path, study)
    run_study_file(tmp_path, study)
    assert training_spy.pop_task_count() == 2
    write_files(tmp_path, {edited: MODEL_SOURCE + "EDIT = 2"})  # changes the source but not the model
    run_study_file(tmp_path, study)
    assert training_spy.pop_task_count() == 2
    assert [row["status"] for row in read_table(tmp_path / "out")] == ["outdated", ""]


@pytest.mark.parametrize(
    ("directory", "metadata_files", "installed"),
    [
        ("other/site-packages", {}, True),
        ("target", {"big-1.dist-info/RECORD": "big/__init__.py,,\n"}, True),
        ("target", {"small-1.dist-info/RECORD": "small.py,,\n"}, False),
        ("checkout", {"big.egg-info/SOURCES.txt": "big/__init__.py\n"}, False),
    ],
)
def test_installed_packages_are_not_scanned_for_imports(directory, metadata_files, installed, tmp_path, monkeypatch):
    write_files(tmp_path, {"study/net.py": "import big"})
    write_files(tmp_path / directory, metadata_files | {"big/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path / directory)
    sources = find_sources("net.py", tmp_path / "study")
    assert sources.installed == ({tmp_path / directory / "big"} if installed else set())
    assert len(sources.files) == (1 if installed else 2)


def test_reloads_edited_user_code(tmp_path):
    for width in "89":  # same file size and same mtime second
        write_files(tmp_path, {"net.py": "from blocks import make", "blocks.py": MODEL_SOURCE.replace("8", width)})
        run_study_file(tmp_path, f"{STUDY_HEADER}model: net.py:make\nmethods: naive")
    assert {result["macs"] for result in read_results(tmp_path / "out")} == {32, 36}


def test_user_modules_with_same_file_name_do_not_collide(tmp_path):
    data = "from avalanche_sparsegpm.benchmarks import swiss_roll\ndef make(): return swiss_roll(1, train_size=8)"
    write_files(tmp_path, {"a/parts.py": data, "b/parts.py": MODEL_SOURCE})
    run_study_file(tmp_path, "benchmark: a/parts.py:make\nmodel: b/parts.py:make\nmethods: naive")
    assert read_results(tmp_path / "out")[0]["macs"] == 32


@pytest.mark.parametrize("statement", ["model[0].bias.data[0] = value", "model.insert(2, nn.Dropout(value))"])
def test_checksum_covers_values_that_model_reads_from_file(statement, tmp_path, training_spy):
    read_source = f"def tuned():\n    model, value = make(), float(open({str(tmp_path / 'value')!r}).read())\n"
    write_files(tmp_path, {"net.py": f"{MODEL_SOURCE}{read_source}    {statement}\n    return model"})
    for value, expected_task_count in (("0.1", 2), ("0.10", 0), ("0.1001", 2)):
        write_files(tmp_path, {"value": value})
        run_study_file(tmp_path, f"{STUDY_HEADER}model: net.py:tuned\nmethods: naive")
        assert training_spy.pop_task_count() == expected_task_count


def test_checksum_covers_small_change_to_one_sample(tmp_path, training_spy):
    write_files(tmp_path, {"data.py": DATA_SOURCE, "net.py": MODEL_SOURCE})
    x = torch.randn(50, 2) / 1000
    for change, expected_task_count in ((0, 1), (0, 0), (1e-7, 1)):
        x[37, 1] += change
        torch.save(x, tmp_path / "x.pt")
        run_study_file(tmp_path, "benchmark: data.py:make\nmodel: net.py:make\nmethods: naive")
        assert training_spy.pop_task_count() == expected_task_count


def test_checksum_covers_single_pixel(tmp_path, photos, training_spy):
    photos(tmp_path / "data", "ab", 20, 4)
    write_files(tmp_path, {"classes.csv": "class,label,task\na,0,1\nb,1,1"})
    study = (
        "benchmark: avalanche_sparsegpm.benchmarks:image_folder_shift\ndata_root: data\nimage_size: 4\n"
        "benchmark_options: {classes: classes.csv}\nmethods: naive\n"
        "model: avalanche_sparsegpm.benchmarks:MLP\nmodel_options: {sizes: [48, 2]}"
    )
    assert "Read 40 images" in run_study_file(tmp_path, study)
    image = Image.open(path := tmp_path / "data/b/13.png")
    image.putpixel((1, 2), (0, 0, 0))
    image.save(path)
    run_study_file(tmp_path, study)
    assert training_spy.pop_task_count() == len(read_results(tmp_path / "out")) == 2


@pytest.mark.parametrize("benchmark", ["permuted-mnist", "PermutedMNIST"])
def test_checksum_depends_on_data_content_and_not_path(benchmark, tmp_path, mnist_root):
    def run_and_count_results(root):
        options = ["--methods", "naive", "--experiences", 1, "--set", "model_options={sizes: [784, 10]}"]
        invoke_cli("run", benchmark, *options, "--data-root", root, "--out", tmp_path / "out")
        return len(read_results(tmp_path / "out"))

    assert (
        run_and_count_results(mnist_root) == run_and_count_results(shutil.copytree(mnist_root, tmp_path / "moved")) == 1
    )
    images = tmp_path / "moved/MNIST/raw/train-images-idx3-ubyte"
    content = bytearray(images.read_bytes())
    content[-900] ^= 1
    images.write_bytes(content)
    assert run_and_count_results(tmp_path / "moved") == 2


def test_change_affecting_one_seed_reruns_it_and_archives_old_result(tmp_path, training_spy):
    read_source = f"float(open({str(tmp_path / 'noise')!r}).read())"
    data = "from avalanche_sparsegpm.benchmarks import *\n"
    data += f"def make(seed): return swiss_roll(1, noise=seed * {read_source})"
    for noise, expected_task_count in (("1", 2), ("2", 1)):
        write_files(tmp_path, {"data.py": data, "net.py": MODEL_SOURCE, "noise": noise})
        run_study_file(tmp_path, "benchmark: data.py:make\nmodel: net.py:make\nmethods: naive\nseeds: 2")
        assert training_spy.pop_task_count() == expected_task_count
    assert len(list((tmp_path / "out/outdated").iterdir())) == 1


def test_rejects_nondeterministic_data(tmp_path):
    data = "import os, avalanche_sparsegpm as sg\n"
    data += "def make(): return sg.benchmarks.swiss_roll(1, seed=int.from_bytes(os.urandom(4)))"
    write_files(tmp_path, {"data.py": data, "net.py": MODEL_SOURCE})
    output = run_study_file(tmp_path, "benchmark: data.py:make\nmodel: net.py:make\nmethods: naive", status=1)
    assert "The data are not the same as when the study started" in output


@pytest.mark.parametrize(("value", "expected_task_count"), [(0.0, 0), (0.001, 3)])
def test_missing_stored_setting_is_treated_as_default(value, expected_task_count, tmp_path, training_spy):
    run_small_study("--methods", "gpm", out=tmp_path)
    (path,) = (tmp_path / "runs").iterdir()
    stored = json.loads(path.read_text()) | {"group": "gpm_0123456789"}
    del stored["run"]["settings"]["threshold_growth"]
    path.rename(path.with_name("gpm_0123456789_seed0.json")).write_text(json.dumps(stored))
    training_spy.pop_task_count()
    run_small_study("--methods", "gpm", "--set", f"threshold_growth={value}", out=tmp_path)
    assert training_spy.pop_task_count() == expected_task_count


@pytest.mark.parametrize("argument", ["root", "dataset_root"])
def test_data_root_is_passed_to_user_function(argument, tmp_path):
    data = f"import avalanche_sparsegpm as sg\ndef make({argument}=None):\n    ({argument} / 'seen').touch()\n"
    write_files(tmp_path, {"data.py": data + "    return sg.benchmarks.swiss_roll(1)", "net.py": MODEL_SOURCE})
    run_study_file(tmp_path, "benchmark: data.py:make\nmodel: net.py:make\nmethods: naive", "--data-root", tmp_path)
    assert (tmp_path / "seen").exists()
