"""The two image sets that streams are made from, at half their resolution."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.datasets import MNIST
from torchvision.io import ImageReadMode, decode_image

from .generator import CLASS_COUNT, Samples


def _downsample_images(images: Tensor, mean: float, deviation: float) -> Tensor:
    return (F.avg_pool2d(images / 255, 2) - mean) / deviation


def _load_mnist(root: Path, train: bool, rows: slice) -> Samples:
    mnist = MNIST(root, train=train)
    return Samples(_downsample_images(mnist.data[rows, None], 0.1307, 0.3081), mnist.targets[rows])


def _load_cifar(directory: Path, first_class: int) -> Samples:
    classes = sorted(directory.iterdir())[first_class::CLASS_COUNT]
    files = [(path, label) for label, name in enumerate(classes) for path in sorted(name.glob("*.png"))]
    images = torch.stack([decode_image(str(path), ImageReadMode.RGB) for path, _ in files])
    return Samples(_downsample_images(images, 0.47, 0.26), torch.tensor([label for _, label in files]))


@cache
def load_splits(dataset: str, root: Path, *, validation: bool) -> tuple[Samples, Samples]:
    """The samples to train on and to score on: MNIST, or ten classes from `root`/cifar100/{train,test}/CLASS/.

    With `validation`, both come from training images that the reported streams never use.
    """
    if dataset == "mnist" and validation:
        return _load_mnist(root, True, slice(30_000, 50_000)), _load_mnist(root, True, slice(50_000, None))
    if dataset == "mnist":
        return _load_mnist(root, True, slice(20_000)), _load_mnist(root, False, slice(None))
    if not validation:
        return _load_cifar(root / "cifar100" / "train", 0), _load_cifar(root / "cifar100" / "test", 0)
    inputs, labels = _load_cifar(root / "cifar100" / "train", 5)
    is_held_out = torch.arange(len(labels)) % 5 == 0
    return Samples(inputs[~is_held_out], labels[~is_held_out]), Samples(inputs[is_held_out], labels[is_held_out])
