"""Every built-in method part trains every built-in network, or is rejected before training if it needs one head."""

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from torch.utils.data import TensorDataset

from avalanche_sparsegpm import benchmarks
from avalanche_sparsegpm.benchmarks import models
from avalanche_sparsegpm.study.methods.registry import PARTS
from avalanche_sparsegpm.study.run import factories, training
from avalanche_sparsegpm.study.spec.study import Study

NETWORK_OPTIONS = {
    "MLP": {"sizes": [3 * 4 * 4, 8, 4]},
    "AlexNet": {"n_classes": 4},
    "MultiHeadAlexNet": {"n_tasks": 2, "n_classes": 2},
    "ResNet18": {"n_classes": 4, "widths": [4, 8], "blocks_per_stage": 1},
}
SINGLE_HEAD_ERRORS = {"der": "one head of a fixed size", "head": "needs a classifier", "frozen": "needs a classifier"}


@pytest.fixture(autouse=True)
def _narrow_alexnet(monkeypatch):
    monkeypatch.setattr(models, "_ALEXNET_WIDTHS", (4, 4, 4, 8))


def build_image_streams(network):
    size, is_multi_head = 32 if "AlexNet" in network else 4, network == "MultiHeadAlexNet"
    images = torch.randn(24, 3, size, size, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(images, torch.arange(24) % 4)
    dataset.targets = dataset.tensors[1].tolist()
    benchmark = nc_benchmark(
        dataset, dataset, 2, task_labels=is_multi_head, seed=0, class_ids_from_zero_in_each_exp=is_multi_head
    )
    return factories.Streams(list(benchmark.train_stream), [], list(benchmark.test_stream), [])


def train_part(part, network):
    model = {"model": f"avalanche_sparsegpm.benchmarks:{network}", "model_options": NETWORK_OPTIONS[network]}
    study = Study(benchmark="data.py:unused", methods=part, batch_size=6, agem_sample_size=4, **model)
    run, streams = study.create_run(study.rows[0], 0), build_image_streams(network)
    strategy = training.create_strategy(run, factories.build_model(run), "cpu")
    for tasks in training.list_stages(run, streams):
        training.run_stage(strategy, run, streams, tasks)
    training.measure_trained_model(strategy, run, streams)
    return training.get_recorder(strategy).record


def test_covers_every_built_in_network():
    assert set(NETWORK_OPTIONS) == {name for name in benchmarks.__all__ if isinstance(getattr(benchmarks, name), type)}


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORK_OPTIONS)
@pytest.mark.parametrize("part", PARTS)
def test_part_trains_network(part, network):
    if network == "MultiHeadAlexNet" and part in SINGLE_HEAD_ERRORS:
        with pytest.raises(ValueError, match=SINGLE_HEAD_ERRORS[part]):
            train_part(part, network)
        return
    record = train_part(part, network)
    assert len(record.accuracy[-1]) == 2
    assert record.steps >= (2 if part == "frozen" else 4)
    assert [notice for notice in record.notices if "could not be measured" in notice] == []
