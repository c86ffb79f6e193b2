"""Checks the invariant of a rule on the outputs of PEFT's wrappers, independently of the per-tensor constraints.

A constraint measures only its own tensor. The probe runs a whole wrapped layer, with all its adapters, on random
vectors from the protected subspace, so it detects a change from any source. It needs no sample of the old data.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import PER_UNIT
from ..linalg.weight_fingerprint import generate_seeded_noise
from ..precision import use_full_precision
from ..tracing.forward_pass import enter_inspection_mode
from ..tracing.model_inspection import get_layer_name, get_named_tensors
from .lora import get_base_weight, is_tuner_layer, list_peft_wrappers
from .memory_snapshot import MemorySnapshot

_ROW_COUNT = 4
_LEAK_TOLERANCE = 1e-3


class _LayerProbe(NamedTuple):
    """`inputs` has `_ROW_COUNT` protected rows, and then as many isotropic rows that give the scale of the change."""

    name: str
    wrapper: nn.Module
    adapter_state: tuple[Any, ...]
    inputs: Tensor
    outputs: Tensor


class OutputProbe:
    """Records the outputs of each wrapped linear layer that trains under a rule with a protected subspace."""

    def __init__(self, snapshot: MemorySnapshot, model: nn.Module, treatment: Mapping[str, str]) -> None:
        self._probes: list[_LayerProbe] = []
        wrappers = list_peft_wrappers(model)
        names = {id(tensor): name for name, tensor in get_named_tensors(model).items()} if wrappers else {}
        for wrapper in wrappers:
            name = names.get(id(_get_linear_weight(wrapper)), "")
            layer = snapshot.coverage.layers.get(name)
            if layer is None or layer.blocks > 1 or layer.layout is PER_UNIT:
                continue
            trainable = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
            treatments = {treatment[names[id(parameter)]] for parameter in trainable}
            if "projected" not in treatments or "free" in treatments:
                continue
            basis = snapshot.rule.get_protected_basis(snapshot.states[name][0])
            if basis is not None and (rows := _draw_inputs(basis, layer.bias is not None)) is not None:
                inputs = rows.to(trainable[0].device, _get_input_dtype(wrapper))
                self._probes.append(
                    _LayerProbe(name, wrapper, _get_adapter_state(wrapper), inputs, _run_wrapper(wrapper, inputs))
                )

    def verify_outputs(self) -> None:
        """Raises `RuntimeError` if a layer's outputs have changed on its protected subspace."""
        for name, wrapper, adapter_state, inputs, expected in self._probes:
            if _get_adapter_state(wrapper) != adapter_state:
                continue  # the user has selected other adapters, and so another function
            outputs = _run_wrapper(wrapper, inputs.to(next(wrapper.parameters()).device, _get_input_dtype(wrapper)))
            if outputs.shape != expected.shape:
                continue
            leak, change = (float(part.norm()) for part in (outputs - expected).split(_ROW_COUNT))
            dtypes = {inputs.dtype, torch.float32, *(p.dtype for p in wrapper.parameters() if p.is_floating_point())}
            epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
            norm = float(expected[:_ROW_COUNT].norm())
            if leak > _LEAK_TOLERANCE * change + 4 * epsilon * (change + norm):
                raise RuntimeError(
                    f"The outputs of layer '{get_layer_name(name)}' have changed by {leak / max(norm, leak):.1%} on "
                    "random inputs from its protected subspace, so its outputs on earlier tasks have changed. Look for "
                    "code that changes its adapter's scaling, or that merges an adapter into a quantized weight."
                )


def _get_linear_weight(wrapper: Any) -> Tensor | None:
    """Returns the weight of the `Linear` or GPT-2 `Conv1D` that `wrapper` applies, or None for any other module."""
    if is_tuner_layer(wrapper):
        layer, weight = wrapper.get_base_layer(), get_base_weight(wrapper)
    elif copies := dict(wrapper.named_children()).get("modules_to_save"):
        layer = next((copies[key] for key in wrapper.active_adapters if key in copies), None)
        weight = getattr(layer, "weight", None)
    else:
        return None
    return weight if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D" else None


def _get_input_dtype(wrapper: Any) -> torch.dtype:
    layer = wrapper.get_base_layer() if is_tuner_layer(wrapper) else wrapper
    dtype = getattr(layer, "compute_dtype", None) or getattr(_get_linear_weight(wrapper), "dtype", torch.float32)
    return dtype if dtype.is_floating_point else torch.float16  # 8-bit layers compute in float16


def _get_adapter_state(wrapper: Any) -> tuple[Any, ...]:
    return tuple(wrapper.active_adapters), wrapper.disable_adapters


def _draw_inputs(basis: Tensor, has_bias: bool) -> Tensor | None:
    """Returns rows x with x, or (x, 1) if `has_bias`, in the span of `basis`, followed by isotropic rows."""
    basis = basis.cpu().double()
    if not basis.shape[1] or (has_bias and basis[-1].norm() < 1e-3):
        return None
    rows = generate_seeded_noise(_ROW_COUNT, basis.shape[1]).double() @ basis.T
    if has_bias:
        unit_bias_row = basis @ basis[-1] / basis[-1].square().sum()
        rows = (rows + (1 - rows[:, -1:]) * unit_bias_row)[:, :-1]
    # Transposed, because synthetic data that were drawn with the same seed would otherwise contain these very rows.
    isotropic = generate_seeded_noise(rows.shape[1], _ROW_COUNT).T.double()
    return torch.cat([rows, isotropic * rows.norm() / isotropic.norm()])


def _run_wrapper(wrapper: nn.Module, inputs: Tensor) -> Tensor:
    # With `requires_grad`, bitsandbytes does not repack the weight for inference.
    with enter_inspection_mode(wrapper), use_full_precision(inputs.device.type):
        return wrapper.forward(inputs.clone().requires_grad_()).detach().cpu().double()
