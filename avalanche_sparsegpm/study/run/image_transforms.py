"""Applies a study's `image_size`, `normalization` and `augmentation` to any benchmark."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import transforms

from ...benchmarks.loading.augmentation import PIXEL_STEPS, Augmentation
from ...benchmarks.loading.batched import BatchedDataset, Normalization
from ..spec.images import Images
from ..spec.run import Run

_IDENTITY_NORMALIZATION = ((0.0,), (1.0,))


def get_model_image_settings(model: nn.Module, run: Run) -> dict[str, Any]:
    """Returns the image size and normalization in a timm model's `pretrained_cfg`, or {} for other models."""
    config = getattr(model, "pretrained_cfg", None)
    if not config:
        return {}
    mean, std = list(config["mean"]), list(config["std"])
    if run.model_options.get("in_chans") == 1:
        mean, std = [sum(mean) / len(mean)], [sum(std) / len(std)]
    size = run.benchmark_options.get("image_size") or run.model_options.get("img_size") or config["input_size"][-1]
    return {"image_size": size, "normalization": {"mean": mean, "std": std}}


class Renormalize:
    """Converts from normalization `old` to `new`. A grayscale image is broadcast to the channels of `new`."""

    def __init__(self, old: Normalization, new: Normalization) -> None:
        old_mean, old_std, new_mean, new_std = (torch.tensor(values).view(-1, 1, 1) for values in (*old, *new))
        self.scale, self.shift = old_std / new_std, (old_mean - new_mean) / new_std

    def __call__(self, image: Tensor) -> Tensor:
        return image * self.scale.to(image.device) + self.shift.to(image.device)


def _validate_pixel_range(sample: Tensor, source_normalization: Normalization | None, setting: str) -> None:
    if source_normalization is None and not 0 <= sample.min() <= sample.max() <= 1:
        raise ValueError(f"{setting} needs pixels from 0 to 1. Remove it here, or the benchmark's normalization.")


def _build_preprocessing_steps(images: Images, sample: Tensor, source_normalization: Normalization | None) -> list[Any]:
    steps: list[Any] = []
    if images.image_size and sample.shape[1:] != (images.image_size, images.image_size):
        steps += [transforms.Resize(images.image_size), transforms.CenterCrop(images.image_size)]
    if images.normalization:
        target_normalization = (images.normalization.mean, images.normalization.std)
        if len({len(sample), *map(len, target_normalization)} - {1}) > 1:
            raise ValueError(f"The images have {len(sample)} channels, so normalization needs that many values.")
        _validate_pixel_range(sample, source_normalization, "normalization")
        if source_normalization is None or list(map(list, source_normalization)) != list(target_normalization):
            steps.append(Renormalize(source_normalization or _IDENTITY_NORMALIZATION, target_normalization))
    return steps


def build_dataset_transform(
    images: Images, sample: Any, source_normalization: Normalization | None
) -> Callable[[Any], Any] | None:
    """Returns a function that applies `images` to an Avalanche dataset, or None if they change nothing.

    Args:
        source_normalization: The normalization that the benchmark applies, if known.
    """
    if not (isinstance(sample, Tensor) and sample.dim() == 3 and sample.is_floating_point()):
        raise ValueError(
            "image_size, normalization and augmentation need a benchmark of images, as floating-point tensors "
            "of shape (channels, height, width). Remove these settings."
        )
    steps = _build_preprocessing_steps(images, sample, source_normalization)
    random_steps = tuple(images.augmentation or ())
    if not steps and not random_steps:
        return None
    for step in filter(PIXEL_STEPS.__contains__, random_steps):
        _validate_pixel_range(sample, source_normalization, f"The augmentation '{step}'")
    if "autoaugment" in random_steps and len(sample) not in (1, 3):
        raise ValueError(f"The augmentation 'autoaugment' needs images with 1 or 3 channels, not {len(sample)}.")
    target = images.normalization
    normalization = (target.mean, target.std) if target else source_normalization or _IDENTITY_NORMALIZATION
    groups = {
        "train": transforms.Compose([*steps, Augmentation(random_steps, *normalization)]),
        "eval": transforms.Compose(steps),
    }

    def transform_dataset(dataset: Any) -> Any:
        if not steps and isinstance(dataset, BatchedDataset) and dataset.is_batched:
            return dataset.with_augmentation(random_steps)
        return type(dataset)([dataset], transform_groups=groups)

    return transform_dataset
