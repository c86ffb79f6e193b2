import pytest
import torch
from torchvision.datasets import MNIST

from avalanche_sparsegpm.benchmarks import permuted_mnist, rotated_mnist, split_mnist

from .test_streams import collate_dataset


def test_rotation_is_counterclockwise_with_constant_increment_and_zero_fill(mnist_root):
    unrotated = collate_dataset(permuted_mnist(1, root=mnist_root).test_stream[0].dataset)
    stream = rotated_mnist(root=mnist_root).test_stream
    assert len(stream) == 10
    torch.testing.assert_close(collate_dataset(stream[0].dataset), unrotated, rtol=0, atol=1e-4)
    assert torch.allclose(collate_dataset(stream[5].dataset)[0], unrotated[0].rot90(dims=(2, 3)), atol=1e-4)
    assert torch.allclose(collate_dataset(stream[2].dataset)[0][:, 0, 0, 0], torch.tensor(-0.1307 / 0.3081))
    mixed = stream[0].dataset.subset([0]).concat(stream[5].dataset.subset([1]))
    assert torch.equal(collate_dataset(mixed)[0], torch.stack([stream[0].dataset[0][0], stream[5].dataset[1][0]]))


@pytest.mark.parametrize(("n_classes", "labels"), [(10, [6, 7]), (2, [0, 1])])
def test_split_mnist_has_two_digits_per_task(n_classes, labels, mnist_root):
    benchmark, raw = split_mnist(root=mnist_root, n_classes=n_classes), MNIST(mnist_root)
    x, y, task = collate_dataset(benchmark.train_stream[3].dataset)
    pair_mask = (raw.targets == 6) | (raw.targets == 7)
    assert torch.allclose(x[:, 0], (raw.data[pair_mask] / 255 - 0.1307) / 0.3081, atol=1e-6)
    assert y.tolist() == labels * 6
    assert (benchmark.n_classes, benchmark.test_stream[3].classes_in_this_experience) == (n_classes, labels)
    assert not task.any()


@pytest.mark.parametrize("factory", [permuted_mnist, rotated_mnist])
def test_tasks_sample_independently_and_splits_are_disjoint(factory, mnist_root):
    benchmark = factory(2, root=mnist_root, train_size=20, test_size=7, validation=0.25)
    sample_ids = {name: [{sample.id % 80 for sample in e.dataset} for e in s] for name, s in benchmark.streams.items()}
    assert {name: len(tasks[1]) for name, tasks in sample_ids.items()} == {"train": 15, "valid": 5, "test": 7}
    assert sample_ids["train"][0] != sample_ids["train"][1]
    assert not set.union(*sample_ids["train"]) & set.union(*sample_ids["valid"], *sample_ids["test"])
    with pytest.raises(ValueError, match="at most the 60 available images"):
        factory(root=mnist_root, train_size=61)
