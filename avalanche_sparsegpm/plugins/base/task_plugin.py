"""A plugin base class with task-level hooks, also for online streams that split a task into many experiences."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training import ExpertGateStrategy

from ...core.transient_hook import TransientHook
from ...formats.pickle_support import Stored
from ...formats.versions import check_checkpoint_version
from ..avalanche_internals import concatenate_training_datasets
from ..strategy import Strategy
from .strategy_hooks import ExperienceLoop, remove_method_wrappers

DEFAULT_UPDATE_INTERVAL = 2000


def publish_metric_value(strategy: Strategy, origin: Any, tag: str, value: Any) -> None:
    strategy.evaluator.publish_metric_value(MetricValue(origin, tag, value, strategy.clock.train_iterations))


class TaskPlugin(Stored, SupervisedPlugin):
    """Subclasses override the methods from `start_task` to `handle_interruption`, and need no per-step hooks.

    Attributes:
        update_every: In a stream without task boundaries, the number of samples that count as one task.
        figures: The last task's logged metrics, by layer or site and then by metric name.
    """

    stored_fields = {
        "update_every": "update_every",
        "_open_task": "_online_task_dataset",
        "_unbounded": "_pending_chunks",
        "_chunks": "_chunk_count",
        "_last_chunk": "_last_chunk_id",
        "_broken_off": "_interrupted_task_index",
    }
    not_stored: ClassVar[tuple[str, ...]] = ("_loop", "figures")
    update_every = DEFAULT_UPDATE_INTERVAL
    figures: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    _loop: ExperienceLoop | None = None
    _online_task_dataset: Any = None  # the dataset of the online task in progress
    _pending_chunks: tuple[Any, ...] = ()  # chunks since the last update, in a stream without task boundaries
    _chunk_count = 0  # the number of started chunks of the online task
    _last_chunk_id: tuple[int, int] | None = None  # (task index, chunk index)
    _interrupted_task_index: int | None = None  # the online task that was interrupted

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**{"supports_distributed": True} | options)  # Avalanche does not inherit it

    def start_task(self, strategy: Strategy) -> None:
        """Called at the start of a task, and again when an interrupted task restarts."""

    def start_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        """Override to add a constraint set or a sparsity budget to `loop.step`."""

    def end_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        pass

    def end_task(self, strategy: Strategy, dataset: Any) -> None:
        """Called with all the training data of the task, which may be empty, once the weights are final."""

    def finalize_experience(self, strategy: Strategy) -> None:
        """Called after `after_training_exp` has run on every plugin of the strategy."""

    def install_inference_weights(self, strategy: Strategy) -> None:
        """Override to replace trained weights with those used for inference."""

    def handle_inference_ready(self, strategy: Strategy) -> None:
        """Called after every plugin has installed its inference weights."""

    def handle_interruption(self, strategy: Strategy) -> None:
        """Called after an exception or `KeyboardInterrupt`, once the invariants hold again."""

    @property
    def is_task_in_progress(self) -> bool:
        return self._online_task_dataset is not None or bool(self._pending_chunks)

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        check_checkpoint_version(getattr(strategy, "sparsegpm_checkpoint_version", 1))
        if sum(plugin is self for plugin in strategy.plugins) > 1:
            raise ValueError(f"The same {type(self).__name__} is in the strategy's plugins twice. List it once.")
        if isinstance(strategy, ExpertGateStrategy):
            raise ValueError(
                f"Expert Gate trains a new network for each experience, which {type(self).__name__} cannot track. "
                "Use one method or the other."
            )
        if self._loop is not None and self._loop.in_progress:  # the cleanup itself was interrupted
            self._loop.abort_experience()
        remove_method_wrappers(strategy)

    def before_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if type(vars(strategy).get("forward")) is TransientHook:  # the strategy was copied during an experience
            remove_method_wrappers(strategy)

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        experience = strategy.experience.logging()
        task_index = _get_task_index(experience)
        was_interrupted = self._interrupted_task_index is not None or (self._loop is not None and self._loop.aborted)
        self._loop = loop = ExperienceLoop.register_listener(strategy, self)
        active_task_index = self._last_chunk_id[0] if self._last_chunk_id else self._interrupted_task_index
        is_first_chunk = not isinstance(experience, OnlineCLExperience) or experience.is_first_subexp
        if is_first_chunk or (
            task_index is not None and active_task_index is not None and task_index > active_task_index
        ):
            is_restart = was_interrupted and task_index is not None and task_index == active_task_index
            if self.is_task_in_progress and not is_restart:
                self._end_online_task(strategy)  # its last chunks were skipped
            self._chunk_count, self._last_chunk_id = 0, None
        if not self.is_task_in_progress:
            self.start_task(strategy)
        if task_index is not None and self._last_chunk_id != (task_index, experience.current_experience):
            self._chunk_count, self._last_chunk_id = self._chunk_count + 1, (task_index, experience.current_experience)
        self._interrupted_task_index = task_index  # cleared when this experience completes
        self.start_experience(strategy, loop)

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        loop, experience = self._loop, strategy.experience.logging()
        assert loop is not None, "after_training_exp was called without before_training_exp"
        self.end_experience(strategy, loop)
        self._interrupted_task_index = None
        if not isinstance(experience, OnlineCLExperience):
            loop.finalize_weights()
            self.end_task(strategy, loop.dataset)
            return
        is_last_chunk = self._is_last_chunk(experience)
        if experience.origin_experience is None:
            self._pending_chunks = (*self._pending_chunks, loop.dataset)
        else:
            self._online_task_dataset = experience.origin_experience.dataset
        if is_last_chunk:
            loop.finalize_weights()
            self._end_online_task(strategy)

    def _is_last_chunk(self, experience: Any) -> bool:
        if experience.origin_experience is None:
            sample_count = sum(map(len, self._pending_chunks)) + len(experience.dataset)
            return experience.is_last_subexp or sample_count >= self.update_every
        # Avalanche never sets is_last_subexp when the chunks divide the task evenly.
        return experience.is_last_subexp or self._chunk_count == experience.sub_stream_length

    def get_ending_task_dataset(self, strategy: Strategy) -> Any:
        """During training, returns the data of the task if the current experience ends it, and otherwise None."""
        experience, dataset = strategy.experience.logging(), concatenate_training_datasets(strategy)
        if not isinstance(experience, OnlineCLExperience):
            return dataset
        if not self._is_last_chunk(experience):
            return None
        origin = experience.origin_experience
        return concat_datasets([*self._pending_chunks, dataset]) if origin is None else origin.dataset

    def count_task_samples(self, strategy: Strategy) -> int:
        """Returns the size of the task that the current experience belongs to."""
        experience = strategy.experience.logging()
        if not isinstance(experience, OnlineCLExperience):
            return len(concatenate_training_datasets(strategy))
        return self.update_every if experience.origin_experience is None else len(experience.origin_experience.dataset)

    def _end_online_task(self, strategy: Strategy) -> None:
        self.end_task(
            strategy, concat_datasets(self._pending_chunks) if self._pending_chunks else self._online_task_dataset
        )
        self._online_task_dataset, self._pending_chunks = None, ()
        self._chunk_count, self._last_chunk_id = 0, None

    def _require_task_boundary(self) -> None:
        if self.is_task_in_progress:
            raise RuntimeError("A task of an online stream is unfinished. Use save_checkpoint between its chunks.")

    def publish_metrics(self, strategy: Strategy, group: str, metrics: Mapping[str, Mapping[str, Any]]) -> None:
        """Stores `metrics` in `figures`, and sends them to the strategy's loggers as `group/metric/layer`."""
        self.figures = {**self.figures} | {
            layer: {**self.figures.get(layer, {}), **values} for layer, values in metrics.items()
        }
        for layer, values in metrics.items():
            for name, value in values.items():
                tag = f"{group}/{name}/{layer}"
                if self._loop is None or self._loop.claim_key((tag, strategy.clock.train_iterations)):
                    publish_metric_value(strategy, self, tag, value)


def _get_task_index(experience: Any) -> int | None:
    return getattr(getattr(experience, "origin_experience", None), "current_experience", None)
