import inspect

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, classic

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.dry_run import identify_runs
from avalanche_sparsegpm.study.run.factories import build_streams
from avalanche_sparsegpm.study.spec.benchmark_presets import CLASSIC_PACKAGE, PRESETS

from ...helpers import build_benchmark
from ..commands import invoke_cli, read_results, write_files

POOLING_MODEL_SOURCE = """from torch import nn
def make(channels): return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 10))
"""


def build_benchmark_streams(benchmark, root, **settings):
    study = load_study(benchmark, {"data_root": root, "experiences": 1, "methods": "naive"} | settings)
    return build_streams(study.create_run(study.rows[0], 0), "cpu")


def test_each_classic_benchmark_has_a_preset():
    classic_names = {name for name, value in vars(classic).items() if inspect.isfunction(value) and name[0].isupper()}
    preset_names = {name for name, preset in PRESETS.items() if preset.benchmark == f"{CLASSIC_PACKAGE}:{name}"}
    assert preset_names == classic_names


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", ["SplitMNIST", "rotatedmnist"])
def test_classic_benchmark_is_tuned_and_run_by_name(benchmark, tmp_path, mnist_root):
    options = ["--experiences", 2, "--methods", "gpm,der", "--set", "model_options={sizes: [784, 8, 10]}"]
    invoke_cli("tune", benchmark, *options, "--budget", 1, "--data-root", mnist_root, "--out", tmp_path)
    invoke_cli("run", tmp_path / "tuned.yaml")
    assert [len(result["accuracy"]) for result in read_results(tmp_path)] == [2, 2]


def test_single_test_set_is_split_by_class(monkeypatch):
    def make_core50(dataset_root):
        labels = torch.arange(12) % 4
        data = build_benchmark([(labels[:, None].float(), labels)]).train_stream[0].dataset
        return benchmark_from_datasets(train=[data.subset([0, 1]), data.subset([2, 3])], test=[data])

    monkeypatch.setattr(classic, "CORe50", make_core50)
    streams = build_benchmark_streams("core50", ".", experiences=2, model="torch.nn:Identity")
    assert [sorted(int(sample[0]) for sample in e.dataset) for e in streams.scored] == [
        [0] * 3 + [1] * 3,
        [2] * 3 + [3] * 3,
    ]


@pytest.mark.parametrize("benchmark", ["split-mnist", "SplitMNIST"])
def test_image_size_and_normalization_override_benchmark_defaults(benchmark, mnist_root):
    def load_first_image(**settings):
        return build_benchmark_streams(benchmark, mnist_root, **settings).scored[0].dataset.eval()[0][0]

    pixels = load_first_image(normalization="none")
    torch.testing.assert_close((pixels - 0.1307) / 0.3081, load_first_image())
    torch.testing.assert_close(load_first_image(normalisation={"mean": 0.5, "std": 0.25}), (pixels - 0.5) / 0.25)
    torch.testing.assert_close(load_first_image(normalization="imagenet")[2], (pixels[0] - 0.406) / 0.225)
    assert load_first_image(image_size=14).shape == (1, 14, 14)


def test_augmentation_applies_only_in_training(mnist_root):
    original = build_benchmark_streams("split-mnist", mnist_root).train[0].dataset[0][0]
    dataset = build_benchmark_streams("split-mnist", mnist_root, augmentation="flip").train[0].dataset
    augmented = [dataset.train()[0][0] for _ in range(20)]
    assert {(torch.equal(x, original), torch.equal(x, original.flip(2))) for x in augmented} == {
        (True, False),
        (False, True),
    }
    assert all(torch.equal(dataset.eval()[0][0], original) for _ in range(20))


def test_run_accepts_all_image_settings(tmp_path, mnist_root, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"net.py": POOLING_MODEL_SOURCE})
    settings = ["model=net.py:make", "model_options={channels: 3}", "image_size=8", "normalization=imagenet"]
    options = [
        argument for setting in (*settings, "augmentation=crop, resized-crop") for argument in ("--set", setting)
    ]
    invoke_cli("run", "split-mnist", "--methods", "gpm+er", "--experiences", 2, "--data-root", mnist_root, *options)
    assert read_results(tmp_path / "results/split-mnist")[0]["run"]["images"]["image_size"] == 8


@pytest.mark.slow
def test_timm_model_sets_default_image_size_and_normalization(mnist_root):
    timm = pytest.importorskip("timm")

    def resolve_image_settings(**settings):
        overrides = {"data_root": mnist_root, "experiences": 1, "methods": "naive", "model": "timm:test_resnet"}
        study = load_study("split-mnist", overrides | settings)
        (run,) = identify_runs([study.create_run(study.rows[0], 0)])
        return run.images, build_streams(run, "cpu").train[0].dataset[0][0].shape

    config = timm.create_model("test_resnet").pretrained_cfg
    image_settings, shape = resolve_image_settings()
    assert (shape, tuple(image_settings["normalization"]["std"])) == (config["input_size"], config["std"])
    assert resolve_image_settings(image_size=32)[1] == (3, 32, 32)
