"""Models for the studies of `RetentionPlugin`: other pixel values, and a head that grows."""

from collections.abc import Sequence

from avalanche.models import IncrementalClassifier
from torch import Tensor, nn

from avalanche_sparsegpm.benchmarks import MLP
from avalanche_sparsegpm.benchmarks.loading.mnist_data import MEAN, STANDARD_DEVIATION


class _PixelTransform(nn.Module):
    def __init__(self, inverted: bool, normalised: bool) -> None:
        super().__init__()
        self.inverted, self.normalised = inverted, normalised

    def forward(self, images: Tensor) -> Tensor:
        pixels = images * STANDARD_DEVIATION + MEAN
        pixels = 1 - pixels if self.inverted else pixels
        return (pixels - MEAN) / STANDARD_DEVIATION if self.normalised else pixels


def build_pixel_model(sizes: Sequence[int], inverted: bool = False, normalised: bool = False) -> nn.Module:
    """Returns a network that reads MNIST from 0 to 1 or, if `normalised`, by the constants of white digits on black."""
    return nn.Sequential(_PixelTransform(inverted, normalised), MLP(sizes))


def growing(sizes: Sequence[int]) -> nn.Module:
    """Returns a network whose head gains rows as classes arrive."""
    return nn.Sequential(*list(MLP(sizes))[:-1], IncrementalClassifier(sizes[-2]))
