"""Method parts that need no tuning: retention, its closed-form head alone, and a frozen backbone."""

from __future__ import annotations

import avalanche_sparsegpm as sg

from ..spec.field_types import NonNegativeNumber, StrictModel
from .projection import CaptureSettings
from .registry import Role, SearchSpec, Storage, register


class RetainSettings(CaptureSettings):
    retain_strength: NonNegativeNumber = 1.0


def _get_sufficient_statistics(plugin: sg.RetentionPlugin | sg.ClosedFormHeadPlugin) -> list[object]:
    return list(plugin.head.statistics or ())


def _get_head_storage(plugin: sg.ClosedFormHeadPlugin) -> Storage:
    return Storage(_get_sufficient_statistics(plugin))


@register(
    "retain",
    Role.RULE,
    RetainSettings,
    search_specs=(SearchSpec("retain_strength", 3),),
    get_storage=lambda plugin: Storage(
        [plugin.memory.states, _get_sufficient_statistics(plugin), list(plugin.distillation.mixture or ())]
    ),
    excludes=("head", "frozen"),
    aliases=("retention",),
    is_slow=True,
    revision=2,
)
def build_retention(settings: RetainSettings) -> sg.RetentionPlugin:
    return sg.RetentionPlugin(settings.retain_strength, samples=settings.samples, free=settings.free)


@register("head", Role.HEAD, get_storage=_get_head_storage, revision=2)
def build_closed_form_head(_: StrictModel) -> sg.ClosedFormHeadPlugin:
    return sg.ClosedFormHeadPlugin()


@register("frozen", Role.HEAD, get_storage=_get_head_storage, revision=2)
def build_frozen_backbone(_: StrictModel) -> sg.ClosedFormHeadPlugin:
    from .frozen import FrozenBackbonePlugin

    return FrozenBackbonePlugin()
