"""Adapts Avalanche's classic benchmarks to studies."""

from collections.abc import Callable
from typing import Any

from avalanche.benchmarks.datasets.external_datasets import cifar, fmnist, mnist
from torchvision import transforms

from ...benchmarks.loading.batched import Normalization
from ..spec.benchmark_presets import CLASSIC_PACKAGE, get_preset
from ..spec.run import Run
from .arguments import get_parameters

# These datasets store their images in one array, which is much faster to hash than each transformed sample.
_IN_MEMORY_DATASET_LOADERS = {
    "SplitMNIST": mnist.get_mnist_dataset,
    "PermutedMNIST": mnist.get_mnist_dataset,
    "RotatedMNIST": mnist.get_mnist_dataset,
    "SplitFMNIST": fmnist.get_fmnist_dataset,
    "SplitCIFAR10": cifar.get_cifar10_dataset,
    "SplitCIFAR100": cifar.get_cifar100_dataset,
}


def is_classic(run: Run) -> bool:
    return get_preset(run.benchmark).benchmark.startswith(CLASSIC_PACKAGE)


def _get_default_eval_transform(factory: Callable[..., Any]) -> Any:
    parameter = get_parameters(factory).get("eval_transform")
    return parameter.default if parameter else None


def build_transform_arguments(factory: Callable[..., Any], run: Run) -> dict[str, Any]:
    """Uses `ToTensor` if there is no default transform. The study's `augmentation` replaces the default one."""
    if "eval_transform" not in get_parameters(factory):
        return {}
    if (eval_transform := _get_default_eval_transform(factory)) is None:
        return dict.fromkeys(("train_transform", "eval_transform"), transforms.ToTensor())
    return {"train_transform": eval_transform} if "augmentation" in run.images else {}


def get_default_normalization(factory: Callable[..., Any]) -> Normalization:
    for step in getattr(_get_default_eval_transform(factory), "transforms", ()):
        if isinstance(step, transforms.Normalize):
            return step.mean, step.std
    return (0.0,), (1.0,)


def load_source_arrays(run: Run, root: Any) -> Any:
    """Loads the raw images and labels, which together with the options and seed determine every sample."""
    load_datasets = _IN_MEMORY_DATASET_LOADERS.get(
        get_preset(run.benchmark).benchmark.removeprefix(f"{CLASSIC_PACKAGE}:")
    )
    return None if load_datasets is None else [(part.data, part.targets) for part in load_datasets(root)]
