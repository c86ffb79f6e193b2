"""The CIFAR-100 benchmarks."""

import os
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.datasets import default_dataset_location
from torchvision.datasets import CIFAR100

from ..argument_validation import validate_integer
from .loading.batched import open_store
from .loading.image_discovery import read_image_directories
from .loading.images import ImageArrays, ImageStore, build_image_scenario

# Krizhevsky (2009): the five fine classes of each of the twenty superclasses.
SUPERCLASSES = [
    line.split()
    for line in (
        "beaver dolphin otter seal whale",
        "aquarium_fish flatfish ray shark trout",
        "orchid poppy rose sunflower tulip",
        "bottle bowl can cup plate",
        "apple mushroom orange pear sweet_pepper",
        "clock keyboard lamp telephone television",
        "bed chair couch table wardrobe",
        "bee beetle butterfly caterpillar cockroach",
        "bear leopard lion tiger wolf",
        "bridge castle house road skyscraper",
        "cloud forest mountain plain sea",
        "camel cattle chimpanzee elephant kangaroo",
        "fox porcupine possum raccoon skunk",
        "crab lobster snail spider worm",
        "baby boy girl man woman",
        "crocodile dinosaur lizard snake turtle",
        "hamster mouse rabbit shrew squirrel",
        "maple_tree oak_tree palm_tree pine_tree willow_tree",
        "bicycle bus motorcycle pickup_truck train",
        "lawn_mower rocket streetcar tank tractor",
    )
]
CLASSES = sorted(name for names in SUPERCLASSES for name in names)  # in the order of the dataset's label indices
_NORMALIZATION = ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))


def _load_images(root: Path | None) -> ImageArrays:
    if root is not None and not (root / CIFAR100.base_folder).is_dir():
        directory = next((path for path in (root / "cifar100", root) if (path / "train" / CLASSES[0]).is_dir()), root)
        if not (directory / "train").is_dir():
            raise FileNotFoundError(
                f"CIFAR-100 is not in {root}. It should contain {CIFAR100.base_folder}/, or train/ and test/ with a "
                "directory per class. Omit root= (--data-root) to download it."
            )
        return read_image_directories(directory, CLASSES, 32, seed=0)
    try:
        location = root or default_dataset_location("cifar100")
        train, test = (CIFAR100(location, train=train, download=root is None) for train in (True, False))
    except (RuntimeError, OSError) as error:
        raise FileNotFoundError(
            f"CIFAR-100 could not be loaded from {location} ({error}). Give root= (--data-root) with a complete copy."
        ) from error
    is_test = np.arange(len(train) + len(test)) >= len(train)
    return ImageArrays(np.concatenate([train.data, test.data]), np.array(train.targets + test.targets), is_test)


def _shift_store(root: Path | None, seed: int, device: str) -> ImageStore:
    rng = np.random.default_rng(seed)
    assignments = {
        name: (label, task)
        for label, names in enumerate(SUPERCLASSES)
        for name, task in zip(names, rng.permutation(5), strict=True)
    }
    labels, tasks = zip(*(assignments[name] for name in CLASSES), strict=True)
    return ImageStore(_load_images(root), labels, tasks, _NORMALIZATION, device)


def _split_store(root: Path | None, device: str) -> ImageStore:
    tasks, labels = np.divmod(np.arange(100), 10)
    return ImageStore(_load_images(root), labels.tolist(), tasks.tolist(), _NORMALIZATION, device, multi_head=True)


def _build_class_incremental_store(root: Path | None, seed: int, device: str) -> ImageStore:
    labels = np.random.default_rng(seed).permutation(100) if seed else np.arange(100)
    return ImageStore(_load_images(root), labels.tolist(), (labels // 10).tolist(), _NORMALIZATION, device)


def _resolve_root(root: str | os.PathLike[str] | None) -> Path | None:
    return None if root is None else Path(root).expanduser().resolve()


def cifar100_shift(
    n_experiences: int = 5,
    *,
    seed: int = 0,
    root: str | os.PathLike[str] | None = None,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Five single-head 20-way tasks. The label is the superclass, and each task has one fine class of each.

    Args:
        n_experiences: The number of tasks to use, from the first.
        seed: Determines the assignment of fine classes to tasks.
        root: Contains cifar-100-python/, or train/ and test/ with a directory per fine class. By default
            torchvision downloads the data.
        validation: The fraction of the training data to move to `valid_stream`.
        device: The device that stores the data.

    Returns:
        An Avalanche scenario with `train_stream` and `test_stream`, and `valid_stream` if any data are held out.

    Raises:
        FileNotFoundError: The data are not in `root`, or cannot be downloaded.
        ValueError: An argument is out of range.
    """
    store = open_store(_shift_store, _resolve_root(root), validate_integer("seed", seed, 0), str(device))
    return build_image_scenario(store, n_experiences, seed, validation)


def split_cifar100(
    n_experiences: int = 10,
    *,
    seed: int = 0,
    root: str | os.PathLike[str] | None = None,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Ten multi-head tasks: task t has classes 10t to 10t + 9, labelled from 0, as in Saha et al. (2021).

    `seed` determines only the validation split. The other arguments are as for `cifar100_shift`.
    """
    store = open_store(_split_store, _resolve_root(root), str(device))
    return build_image_scenario(store, n_experiences, validate_integer("seed", seed, 0), validation)


def cifar100_classes(
    n_experiences: int = 10,
    *,
    seed: int = 0,
    root: str | os.PathLike[str] | None = None,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Class-incremental CIFAR-100 with one head: experience t has the labels 10t to 10t + 9, and task label 0.

    Seed 0 keeps the dataset's labels, and any other `seed` permutes them.
    The other arguments are as for `cifar100_shift`.
    """
    seed = validate_integer("seed", seed, 0)
    store = open_store(_build_class_incremental_store, _resolve_root(root), seed, str(device))
    return build_image_scenario(store, n_experiences, seed, validation)
