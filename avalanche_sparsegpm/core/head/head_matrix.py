"""A `Linear` head as one matrix of shape (outputs, width), with its bias as the last column."""

import math

import torch
from torch import Tensor, nn

from ..layers import Layer, LayerMatrix

_UNTRAINED_ENTROPY_RATIO = 0.7  # of the entropy of a uniform distribution


def read_head(head: nn.Linear) -> Tensor:
    layer = Layer("weight", None, 1, head.in_features + (head.bias is not None))
    return LayerMatrix(layer, head.weight, head.bias).read_matrix()[0]


def write_head(head: nn.Linear, rows: Tensor) -> None:
    """Rows beyond `len(rows)`, which a growing head has gained, are not changed."""
    head.weight.detach()[: len(rows)].copy_(rows[:, : head.in_features])
    if head.bias is not None:
        head.bias.detach()[: len(rows)].copy_(rows[:, -1])


def is_untrained(rows: Tensor, features: Tensor) -> bool:
    """Whether the head's predictions are nearly uniform, as those of a newly initialized one are."""
    probabilities = (features @ rows.to(features).T).softmax(1)
    return bool(torch.special.entr(probabilities).sum(1).mean() > _UNTRAINED_ENTROPY_RATIO * math.log(len(rows)))
