"""The base of the plugins with a closed-form head, which decides when the model holds which head."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ...core.distillation.distillation import Distillation
from ...core.distributed import DistributedGroup
from ...core.head.closed_form import ClosedFormHead
from ...core.head.feature_extraction import get_batch_labels
from ...core.head.head_detection import find_head, validate_head_size
from ...core.head.head_matrix import read_head, write_head
from ...core.head.head_update import HeadData
from ...core.objective import Objective
from ...core.tracing.forward_pass import create_default_forward, enter_inspection_mode, initialize_lazy_model
from ...core.tracing.model_inspection import get_layer_name, get_named_modules, unwrap_model
from ...core.user_warnings import WarningRegistry
from ..strategy import Strategy
from .data_passes import (
    create_strategy_loader,
    load_sample_batches,
    measure_strategy_objective,
    select_batch_size,
    use_strategy_forward,
)
from .sampling import Collate, SampleLoader, create_sample_loader
from .strategy_hooks import ExperienceLoop
from .task_plugin import TaskPlugin
from .weight_integrity import register_swapped_parameters, reject_weight_rewriting_plugins

_SAMPLES_PER_FEATURE = 10


class HeadPlugin(TaskPlugin):
    """Training and the other plugins' training hooks see the trained head. Evaluation and the user get the solved one.

    Attributes:
        head: The `ClosedFormHead`.
    """

    stored_fields = {
        "head": "head",
        "samples": "samples",
        "_head_notices": "_head_warnings",
        "_lent": "_installed_for_evaluation",
        "task_head": "_task_head",
    }
    not_stored: ClassVar[tuple[str, ...]] = ("_rows_to_restore",)
    head: ClosedFormHead
    samples: int | None
    _head_warnings: WarningRegistry
    _installed_for_evaluation = False
    _task_head: tuple[str | None, tuple[Any, ...]] | None = None  # the current task's head layer and `Objective`
    _rows_to_restore: tuple[nn.Linear, Tensor] | None = None  # the trained head, during a periodic evaluation

    def _initialize_head(self, discriminant: bool) -> None:
        self.head, self._head_warnings = ClosedFormHead(discriminant=discriminant), WarningRegistry()

    def handle_missing_head(self) -> None:
        """Called when the model has no head that can be solved."""

    def get_distillation(self) -> Distillation | None:
        return None

    def accepts_head(self) -> bool:
        return True

    def _get_sample_count(self, model: nn.Module, layer: str | None) -> int | None:
        width = 0 if layer is None else get_named_modules(model)[layer].get_parameter("weight").shape[1]
        return None if self.samples is None else max(self.samples, _SAMPLES_PER_FEATURE * width)

    def _find_unprotected_head(
        self, model: nn.Module, dataset: Any, batch_size: int, collate_fn: Collate | None
    ) -> str | None:
        """Finds the head from data that the model is not trained on."""
        local_group, forward = DistributedGroup(unwrap_model(model)), create_default_forward(model)
        with enter_inspection_mode(model):
            options: dict[str, Any] = {"balanced": False, "collate_fn": collate_fn}
            batch = next(iter(create_sample_loader(dataset, batch_size, local_group, batch_size, **options)), None)
        if batch is None:
            raise ValueError("There are no samples to protect.")
        initialize_lazy_model(model, lambda: forward(batch))
        layer = find_head(model, lambda: forward(batch), allow_frozen=self.head.layer is not None)
        if layer is None:
            self.handle_missing_head()
        else:
            validate_head_size(layer, get_named_modules(model)[layer])
        return layer

    def _add_untrained_task(self, model: nn.Module, layer: str, loader: SampleLoader, *, is_labelled: bool) -> None:
        get_labels = get_batch_labels if is_labelled else lambda batch: None
        self.head.add_task(model, HeadData(loader, None, get_labels, sample_weights=loader.sample_weights))
        self.head.install_solved_head(model)
        self._head_warnings.warn_once(
            "untrained",
            "The predictions of the head {} are nearly uniform, so it is treated as untrained and they are not kept.",
            [f"'{layer}'"] * (not self.head.experiences),
        )

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        super().before_training(strategy, *args, **kwargs)
        reject_weight_rewriting_plugins(strategy)

    def before_train_dataset_adaptation(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """This is the only hook that runs before every plugin's `before_training_exp`."""
        register_swapped_parameters(strategy, self.head.parameter_names)
        if self.head.experiences:
            self.head.begin(strategy.model)

    def start_task(self, strategy: Strategy) -> None:
        if self.head.experiences:
            self.head.begin(strategy.model)  # an online task may just have been closed
        super().start_task(strategy)
        self._task_head = None
        if batches := load_sample_batches(strategy):
            self.prepare_task(strategy, batches)

    def prepare_task(self, strategy: Strategy, batches: list[Any]) -> None:
        """Called before the first step of a task, with a sample of its data."""
        model, known_layer = strategy.model, self.head.layer
        with use_strategy_forward(strategy) as forward:
            initialize_lazy_model(model, lambda: forward(batches[0]))
            layer = find_head(model, lambda: forward(batches[0]), allow_frozen=known_layer is not None)
        objective = measure_strategy_objective(strategy, batches)
        if objective.link is None and self.head.has_labels and layer == known_layer:
            objective = Objective()  # a loss with further terms must not discard the classes learned so far
        is_solvable = objective.link is not None and known_layer in (None, layer) and strategy.optimizer is not None
        if layer is not None and is_solvable and self.accepts_head():
            validate_head_size(layer, get_named_modules(model)[layer])
            self.head.begin(model)
        else:
            layer = None
            self.handle_missing_head()
        self._task_head = DistributedGroup(model).broadcast_object((layer, tuple(objective)))

    def start_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        if self._task_head is None and (batches := load_sample_batches(strategy)):  # the first chunks had no data
            self.prepare_task(strategy, batches)
        super().start_experience(strategy, loop)

    def _create_task_loader(self, strategy: Strategy, dataset: Any) -> SampleLoader:
        sample_count = self._get_sample_count(strategy.model, self._task_head and self._task_head[0])
        batch_size = select_batch_size(strategy, dataset)
        return create_strategy_loader(strategy, dataset, sample_count, self.head.experiences, batch_size=batch_size)

    def _create_head_data(self, strategy: Strategy, loader: SampleLoader) -> HeadData:
        assert self._task_head is not None
        objective, distillation = Objective(*self._task_head[1]), self.get_distillation()
        return HeadData(loader, None, lambda _: strategy.mb_y, objective, distillation, loader.sample_weights)

    def end_task(self, strategy: Strategy, dataset: Any) -> None:
        super().end_task(strategy, dataset)
        if not len(dataset):
            self.head.cancel_task()
            return
        if self._task_head is None:  # the task was resumed from a checkpoint without it
            self.prepare_task(strategy, load_sample_batches(strategy, dataset))
        self.add_task_samples(strategy, self._create_task_loader(strategy, dataset))

    def add_task_samples(self, strategy: Strategy, loader: SampleLoader) -> None:
        layer = self._task_head and self._task_head[0]
        if layer is None or self._is_thresholded(layer):
            self.discard_head()
            return
        model, data = strategy.model, self._create_head_data(strategy, loader)
        with use_strategy_forward(strategy) as forward:
            self.head.add_task(model, data._replace(forward=forward))
        register_swapped_parameters(strategy, self.head.parameter_names)
        self.publish_metrics(strategy, "Head", {layer or "weight": self.head.figures})

    def discard_head(self) -> None:
        """Called after a task for which the head was not solved, which makes its statistics stale."""
        self.head.reset()

    def _is_thresholded(self, layer: str) -> bool:
        budgets = [] if self._loop is None else self._loop.step.budgets
        name = get_layer_name(f"{layer}.weight".lstrip("."))
        is_thresholded = any(name in budget.report() for budget in budgets)
        self._head_warnings.warn_once(
            "thresholded",
            "The head {} is not solved, because a solved head would be dense. Exclude it from IHTPlugin's layers=.",
            [f"'{name}'"] * is_thresholded,
        )
        return is_thresholded

    def install_inference_weights(self, strategy: Strategy) -> None:
        if self._online_task_dataset is None:  # in mid-task, only the trained head knows the task's classes
            self.head.install_solved_head(strategy.model)

    def handle_interruption(self, strategy: Strategy) -> None:
        self._restore_rows()
        super().handle_interruption(strategy)
        if self._online_task_dataset is None:
            self.head.install_solved_head(strategy.model)

    def before_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """During training, installs the head that the model would get if the experience ended now."""
        super().before_eval(strategy, *args, **kwargs)
        self._installed_for_evaluation = not self.head.in_progress and not self.head.is_installed
        if self._installed_for_evaluation:  # the head is solved, and other plugins have yet to end the experience
            self.head.install_solved_head(strategy.model)
        layer, loop, model = self._task_head and self._task_head[0], self._loop, strategy.model
        if layer is None or loop is None or not loop.in_progress or not self.head.in_progress:
            return
        if (dataset := self.get_ending_task_dataset(strategy)) and not self._is_thresholded(layer):
            data = self._create_head_data(strategy, self._create_task_loader(strategy, dataset))
            with use_strategy_forward(strategy) as forward:
                update = self.head.compute_update(model, data._replace(forward=forward))
            if update is not None:
                head: Any = get_named_modules(model)[layer]
                self._rows_to_restore = (head, read_head(head).clone())
                write_head(head, update.rows)

    def _restore_rows(self) -> None:
        if self._rows_to_restore is not None:
            write_head(*self._rows_to_restore)
            self._rows_to_restore = None

    def after_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._restore_rows()
        if self._installed_for_evaluation:
            self.head.restore_trained_head(strategy.model)
