"""The fast path for a convolution whose minibatch has fewer patches than the layer has output channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .fast_path import FastPath


class ConvolutionFastPath(FastPath):
    """Runs a `Conv2d` as a Linear layer on its patches (im2col), which then take no more memory than the weight."""

    @staticmethod
    def supports_module(module: nn.Module | None) -> bool:
        return (
            type(module) is nn.Conv2d
            and module.groups == 1
            and module.padding_mode == "zeros"
            and not isinstance(module.padding, str)
        )

    def _compute_output_size(self, images: Tensor) -> list[int]:
        layer = self._module
        axes = zip(images.shape[2:], layer.kernel_size, layer.dilation, layer.padding, layer.stride, strict=True)
        return [
            (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
            for size, kernel_size, dilation, padding, stride in axes
        ]

    def _is_faster(self, input: Tensor) -> bool:
        weight = self.matrix.weight
        if input.dim() != 4 or not (input.is_contiguous() and weight.is_contiguous()):
            return False  # the output's memory format follows that of the operands
        height, width = self._compute_output_size(input)
        return min(len(input), height, width) > 0 and len(input) * height * width <= len(weight)

    def _run_fast_forward(self, input: Tensor) -> Tensor:
        layer = self._module
        patches = F.unfold(input, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
        outputs = self._apply_fast_linear(patches.flatten(0, 1)).view(len(input), *self._compute_output_size(input), -1)
        return outputs.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
