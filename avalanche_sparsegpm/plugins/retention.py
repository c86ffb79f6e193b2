"""Protection with no settings."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils.utils import concat_datasets
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..argument_validation import validate_integer
from ..core.distillation.data_summary import summarize_batches
from ..core.distillation.distillation import Distillation
from ..core.distributed import DistributedGroup
from ..core.head.closed_form import ClosedFormHead
from ..core.hyperparameters import MIN_SAMPLE_COUNT
from ..core.objective import Objective
from ..core.rules import Retention
from ..core.tracing.forward_pass import is_inspecting, is_multi_task
from ..core.tracing.model_inspection import Patterns, get_named_modules, get_named_tensors, unwrap_model
from ..core.transient_hook import TransientHook
from ..formats.versions import create_header, read_versioned_state
from .base.data_passes import load_sample_batches, select_batch_size, use_strategy_forward
from .base.head_plugin import HeadPlugin
from .base.sampling import Collate, SampleLoader, create_sample_loader
from .base.strategy_hooks import ExperienceLoop
from .base.task_plugin import DEFAULT_UPDATE_INTERVAL
from .gpm import GPMPlugin
from .strategy import Strategy

_FORMAT = "retention"
_STATE_KEYS = ("memory", "head", "distillation", "headless", "freezes_statistics", "bypassed")


class RetentionPlugin(HeadPlugin, GPMPlugin):
    """Prevents forgetting with no stored samples, no task labels and nothing to tune.

    It distills the previous model's outputs on samples of a Gaussian mixture of the old inputs, applies the
    `Retention` penalty for what those miss, and solves a single-head classifier's last layer after each experience.

    Its state reveals statistics of the data, each over at least five samples: class counts, means and principal
    components of inputs and features, and which token ids occurred. This is not differential privacy.

    Args:
        strength: Multiplies the penalty and, below 1, the distillation loss.
        samples: How many samples of each experience to use, or None for all. The head and the mixture use at least
            ten for each input of the head.
        free: Shell-style patterns for parameters or modules to exclude from the penalty.
        capture_frozen: Also capture layers that cannot train, so that they can be unfrozen later.
        update_every: In a stream without task boundaries, the memory is updated after this many samples.

    Attributes:
        memory: The `ProjectionMemory`.
        distillation: The `Distillation`.
        head: The `ClosedFormHead`. Its `layer` is None if the model has no head that can be solved.
        figures: What was logged for the last task, by layer and then by name.
    """

    stored_fields = {
        "distillation": "distillation",
        "_headless": "_head_disabled",
        "freezes_statistics": "_freezes_statistics",
        "free_statistics": "_free_statistics",
        "bypassed": "_is_bypassed",
        "penalty_scale": "_penalty_scale",
    }
    not_stored = ("_distillation_loss", "_is_in_forward", "_has_applied_loss", "_small_datasets", "_step_hook")
    _head_disabled = False  # a head that began late would know only the later classes
    _freezes_statistics = False  # some protected data are not in the mixture, or their head is not solved
    _free_statistics: tuple[str, ...] = ()  # the entries that this plugin has added to `memory.free`
    _is_bypassed = False  # the strategy's training loop does not let a plugin add to its loss
    _distillation_loss: Tensor | float | None = None
    _is_in_forward = False
    _step_hook: RemovableHandle | None = None
    _has_applied_loss: bool | None = None  # in this process and task; None until an epoch has ended
    _small_datasets: tuple[Any, ...] = ()  # experiences that have too few samples for a statistic, even together

    def __init__(
        self,
        strength: float = 1.0,
        *,
        samples: int | None = 2000,
        free: Patterns = (),
        capture_frozen: bool = False,
        update_every: int = DEFAULT_UPDATE_INTERVAL,
    ) -> None:
        super().__init__(
            rule=Retention(strength),
            samples=None if samples is None else validate_integer("samples", samples, MIN_SAMPLE_COUNT),
            free=free,
            capture_frozen=capture_frozen,
            update_every=update_every,
        )
        self.distillation = Distillation(strength)
        self._initialize_head(discriminant=True)

    def restore_attributes(self, attributes: dict[str, Any]) -> None:
        if "distillation" not in attributes:  # a pickle of release 0.2.0
            distillation = Distillation(attributes["memory"].rule.strength)
            attributes |= {"distillation": distillation, "freezes_statistics": bool(attributes["memory"].experiences)}
        super().restore_attributes(attributes)

    def get_distillation(self) -> Distillation:
        return self.distillation

    def accepts_head(self) -> bool:
        return not self._head_disabled

    def discard_head(self) -> None:
        super().discard_head()
        self._head_disabled = True

    def handle_missing_head(self) -> None:
        self._head_warnings.warn_once(
            "lost",
            "The head {} is no longer solved, because the model's logits no longer come from it alone.",
            [f"'{self.head.layer}'"] * self.head.has_labels,
        )

    def before_train_dataset_adaptation(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """After the user has replaced the head, old outputs mean nothing, so only the penalty protects the features."""
        model, layer = strategy.model, self.head.layer
        if layer is not None and self.head.is_replaced(model) and self._reuses_labels(strategy, layer):
            self.memory.check_model(model)
            self.memory.release_head(model, f"{layer}.weight".lstrip("."))
            self.head.reset()
            self.distillation.reset()
        elif layer is None and self.distillation.experiences and self.memory.has_replaced_head(model):
            self.distillation.reset()
        super().before_train_dataset_adaptation(strategy, *args, **kwargs)

    def _reuses_labels(self, strategy: Strategy, layer: str) -> bool:
        """False if the new head has room for the old classes beside the new ones, so that it can be solved for both."""
        assert self.head.statistics is not None
        is_known = self.head.statistics.class_counts.cpu() > 0
        class_count = len(get_named_modules(strategy.model)[layer].get_parameter("weight"))
        if class_count < len(is_known):
            return True
        batches = load_sample_batches(strategy, strategy.experience.dataset)
        summary = summarize_batches(batches, DistributedGroup(strategy.model), class_count, keep_inputs=False)
        return bool(summary.class_counts[: len(is_known)][is_known].sum() > summary.sample_count / 2)

    def start_task(self, strategy: Strategy) -> None:
        if self._suspended_state is None:  # otherwise an interrupted task continues, with the same teacher
            self.distillation.end()
        self._has_applied_loss = None
        super().start_task(strategy)

    def prepare_task(self, strategy: Strategy, batches: list[Any]) -> None:
        super().prepare_task(strategy, batches)
        assert self._task_head is not None
        model, (layer, objective), distillation = strategy.model, self._task_head, self.distillation
        sample_count = self.count_task_samples(strategy)
        self.memory.check_model(model)
        # The first chunk of an online task need not have all of its classes, so rows are not fitted to it.
        is_whole_task = self._suspended_state is None and not isinstance(strategy.experience, OnlineCLExperience)
        with use_strategy_forward(strategy) as forward:
            if layer is not None and is_whole_task and self.memory.experiences:
                self.head.probe(
                    model, batches, forward=forward, labels=lambda _: strategy.mb_y, distillation=distillation
                )
                self.memory.mark_rows_initialized(model)
            if not distillation.in_progress:
                distillation.begin(
                    model, batches, Objective(*objective), sample_count=sample_count, forward=forward, has_penalty=True
                )
        is_distilled = distillation.is_active and not self._is_bypassed
        scale = distillation.compute_penalty_scale(model, self.memory.experiences)
        self._penalty_scale = scale if is_distilled else distillation.objective.scale
        # Where the penalty has at least its default weight, the features are meant to stay, and so are the statistics.
        is_penalty_weak = distillation.strength * self._penalty_scale < distillation.objective.scale
        follows_drift = is_distilled and is_penalty_weak and (layer is not None or distillation.mixture is not None)
        is_allowed = not self._freezes_statistics and not is_multi_task(unwrap_model(model))
        self._set_free_statistics(model, is_allowed and (follows_drift or not self.memory.experiences))

    def _set_free_statistics(self, model: nn.Module, is_free: bool) -> None:
        """With frozen statistics, batch normalization no longer stabilizes training at a high learning rate."""
        user_patterns = tuple(pattern for pattern in self.memory.free if pattern not in self._free_statistics)
        names = [name for name in get_named_tensors(model) if name.endswith((".running_mean", ".running_var"))]
        self._free_statistics = tuple(name for name in names if is_free and name not in user_patterns)
        self.memory.free = user_patterns + self._free_statistics

    def start_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        if self.is_task_in_progress and self.distillation.is_active:
            self.distillation.add_batches(strategy.model, load_sample_batches(strategy))
        super().start_experience(strategy, loop)
        loop.forward_wrapper = partial(self._run_forward, strategy)

    def before_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._is_in_forward, self._distillation_loss = True, None

    def _run_forward(self, strategy: Strategy, method: Callable[[], Any]) -> Any:
        if not self._is_in_forward or not self.distillation.in_progress:
            return method()
        model, minibatch = strategy.model, strategy.mbatch

        def forward(batch: Any) -> Any:
            strategy.model, strategy.mbatch = unwrap_model(model) if is_inspecting() else model, batch
            try:
                return method()
            finally:
                strategy.model, strategy.mbatch = model, minibatch

        outputs, self._distillation_loss = self.distillation.compute_outputs_and_loss(model, minibatch, forward=forward)
        return outputs

    def after_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._is_in_forward = False

    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        loss, self._distillation_loss = self._distillation_loss, None
        if loss is not None:
            self._has_applied_loss = True
        if isinstance(loss, Tensor):
            strategy.loss = strategy.loss + loss

    def before_update(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Limits the step in a hook of the optimizer, by when a `GradScaler` has unscaled the gradients."""
        self.after_update(strategy)
        if self._has_applied_loss and self.distillation.is_active and isinstance(strategy.loss, Tensor):
            limit_step = partial(self.distillation.limit_step, strategy.model, loss=strategy.loss)
            self._step_hook = strategy.optimizer.register_step_pre_hook(
                TransientHook(lambda optimizer, *_: None if hasattr(optimizer, "grad_scale") else limit_step(optimizer))
            )

    def after_update(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self._step_hook is not None:
            self._step_hook.remove()
            del self._step_hook

    def handle_interruption(self, strategy: Strategy) -> None:
        self.after_update(strategy)
        super().handle_interruption(strategy)

    def after_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if len(strategy.adapted_dataset):
            self._has_applied_loss = bool(self._has_applied_loss)

    def _select_capture_batch_size(self, strategy: Strategy, dataset: Any) -> int:
        return select_batch_size(strategy, dataset)

    def _has_softmax_outputs(self, strategy: Strategy, batch: Any) -> bool:
        return self.distillation.objective.link is not None or super()._has_softmax_outputs(strategy, batch)

    def end_task(self, strategy: Strategy, dataset: Any) -> None:
        if self._has_applied_loss is not None:
            self._is_bypassed = not self._has_applied_loss
        datasets = (*self._small_datasets, dataset) if len(dataset) else ()
        if sum(map(len, datasets)) < MIN_SAMPLE_COUNT:
            self._small_datasets = datasets or self._small_datasets
            GPMPlugin.end_task(self, strategy, ())  # the head keeps its snapshot, to follow the drift later
            return
        dataset = concat_datasets(datasets) if len(datasets) > 1 else dataset
        realism, penalty_scale = self.distillation.realism, self._penalty_scale
        super().end_task(strategy, dataset)
        self._small_datasets = ()
        self.publish_metrics(strategy, "Distillation", {"model": {"realism": realism, "penalty_scale": penalty_scale}})

    def add_task_samples(self, strategy: Strategy, loader: SampleLoader) -> None:
        super().add_task_samples(strategy, loader)
        model = strategy.model
        with use_strategy_forward(strategy) as forward:
            self.distillation.update(model, loader, forward=forward, sample_weights=loader.sample_weights)

    def install_inference_weights(self, strategy: Strategy) -> None:
        if not self.is_task_in_progress:  # in mid-task, distillation keeps the trained head valid for all classes
            super().install_inference_weights(strategy)

    def protect(
        self, model: nn.Module, dataset: Any, *, batch_size: int = 64, collate_fn: Collate | None = None
    ) -> None:
        """Protects the outputs of `model` on `dataset`, without training. Attach any gates first.

        A pretrained classifier keeps the rows of its head, apart from those whose classes it is later trained on.

        Args:
            model: The model that will be trained.
            dataset: As for `GPMPlugin.protect`. Labels are not read.
            batch_size: The number of samples per forward pass.
            collate_fn: Collates samples into a batch, as in `DataLoader`.

        Raises:
            ValueError: The dataset has fewer than five samples, values are not finite, the head is too large, or the
                memory belongs to another model.
        """
        validate_integer("batch_size", batch_size)
        self.head.check_model(model)
        layer = self._find_unprotected_head(model, dataset, batch_size, collate_fn)
        layer = None if self._head_disabled else layer
        group, sample_count = DistributedGroup(model), self._get_sample_count(model, layer)
        loader = create_sample_loader(
            dataset, batch_size, group, sample_count, self.head.experiences, collate_fn=collate_fn
        )
        if (size := len(loader.dataset)) < MIN_SAMPLE_COUNT:  # type: ignore[arg-type]
            raise ValueError(
                f"dataset has {size} samples, and statistics of fewer than {MIN_SAMPLE_COUNT} would reveal them. "
                "Pass more samples."
            )
        self.head.restore_trained_head(model)
        try:
            self._set_free_statistics(model, False)
            super().protect(model, dataset, batch_size=batch_size, collate_fn=collate_fn)
        finally:
            self.head.install_solved_head(model)
        if layer is not None:
            self._add_untrained_task(model, layer, loader, is_labelled=False)
        self._head_disabled, self._freezes_statistics = layer is None and not self.head.experiences, True
        if layer is None or self.head.experiences:  # the outputs of an untrained head are not worth distilling
            self.distillation.end()
            self.distillation.update(model, loader, sample_weights=loader.sample_weights)
        self._accept_weights_except(model, self.head.parameter_names)

    def accept(self, model: nn.Module) -> None:
        """Accepts edited weights as the protected ones. The argument and errors are as for `GPMPlugin.accept`."""
        self.head.accept(model)
        super().accept(model)

    def reset(self) -> None:
        """Clears the memory, the mixture and the head, for use with a new model."""
        super().reset()
        self.head.reset()
        self.distillation.reset()
        self._head_disabled = self._freezes_statistics = self._is_bypassed = False
        self._small_datasets = ()

    def state_dict(self) -> dict[str, Any]:
        """Returns the memory, the mixture and the head, as tensors and plain values. Save it with the model."""
        parts = (super().state_dict(), self.head.state_dict(), self.distillation.state_dict())
        flags = (self._head_disabled, self._freezes_statistics, self._is_bypassed)
        return create_header(_FORMAT) | dict(zip(_STATE_KEYS, parts + flags, strict=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the memory, the mixture and the head. They are validated against the model again before training.

        Args:
            state: From `state_dict`.

        Raises:
            ValueError: The state is corrupt, is from a newer release, or does not match the model. Nothing is changed.
        """
        state = read_versioned_state(state, _FORMAT, _STATE_KEYS)
        head, distillation = ClosedFormHead(discriminant=True), Distillation(self.distillation.strength)
        head.load_state_dict(state["head"], self._model)
        distillation.load_state_dict(state["distillation"])
        super().load_state_dict(state["memory"])
        self.head, self.distillation, self._small_datasets = head, distillation, ()
        self._head_disabled, self._is_bypassed = bool(state["headless"]), bool(state["bypassed"])
        self._freezes_statistics = bool(state["freezes_statistics"])
