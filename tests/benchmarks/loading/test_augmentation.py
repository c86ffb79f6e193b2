import pickle
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks.utils import make_avalanche_dataset

from avalanche_sparsegpm import benchmarks
from avalanche_sparsegpm.benchmarks.loading.augmentation import Augmentation
from avalanche_sparsegpm.study.spec.images import _AugmentationStep

STEPS = get_args(get_args(_AugmentationStep)[0])


def augment_copies(step, image, seed=0, image_count=32):
    torch.manual_seed(seed)
    return Augmentation([step], [0.5], [0.25])(image.expand(image_count, -1, -1, -1))


def make_image(channel_count=3):
    return 1.9 * torch.rand(channel_count, 8, 12, generator=torch.Generator().manual_seed(0)) + 0.05


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("step", STEPS)
def test_step_is_seeded_varies_within_batch_and_keeps_pixel_range(step, channel_count):
    image = make_image(channel_count)
    original, augmented = image.clone(), augment_copies(step, image)
    assert augmented.shape == (32, *image.shape)
    assert torch.equal(image, original)
    assert torch.equal(augmented, augment_copies(step, image))
    assert not torch.equal(augmented, augment_copies(step, image, seed=1))
    assert len(augmented.unique(dim=0)) > 1
    assert augmented.abs().max() <= 2 + 1e-5


def test_crop_returns_windows_of_the_padded_image():
    padded = F.pad(image := make_image(), [1] * 4)
    windows = torch.stack([padded[:, top : top + 8, left : left + 12] for top in range(3) for left in range(3)])
    assert torch.equal(augment_copies("crop", image, image_count=200).unique(dim=0), windows.unique(dim=0))


def test_cutout_erases_at_most_one_square():
    erased_counts = (augment_copies("cutout", make_image()) == 0).all(1).sum((1, 2))
    assert (erased_counts.min() >= 1, erased_counts.max()) == (True, 4)


def test_dataset_stays_batched_and_augments_only_in_train_group(mnist_root):
    source = benchmarks.split_mnist(1, root=mnist_root).train_stream[0].dataset
    augmented = source.with_augmentation(("affine",))
    dataset, indices = pickle.loads(pickle.dumps(augmented.subset([0, 1]).concat(augmented.subset([2])))), [0, 1, 2]
    expected = source.gather_batch(indices)[0]
    assert torch.equal(dataset.eval().gather_batch(indices)[0], expected)
    assert not torch.equal(dataset.eval().train().gather_batch(indices)[0], expected)
    wrapped = make_avalanche_dataset(dataset)  # as in the buffer of DER++
    assert torch.equal(wrapped.eval()[0][0], expected[0])
    assert not torch.equal(wrapped.train()[0][0], expected[0])
