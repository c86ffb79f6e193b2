"""Method parts for Avalanche's baselines."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from ..spec.field_types import Count, NonNegativeNumber, Number, StrictModel
from .registry import Role, SearchSpec, Storage, register

if TYPE_CHECKING:
    from avalanche.training import JointTraining, Naive
    from avalanche.training.plugins import AGEMPlugin, EWCPlugin, GEMPlugin, LwFPlugin, ReplayPlugin

    from .avalanche_variants import DER, ERACE, SI


class EWCSettings(StrictModel):
    ewc_lambda: NonNegativeNumber = 10.0


class ReplaySettings(StrictModel):
    er_memory: Count = 5000


class GEMSettings(StrictModel):
    gem_patterns: Count = 256
    gem_strength: NonNegativeNumber = 0.5


class AGEMSettings(StrictModel):
    agem_patterns: Count = 256
    agem_sample_size: Count = 256


class LwFSettings(StrictModel):
    lwf_alpha: NonNegativeNumber = 1.0
    lwf_temperature: Annotated[Number, Field(gt=0)] = 2.0


class SISettings(StrictModel):
    si_lambda: NonNegativeNumber = 1.0
    si_eps: Annotated[Number, Field(gt=0)] = 0.1


class DERSettings(ReplaySettings):
    der_alpha: NonNegativeNumber = 0.1
    der_beta: NonNegativeNumber = 0.5


def _get_lwf_storage(plugin: LwFPlugin) -> Storage:
    return Storage(plugin.lwf.prev_model.state_dict())


def _get_si_storage(plugin: SI) -> Storage:
    return Storage([entry.data for table in plugin.ewc_data for entry in table.values()])


def _get_der_storage(strategy: DER) -> Storage:
    buffer = strategy.storage_policy.buffer
    return Storage([buffer[index][-1] for index in range(len(buffer))], samples=len(buffer))  # index -1: logits


def _get_ewc_storage(plugin: EWCPlugin) -> Storage:
    tables = [*plugin.importances.values(), *plugin.saved_params.values()]
    return Storage([entry.data for table in tables for entry in table.values()])


def _get_replay_storage(owner: Any) -> Storage:
    return Storage(samples=len(owner.storage_policy.buffer))


def _get_gem_storage(plugin: GEMPlugin) -> Storage:
    return Storage(samples=sum(map(len, plugin.memory_x.values())))


def _get_agem_storage(plugin: AGEMPlugin) -> Storage:
    return Storage(samples=sum(map(len, plugin.buffers)))


@register("naive", Role.PLAIN)
def build_naive(_: StrictModel, **training: Any) -> Naive:
    from avalanche.training import Naive

    return Naive(**training)


@register("joint", Role.PLAIN)
def build_joint(_: StrictModel, **training: Any) -> JointTraining:
    from avalanche.training import JointTraining

    return JointTraining(**training)


@register("ewc", Role.BASELINE, EWCSettings, search_specs=(SearchSpec("ewc_lambda", 10),), get_storage=_get_ewc_storage)
def build_ewc(settings: EWCSettings) -> EWCPlugin:
    from avalanche.training.plugins import EWCPlugin

    return EWCPlugin(settings.ewc_lambda)


@register("er", Role.BASELINE, ReplaySettings, get_storage=_get_replay_storage, aliases=("replay",))
def build_replay(settings: ReplaySettings) -> ReplayPlugin:
    from avalanche.training.plugins import ReplayPlugin

    return ReplayPlugin(settings.er_memory)


@register(
    "gem", Role.BASELINE, GEMSettings, search_specs=(SearchSpec("gem_strength", 3),), get_storage=_get_gem_storage
)
def build_gem(settings: GEMSettings) -> GEMPlugin:
    from .avalanche_variants import GEM

    return GEM(settings.gem_patterns, settings.gem_strength)


@register("agem", Role.BASELINE, AGEMSettings, get_storage=_get_agem_storage, aliases=("a-gem",))
def build_agem(settings: AGEMSettings) -> AGEMPlugin:
    from .avalanche_variants import AGEM

    return AGEM(settings.agem_patterns, settings.agem_sample_size)


@register("lwf", Role.BASELINE, LwFSettings, search_specs=(SearchSpec("lwf_alpha", 3),), get_storage=_get_lwf_storage)
def build_lwf(settings: LwFSettings) -> LwFPlugin:
    from avalanche.training.plugins import LwFPlugin

    return LwFPlugin(settings.lwf_alpha, settings.lwf_temperature)


@register("si", Role.BASELINE, SISettings, search_specs=(SearchSpec("si_lambda", 3),), get_storage=_get_si_storage)
def build_si(settings: SISettings) -> SI:
    from .avalanche_variants import SI

    return SI(settings.si_lambda, settings.si_eps)


@register(
    "der",
    Role.STRATEGY,
    DERSettings,
    search_specs=(SearchSpec("der_alpha", 3),),
    get_storage=_get_der_storage,
    excludes=("er",),
)
def build_der(settings: DERSettings, **training: Any) -> DER:
    from .avalanche_variants import DER

    return DER(mem_size=settings.er_memory, alpha=settings.der_alpha, beta=settings.der_beta, **training)


@register(
    "er-ace", Role.STRATEGY, ReplaySettings, get_storage=_get_replay_storage, excludes=("er",), aliases=("erace",)
)
def build_er_ace(settings: ReplaySettings, **training: Any) -> ERACE:
    from .avalanche_variants import ERACE

    return ERACE(mem_size=settings.er_memory, **training)
