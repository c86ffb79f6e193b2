"""1-D to 3-D convolutions as matrix products (im2col). A row is a patch, and a block is a group."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import Function, LayerKind, Observer, Product, bind_arguments, cast_to_weight_dtype, register

_MAX_CHUNK_ELEMENTS = 2**22


@dataclass
class PatchProduct(Product):
    """A product over image patches. Modules apply nonzero padding modes before the call.

    Attributes:
        options: The call's stride, padding and dilation arguments, unnormalized.
    """

    options: dict[str, Any] = field(default_factory=dict)

    @property
    def kernel_size(self) -> Sequence[int]:
        return self.weight.shape[2:]

    def get_option_per_axis(self, option: str, default: int) -> list[int]:
        value = self.options.get(option, default)
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * len(self.kernel_size) if len(values) == 1 else values

    def compute_kernel_spans(self) -> list[int]:
        """The offset from the first pixel of a patch to the last, along each axis."""
        dilations = self.get_option_per_axis("dilation", 1)
        return [dilation * (size - 1) for size, dilation in zip(self.kernel_size, dilations, strict=True)]

    def unfold_windows(self, images: Tensor, paddings: Sequence[tuple[int, int]], strides: Sequence[int]) -> Tensor:
        """Pads (n, channels, *size) at both ends of each axis, and views it as (n, channels, *positions, *kernel)."""
        images = F.pad(images, [side for pair in reversed(paddings) for side in pair])
        spans, dilations = self.compute_kernel_spans(), self.get_option_per_axis("dilation", 1)
        for axis, (span, dilation) in enumerate(zip(spans, dilations, strict=True)):
            images = images.unfold(2 + axis, span + 1, strides[axis])[..., ::dilation]
        return images

    def extract_patches(self, images: Tensor) -> Tensor:
        padding = self.options.get("padding")
        if isinstance(padding, str):
            total_paddings = [span if padding == "same" else 0 for span in self.compute_kernel_spans()]
        else:
            total_paddings = [2 * side for side in self.get_option_per_axis("padding", 0)]
        paddings = [(total // 2, total - total // 2) for total in total_paddings]
        return self.unfold_windows(images, paddings, self.get_option_per_axis("stride", 1))

    def compute_patches_per_pixel(self) -> float:
        return 1 / math.prod(self.get_option_per_axis("stride", 1))

    def ensure_batch_axis(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dim() == len(self.kernel_size) + 2 else tensor[None]

    def geometry(self) -> Any:
        return self.width, self.kernel_size, self.options

    def row_count(self) -> int:
        images = self.ensure_batch_axis(self.inputs.detach())
        return len(images) * self.extract_patches(images[:1, :1]).shape[2 : images.dim()].numel()

    def rows_at(self, indices: Tensor) -> Iterator[Tensor]:
        images = self.ensure_batch_axis(self.inputs.detach())
        patches = self.extract_patches(images).movedim(1, 1 + len(self.kernel_size))
        for chunk in indices.split(max(1, _MAX_CHUNK_ELEMENTS // (self.blocks * self.width))):
            selected = patches[torch.unravel_index(chunk, patches.shape[: 1 + len(self.kernel_size)])]
            yield selected.reshape(len(chunk), self.blocks, self.width).transpose(0, 1)

    def input_rows(self) -> Iterator[Tensor]:
        images, dims = self.ensure_batch_axis(self.inputs.detach()), len(self.kernel_size)
        elements_per_sample = math.ceil(
            images[0].numel() * math.prod(self.kernel_size) * self.compute_patches_per_pixel()
        )
        position_axes, kernel_axes = range(2, 2 + dims), range(2 + dims, 2 + 2 * dims)
        for chunk in images.split(max(1, _MAX_CHUNK_ELEMENTS // max(1, elements_per_sample))):
            # This axis order is the fastest to copy.
            columns = self.extract_patches(chunk).permute(1, *kernel_axes, 0, *position_axes)
            yield columns.reshape(self.blocks, self.width, len(chunk), -1).permute(0, 2, 3, 1)

    def output_rows(self, outputs: Tensor) -> Tensor:
        return self.ensure_batch_axis(outputs).flatten(2).unflatten(1, (self.blocks, -1)).permute(1, 0, 3, 2)


@register
class Convolution(LayerKind):
    functions: ClassVar[Sequence[Function]] = (F.conv1d, F.conv2d, F.conv3d)
    unit_axis = 1
    option_names: Sequence[str] = ("stride", "padding", "dilation", "groups")

    def create_product(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> Product:
        return PatchProduct(inputs, weight, bias, blocks=options.get("groups", 1), options=options)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        options = bind_arguments(("input", "weight", "bias", *self.option_names), args, kwargs)
        weight, bias = options.pop("weight"), options.pop("bias", None)
        inputs = cast_to_weight_dtype(weight, options.pop("input"))
        product = self.create_product(inputs, weight, bias, options)
        return observer.product(product, func(inputs, weight, bias, **options))
