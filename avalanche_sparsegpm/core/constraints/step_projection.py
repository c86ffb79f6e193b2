"""The constraint of the spectral filter rules: each update is scaled in the eigenbasis of the input covariance."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..layers import LayerMatrix
from ..linalg.masked_solve import ProtectedSubspace, project_on_support
from ..linalg.spectral_filter import FilterSpectrum, SpectralFilter
from ..linalg.weight_fingerprint import get_projection_matrix
from ..precision import convert_to_float64
from ..tracing.model_inspection import get_layer_name
from .base import Constraint

_MEASUREMENT_INTERVAL = 64
_LEAK_TOLERANCE = 1e-3


class StepProjection(Constraint):
    """ΔW ← ΔW·U·diag(g)·Uᵀ on the applied update, which is exact for every optimizer.

    ΔW is the difference from the last accepted weights, so it includes changes made between steps.
    """

    stored_fields = {
        "accepted": "accepted_weights",
        "steps": "step_count",
        "corrected": "_max_correction_ratio",
        "furthest": "_max_distance",
        "sparse": "_is_thresholded",
    }

    def __init__(self, matrix: LayerMatrix, spectra: Sequence[FilterSpectrum]) -> None:
        super().__init__(matrix)
        self.spectral_filter = SpectralFilter([block.to(self.reference_weights) for block in spectra])
        self._filter_without_bias: SpectralFilter | None = None
        self.accepted_weights = self.reference_weights.clone()
        self._had_gradient = self._is_thresholded = False
        self.step_count = 0
        self._max_correction_ratio = self._max_distance = 0.0

    @property
    def has_protected_subspace(self) -> bool:
        return any(
            block.count_directions(block.coefficients == 0, block.complement_coefficient == 0)
            for block in self.spectral_filter.blocks
        )

    def _iterate_protected_subspaces(self) -> Iterator[ProtectedSubspace]:
        for block in self.spectral_filter.blocks:
            column_mask = block.coefficients == 0 if block.complement_coefficient else block.coefficients != 0
            yield ProtectedSubspace(
                convert_to_float64(block.basis[:, column_mask]), is_complement=not block.complement_coefficient
            )

    @property
    def is_measurement_step(self) -> bool:
        return self.step_count % _MEASUREMENT_INTERVAL == 0

    def constrain_objective(self, optimizer: Optimizer) -> float:
        parameters = self.matrix.parameters
        if self.spectral_filter.is_projector and self.matrix.weight.grad is not None:
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            projected = self._get_active_filter()(self.matrix.join_tensors(gradients))
            for gradient, part in zip(gradients, self.matrix.split_matrix(projected), strict=True):
                gradient.copy_(part)
        return 0.0

    def before_step(self, optimizer: Optimizer | None) -> None:
        self._had_gradient = optimizer is None or self.matrix.has_gradient()

    def after_step(self) -> None:
        if self._had_gradient or self.matrix.has_gradient():
            if self.matrix.weight.requires_grad:
                self.project_update(self.is_measurement_step)
            else:  # the bias cannot be projected without the weight
                self.matrix.write_matrix(self.accepted_weights)
            self._project_iterate()
        self.step_count += 1

    def _project_iterate(self) -> None:
        if self.iterate is not None:
            is_frozen = self.spectral_filter.is_zero or not self.matrix.weight.requires_grad
            self.iterate.filter_change(torch.zeros_like if is_frozen else self._get_active_filter())

    def project_update(self, record_norms: bool = False) -> None:
        """Projects the change from the accepted weights, and accepts the result."""
        matrix = self.matrix
        if not self.spectral_filter.is_zero:
            step = matrix.read_matrix() - self.accepted_weights
            if record_norms:
                self.record_update_norms(step, self._get_active_filter()(step))
            self._get_active_filter().add_filtered(self.accepted_weights, step)
        matrix.write_matrix(self.accepted_weights)

    def _get_active_filter(self) -> SpectralFilter:
        if not self.matrix.is_bias_frozen:
            return self.spectral_filter
        if self._filter_without_bias is None:
            self._filter_without_bias = SpectralFilter(self.spectral_filter.blocks, last_column_fixed=True)
        return self._filter_without_bias

    def accept_current_weights(self) -> None:
        """Records the current weights as accepted, without projection."""
        self.accepted_weights.copy_(self.matrix.read_matrix())

    def accept_stage_output(self) -> None:
        if self.spectral_filter.is_projector:  # it is idempotent, so the next step can project the later stage's change
            self._is_thresholded = True
        else:
            self.accept_current_weights()
            if self.iterate is not None:
                self.iterate.accept_current_values()

    def constrain_external_edits(self, *, before_reprojection: bool = False) -> None:
        self._project_iterate()
        if self.spectral_filter.is_projector and (before_reprojection or self._is_thresholded):
            return
        weights = self.matrix.read_matrix()
        is_unchanged = torch.equal(weights, self.accepted_weights.to(self.matrix.weight.dtype).to(weights))
        if not self.spectral_filter.is_projector:
            # A rollback towards the reference weights, as in early stopping and MER, is not filtered.
            self._max_distance = max(self._max_distance, self._estimate_filtered_distance(self.accepted_weights))
            if not is_unchanged and self._estimate_filtered_distance(weights) <= 1.001 * self._max_distance:
                self.accept_current_weights()
                return
        if not is_unchanged:
            self.project_update()

    def restore_finite_weights(self) -> None:
        super().restore_finite_weights()
        if not self.accepted_weights.isfinite().all():
            self.accepted_weights.copy_(self.reference_weights)
        self.matrix.write_matrix(self.accepted_weights)

    def _estimate_filtered_distance(self, weights: Tensor) -> float:
        """Estimates, by random projection, the norm of the part of `weights` − W₀ that the filter removes."""
        change = weights - self.reference_weights
        projected_change = get_projection_matrix(change.shape[1]).to(change).T @ change
        return float((projected_change - self.spectral_filter(projected_change)).norm())

    def _compute_total_change(self) -> Tensor:
        return convert_to_float64(self.matrix.read_matrix()) - convert_to_float64(self.reference_weights)

    def reproject_weights(self, *, sparse: bool = False) -> None:
        """Removes the change in the protected subspace that rounding, thresholding or other code has caused."""
        matrix = self.matrix
        weights, change = matrix.read_matrix(), self._compute_total_change()
        if not self.has_protected_subspace or not change.any() or not change.isfinite().all():
            return
        support = (
            (weights != 0) | (self.reference_weights != 0) if sparse else torch.ones_like(weights, dtype=torch.bool)
        )
        if matrix.is_bias_frozen:
            support[..., -1] = False
        blocks = zip(change, self._iterate_protected_subspaces(), support.to(change.device), strict=True)
        projected_change = torch.stack([project_on_support(*block) for block in blocks])
        self._max_correction_ratio = max(
            self._max_correction_ratio, float((change - projected_change).norm() / change.norm())
        )
        self.accepted_weights = (convert_to_float64(self.reference_weights) + projected_change).to(weights)
        matrix.write_matrix(self.accepted_weights)

    def report(self) -> dict[str, float]:
        """Measures the leak into the protected subspace, and raises if it exceeds the tolerance."""
        change = self._compute_total_change()
        blocks = zip(change, self._iterate_protected_subspaces(), strict=True)
        leak_norm = sum(float(subspace.compute_coordinates(rows).square().sum()) for rows, subspace in blocks) ** 0.5
        change_norm = float(change.norm())
        rounding_error = 4 * torch.finfo(self.matrix.weight.dtype).eps * float(self.matrix.read_matrix().norm())
        if leak_norm > _LEAK_TOLERANCE * change_norm + rounding_error:
            raise RuntimeError(
                f"Layer '{get_layer_name(self.matrix.layer.weight)}' has {leak_norm / change_norm:.1%} of its "
                "change in the protected subspace, so its outputs on earlier tasks have changed. Look for code that "
                "writes to its bias or weight."
            )
        metrics = ({"kept_share": 0.0} if self.spectral_filter.is_zero else {}) | super().report()
        return metrics | {
            "leak": leak_norm / change_norm if change_norm else 0.0,
            "corrected": self._max_correction_ratio,
        }
