"""Checks whether a strategy's callbacks could observe the fast path, which changes the contents of `.grad`.

An unknown callback is assumed to read gradients. A user-defined plugin that runs at each step, and accesses
neither gradients nor weights, can declare `ignores_gradients = True` in its class body.
"""

import inspect
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.evaluation import PluginMetric
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin, LwFPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import PeriodicEval

from ...core.transient_hook import TransientHook
from ..avalanche_internals import METHODS_OUTSIDE_STEP
from ..strategy import Strategy

_STEP_HOOKS = [
    f"{phase}_{event}"
    for phase in ("before", "after")
    for event in ("training_iteration", "forward", "backward", "update")
]
# According to their source, none of these classes accesses gradients. A subclass might.
_GRADIENT_INDEPENDENT_CLASSES = (Clock, PeriodicEval, EarlyStoppingPlugin, LRSchedulerPlugin, LwFPlugin)
_GRADIENT_INDEPENDENT_MODULES = ("avalanche.evaluation.metrics.", "avalanche.logging.")


def _is_declared_gradient_independent(callback: Any) -> bool:
    cls = type(callback)
    if any(hook in getattr(callback, "__dict__", ()) for hook in _STEP_HOOKS):
        return False
    return (
        cls in _GRADIENT_INDEPENDENT_CLASSES
        or cls.__module__.startswith(_GRADIENT_INDEPENDENT_MODULES)
        or vars(cls).get("ignores_gradients", False)
    )


def _is_noop_hook(callback: Any, hook: str) -> bool:
    cls = type(callback)
    if hook in getattr(callback, "__dict__", ()):
        return False
    if cls is EvaluationPlugin:
        return all(_is_noop_hook(child, hook) for child in (*callback.metrics, *callback.loggers))
    if hasattr(cls, "__getattr__") or cls.__getattribute__ is not object.__getattribute__:
        return False
    return getattr(cls, hook, None) in (None, getattr(SupervisedPlugin, hook), getattr(PluginMetric, hook, None))


def find_noop_hooks(strategy: Strategy) -> list[str]:
    """Returns the per-iteration hooks that are no-ops in every plugin, metric and logger."""
    inner_hooks = [hook for hook in _STEP_HOOKS if hook != "after_training_iteration"]  # that hook drives logging
    return [hook for hook in inner_hooks if all(_is_noop_hook(plugin, hook) for plugin in strategy.plugins)]


def _is_gradient_independent(callback: Any) -> bool:
    if type(callback) is EvaluationPlugin:
        return all(map(_is_gradient_independent, callback.metrics)) and all(
            map(_is_declared_gradient_independent, callback.loggers)
        )
    return _is_declared_gradient_independent(callback) or all(_is_noop_hook(callback, hook) for hook in _STEP_HOOKS)


def _has_default_training_loop(strategy: Strategy) -> bool:
    if not isinstance(strategy, SupervisedTemplate):
        return False
    default_classes = SupervisedTemplate.__mro__
    overrides = [vars(strategy), *(vars(cls) for cls in type(strategy).__mro__ if cls not in default_classes)]
    for name, value in (item for namespace in overrides for item in namespace.items()):
        overrides_method = inspect.isfunction(getattr(SupervisedTemplate, name, None))
        is_builtin_wrapper = isinstance(value, TransientHook) and getattr(value, "user_override", None) is None
        is_allowed = name in METHODS_OUTSIDE_STEP or name.startswith("__") or is_builtin_wrapper
        if overrides_method and not is_allowed:
            return False
    return True


def is_step_unobserved(strategy: Strategy) -> bool:
    """Returns whether the strategy uses Avalanche's default training loop, with no unknown callback inside it."""
    return _has_default_training_loop(strategy) and all(map(_is_gradient_independent, strategy.plugins))
