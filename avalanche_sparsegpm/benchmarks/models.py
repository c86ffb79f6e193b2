"""The paper's networks. They are independent of the plugins."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from ..argument_validation import validate_integer
from .fast_layers import Bfloat16Conv2d, BulkDropout, CastingFlatten

_MAX_WEIGHT_COUNT = 10**9
_ALEXNET_WIDTHS = (64, 128, 256, 2048)  # the three convolutions, then both dense layers


class _Network(nn.Sequential):
    def __getitem__(self, index: Any) -> Any:
        """A slice is a plain `Sequential`. torch would call the subclass constructor, whose arguments differ."""
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(self.named_children()))[index]
        return super().__getitem__(index)


class MLP(_Network):
    """A ReLU network with the given layer sizes.

    The paper uses (784, 512, 512, 10) without biases, and (2, 1024, 1024, 2) with them.

    Args:
        sizes: The widths of the input, the hidden layers and the output.
        bias: Whether the layers have biases.

    Raises:
        ValueError: A size is not a positive integer, or there would be over a billion weights.
    """

    def __init__(self, sizes: Sequence[int], *, bias: bool = True) -> None:
        sizes = [validate_integer("Each of the sizes", size) for size in sizes]
        if sum(in_features * out_features for in_features, out_features in pairwise(sizes)) > _MAX_WEIGHT_COUNT:
            raise ValueError(f"An MLP can have at most {_MAX_WEIGHT_COUNT:,} weights. Lower its sizes.")
        layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
        for index, (in_features, out_features) in enumerate(pairwise(sizes), start=1):
            layers[f"fc{index}"] = nn.Linear(in_features, out_features, bias=bias)
            if index < len(sizes) - 1:
                layers[f"relu{index}"] = nn.ReLU()
        super().__init__(OrderedDict(layers))


def _build_alexnet_body(image_size: int, *, dropout: bool, batch_norm: bool, fast: bool) -> OrderedDict[str, nn.Module]:
    if image_size < 32:
        raise ValueError(f"AlexNet needs images of at least 32 pixels, not {image_size}.")
    conv_class, dropout_class, flatten_class = (
        (Bfloat16Conv2d, BulkDropout, CastingFlatten) if fast else (nn.Conv2d, nn.Dropout, nn.Flatten)
    )
    stride = image_size // 32
    feature_map_size = ((((image_size - 4) // stride + 1) // 2 - 2) // 2 - 1) // 2
    width1, width2, width3, dense_width = _ALEXNET_WIDTHS
    weight_layers = {
        "conv1": conv_class(3, width1, 4, stride, bias=False),
        "conv2": conv_class(width1, width2, 3, bias=False),
        "conv3": conv_class(width2, width3, 2, bias=False),
        "fc4": nn.Linear(width3 * feature_map_size**2, dense_width, bias=False),
        "fc5": nn.Linear(dense_width, dense_width, bias=False),
    }
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, (name, layer) in enumerate(weight_layers.items(), start=1):
        is_convolution = isinstance(layer, nn.Conv2d)
        layers[name] = layer
        if batch_norm:
            norm_class = nn.BatchNorm2d if is_convolution else nn.BatchNorm1d
            layers[f"norm{index}"] = norm_class(len(layer.get_parameter("weight")), track_running_stats=False)
        layers[f"relu{index}"] = nn.ReLU()
        if dropout:
            layers[f"dropout{index}"] = dropout_class(0.2 if index < 3 else 0.5)
        if is_convolution:
            layers[f"pool{index}"] = nn.MaxPool2d(2)
            if fast:  # ReLU commutes with max pooling, which leaves a quarter of the elements
                layers.move_to_end(f"relu{index}")
        if index == 3:
            layers["flatten"] = flatten_class()
    return layers


class AlexNet(_Network):
    """The five-layer AlexNet of the GPM papers, single head, without biases or normalisation.

    Args:
        n_classes: The number of outputs.
        image_size: The first stride is `image_size // 32`.
        dropout: Ordinary dropout: 0.2 after the first two layers, then 0.5.
        fast: Train the convolutions in bfloat16 if the device has kernels for it, draw dropout's masks in bulk, and
            pool before each ReLU. Evaluation and capture keep full precision.

    Raises:
        ValueError: The images are smaller than 32 pixels.
    """

    def __init__(self, n_classes: int, *, image_size: int = 32, dropout: bool = False, fast: bool = False) -> None:
        layers = _build_alexnet_body(image_size, dropout=dropout, batch_norm=False, fast=fast)
        layers["head"] = nn.Linear(_ALEXNET_WIDTHS[-1], n_classes, bias=False)
        super().__init__(layers)
        with torch.no_grad():
            for weight in self.parameters():  # variance 1 / fan-in: torch's default barely learns at this depth
                weight.mul_(math.sqrt(3))


class MultiHeadAlexNet(MultiTaskModule):
    """AlexNet as in Saha et al. (2021): BatchNorm on batch statistics, and one head per task label.

    The other arguments and the errors are as for `AlexNet`.

    Args:
        n_tasks: The number of heads.
        n_classes: The number of outputs per head.
    """

    def __init__(
        self, n_tasks: int, n_classes: int, *, image_size: int = 32, dropout: bool = True, fast: bool = False
    ) -> None:
        super().__init__()
        self.max_class_label = n_classes
        self.body = nn.Sequential(_build_alexnet_body(image_size, dropout=dropout, batch_norm=True, fast=fast))
        self.heads = nn.ModuleList(nn.Linear(_ALEXNET_WIDTHS[-1], n_classes, bias=False) for _ in range(n_tasks))

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        """One pass through the body, so that batch statistics do not depend on the mix of tasks.

        As in Avalanche, `task_labels=None` returns a dictionary with the logits of each task trained so far.
        """
        if isinstance(task_labels, int):
            return self.forward_single_task(x, task_labels)
        features = self.body(x)
        if task_labels is None:
            return {task: self.heads[task](features) for task in self.known_train_tasks_labels}
        tasks = task_labels.unique().tolist()
        logits = self.heads[tasks[0]](features)
        for task in tasks[1:]:
            logits = torch.where((task_labels == task).to(x.device)[:, None], self.heads[task](features), logits)
        return logits

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.heads[task_label](self.body(x))
