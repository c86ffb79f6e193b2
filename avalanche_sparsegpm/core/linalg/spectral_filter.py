"""Spectral filters: symmetric matrices that scale each basis direction by a coefficient in [0, 1]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..precision import convert_to_float64
from .matmul import add_linear, apply_linear
from .subspace import compute_complement_basis, get_complement_dimension


class FilterSpectrum(NamedTuple):
    """An orthonormal basis, one filter coefficient per column, and the coefficient of the orthogonal complement."""

    basis: Tensor
    coefficients: Tensor
    complement_coefficient: float = 1.0

    def to(self, like: Tensor) -> "FilterSpectrum":
        return FilterSpectrum(self.basis.to(like), self.coefficients.to(like), self.complement_coefficient)

    def count_directions(self, mask: Tensor, include_complement: bool) -> int:
        return int(mask.sum()) + include_complement * get_complement_dimension(self.basis)

    def compute_protected_basis(self) -> Tensor:
        """Returns an orthonormal basis of the filter's null space, the directions with coefficient 0."""
        protected_columns = self.basis[:, self.coefficients == 0]
        return (
            protected_columns
            if self.complement_coefficient
            else torch.cat([protected_columns, compute_complement_basis(self.basis)], dim=1)
        )


class SpectralFilter:
    """Right-multiplication by the symmetric matrix of each block's `FilterSpectrum`, in low-rank or dense form.

    Args:
        last_column_fixed: Restrict the filter to updates whose last coordinate, the bias, is zero.
    """

    def __init__(self, blocks: Sequence[FilterSpectrum], *, last_column_fixed: bool = False) -> None:
        self.blocks = blocks
        width = len(blocks[0].basis)
        self.is_projector = all(
            spectrum.count_directions(
                (spectrum.coefficients > 0) & (spectrum.coefficients < 1), 0 < spectrum.complement_coefficient < 1
            )
            == 0
            for spectrum in blocks
        )
        self.is_zero = all(
            spectrum.count_directions(spectrum.coefficients == 0, spectrum.complement_coefficient == 0) == width
            for spectrum in blocks
        )
        factorizations = [_factorize_filter(block, last_column_fixed, self.is_projector) for block in blocks]
        columns, scale, self._identity_scale = factorizations[0]
        self._second_factor: Tensor | None = None
        # Two low-rank products are faster than a dense one only below rank width / 2, and less for a small width.
        if len(blocks) == 1 and columns.shape[1] <= (0.4 if width <= 2048 else 0.5) * width:
            self._first_factor, self._second_factor = columns.T.contiguous(), (columns * scale).contiguous()
        else:
            self._first_factor = torch.stack(
                [_build_dense_matrix(*factorization) for factorization in factorizations]
            ).squeeze(0)

    @property
    def multiplies_per_row(self) -> int:
        return self._first_factor.numel() * (1 if self._second_factor is None else 2)

    def __call__(self, rows: Tensor) -> Tensor:
        """Filters `rows` of shape (blocks, n, width), or (n, width) if there is one block."""
        if len(self.blocks) > 1:
            return rows @ self._first_factor
        product = apply_linear(rows, self._first_factor)
        if self._second_factor is None:
            return product
        product = apply_linear(product, self._second_factor)
        return product.add_(rows, alpha=self._identity_scale) if self._identity_scale else product

    def add_filtered(self, total: Tensor, rows: Tensor) -> None:
        """Computes `total += self(rows)` for shape (blocks, n, width), with few temporaries. Overwrites `rows`."""
        if len(self.blocks) > 1:
            total.baddbmm_(rows, self._first_factor)
        elif self._second_factor is None:
            add_linear(total[0], rows[0], self._first_factor)
        else:
            coordinates = apply_linear(rows[0], self._first_factor)
            if not self._identity_scale:
                add_linear(total[0], coordinates, self._second_factor)
                return
            if self._identity_scale != 1:
                rows *= self._identity_scale
            # The two terms cancel, so they are summed before they are rounded to `total`.
            add_linear(rows[0], coordinates, self._second_factor)
            total += rows

    def compute_pseudoinverse(self) -> "SpectralFilter":
        """Returns the filter with each nonzero coefficient inverted."""
        inverses = [
            FilterSpectrum(
                spectrum.basis,
                torch.where(spectrum.coefficients > 0, 1 / spectrum.coefficients, 0),
                spectrum.complement_coefficient and 1 / spectrum.complement_coefficient,
            )
            for spectrum in self.blocks
        ]
        return SpectralFilter(inverses)


def _factorize_filter(
    spectrum: FilterSpectrum, last_column_fixed: bool, is_projector: bool
) -> tuple[Tensor, Tensor, float]:
    """Returns (C, s, r), with the fewest columns in C, such that the filter matrix is C·diag(s)·Cᵀ + r·I."""
    basis, coefficients, identity_scale = spectrum
    if not get_complement_dimension(basis):
        identity_scale = float((coefficients != 0).sum() > (coefficients != 1).sum())
    columns, scale = (
        basis[:, coefficients != identity_scale],
        (coefficients - identity_scale)[coefficients != identity_scale],
    )
    if not last_column_fixed:
        return columns, scale, identity_scale
    columns_float64, scale_float64 = convert_to_float64(columns), convert_to_float64(scale)
    last_column = columns_float64 @ (scale_float64 * columns_float64[-1])
    last_column[-1] += identity_scale
    if is_projector:  # reprojection removes the rounding error of the basis, which can dominate this vector
        last_column = columns_float64 @ (scale_float64 * (last_column @ columns_float64)) + identity_scale * last_column
    pivot = last_column.square().sum() if is_projector else last_column[-1]
    if pivot <= 1e-10:
        return columns, scale, identity_scale
    # The Schur complement.
    direction = (last_column / pivot.sqrt()).to(columns)
    return torch.cat([columns, direction[:, None]], dim=1), torch.cat([scale, scale.new_full((1,), -1)]), identity_scale


def _build_dense_matrix(columns: Tensor, scale: Tensor, identity_scale: float) -> Tensor:
    matrix = apply_linear(columns * scale, columns.contiguous()).contiguous()
    matrix.diagonal().add_(identity_scale)
    return matrix
