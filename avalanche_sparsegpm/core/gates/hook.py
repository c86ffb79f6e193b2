"""The hook that applies a module's gates, one for each call."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...formats.pickle_support import Stored
from ..torch_internals import is_autograd_saving_references, is_eager, is_in_backward_pass
from .gate import Gate

_MAX_RECORDED_PASSES = 32


class _RecordedCall(NamedTuple):
    shape: torch.Size
    fingerprint: Tensor
    gate: Gate | None


class ModuleGates(Stored):
    """The hook on one module, with a gate (or none) for each of its calls in a forward pass.

    It is an object, not a closure, so that a copied or pickled model gets independent gates. Pickles refer to
    `on_input`, `on_output` and `restart` by name.

    Attributes:
        training_gates: The same gates in the order of a train-mode pass, if that differs.
        bypassed: Apply no gate.
    """

    stored_type = "ModuleGates"
    stored_fields = {"gates": "gates", "training_gates": "training_gates"}
    not_stored = ("call_index", "bypassed", "_recent_calls")
    training_gates: list[Gate | None] | None = None
    call_index = 0
    bypassed = False
    _recent_calls: deque[_RecordedCall] | None = None

    def __init__(self, call_count: int) -> None:
        self.gates: list[Gate | None] = [None] * call_count

    def _select_gate(self, values: Tensor, training: bool) -> Gate | None:
        gates = self.training_gates if training and self.training_gates else self.gates
        if len(gates) == 1:
            return gates[0]
        eager = is_eager(values)
        if eager and self._recent_calls and is_in_backward_pass():
            return _find_recomputed_call(self._recent_calls, values).gate
        gate = gates[self.call_index % len(gates)]
        self.call_index = (self.call_index + 1) % len(gates)
        if eager and (training or torch.is_grad_enabled()):
            if self._recent_calls is None:
                self._recent_calls = deque(maxlen=_MAX_RECORDED_PASSES * len(gates))
            self._recent_calls.append(_RecordedCall(values.shape, _compute_fingerprint(values), gate))
        return gate

    def _apply_or_compute_mask(self, module: nn.Module, values: Tensor) -> Tensor | None:
        """The mask to multiply `values` by, or None if there is none or it was applied in place."""
        training = module.training
        gate = None if self.bypassed else self._select_gate(values, training)
        if gate is None:
            return None
        if type(module) is nn.ReLU and gate.can_mask_in_place(values) and is_autograd_saving_references():
            gate.apply_mask_in_place(values, training)
            return None
        return gate.compute_mask(values, training)

    def on_input(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if (mask := self._apply_or_compute_mask(module, args[0])) is not None:
            args[0].mul_(mask)

    def on_output(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        mask = self._apply_or_compute_mask(module, output)
        if mask is None:
            return output
        if output.requires_grad or not is_eager(output):
            return output * mask
        return mask.mul_(output) if (mask.shape, mask.stride()) == (output.shape, output.stride()) else output * mask

    def restart(self, model: nn.Module, args: Any) -> None:
        self.call_index = 0


def _compute_fingerprint(values: Tensor) -> Tensor:
    values = values.detach()
    return torch.stack([values.sum(dtype=torch.float32), torch.linalg.vector_norm(values).float()])


def _find_recomputed_call(recent_calls: deque[_RecordedCall], values: Tensor) -> _RecordedCall:
    """Matches a recomputed call by fingerprint, because activation checkpointing repeats blocks in reverse order."""
    calls = [call for call in reversed(recent_calls) if call.shape == values.shape] or list(recent_calls)
    distances = (torch.stack([call.fingerprint for call in calls]) - _compute_fingerprint(values)).abs().sum(1)
    return calls[int(distances.argmin())]
