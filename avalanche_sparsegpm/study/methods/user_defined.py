"""Wraps a user-defined plugin, rule or strategy as a `Part`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from avalanche.core import BasePlugin
from avalanche.training.templates import BaseTemplate

from ...argument_validation import create_unknown_name_error
from ...core.rules import Rule
from ...plugins.gpm import GPMPlugin
from ..run.arguments import accepts_option, call_factory, get_parameters
from ..run.seeding import seed_global_generators
from ..run.user_code import USER_CODE
from ..spec.field_types import StrictModel
from ..spec.run import Run
from .projection import CaptureSettings, get_projection_storage
from .registry import Part, Role, is_user_defined


class UserPart(NamedTuple):
    """A user-defined part.

    Attributes:
        instance: The plugin or rule, which was instantiated to determine its role.
    """

    part: Part
    instance: Any = None


def _is_strategy_factory(factory: Callable[..., Any]) -> bool:
    if isinstance(factory, type):
        return issubclass(factory, BaseTemplate)
    return {"model", "optimizer"} <= get_parameters(factory).keys()


def _distribute_options(options: dict[str, Any], factories: dict[str, Callable[..., Any]]) -> dict[str, dict[str, Any]]:
    """Assigns each option to every factory that declares it, or else to every factory that takes `**kwargs`."""
    options_by_part: dict[str, dict[str, Any]] = {reference: {} for reference in factories}
    for name, value in options.items():
        declaring = [reference for reference, factory in factories.items() if name in get_parameters(factory)]
        recipients = declaring or [
            reference for reference, factory in factories.items() if accepts_option(factory, name)
        ]
        if not recipients:
            raise create_unknown_name_error(
                "option", name, [known for factory in factories.values() for known in get_parameters(factory)]
            )
        for reference in recipients:
            options_by_part[reference][name] = value
    return options_by_part


def _create_user_part(reference: str, factory: Callable[..., Any], options: dict[str, Any]) -> UserPart:
    if _is_strategy_factory(factory):

        def build_strategy(_: StrictModel, **training: Any) -> Any:
            return call_factory(factory, reference, options, training)

        return UserPart(Part(reference, Role.STRATEGY, StrictModel, build_strategy))
    instance = call_factory(factory, reference, options, {})
    if isinstance(instance, Rule):

        def build_plugin(settings: CaptureSettings) -> GPMPlugin:
            return GPMPlugin(rule=instance, samples=settings.samples, free=settings.free)

        return UserPart(
            Part(reference, Role.RULE, CaptureSettings, build_plugin, get_storage=get_projection_storage), instance
        )
    if isinstance(instance, BasePlugin):
        return UserPart(Part(reference, Role.USER_PLUGIN, StrictModel, lambda _: instance), instance)
    raise ValueError(f"'{reference}' must return a plugin, rule or strategy, not {type(instance).__name__}.")


def create_user_parts(run: Run) -> dict[str, UserPart]:
    """Creates new instances of the run's user-defined parts, keyed by reference."""
    factories = {
        reference: USER_CODE.load_callable(reference, run.folder) for reference in filter(is_user_defined, run.parts)
    }
    options_by_part = _distribute_options(run.options, factories)
    seed_global_generators(run.seed)
    return {
        reference: _create_user_part(reference, factory, options_by_part[reference])
        for reference, factory in factories.items()
    }
