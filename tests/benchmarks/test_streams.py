import pickle

import pytest
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.evaluation.metrics import accuracy_metrics, confusion_matrix_metrics
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST

from avalanche_sparsegpm.benchmarks import MLP, permuted_mnist, swiss_roll
from avalanche_sparsegpm.benchmarks.mnist_permuted import _PermutedImages

from ..helpers import STOCK_PLUGINS, build_strategy


def collate_dataset(dataset):
    return dataset.collate_fn([dataset[index] for index in range(len(dataset))])


def recover_permutation(unpermuted, permuted):
    """Returns the source index of each permuted pixel."""
    return torch.cdist(
        collate_dataset(permuted.dataset)[0].flatten(1).T, collate_dataset(unpermuted.dataset)[0].flatten(1).T
    ).argmin(1)


def test_permutations_are_distinct_shared_by_streams_and_seeded(mnist_root):
    def list_permutations(seed, name):
        stream = permuted_mnist(4, seed=seed, root=mnist_root, validation=0.2).streams[name]
        return [tuple(recover_permutation(stream[0], experience).tolist()) for experience in stream]

    first = list_permutations(0, "train")
    assert len(set(first)) == 4
    assert all(sorted(order) == list(range(784)) for order in first)
    assert first == list_permutations(0, "test") == list_permutations(0, "valid")
    assert set(first) & set(list_permutations(1, "train")) == {first[0]}


def test_first_task_is_normalized_mnist_and_task_labels_are_zero(mnist_root):
    benchmark, raw = permuted_mnist(3, root=mnist_root), MNIST(mnist_root)
    x, y, _ = collate_dataset(benchmark.train_stream[0].dataset)
    assert torch.allclose(x, (raw.data[:, None] / 255 - 0.1307) / 0.3081, atol=1e-6)
    assert torch.equal(y, raw.targets)
    for experience in benchmark.train_stream:
        assert (experience.task_labels, experience.classes_in_this_experience) == ([0], list(range(10)))
        assert not collate_dataset(experience.dataset)[2].any()
        assert list(experience.dataset.targets) == y.tolist()


def test_experiences_share_one_store_that_is_not_pickled(mnist_root):
    benchmark = permuted_mnist(30, root=mnist_root)
    assert len({id(e.dataset[0].store) for stream in benchmark.streams.values() for e in stream}) == 1
    buffer = benchmark.train_stream[7].dataset.subset([5, 1])
    pickled, expected = pickle.dumps(buffer), collate_dataset(buffer)
    assert len(pickled) < 784 * 6
    del benchmark, buffer
    torch.testing.assert_close(collate_dataset(pickle.loads(pickled)), expected, rtol=0, atol=0)


def test_batched_fetch_matches_per_sample_fetch_after_subset_and_concat(mnist_root):
    first, second = (experience.dataset for experience in permuted_mnist(2, root=mnist_root).train_stream)
    other = permuted_mnist(2, root=mnist_root, seed=1).train_stream[1].dataset
    mixed = first.subset(torch.tensor([4, 2])).concat(second.eval().subset(range(9))).subset([3, 0, 10])
    for dataset in (first, mixed, mixed.concat(other), AvalancheDataset([mixed])):
        expected = next(iter(DataLoader(AvalancheDataset([dataset]), len(dataset))))
        torch.testing.assert_close(collate_dataset(dataset), expected, rtol=0, atol=0)
        torch.testing.assert_close(next(iter(DataLoader(dataset, len(dataset)))), expected, rtol=0, atol=0)
    assert torch.equal(mixed[0][0], second[1][0])


def test_batched_fetch_applies_transforms():
    dataset = swiss_roll(1).train_stream[0].dataset
    x = collate_dataset(dataset)[0]
    replaced = dataset.replace_current_transform_group(torch.neg)
    wrapped = type(dataset)([dataset], transform_groups={"train": torch.neg})
    for changed in (replaced, replaced.subset(list(range(512))), wrapped):
        assert torch.equal(collate_dataset(changed)[0], -x)
    assert collate_dataset(dataset.update_data_attribute("targets_task_labels", [7] * 512))[2].unique() == 7


@pytest.mark.parametrize("stock_plugin", STOCK_PLUGINS)
def test_stock_strategies_use_batched_fetch(stock_plugin, mnist_root, monkeypatch):
    benchmark, sizes, fetch = permuted_mnist(3, root=mnist_root), [], _PermutedImages.fetch_batch
    monkeypatch.setattr(
        _PermutedImages, "fetch_batch", lambda store, ids: (sizes.append(len(ids)), fetch(store, ids))[1]
    )
    evaluator = EvaluationPlugin(accuracy_metrics(stream=True), confusion_matrix_metrics(save_image=False, stream=True))
    strategy = build_strategy(
        MLP([784, 8, 10]), STOCK_PLUGINS[stock_plugin](), train_mb_size=20, train_epochs=1, evaluator=evaluator
    )
    strategy.train(benchmark.train_stream)
    assert "Top1_Acc_Stream/eval_phase/test_stream/Task000" in strategy.eval(benchmark.test_stream)
    assert min(sizes) > 1


def test_swiss_roll_geometry_seed_and_validation_split():
    benchmark = swiss_roll(4, noise=0, validation=0.25)
    for task, experience in enumerate(benchmark.train_stream):
        x, y, _ = collate_dataset(experience.dataset)
        angle = 2 * torch.pi * x.norm(dim=1)
        assert (angle - torch.pi / 2).div(torch.pi).floor().unique() == task
        assert torch.allclose(x[:, 0] * (1 - 2 * y), angle * angle.cos() / (2 * torch.pi), atol=1e-4)
    points = {name: collate_dataset(stream[0].dataset)[0] for name, stream in benchmark.streams.items()}
    assert {name: len(x) for name, x in points.items()} == {"train": 384, "valid": 128, "test": 256}
    assert len(torch.cat(list(points.values())).unique(dim=0)) == 768
    assert torch.equal(collate_dataset(swiss_roll(4, noise=0).test_stream[0].dataset)[0], points["test"])
    assert not torch.equal(collate_dataset(swiss_roll(4, noise=0, seed=1).test_stream[0].dataset)[0], points["test"])


def test_missing_mnist_error_lists_required_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="four unpacked idx files"):
        permuted_mnist(2, root=tmp_path)


def test_mlp_supports_slicing():
    model, x = MLP([4, 8, 3]), torch.randn(5, 4)
    assert torch.equal(model[-1](model[:-1](x)), model(x))
