"""LSTM, GRU and Elman layers and cells, unrolled so that each product with a weight is traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import Function, LayerKind, Observer, Product, cast_to_weight_dtype, register

# Maps (input projection, hidden-state projection, state) to the next state.
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _compute_lstm_state(input_projection: Tensor, hidden_projection: Tensor, state: list[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (input_projection + hidden_projection).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _compute_gru_state(input_projection: Tensor, hidden_projection: Tensor, state: list[Tensor]) -> list[Tensor]:
    (reset_gate, update_gate, candidate), hidden = input_projection.chunk(3, -1), hidden_projection.chunk(3, -1)
    candidate = (candidate + (reset_gate + hidden[0]).sigmoid() * hidden[2]).tanh()
    return [torch.lerp(candidate, state[0], (update_gate + hidden[1]).sigmoid())]


def _create_elman_cell(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda input_projection, hidden_projection, state: [activation(input_projection + hidden_projection)]


_CELLS: dict[str, Cell] = {
    "lstm": _compute_lstm_state,
    "gru": _compute_gru_state,
    "rnn_tanh": _create_elman_cell(torch.tanh),
    "rnn_relu": _create_elman_cell(torch.relu),
}


def _apply_linear(observer: Observer, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    inputs = cast_to_weight_dtype(weight, inputs)
    return observer.product(Product(inputs, weight, bias), F.linear(inputs, weight, bias))


def _convert_to_state_list(state: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


@register
class RecurrentCell(LayerKind):
    functions = tuple(getattr(torch, f"{name}_cell") for name in _CELLS)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        if kwargs or len(args) != 6:
            observer.record_unsupported([args, kwargs])
            return func(*args, **kwargs)
        inputs, state, input_weight, hidden_weight, input_bias, hidden_bias = args
        observer.record_other_use(state := _convert_to_state_list(state))
        input_projection = _apply_linear(observer, inputs, input_weight, input_bias)
        hidden_projection = _apply_linear(observer, state[0], hidden_weight, hidden_bias)
        state = _CELLS[func.__name__.removesuffix("_cell")](input_projection, hidden_projection, state)
        return state[0] if len(state) == 1 else tuple(state)


@register
class Recurrent(LayerKind):
    functions = tuple(getattr(torch, name) for name in _CELLS)

    def run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer) -> Any:
        if kwargs:
            observer.record_unsupported([args, kwargs])
            return func(*args, **kwargs)
        is_packed = not isinstance(args[3], bool)
        if is_packed:
            rows, batch_sizes, initial_state, weights, has_bias, layer_count, dropout, training, bidirectional = args
            batch_sizes = batch_sizes.tolist()
        else:
            sequence, initial_state, weights, has_bias, layer_count, dropout, training, bidirectional, batch_first = (
                args
            )
            sequence = sequence.transpose(0, 1) if batch_first else sequence
            rows, batch_sizes = sequence.flatten(0, 1), [sequence.shape[1]] * len(sequence)
        observer.record_other_use([args[0], initial_state := _convert_to_state_list(initial_state)])
        direction_count, final_states = 1 + bidirectional, []
        weight_count = len(weights) // (layer_count * direction_count)
        for layer in range(layer_count):
            rows, outputs = F.dropout(rows, dropout, training and layer > 0), []
            for index in range(layer * direction_count, (layer + 1) * direction_count):
                cell_weights, state = (
                    weights[index * weight_count : (index + 1) * weight_count],
                    [part[index] for part in initial_state],
                )
                output, state = _unroll_layer(
                    _CELLS[func.__name__],
                    observer,
                    rows,
                    batch_sizes,
                    state,
                    cell_weights,
                    has_bias,
                    index % direction_count == 1,
                )
                outputs.append(output)
                final_states.append(state)
            rows = torch.cat(outputs, dim=1)
        if not is_packed:
            rows = rows.unflatten(0, (len(batch_sizes), -1))
            rows = rows.transpose(0, 1) if batch_first else rows
        return rows, *(torch.stack(parts) for parts in zip(*final_states, strict=True))


def _unroll_layer(
    cell: Cell,
    observer: Observer,
    rows: Tensor,
    batch_sizes: list[int],
    state: list[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Runs one layer in one direction. `rows` are packed by time step, with the longest sequences first."""
    input_bias, hidden_bias = weights[2:4] if has_bias else (None, None)
    steps, outputs = _apply_linear(observer, rows, weights[0], input_bias).split(batch_sizes), []
    for input_projection in reversed(steps) if reverse else steps:
        active_state = [part[: len(input_projection)] for part in state]
        active_state = cell(
            input_projection, _apply_linear(observer, active_state[0], weights[1], hidden_bias), active_state
        )
        if len(weights) % 2:  # an LSTM with `proj_size`
            active_state[0] = _apply_linear(observer, active_state[0], weights[-1])
        state = [torch.cat([new, old[len(new) :].to(new)]) for new, old in zip(active_state, state, strict=True)]
        outputs.append(active_state[0])
    return torch.cat(outputs[::-1] if reverse else outputs), state
