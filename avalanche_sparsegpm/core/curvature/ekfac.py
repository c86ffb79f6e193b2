"""The EKFAC approximation (George et al., 2018) of each layer's Fisher or Gauss-Newton matrix.

The K-FAC factors of a block are E[xxᵀ] over its inputs x and E[δδᵀ] over its output gradients δ. Its state holds their
eigenbases U and V in "inputs" and "outputs", and their eigenvalues in "input_energy" and "output_energy". For each
gradient sampler it also holds a matrix of EKFAC eigenvalues, with a row per column of V and a column per column of U.
A truncated basis adds one row or column for its orthogonal complement. A normalization scale has no output basis, and
one row per unit.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import PER_UNIT, Layer, append_ones_column
from ..linalg.covariance import MAX_DENSE_WIDTH, require_finite
from ..linalg.eigendecomposition import Covariance
from ..linalg.matmul import apply_linear, multiply_matrices
from ..linalg.subspace import accumulate_eigenpairs, average_over_basis, compute_basis_overlap, get_complement_dimension
from ..precision import get_working_dtype
from ..tracing.batches import show_progress
from ..tracing.layer_tracer import LayerCall
from ..tracing.model_inspection import get_layer_name
from .capture import Capture
from .forward_result import GradientSampler

if TYPE_CHECKING:
    from .context import Context, State

FACTOR_KEYS = ("inputs", "input_energy", "outputs", "output_energy")
_FACTOR_ROW_COUNT, _EIGENVALUE_ROW_COUNT = 2048, 4096
# Relative to the mean over outputs. The softmax Fisher is zero along a common shift of all logits, but that shift
# changes the predictions once a class is added.
_GROWING_HEAD_EIGENVALUE_FLOOR = 0.5


def get_eigenvalue_keys(state: "State") -> list[str]:
    return [key for key, value in state.items() if key not in FACTOR_KEYS and value.dim() == 2]


def has_output_basis(layer: Layer, output_count: int) -> bool:
    """False for a vocabulary-sized layer, whose rows share their eigenvalues, and for a normalization scale."""
    return output_count <= MAX_DENSE_WIDTH and layer.layout is not PER_UNIT


def update_ekfac_states(
    states: Mapping[str, list["State"]],
    contexts: Sequence["Context"],
    capture: Capture,
    create_samplers: Callable[[Mapping[str, list["State"]]], Mapping[str, GradientSampler]],
) -> dict[str, list["State"]]:
    """Returns the states with one more experience. The first sampler determines the output K-FAC factor."""
    layers = {context.layer.weight: context.layer for context in contexts}
    new_states: dict[str, list[State]] = {}
    old_states = {
        name: [
            state and expand_state(state, capture.count_block_outputs(layer))
            for state in states.get(name, [{}] * layer.blocks)
        ]
        for name, layer in layers.items()
    }
    for context in show_progress(contexts, "Decomposing input K-FAC factors"):
        name = context.layer.weight
        blocks = zip(old_states[name], capture.compute_input_covariances(context.layer), strict=True)
        new_states[name] = [
            _update_factor(state, "input", covariance, context.directions, capture.tensors[name])
            for state, covariance in blocks
        ]
    samplers = create_samplers(
        {
            name: [
                old_entries | new_entries
                for old_entries, new_entries in zip(old_states[name], new_states[name], strict=True)
            ]
            for name in layers
        }
    )
    gradient_covariances = _compute_gradient_covariances(capture, layers, next(iter(samplers.values())))
    for context in show_progress(contexts, "Decomposing output K-FAC factors"):
        name, output_count = context.layer.weight, capture.count_block_outputs(context.layer)
        covariances = next(gradient_covariances)
        for block, (state, new_state) in enumerate(zip(old_states[name], new_states[name], strict=True)):
            if covariances is None:
                new_state |= {
                    "outputs": new_state["inputs"].new_zeros(output_count, 0),
                    "output_energy": new_state["inputs"].new_zeros(1),
                }
            else:
                new_state |= _update_factor(
                    state, "output", covariances[block], context.directions, capture.tensors[name]
                )
    estimates = _estimate_eigenvalues(capture, layers, list(samplers.values()), new_states)
    for context in contexts:
        name = context.layer.weight
        for state, new_state, block_estimates in zip(
            old_states[name], new_states[name], estimates.pop(name).unbind(1), strict=True
        ):
            for key, eigenvalues in zip(samplers, block_estimates, strict=True):
                new_state[key] = (
                    _apply_eigenvalue_floor(new_state, eigenvalues) if context.will_grow else eigenvalues.clone()
                )
            _add_previous_eigenvalues(state, new_state, context.layer)
    return new_states


def _update_factor(old: "State", side: str, covariance: Covariance, max_rank: int | None, weight: Tensor) -> "State":
    basis, eigenvalues = (old[key].to(covariance.values) if old else None for key in (f"{side}s", f"{side}_energy"))
    eigenvalues, basis = accumulate_eigenpairs(basis, eigenvalues, covariance, max_rank)
    device_and_dtype = (weight.device, get_working_dtype(weight))
    return {f"{side}s": basis.to(*device_and_dtype).contiguous(), f"{side}_energy": eigenvalues.to(*device_and_dtype)}


def _add_previous_eigenvalues(old: "State", new: "State", layer: Layer) -> None:
    """Adds the EKFAC eigenvalues of `old` to `new`, as the diagonal of the old curvature in the new eigenbases."""
    if not old:
        return
    old = {key: value.to(new["inputs"]) for key, value in old.items()}
    input_overlap = compute_basis_overlap(new["inputs"], old["inputs"])
    output_overlap = None if layer.layout is PER_UNIT else compute_basis_overlap(new["outputs"], old["outputs"])
    for key in get_eigenvalue_keys(old):
        transformed = apply_linear(old[key], input_overlap)
        new[key] = new.get(key, 0) + (
            transformed if output_overlap is None else multiply_matrices(output_overlap, transformed)
        )


def _apply_eigenvalue_floor(state: "State", eigenvalues: Tensor) -> Tensor:
    return eigenvalues.maximum(_GROWING_HEAD_EIGENVALUE_FLOOR * average_over_basis(state["outputs"], eigenvalues))


def expand_state(state: "State", output_count: int) -> "State":
    """Returns the state of a classifier expanded to `output_count` rows. New rows get the mean EKFAC eigenvalues."""
    basis = state["outputs"]
    added_count = output_count - len(basis)
    if not added_count:
        return state
    floored = {key: _apply_eigenvalue_floor(state, state[key]) for key in get_eigenvalue_keys(state)}
    if get_complement_dimension(basis):
        return state | floored | {"outputs": F.pad(basis, (0, 0, 0, added_count))}
    return state | {
        "outputs": torch.block_diag(basis, torch.eye(added_count).to(basis)),
        "output_energy": F.pad(state["output_energy"], (0, added_count)),
        **{
            key: torch.cat([eigenvalues, eigenvalues.mean(0).expand(added_count, -1)])
            for key, eigenvalues in floored.items()
        },
    }


def average_state_over_outputs(state: "State", output_count: int) -> "State":
    """Returns a state for `output_count` unmeasured outputs, with the EKFAC eigenvalues averaged over outputs."""
    basis = state["outputs"]
    means = {key: average_over_basis(basis, state[key])[None] for key in get_eigenvalue_keys(state)}
    return state | means | {"outputs": basis.new_zeros(output_count, 0), "output_energy": basis.new_zeros(1)}


def _compute_gradient_covariances(
    capture: Capture, layers: Mapping[str, Layer], sampler: GradientSampler
) -> Iterator[list[Covariance] | None]:
    """Yields the output K-FAC factors E[δδᵀ] layer by layer, so that each can be freed after use."""
    accumulators = {
        name: capture.create_accumulator(
            name, layer.blocks, capture.count_block_outputs(layer), 1.0, "The gradients at"
        )
        for name, layer in layers.items()
        if has_output_basis(layer, capture.count_block_outputs(layer))
    }

    def accumulate_gradients(call: LayerCall, deltas: list[Tensor | None]) -> None:
        if deltas[0] is not None:
            rows = deltas[0].flatten(1, 2)
            indices = capture.subsample_row_indices(rows.shape[1], rows.shape[2])
            sampled_rows = rows if indices is None else rows[:, indices]
            accumulators[call.weight].add_rows(
                sampled_rows, call.product.covered, rows.shape[1] / sampled_rows.shape[1]
            )

    capture.backpropagate_gradients(
        {name: layers[name] for name in accumulators}, [sampler], accumulate_gradients, _FACTOR_ROW_COUNT
    )
    for name in layers:
        yield accumulators.pop(name).compute_covariances(capture.ranks) if name in accumulators else None


def _estimate_eigenvalues(
    capture: Capture,
    layers: Mapping[str, Layer],
    samplers: Sequence[GradientSampler],
    states: Mapping[str, list["State"]],
) -> "State":
    """Returns the EKFAC eigenvalues E[(Vᵀδ xᵀU)²] over samples, of shape (samplers, blocks, outputs, inputs)."""
    bases, totals = {}, {}
    for name, layer in layers.items():
        input_basis, output_basis = bases[name] = [
            torch.stack([state[key].T for state in states[name]]) for key in ("inputs", "outputs")
        ]
        rows = output_basis.shape[2] if layer.layout is PER_UNIT else len(states[name][0]["output_energy"])
        totals[name] = input_basis.new_zeros(
            len(samplers), len(input_basis), rows, len(states[name][0]["input_energy"])
        )

    def accumulate_eigenvalues(call: LayerCall, deltas: list[Tensor | None]) -> None:
        layer, block_slice, start = layers[call.weight], call.product.covered, 0
        input_basis, output_basis = (basis[block_slice] for basis in bases[call.weight])
        active_pairs = [
            (total[block_slice], delta)
            for total, delta in zip(totals[call.weight], deltas, strict=True)
            if delta is not None
        ]
        for rows in call.product.input_rows() if active_pairs else ():
            chunk = slice(start, start := start + rows.shape[1])
            accumulate = (
                _accumulate_norm_scale_eigenvalues if layer.layout is PER_UNIT else _accumulate_matrix_eigenvalues
            )
            tensors = [rows, *(delta[:, chunk] for _, delta in active_pairs)]
            groups = [capture.group_rows_by_sample(tensor.to(input_basis), call.product) for tensor in tensors]
            for group_rows, *group_deltas in zip(*groups, strict=True):
                pairs = [(total, delta) for (total, _), delta in zip(active_pairs, group_deltas, strict=True)]
                accumulate(pairs, group_rows, input_basis, output_basis)

    sample_count = capture.backpropagate_gradients(layers, samplers, accumulate_eigenvalues, _EIGENVALUE_ROW_COUNT)
    for name, total in totals.items():
        require_finite(
            capture.ranks.all_reduce_sum(total).div_(max(sample_count, 1)),
            f"The gradients at layer '{get_layer_name(name)}'",
        )
    return totals


def _accumulate_norm_scale_eigenvalues(
    pairs: Sequence[tuple[Tensor, Tensor]], rows: Tensor, input_basis: Tensor, output_basis: Tensor
) -> None:
    for total, deltas in pairs:
        gradients = torch.stack([(deltas * rows).sum(2), deltas.sum(2)], dim=-1)[..., : input_basis.shape[2]]
        total += (gradients @ input_basis[0].T).square().sum(1)


def _accumulate_matrix_eigenvalues(
    pairs: Sequence[tuple[Tensor, Tensor]], rows: Tensor, input_basis: Tensor, output_basis: Tensor
) -> None:
    """`rows` and the deltas have shape (blocks, samples, positions, …). The bases have one eigenvector per row."""
    rows = rows if rows.shape[3] == input_basis.shape[2] else append_ones_column(rows)
    output_count = output_basis.shape[2]
    if rows.shape[2] <= output_count:
        inputs = _EigenbasisCoordinates(rows, input_basis)
        for total, deltas in pairs:
            _accumulate_squared_gradients(total, _EigenbasisCoordinates(deltas, output_basis), inputs)
        return
    # With more positions than outputs, it is cheaper to rotate the per-sample weight gradient.
    unit_coordinates = _EigenbasisCoordinates(
        torch.eye(output_count).to(output_basis).expand(*rows.shape[:2], -1, -1), output_basis
    )
    for total, deltas in pairs:
        _accumulate_squared_gradients(total, unit_coordinates, _EigenbasisCoordinates(deltas.mT @ rows, input_basis))


class _EigenbasisCoordinates:
    """Coordinates of rows in an eigenbasis, and their squares, plus the mean square in the orthogonal complement."""

    def __init__(self, rows: Tensor, directions: Tensor) -> None:
        flat_rows = rows.flatten(1, 2)
        coordinates = apply_linear(flat_rows, directions[0]) if len(directions) == 1 else flat_rows @ directions.mT
        self.coordinates, self.squares = coordinates.unflatten(1, rows.shape[1:3]), coordinates.square()
        if complement_dimension := get_complement_dimension(directions.mT):
            residual_squares = torch.linalg.vector_norm(flat_rows, dim=2, keepdim=True).square() - self.squares.sum(
                2, keepdim=True
            )
            self.squares = torch.cat([self.squares, residual_squares.clamp(min=0) / complement_dimension], dim=2)


def _accumulate_squared_gradients(
    total: Tensor, deltas: _EigenbasisCoordinates, inputs: _EigenbasisCoordinates
) -> None:
    """Sums a sample's positions before squaring, except in the complements, where they are nearly uncorrelated."""
    if inputs.coordinates.shape[2] == 1:
        total.baddbmm_(deltas.squares.mT, inputs.squares)
        return
    output_rank, input_rank = deltas.coordinates.shape[3], inputs.coordinates.shape[3]
    total[:, output_rank:] += deltas.squares[..., output_rank:].mT @ inputs.squares
    total[:, :output_rank, input_rank:] += deltas.squares[..., :output_rank].mT @ inputs.squares[..., input_rank:]
    chunk_size = max(1, 2**20 // total.numel())
    for delta_chunk, input_chunk in zip(
        deltas.coordinates.split(chunk_size, 1), inputs.coordinates.split(chunk_size, 1), strict=True
    ):
        total[:, :output_rank, :input_rank] += (delta_chunk.mT @ input_chunk).square_().sum(1)
