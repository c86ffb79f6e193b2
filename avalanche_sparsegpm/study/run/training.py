"""Trains a run's strategy task by task, and records the measurements."""

import copy
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from avalanche.core import BasePlugin
from torch import nn

from ...core.gates.base import compute_jensen_shannon_divergence
from ...core.projection.memory import ProjectionMemory
from ...core.tracing.forward_pass import iterate_tensors
from ...core.user_warnings import ProjectionNotice
from ...plugins.base.strategy_hooks import remove_method_wrappers
from ...plugins.strategy import Experience, Strategy
from ..methods.strategy_factory import build_strategy, count_stored_bytes
from ..results.result import Record
from ..spec.run import Run
from ..spec.settings import FIRST_EXPERIENCE_SETTINGS
from . import measurements
from .factories import Streams, build_model
from .fast_plugins import LoggingOnly
from .gradient_clipping import GradientClipping
from .interrupts import raise_if_interrupted
from .recorder import Recorder, get_recorder
from .schedules import CosineDecay, LinearDecay, Plateau, Schedule, set_optimizer_option
from .seeding import seed_global_generators

_SCHEDULES = {"linear": LinearDecay, "cosine": CosineDecay, "plateau": Plateau}
_LABEL_BYTES = 8


def create_strategy(run: Run, model: nn.Module, device: str) -> Strategy:
    plugins: list[BasePlugin] = [Recorder()]
    if schedule := _SCHEDULES.get(run.settings["schedule"]):
        plugins.append(schedule(run.settings["lr"]))
    if max_norm := run.settings.get("gradient_clip_norm"):
        plugins.append(GradientClipping(max_norm))
    return build_strategy(run, model, device, plugins)


def _apply_stage_settings(strategy: Strategy, run: Run, *, is_first_stage: bool) -> None:
    """Sets those of `epochs`, `lr` and `weight_decay` that have a separate value for the first experience."""
    for name, first_name in FIRST_EXPERIENCE_SETTINGS.items():
        if first_name not in run.settings:
            continue
        value = run.settings[first_name if is_first_stage else name]
        if name == "epochs":
            strategy.train_epochs = value
        else:
            set_optimizer_option(strategy, name, value)
        for plugin in strategy.plugins:
            if name == "lr" and isinstance(plugin, Schedule):
                plugin.lr = value


def list_stages(run: Run, streams: Streams) -> list[slice]:
    """Returns the slice of tasks trained together for each row of the accuracy matrix."""
    count = len(streams.train)
    return [slice(0, count)] if "joint" in run.parts else [slice(task, task + 1) for task in range(count)]


def _measure_elapsed_seconds(start: float, strategy: Strategy) -> float:
    if strategy.device.type == "cuda":
        torch.cuda.synchronize(strategy.device)
    return time.perf_counter() - start


@contextmanager
def _record_measurement_errors(record: Record, measurement: str) -> Iterator[None]:
    """Records an exception in an optional measurement as a warning, so that the run keeps its accuracies."""
    try:
        yield
    except Exception as error:
        raise_if_interrupted()
        record.notices.append(f"{measurement} could not be measured: {type(error).__name__}: {error}")


def _evaluate_on_strategy_copy(strategy: Strategy, model: nn.Module, experience: Experience) -> float:
    """Uses a copy of `strategy`, because evaluating a later task expands dynamic heads and calls the plugins."""
    strategy_copy, recorder = copy.copy(strategy), Recorder()
    remove_method_wrappers(strategy_copy)
    strategy_copy.model, strategy_copy.plugins, strategy_copy.evaluator = (
        model.to(strategy.device),
        [recorder],
        LoggingOnly(),
    )
    strategy_copy.eval([experience], pin_memory=False)
    return recorder.scores[0]


def _measure_forward_transfer(strategy: Strategy, run: Run, experience: Experience) -> None:
    record = get_recorder(strategy).record
    record.untrained.append(_evaluate_on_strategy_copy(strategy, build_model(run), experience))
    seed_global_generators(run.seed)
    record.before_training.append(_evaluate_on_strategy_copy(strategy, copy.deepcopy(strategy.model), experience))


def _train_tasks(strategy: Strategy, streams: Streams, tasks: slice) -> None:
    recorder = get_recorder(strategy)
    for plugin in strategy.plugins:
        if isinstance(plugin, Plateau):
            plugin.datasets = [experience.dataset for experience in streams.valid[tasks]]
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ProjectionNotice)
        strategy.train(streams.train[tasks], pin_memory=False)
    record = recorder.record
    record.train_seconds = round(record.train_seconds + _measure_elapsed_seconds(start, strategy), 3)
    record.notices += [str(warning.message) for warning in caught if warning.category is ProjectionNotice]
    recorder.record_layer_metrics(strategy)


def _evaluate_tasks(strategy: Strategy, run: Run, streams: Streams, tasks: slice) -> None:
    recorder = get_recorder(strategy)
    # ACC and BWT need only the diagonal and the last row.
    first_task = 0 if run.whole_matrix or tasks.stop == len(streams.train) else tasks.start
    start = time.perf_counter()
    strategy.eval(streams.scored[first_task : tasks.stop], pin_memory=False)
    record = recorder.record
    record.eval_seconds = round(record.eval_seconds + _measure_elapsed_seconds(start, strategy), 3)
    record.accuracy.append([*[None] * first_task, *recorder.scores])


def _measure_first_tasks(strategy: Strategy, streams: Streams, tasks: slice) -> None:
    recorder = get_recorder(strategy)
    if tasks.stop == 1:
        recorder.record.subspaces = measurements.measure_subspaces(strategy, streams.train[0])
        recorder.first_counts = measurements.count_activations(strategy, streams.scored[0])
    elif tasks.start == 1:
        second_counts = measurements.count_activations(strategy, streams.scored[1])
        recorder.record.overlap = {
            name: round(compute_jensen_shannon_divergence(torch.tensor(counts), torch.tensor(second_counts[name])), 5)
            for name, counts in recorder.first_counts.items()
        }


def run_stage(strategy: Strategy, run: Run, streams: Streams, tasks: slice) -> None:
    """Trains on `tasks` jointly, and appends a row to the accuracy matrix."""
    if run.forward_transfer and tasks.start > 0:
        _measure_forward_transfer(strategy, run, streams.scored[tasks.start])
    seed_global_generators(run.seed, tasks.start)  # same data order after resuming and across methods
    _apply_stage_settings(strategy, run, is_first_stage=tasks.start == 0)
    _train_tasks(strategy, streams, tasks)
    _evaluate_tasks(strategy, run, streams, tasks)
    if run.scored_on == "test":
        with _record_measurement_errors(get_recorder(strategy).record, "Subspaces and overlap"):
            _measure_first_tasks(strategy, streams, tasks)


def _get_parameter_treatment(strategy: Strategy) -> dict[str, str]:
    for plugin in strategy.plugins:
        if isinstance(memory := getattr(plugin, "memory", None), ProjectionMemory):
            return dict(memory.treatment(strategy.model))
    return {name: "free" for name, _ in strategy.model.named_parameters()}


def measure_trained_model(strategy: Strategy, run: Run, streams: Streams) -> None:
    """Completes the record after the last task."""
    record = get_recorder(strategy).record
    if len(record.before_training) < len(record.accuracy) - 1:  # FWT was turned off when the run resumed
        record.before_training, record.untrained = [], []
    record.treatment = _get_parameter_treatment(strategy)
    with _record_measurement_errors(record, "Stored bytes"):
        sample_bytes = sum(tensor.nbytes for tensor in iterate_tensors(streams.train[0].dataset[0][0]))
        record.stored_bytes = count_stored_bytes(run, strategy, sample_bytes + _LABEL_BYTES)
    if run.scored_on == "test":
        with _record_measurement_errors(record, "The cost of inference"):
            record.macs, record.latency_us = measurements.measure_inference_cost(strategy, streams.scored[-1])
    if run.scored_on == "test" and run.seed == 0:
        with _record_measurement_errors(record, "The decision boundary"):
            record.boundary = measurements.compute_decision_boundary(strategy, streams.scored)
