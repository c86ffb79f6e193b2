"""Finds each class's training and test images under a root directory."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .class_list import normalize_name
from .image_cache import list_image_files, load_decoded_images
from .images import ImageArrays

_LOG = logging.getLogger(__name__)
_TEST_FRACTION = 0.2
_TRAIN_DIRECTORY_NAMES = ("train", "training")
_TEST_DIRECTORY_NAMES = ("test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation")  # by priority


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.iterdir()) if path.is_dir() and not path.name.startswith(".")]


def _find_class_directories(directory: Path, classes: Sequence[str]) -> dict[str, Path]:
    """Matches each class to a directory by exact name, normalized name, or name and a dash (Stanford Dogs)."""
    names = {path: normalize_name(path.name) for path in _list_subdirectories(directory)}
    class_names = set(map(normalize_name, classes))
    class_directories = {}
    for name in classes:
        normalized_name = normalize_name(name)
        exact_matches = [path for path in names if path.name == name]
        normalized_matches = [path for path, other in names.items() if other == normalized_name]
        prefix_matches = [
            path
            for path, other in names.items()
            if other.startswith(f"{normalized_name}-") and other not in class_names
        ]
        matches = exact_matches or normalized_matches or prefix_matches
        if len(matches) > 1:
            choices = [path.name for path in matches]
            raise ValueError(f"The class '{name}' could be any of {choices} in {directory}. Use its full name.")
        if matches:
            class_directories[name] = matches[0]
    return class_directories


def _find_split_directories(root: Path, classes: Sequence[str]) -> list[Path]:
    """Returns the training directory, followed by the test directory if there is one."""
    top_level = {normalize_name(path.name): path for path in _list_subdirectories(root)}
    class_names = set(map(normalize_name, classes))
    # A class may itself be called "train".
    top_level = {
        name: path
        for name, path in top_level.items()
        if name not in class_names or _find_class_directories(path, classes)
    }
    training = next((top_level[name] for name in _TRAIN_DIRECTORY_NAMES if name in top_level), None)
    if training is None:
        return [top_level.get("images", root)]
    test_candidates = [top_level[name] for name in _TEST_DIRECTORY_NAMES if name in top_level]
    # ImageNet's test/ is unlabelled.
    labelled = [directory for directory in test_candidates if _find_class_directories(directory, classes)]
    splits = [training, *(labelled or test_candidates)[:1]]
    for directory in top_level.values():
        if directory not in splits and _find_class_directories(directory, classes):
            _LOG.warning("%s contains some of the classes, but is not used.", directory)
    return splits


def _list_images_by_class(splits: Sequence[Path], classes: Sequence[str]) -> list[list[list[Path]]]:
    """Returns the image files by split and class. Logs the numbers of files read and skipped."""
    images_by_split, errors = [], []
    skipped: list[Path] = []
    for split in splits:
        directories = _find_class_directories(split, classes)
        images = [list_image_files(directories[name], skipped) if name in directories else [] for name in classes]
        if missing := [name for name, files in zip(classes, images, strict=True) if not files]:
            errors.append(f"{split} has no images for {len(missing)} classes: {', '.join(missing)}.")
        images_by_split.append(images)
    if errors:
        raise FileNotFoundError(" ".join(errors) + " Each class needs a separate directory there.")
    summaries = [
        f"{sum(map(len, images))} images from {split}" for split, images in zip(splits, images_by_split, strict=True)
    ]
    message = f"Read {' and '.join(summaries)}. Skipped {len(skipped)} other files"
    if skipped:
        extension_counts = Counter(path.suffix.lower() or "without extension" for path in skipped).most_common(5)
        _LOG.warning("%s: %s.", message, ", ".join(f"{count} {extension}" for extension, count in extension_counts))
    else:
        _LOG.info("%s.", message)
    return images_by_split


def read_image_directories(root: Path, classes: Sequence[str], size: int, seed: int) -> ImageArrays:
    """Reads train/ and a test directory, or else class directories (under Images/, if any) split by `seed`."""
    if not root.is_dir():
        raise FileNotFoundError(f"The data directory {root} does not exist.")
    training, *test = _list_images_by_class(_find_split_directories(root, classes), classes)
    if test:
        test_flags = [np.full(len(files), split is not training) for split in (training, *test) for files in split]
    else:
        rng = np.random.default_rng([seed, 2])
        test_flags = []
        for name, files in zip(classes, training, strict=True):
            if len(files) < 2:
                raise ValueError(f"The class '{name}' has one image, and needs one to train on and one to test.")
            test_flags.append(rng.permutation(len(files)) < max(1, round(_TEST_FRACTION * len(files))))
    paths, class_indices = [], []
    for split in (training, *test):
        for index, files in enumerate(split):
            paths += files
            class_indices += [index] * len(files)
    return ImageArrays(load_decoded_images(paths, size), np.array(class_indices), np.concatenate(test_flags))
