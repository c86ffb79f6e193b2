"""The residual network of class-incremental CIFAR-100."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from ..argument_validation import validate_integer


def _build_stage(in_channels: int, out_channels: int, stride: int, block_count: int) -> nn.Sequential:
    shortcut = None
    if stride != 1:
        # Equal to a strided 1x1 convolution, whose channels-last CPU backward pass corrupts memory in torch 2.14
        # when there are fewer than 8 input channels.
        shortcut = nn.Sequential(
            nn.AvgPool2d(1, stride), nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels)
        )
    first_block = BasicBlock(in_channels, out_channels, stride, shortcut)
    return nn.Sequential(first_block, *(BasicBlock(out_channels, out_channels) for _ in range(block_count - 1)))


class ResNet18(nn.Module):
    """ResNet-18 for small images: a 3x3 stem without max pooling, and one head.

    `widths=(32, 64, 128, 256), blocks_per_stage=1, stem_stride=2` gives a ResNet-10 that trains on a CPU.

    Args:
        n_classes: The number of outputs.
        widths: The number of channels in each stage. Every stage after the first has stride 2.
        blocks_per_stage: The number of residual blocks in each stage.
        stem_stride: The stride of the first convolution.

    Raises:
        ValueError: `widths` is empty, or a value is not a positive integer.
    """

    def __init__(
        self,
        n_classes: int = 100,
        *,
        widths: Sequence[int] = (64, 128, 256, 512),
        blocks_per_stage: int = 2,
        stem_stride: int = 1,
    ) -> None:
        super().__init__()
        if not isinstance(widths, Sequence) or not widths:
            raise ValueError(f"widths must be a list with one channel count for each stage, not {widths!r}.")
        widths = [validate_integer("Each of the widths", width) for width in widths]
        block_count = validate_integer("blocks_per_stage", blocks_per_stage)
        self.conv = nn.Conv2d(3, widths[0], 3, validate_integer("stem_stride", stem_stride), padding=1, bias=False)
        self.norm, self.relu = nn.BatchNorm2d(widths[0]), nn.ReLU()
        self.stages = nn.Sequential(_build_stage(widths[0], widths[0], 1, block_count))
        self.stages.extend(_build_stage(*channels, 2, block_count) for channels in pairwise(widths))
        self.head = nn.Linear(widths[-1], validate_integer("n_classes", n_classes))

    def forward(self, x: Tensor) -> Tensor:
        # The weights stay contiguous, because A-GEM takes flat views of their gradients.
        x = x.contiguous(memory_format=torch.channels_last)
        return self.head(self.stages(self.relu(self.norm(self.conv(x)))).mean((2, 3)))
