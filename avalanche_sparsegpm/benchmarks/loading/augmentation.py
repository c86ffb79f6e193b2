"""Random image augmentation, applied to a whole batch with tensor operations. It draws from torch's CPU generator."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from ...formats.pickle_support import Stored

_MAX_SHIFT, _MAX_ROTATION, _MAX_SCALE_CHANGE, _MAX_COLOR_CHANGE = 1 / 8, math.radians(15), 0.15, 0.3
_CUTOUT_SIDE_DIVISOR = 4
_MIN_AUTOAUGMENT_GROUP_SIZE, _MAX_AUTOAUGMENT_GROUP_COUNT = 4, 64  # torchvision draws one sub-policy per call
_AUTOAUGMENT = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)


def _draw_uniform(images: Tensor, limit: float, value_count: int) -> Tensor:
    """Returns values from -`limit` to `limit`, with shape (`value_count`, images)."""
    return torch.empty(value_count, len(images)).uniform_(-limit, limit).to(images)


def _draw_offsets(images: Tensor, upper_bound: int) -> Tensor:
    return torch.randint(upper_bound, (len(images), 1)).to(images.device)


def _apply_flip(images: Tensor) -> Tensor:
    return torch.where(_draw_offsets(images, 2).bool()[..., None, None], images.flip(3), images)


def _apply_crop(images: Tensor) -> Tensor:
    image_count, _, height, width = images.shape
    padding = max(1, int(min(height, width) * _MAX_SHIFT))
    windows = F.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = (_draw_offsets(images, 2 * padding + 1)[:, 0] for _ in range(2))
    return windows[torch.arange(image_count, device=images.device), :, top, left]


def _apply_resized_crop(images: Tensor) -> Tensor:
    transform = v2.RandomResizedCrop(images.shape[2:], scale=(0.25, 1.0))
    return torch.stack([transform(image) for image in images])


def _apply_affine(images: Tensor) -> Tensor:
    angle, scale = _draw_uniform(images, _MAX_ROTATION, 1)[0], 1 + _draw_uniform(images, _MAX_SCALE_CHANGE, 1)[0]
    shift_x, shift_y = _draw_uniform(images, 2 * _MAX_SHIFT, 2)  # the grid spans -1 to 1
    cosine, sine, aspect_ratio = scale * angle.cos(), scale * angle.sin(), images.shape[3] / images.shape[2]
    matrices = torch.stack([cosine, -sine / aspect_ratio, shift_x, sine * aspect_ratio, cosine, shift_y], dim=1)
    grid = F.affine_grid(matrices.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _apply_cutout(images: Tensor) -> Tensor:
    side = max(1, min(images.shape[2:]) // _CUTOUT_SIDE_DIVISOR)

    def draw_interval_mask(length: int) -> Tensor:
        distances = torch.arange(length, device=images.device) - _draw_offsets(images, length) + side // 2
        return (distances >= 0) & (distances < side)

    rows, columns = map(draw_interval_mask, images.shape[2:])
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _apply_color_jitter(pixels: Tensor) -> Tensor:
    brightness, contrast, saturation = 1 + _draw_uniform(pixels, _MAX_COLOR_CHANGE, 3)[..., None, None, None]
    pixels = torch.lerp(pixels.mean(1, keepdim=True), pixels, saturation)
    return (torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast) * brightness).clamp(0, 1)


def _apply_autoaugment(pixels: Tensor) -> Tensor:
    images = (255 * pixels).round().clamp(0, 255).to(torch.uint8)
    group_count = min(math.ceil(len(images) / _MIN_AUTOAUGMENT_GROUP_SIZE), _MAX_AUTOAUGMENT_GROUP_COUNT)
    for group in range(group_count):  # interleaved, so that each minibatch cut from `pixels` has many sub-policies
        images[group::group_count] = _AUTOAUGMENT(images[group::group_count].contiguous())
    return images.to(pixels.dtype) / 255


_SPATIAL_STEPS: dict[str, Callable[[Tensor], Tensor]] = {
    "crop": _apply_crop,
    "flip": _apply_flip,
    "resized-crop": _apply_resized_crop,
    "affine": _apply_affine,
    "cutout": _apply_cutout,
}
PIXEL_STEPS: dict[str, Callable[[Tensor], Tensor]] = {"color": _apply_color_jitter, "autoaugment": _apply_autoaugment}


class Augmentation(Stored):
    """Augments one normalized image, or a batch of them.

    Args:
        steps: The names of the steps, in order.
        mean: The images' normalization, as is `std`. `PIXEL_STEPS` need it to recover values from 0 to 1.
    """

    stored_fields = {"steps": "steps", "mean": "mean", "std": "std"}

    def __init__(self, steps: Sequence[str], mean: Sequence[float], std: Sequence[float]) -> None:
        self.steps, self.mean, self.std = tuple(steps), tuple(mean), tuple(std)

    def __call__(self, images: Tensor) -> Tensor:
        if images.dim() == 3:
            return self(images[None])[0]
        for step in self.steps:
            if step in PIXEL_STEPS:
                mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
                images = (PIXEL_STEPS[step](images * std + mean) - mean) / std
            else:
                images = _SPATIAL_STEPS[step](images)
        return images
