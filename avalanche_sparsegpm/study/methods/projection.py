"""Method parts for gradient projection, one per update rule."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

import avalanche_sparsegpm as sg

from ..spec.field_types import (
    CaseFolded,
    Count,
    FractionBelowOne,
    Names,
    NonNegativeNumber,
    Number,
    PositiveFraction,
    StrictModel,
)
from .registry import Role, SearchSpec, Storage, register

_THRESHOLD_SEARCH = (SearchSpec("threshold", 3, is_fraction=True),)


class CaptureSettings(StrictModel):
    samples: Count | None = 2000
    free: Names = Field(default_factory=list)


class HardSettings(CaptureSettings):
    threshold: PositiveFraction | list[PositiveFraction] = 0.95
    threshold_growth: FractionBelowOne = 0.0


class ScaledSettings(HardSettings):
    sgp_alpha: NonNegativeNumber = 10.0


class RidgeSettings(CaptureSettings):
    ridge_strength: NonNegativeNumber = 1.0


class KroneckerSettings(CaptureSettings):
    kron_strength: NonNegativeNumber = 1.0
    probe: Annotated[Literal["auto", "softmax", "gaussian"], CaseFolded] = "auto"
    temperature: Annotated[Number, Field(gt=0)] = 4.0


def get_projection_storage(plugin: sg.GPMPlugin) -> Storage:
    return Storage(plugin.memory.states)


@register("gpm", Role.RULE, HardSettings, search_specs=_THRESHOLD_SEARCH, get_storage=get_projection_storage)
def build_gpm(settings: HardSettings) -> sg.GPMPlugin:
    return sg.GPMPlugin(
        rule=sg.Hard(settings.threshold, growth=settings.threshold_growth), samples=settings.samples, free=settings.free
    )


@register("sgp", Role.RULE, ScaledSettings, search_specs=_THRESHOLD_SEARCH, get_storage=get_projection_storage)
def build_sgp(settings: ScaledSettings) -> sg.GPMPlugin:
    rule = sg.Scaled(settings.threshold, settings.sgp_alpha, growth=settings.threshold_growth)
    return sg.GPMPlugin(rule=rule, samples=settings.samples, free=settings.free)


@register(
    "ridge",
    Role.RULE,
    RidgeSettings,
    search_specs=(SearchSpec("ridge_strength", 3),),
    get_storage=get_projection_storage,
)
def build_ridge(settings: RidgeSettings) -> sg.GPMPlugin:
    return sg.GPMPlugin(rule=sg.Ridge(settings.ridge_strength), samples=settings.samples, free=settings.free)


@register(
    "kron",
    Role.RULE,
    KroneckerSettings,
    search_specs=(SearchSpec("kron_strength", 3),),
    get_storage=get_projection_storage,
    aliases=("kronecker",),
)
def build_kronecker(settings: KroneckerSettings) -> sg.GPMPlugin:
    rule = sg.Kronecker(settings.kron_strength, probe=settings.probe, temperature=settings.temperature)
    return sg.GPMPlugin(rule=rule, samples=settings.samples, free=settings.free)
