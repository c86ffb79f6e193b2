"""Running a model with the weights that it had before an experience was trained."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .constraints.base import overlay_saved_values
from .tracing.model_inspection import unwrap_model


def snapshot_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copies the trainable parameters and the buffers."""
    root = unwrap_model(model)
    trainable = ((name, parameter) for name, parameter in root.named_parameters() if parameter.requires_grad)
    tensors = chain(trainable, root.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in tensors if not nn.parameter.is_lazy(tensor)}


def align_snapshot(model: nn.Module, snapshot: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the entries that `model` still has, on its device. Rows that a head has gained keep their values."""
    root, aligned = unwrap_model(model), {}
    for name, current in chain(root.named_parameters(), root.named_buffers()):
        saved = snapshot.get(name)
        if saved is not None and saved.shape == current.shape:
            aligned[name] = saved.to(current.device, current.dtype)
        elif saved is not None and saved.shape[1:] == current.shape[1:] and saved.numel() < current.numel():
            aligned[name] = overlay_saved_values(current.detach(), saved)
    return aligned


class _FunctionModule(nn.Module):
    """Wraps a function that calls `model`, because `functional_call` accepts only modules."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def call_with_weights(model: nn.Module, weights: Mapping[str, Tensor], function: Callable[[], Any]) -> Any:
    """Returns `function()`, during which `model` has the tensors that `align_snapshot` returned."""
    prefixed = {f"model.{name}": tensor for name, tensor in weights.items()}
    return torch.func.functional_call(_FunctionModule(unwrap_model(model)), prefixed, (function,))
