"""Distribution shift over image directories: the labels are fixed, and each task maps other classes to them."""

import os
from pathlib import Path

import torch
from avalanche.benchmarks import CLScenario

from ..argument_validation import validate_integer
from .loading.batched import open_store
from .loading.class_list import ClassList, read_class_list
from .loading.image_discovery import read_image_directories
from .loading.images import ImageStore, build_image_scenario

_IMAGENET_NORMALIZATION = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_MAX_IMAGE_SIZE = 4096


def _store(root: Path, classes: ClassList, size: int, seed: int, device: str) -> ImageStore:
    image_arrays = read_image_directories(root, classes.names, size, seed)
    return ImageStore(image_arrays, classes.labels, classes.tasks, _IMAGENET_NORMALIZATION, device)


def image_folder_shift(
    root: str | os.PathLike[str],
    classes: str | os.PathLike[str],
    *,
    n_experiences: int | None = None,
    seed: int = 0,
    image_size: int = 64,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Single-head tasks from user-supplied image directories.

    Args:
        root: Contains train/ and test/ (or val/, valid/, validation/), each with a directory per class. Or it contains
            the class directories themselves, optionally under Images/, and 20% of each class is the test data.
        classes: A CSV or TSV file with the columns class (a directory name), label and task.
        n_experiences: The number of tasks to use, from the first.
        seed: Determines which images are held out.
        image_size: The side length in pixels to which each image's center crop is resized.
        validation: The fraction of the training data to move to `valid_stream`.
        device: The device that stores the data.

    Returns:
        An Avalanche scenario with `train_stream` and `test_stream`, and `valid_stream` if any data are held out.

    Raises:
        FileNotFoundError: `root`, the `classes` file or a class directory is missing.
        ValueError: The `classes` file is malformed, an image cannot be decoded, or an argument is out of range.
    """
    size, seed = validate_integer("image_size", image_size), validate_integer("seed", seed, 0)
    if size > _MAX_IMAGE_SIZE:
        raise ValueError(f"image_size must be at most {_MAX_IMAGE_SIZE}, not {size}.")
    class_list = read_class_list(Path(classes).expanduser())
    store = open_store(_store, Path(root).expanduser().resolve(), class_list, size, seed, str(device))
    return build_image_scenario(store, n_experiences, seed, validation)


def superdog40(
    n_experiences: int = 8,
    *,
    root: str | os.PathLike[str] | None = None,
    seed: int = 0,
    image_size: int = 64,
    validation: float = 0.0,
    device: str | torch.device = "cpu",
) -> CLScenario:
    """Eight five-way tasks, each with one breed of sporting dog, terrier, hound, toy dog and working dog.

    The paper does not list its breeds, so the list is a reconstruction. `root` is ImageNet (train/ and
    val/, by WordNet id) or Stanford Dogs (Images/). The other arguments are as for `image_folder_shift`.
    """
    if root is None:
        raise ValueError("SuperDog-40 cannot be downloaded. Give root= (--data-root): ImageNet or Stanford Dogs.")
    return image_folder_shift(
        root,
        Path(__file__).with_name("superdog40.tsv"),
        n_experiences=n_experiences,
        seed=seed,
        image_size=image_size,
        validation=validation,
        device=device,
    )
