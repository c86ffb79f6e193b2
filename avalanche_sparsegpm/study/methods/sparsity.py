"""Method parts for activation sparsity and weight sparsity."""

from __future__ import annotations

from typing import Annotated, Literal

import avalanche_sparsegpm as sg

from ..spec.field_types import (
    CaseFolded,
    Count,
    FractionBelowOne,
    Names,
    NonNegativeNumber,
    PositiveFraction,
    StrictModel,
)
from .registry import Role, SearchSpec, Storage, register


class WinnersSettings(StrictModel):
    k: Count | None = None
    fraction: PositiveFraction | None = 0.25
    k_at: Names | None = None


class DropoutSettings(StrictModel):
    alpha: NonNegativeNumber = 0.75
    dropout_at: Names | None = None


class ThresholdingSettings(StrictModel):
    nonzeros: Count | None = None
    sparsity: FractionBelowOne | None = 0.5
    structure: Annotated[Literal["rows", "columns"] | None, CaseFolded] = None


def _get_dropout_storage(plugin: sg.HeterogeneousDropoutPlugin) -> Storage:
    return Storage(plugin.counts)


@register(
    "k",
    Role.WINNERS,
    WinnersSettings,
    search_specs=(SearchSpec("k", 2), SearchSpec("fraction", 2, is_fraction=True)),
    alternatives=("k", "fraction"),
)
def build_k_winners(settings: WinnersSettings) -> sg.KWinnersPlugin:
    return sg.KWinnersPlugin(settings.k, fraction=settings.fraction, at=settings.k_at)


@register("hd", Role.DROPOUT, DropoutSettings, search_specs=(SearchSpec("alpha", 2),), get_storage=_get_dropout_storage)
def build_heterogeneous_dropout(settings: DropoutSettings) -> sg.HeterogeneousDropoutPlugin:
    return sg.HeterogeneousDropoutPlugin(settings.alpha, at=settings.dropout_at)


@register("rd", Role.DROPOUT, DropoutSettings, search_specs=(SearchSpec("alpha", 2),), get_storage=_get_dropout_storage)
def build_uniform_dropout(settings: DropoutSettings) -> sg.HeterogeneousDropoutPlugin:
    return sg.HeterogeneousDropoutPlugin(settings.alpha, at=settings.dropout_at, uniform=True)


@register("iht", Role.WEIGHTS, ThresholdingSettings, alternatives=("nonzeros", "sparsity"))
def build_thresholding(settings: ThresholdingSettings) -> sg.IHTPlugin:
    return sg.IHTPlugin(settings.nonzeros, sparsity=settings.sparsity, structure=settings.structure)
