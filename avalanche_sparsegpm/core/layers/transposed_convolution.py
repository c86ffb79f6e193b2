"""Transposed convolutions, as ordinary convolutions over an input dilated with zeros."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .convolution import Convolution, PatchProduct
from .matrix import INPUTS_FIRST
from .registry import Product, register


class _TransposedPatchProduct(PatchProduct):
    def extract_patches(self, images: Tensor) -> Tensor:
        strides, dims = self.get_option_per_axis("stride", 1), len(self.kernel_size)
        sizes = [(size - 1) * stride + 1 for size, stride in zip(images.shape[2:], strides, strict=True)]
        dilated = images.new_zeros(*images.shape[:2], *sizes)
        strided_slices = [slice(None, None, stride) for stride in (1, 1, *strides)]
        dilated[tuple(strided_slices)] = images
        margins = zip(
            self.compute_kernel_spans(),
            self.get_option_per_axis("padding", 0),
            self.get_option_per_axis("output_padding", 0),
            strict=True,
        )
        paddings = [(span - padding, span - padding + output_padding) for span, padding, output_padding in margins]
        return self.unfold_windows(dilated, paddings, [1] * dims).flip(list(range(-dims, 0)))

    def compute_patches_per_pixel(self) -> float:
        return math.prod(self.get_option_per_axis("stride", 1))

    def multiplications(self, *, skip_zero_inputs: bool) -> int:
        """Each pixel is multiplied once by each weight of its channel. The inserted zeros are not counted."""
        pixels = self.ensure_batch_axis(self.inputs).transpose(0, 1).flatten(1)
        input_counts = pixels.ne(0).sum(1) if skip_zero_inputs else pixels.shape[1]
        return int((self.weight.ne(0).flatten(1).sum(1) * input_counts).sum())


@register
class TransposedConvolution(Convolution):
    functions = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    option_names = ("stride", "padding", "output_padding", "groups", "dilation")

    def create_product(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> Product:
        return _TransposedPatchProduct(inputs, weight, bias, INPUTS_FIRST, options.get("groups", 1), options=options)
