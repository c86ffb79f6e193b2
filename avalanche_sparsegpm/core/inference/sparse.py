"""Inference that reads only the weights of the winning units."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.overrides import has_torch_function_unary

from ..gates.gate_set import GateSet, get_module_gates
from ..gates.hook import ModuleGates
from ..linalg.matmul import apply_linear
from ..linalg.top_k import compute_positive_top_k_mask
from ..torch_internals import has_forward_hooks, is_eager, remove_only_forward_hook

Model = TypeVar("Model", bound=nn.Module)

# Measured on a CPU: below this weight count, or above this input density, the dense product is faster.
_MIN_WEIGHT_COUNT = 2**18
_MAX_DENSITY = 1 / 6
_SUM_MODE = 0


def _supports_cpu_kernel(input: Tensor) -> bool:
    is_plain = is_eager(input) and not has_torch_function_unary(input)
    return is_plain and input.is_cpu and input.dtype == torch.float32 and not input.requires_grad


class InferenceLinear(nn.Linear):
    """A Linear layer that uses the faster CPU kernel."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias) if _supports_cpu_kernel(input) else super().forward(input)


class SparseInputLinear(nn.Linear):
    """A Linear layer that skips zero inputs. Its weight is stored in column-major order."""

    def forward(self, input: Tensor) -> Tensor:
        if not _supports_cpu_kernel(input):
            return super().forward(input)
        width, weight, bias = self.in_features, self.weight, self.bias
        values = input.numpy().reshape(-1)
        if input.shape[-1] == len(values) and (row := _apply_linear_to_row(self, values)) is not None:
            return torch.from_numpy(row.reshape(*input.shape[:-1], -1))
        (active,) = (values != 0).nonzero()
        if len(active) > _MAX_DENSITY * len(values) or input.shape[-1] != width:
            return F.linear(input, weight, bias)
        offsets, indices = torch.from_numpy(active.searchsorted(np.arange(0, len(values), width))), active % width
        scales = torch.from_numpy(values[active])
        output = torch.embedding_bag(weight.t(), torch.from_numpy(indices), offsets, False, _SUM_MODE, False, scales)[0]
        if bias is not None:
            output.add_(bias)
        return output if input.dim() == 2 else output.view(*input.shape[:-1], self.out_features)


class KWinnersReLU(nn.ReLU):
    """A ReLU that applies its only gate itself, without the overhead of a hook."""

    gates: ModuleGates

    def select_winners(self, values: np.ndarray) -> np.ndarray | None:
        """Returns the outputs, or None if the gate has more to do than top-k selection."""
        (gate,) = self.gates.gates
        if gate is None or gate.k is None or self.training or gate.counts is not None or self.gates.bypassed:
            return None
        if values.shape[-1] != gate.site.width:
            return None
        outputs = np.maximum(values, 0, order="C")
        rows = outputs.reshape(-1, gate.site.width)
        rows *= compute_positive_top_k_mask(rows, gate.k)
        return outputs

    def forward(self, input: Tensor) -> Tensor:
        if _supports_cpu_kernel(input) and (outputs := self.select_winners(input.numpy())) is not None:
            return torch.from_numpy(outputs)
        return self.gates.on_output(self, (input,), super().forward(input))


def _apply_linear_to_row(layer: nn.Linear, row: np.ndarray) -> np.ndarray | None:
    """Returns the output for one sample, or None if that needs the layer's own `forward`."""
    weight, bias = layer.weight, layer.bias
    if weight.requires_grad or (bias is not None and bias.requires_grad) or len(row) != layer.in_features:
        return None
    if type(layer) is SparseInputLinear and len(active := (row != 0).nonzero()[0]) <= _MAX_DENSITY * len(row):
        product = row.take(active) @ weight.numpy().T.take(active, axis=0)
    elif type(layer) is nn.Linear:
        product = weight.numpy() @ row
    else:  # numpy's threads would compete with torch's
        product = torch.mv(weight, torch.from_numpy(row)).numpy()
    return product if bias is None else product + bias.numpy()


_ROW_FUNCTIONS: dict[type, Callable[[Any, np.ndarray], np.ndarray | None]] = {
    **dict.fromkeys((nn.Linear, InferenceLinear, SparseInputLinear), _apply_linear_to_row),
    KWinnersReLU: KWinnersReLU.select_winners,
    nn.Flatten: lambda layer, row: row if (layer.start_dim, layer.end_dim) == (1, -1) else None,
}


def _run_sequential(layers: nn.Sequential, input: Tensor) -> Tensor:
    """Keeps a single sample in numpy from layer to layer, because call overhead is most of its time in torch."""
    is_single = _supports_cpu_kernel(input) and input.dim() >= 2 and input.shape[0] == 1
    if is_single and (input.dim() == 2 or type(layers[0]) is nn.Flatten) and not has_forward_hooks(layers):
        row: np.ndarray | None = input.numpy().reshape(-1)
        for layer in layers:
            function = _ROW_FUNCTIONS.get(type(layer))
            row = None if row is None or function is None else function(layer, row)
        if row is not None:
            return torch.from_numpy(row[None])
    return nn.Sequential.forward(layers, input)


def _inline_gate(module: nn.Module) -> None:
    gates = get_module_gates(module) if type(module) is nn.ReLU and not module.inplace else None
    is_single = gates is not None and [gate and gate.site.axis for gate in gates.gates] == [-1]
    if gates is not None and is_single and remove_only_forward_hook(module, gates.on_output):
        module.__class__, vars(module)["gates"] = KWinnersReLU, gates


def _copy_without_pruning_hooks(model: Model) -> Model:
    # A pruned module caches its last computed weight, a non-leaf tensor that deepcopy rejects.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    memo = {id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    model_copy = copy.deepcopy(model, memo)
    for module in model_copy.modules():
        for name, _ in list(module.named_buffers(recurse=False)):
            if name.endswith("_mask") and hasattr(module, f"{name.removesuffix('_mask')}_orig"):
                prune.remove(module, name.removesuffix("_mask"))
    return model_copy


def to_sparse_inference(model: Model) -> Model:
    """An eval-mode copy of a k-winner model, with the same outputs up to rounding error.

    Large Linear layers with sparse inputs read only the winning units. Small layers, dense inputs and GPU
    tensors keep the dense product, which is faster there.

    Args:
        model: A model with k-winner gates. It is not changed.

    Returns:
        A copy of the same class, with the same `state_dict` keys, whose parameters need no gradient.
    """
    sparse = _copy_without_pruning_hooks(model).eval().requires_grad_(False)
    widths = {
        gate.site.width
        for gate in GateSet(sparse).get_named_gates().values()
        if gate.k is not None and gate.k <= _MAX_DENSITY * gate.site.width
    }
    for module in sparse.modules():
        _inline_gate(module)
        if type(module) is not nn.Linear or "weight" in vars(module) or module.weight.numel() < _MIN_WEIGHT_COUNT:
            continue
        module.__class__ = SparseInputLinear if module.in_features in widths else InferenceLinear
        if module.in_features in widths:
            module.weight = nn.Parameter(module.weight.T.contiguous().T, requires_grad=False)
    for module in sparse.modules():
        if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward:
            continue
        kinds = {type(layer) for layer in module.children()}
        if KWinnersReLU in kinds and kinds <= _ROW_FUNCTIONS.keys():
            vars(module).setdefault("forward", partial(_run_sequential, module))
    return sparse
