"""Builds an Avalanche strategy from a method's parts and settings."""

import warnings
from typing import Any

import torch
from avalanche.core import BasePlugin
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from ...core.rules import Retention
from ...core.tracing.forward_pass import iterate_tensors, uses_batch_statistics
from ...plugins.base.head_plugin import HeadPlugin
from ...plugins.gpm import GPMPlugin
from ...plugins.strategy import Strategy
from ..run.fast_plugins import GatherBatches, LoggingOnly
from ..spec.run import Run
from ..spec.settings import TrainingSettings
from .projection import CaptureSettings
from .registry import PARTS, Part, check_parts_compatible, get_revision, is_user_defined
from .user_defined import create_user_parts


def _resolve_parts(run: Run) -> list[Part]:
    user_parts = create_user_parts(run)
    names = [name for name in run.parts if not (name == "rd" and run.own_dropout)]
    parts = [user_parts[name].part if is_user_defined(name) else PARTS[name] for name in names]
    check_parts_compatible(run.method, parts)
    used_settings = {name for part in parts for name in part.settings.model_fields}
    if unused_settings := sorted(CaptureSettings.model_fields.keys() & set(run.stated) - used_settings):
        raise ValueError(
            f"{unused_settings[0]} is a setting of rules. To pass it to a user-defined part, put it under options."
        )
    return parts


def _build_part(part: Part, run: Run, **training: Any) -> Any:
    return part.build(part.settings.from_settings(run.settings), **training)


def _build_optimizer(model: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(
            model.parameters(), settings.lr, momentum=settings.momentum, weight_decay=settings.weight_decay
        )
    if settings.momentum:
        raise ValueError("momentum applies only to the optimizer sgd.")
    return torch.optim.Adam(model.parameters(), settings.lr, weight_decay=settings.weight_decay)


def _choose_eval_batch_size(model: nn.Module, train_batch_size: int, device: str) -> int:
    if uses_batch_statistics(model):
        return train_batch_size  # the outputs depend on the batch size
    if any(parameter.dim() > 2 for parameter in model.parameters()):
        return 4 * train_batch_size
    return 1024 if device == "cpu" else 4096


def _build_default_evaluator() -> EvaluationPlugin:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers")
        return EvaluationPlugin(collect_all=False)


def build_strategy(run: Run, model: nn.Module, device: str, extra_plugins: list[BasePlugin]) -> Strategy:
    """Builds the strategy for `run.method`. `extra_plugins` are appended after the method's plugins."""
    settings, parts = TrainingSettings.from_settings(run.settings), _resolve_parts(run)
    if run.experiences and run.settings.get("agem_sample_size", run.experiences) < run.experiences:
        raise ValueError(f"agem_sample_size must be at least the number of experiences, {run.experiences}.")
    strategy_part = next((part for part in parts if part.is_strategy), PARTS["naive"])
    plugins = [*(_build_part(part, run) for part in parts if not part.is_strategy), *extra_plugins]
    has_user_part = any(map(is_user_defined, run.parts))  # it may need Avalanche's evaluator and loader
    plugins += [] if has_user_part else [GatherBatches()]
    model.to(device)
    strategy = _build_part(
        strategy_part,
        run,
        model=model,
        optimizer=_build_optimizer(model, settings),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=settings.batch_size,
        train_epochs=settings.epochs,
        eval_mb_size=_choose_eval_batch_size(model, settings.batch_size, device),
        device=device,
        plugins=list(plugins),
        evaluator=_build_default_evaluator() if has_user_part else LoggingOnly(),
    )
    if not all(plugin in getattr(strategy, "plugins", ()) for plugin in plugins):
        raise ValueError(f"'{strategy_part.name}' must return an Avalanche strategy that has the plugins it was given.")
    return strategy


def get_plugin_revision(strategy: Strategy) -> int:
    """Returns the revision of the built-in algorithms in `strategy`, including those that user code has added."""
    parts = ["head" for plugin in strategy.plugins if isinstance(plugin, HeadPlugin)]
    rules = [plugin.memory.rule for plugin in strategy.plugins if isinstance(plugin, GPMPlugin)]
    return get_revision(parts + ["retain" for rule in rules if isinstance(rule, Retention)])


def count_stored_bytes(run: Run, strategy: Strategy, sample_bytes: int) -> int | None:
    """Counts the bytes retained between experiences, excluding the model. Samples count at model input size.

    Returns None if the method has a user-defined plugin or strategy, whose storage is unknown.
    """
    total = 0
    for part in _resolve_parts(run):
        if part.get_storage is None:
            if is_user_defined(part.name):
                return None
            continue
        owner = strategy
        if not part.is_strategy:  # loading a checkpoint replaces the plugin instances, so match by type
            plugin_type = type(_build_part(part, run))
            owner = next(plugin for plugin in strategy.plugins if type(plugin) is plugin_type)
        storage = part.get_storage(owner)
        total += sum(tensor.nbytes for tensor in iterate_tensors(storage.tensors)) + storage.samples * sample_bytes
    return total
