"""Constraints on an adapter's two factors that act on their product, ΔW = scale·(B·A − B₀·A₀)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers import LayerMatrix
from ..linalg.spectral_filter import FilterSpectrum, SpectralFilter
from ..linalg.subspace import get_complement_dimension
from ..precision import convert_to_float64
from .base import Constraint
from .proximal_step import Curvature, ProximalStep
from .step_projection import StepProjection


class AdapterMatrices(NamedTuple):
    """The down factor A, which receives the protected inputs, and the up factor B, which receives A's outputs."""

    down: LayerMatrix
    up: LayerMatrix
    scale: float


def create_adapter_projections(
    adapter: AdapterMatrices, spectra: Sequence[FilterSpectrum]
) -> tuple[Constraint, Constraint]:
    """Filters A's updates, and scales B's updates by how nearly A's rows are orthogonal to earlier inputs.

    Args:
        spectra: One per block. The adapters of stacked expert weights have a block per expert.
    """
    down, rows = adapter.down, adapter.down.read_matrix().clone()
    spectra = [spectrum.to(rows) for spectrum in spectra]
    for index, up_rows in enumerate(adapter.up.read_matrix()):
        if not up_rows.any():  # with B = 0, filtering A does not change the model's outputs
            spectral_filter = SpectralFilter([spectra[index]], last_column_fixed=down.is_bias_frozen)
            rows[index] = _filter_initial_rows(rows[index], spectral_filter)
    down.write_matrix(rows)
    step_scales = [
        _compute_up_step_scale(block, spectrum, down.weight.dtype)
        for block, spectrum in zip(down.read_matrix(), spectra, strict=True)
    ]
    return StepProjection(down, spectra), _UniformStepScaling(adapter.up, step_scales)


def _filter_initial_rows(initial: Tensor, spectral_filter: SpectralFilter) -> Tensor:
    filtered = spectral_filter(initial)
    if filtered.norm() > 1e-4 * initial.norm():
        filtered *= initial.norm() / filtered.norm()  # B's gradient scales with A's norm
    return spectral_filter(filtered) if spectral_filter.is_projector else filtered


def _compute_up_step_scale(rows: Tensor, spectrum: FilterSpectrum, dtype: torch.dtype) -> float:
    """Returns the harmonic mean of the filter coefficients, weighted by the squared coordinates of A's `rows`."""
    rows = convert_to_float64(rows)
    basis, coefficients = convert_to_float64(spectrum.basis), convert_to_float64(spectrum.coefficients)
    coordinates = rows @ basis
    squared_norms = coordinates.square().sum(0)
    if get_complement_dimension(basis):
        squared_norms = torch.cat([squared_norms, (rows - coordinates @ basis.T).square().sum()[None]])
        coefficients = torch.cat([coefficients, coefficients.new_full((1,), spectrum.complement_coefficient)])
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    if not squared_norms.any() or squared_norms[coefficients == 0].sum() > tolerance**2 * squared_norms.sum():
        return float(not squared_norms.any() and bool(coefficients.any()))
    step_scale = float(squared_norms.sum() / (squared_norms / coefficients)[coefficients > 0].sum())
    return 1.0 if step_scale > 0.999 else step_scale


class _UniformStepScaling(StepProjection):
    """A filter with one coefficient per block, the same in every direction."""

    stored_fields = {"share": "_step_scales"}

    def __init__(self, matrix: LayerMatrix, step_scales: list[float]) -> None:
        self._step_scales = step_scales
        empty_basis = matrix.read_matrix().new_zeros(matrix.layer.width, 0)
        super().__init__(matrix, [FilterSpectrum(empty_basis, empty_basis.sum(0), scale) for scale in step_scales])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state.get("share", self._step_scales)
        step_scales = saved if isinstance(saved, list) else [saved]  # release 0.2.0 stored a single coefficient
        if step_scales != self._step_scales:
            _UniformStepScaling.__init__(self, self.matrix, step_scales)
        super().load_state_dict({**state, "share": step_scales})


class FactorProximalStep(ProximalStep):
    """The proximal step on one factor for the penalty on the product B·A, with the other factor fixed."""

    other_factor: "FactorProximalStep"
    _is_down: bool

    @classmethod
    def create_pair(cls, adapter: AdapterMatrices, curvature: Curvature) -> tuple[Constraint, Constraint]:
        down, up = cls(adapter.down, curvature), cls(adapter.up, curvature)
        down.other_factor, down._is_down, up.other_factor, up._is_down = up, True, down, False
        return down, up

    def _orient_factor(self, matrix: Tensor) -> Tensor:
        """Returns Aᵀ or B for each block, so that the adapter's rank is the last axis. It is its own inverse."""
        return matrix.mT if self._is_down else matrix

    def _compute_penalty_and_gradient(self) -> tuple[Tensor, Tensor]:
        """Returns this factor's share of the penalty on the product, and the gradient of the whole penalty."""
        down, up = (self, self.other_factor) if self._is_down else (self.other_factor, self)
        down_weights, up_weights = down.matrix.read_matrix(), up.matrix.read_matrix()
        change = up_weights @ down_weights - up.reference_weights @ down.reference_weights
        gradient = self._curvature.scale_in_eigenbasis(change, self._curvature.eigenvalues)
        penalty = (change * gradient).sum() / (4 if self.other_factor.matrix.has_gradient() else 2)
        return penalty, up_weights.mT @ gradient if self._is_down else gradient @ down_weights.mT

    def _apply_proximal_operator(self, weights: Tensor, rate: float | Tensor) -> Tensor:
        input_basis, output_basis, eigenvalues = self._curvature
        basis, other_basis, eigenvalues = (
            (input_basis, output_basis, eigenvalues.mT) if self._is_down else (output_basis, input_basis, eigenvalues)
        )
        factor, reference = self._orient_factor(weights), self._orient_factor(self.reference_weights)
        other, other_reference = (
            self.other_factor._orient_factor(m)
            for m in (self.other_factor.matrix.read_matrix(), self.other_factor.reference_weights)
        )
        # One rank × rank linear system per eigenvector on this factor's side, and one for the orthogonal complement.
        hessians, cross_terms = (
            torch.einsum("bij,bjrs->birs", rate * eigenvalues, _compute_outer_products(other_basis, other, second))
            for second in (other, other_reference)
        )
        systems, rank = hessians + torch.eye(factor.shape[2], dtype=factor.dtype, device=factor.device), basis.shape[2]
        coordinates, reference_coordinates = basis.mT @ factor, basis.mT @ reference
        right_hand_side = coordinates[..., None] + cross_terms[:, :rank] @ reference_coordinates[..., None]
        solution = basis @ torch.linalg.solve(systems[:, :rank], right_hand_side)[..., 0]
        if get_complement_dimension(basis):
            residual, reference_residual = factor - basis @ coordinates, reference - basis @ reference_coordinates
            right_hand_side = residual.mT + cross_terms[:, -1] @ reference_residual.mT
            solution += torch.linalg.solve(systems[:, -1], right_hand_side).mT
        return self._orient_factor(solution)


def _compute_outer_products(basis: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Returns the outer product of the two factors' coordinates per eigenvector, then summed over the complement."""
    left, right = basis.mT @ first, basis.mT @ second
    products = left[..., :, None] * right[..., None, :]
    if not get_complement_dimension(basis):
        return products
    return torch.cat([products, ((first - basis @ left).mT @ (second - basis @ right))[:, None]], dim=1)
