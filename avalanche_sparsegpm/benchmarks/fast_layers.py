"""Faster replacements for the layers that dominate AlexNet's CPU training time. Evaluation is unchanged."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..core.torch_internals import has_bfloat16_kernels

_UINT16_VALUE_COUNT = 2**16


class Bfloat16Conv2d(nn.Conv2d):
    """Trains on channels-last activations, in bfloat16 if the device has kernels for it. Weights keep their dtype."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        input = input.contiguous(memory_format=torch.channels_last)
        if not has_bfloat16_kernels(input.device):
            return super().forward(input)
        with torch.autocast(input.device.type, torch.bfloat16):
            return super().forward(input)


class CastingFlatten(nn.Flatten):
    """Casts bfloat16 activations back to the model's dtype, in which projecting dense layers is cheapest."""

    def __init__(self) -> None:
        super().__init__()
        self.dtype = torch.get_default_dtype()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CastingFlatten":
        """Tracks the dtype set by `model.to`. A buffer would too, but would count as a running statistic."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return self

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self.dtype)


class BulkDropout(nn.Dropout):
    """Draws its mask with numpy, seeded from torch's RNG. On a CPU, torch generates one value at a time."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not input.is_cpu:
            return super().forward(input)
        element_count = input.numel()
        bits = (
            np.random.SFC64(int(torch.randint(2**62, ())))
            .random_raw(element_count // 4 + 1)
            .view(np.uint16)[:element_count]
        )
        keep_mask = torch.from_numpy(bits >= round(self.p * _UINT16_VALUE_COUNT)).view(torch.uint8)
        mask = torch.empty_like(input)
        mask.as_strided((element_count,), (1,)).copy_(keep_mask)
        return input * mask.div_(1 - self.p)
