"""Gradient Projection Memory as an Avalanche plugin."""

from collections.abc import Mapping, Set
from typing import Any, ClassVar

from torch import nn

from ..argument_validation import require_exactly_one, validate_integer
from ..core.distributed import DistributedGroup
from ..core.linalg.weight_fingerprint import WeightFingerprint, compare_fingerprints, compute_fingerprints
from ..core.projection.constraint_set import ConstraintSet
from ..core.projection.memory import ProjectionMemory
from ..core.rules import Hard, Rule, Thresholds
from ..core.tracing.forward_pass import create_default_forward, initialize_lazy_model
from ..core.tracing.model_inspection import Patterns, get_named_parameters
from ..core.tracing.running_statistics import FrozenStatistics
from ..core.underfitting import format_overconstrained_layers, warn_if_underfitted
from .base.data_passes import (
    create_example_batch,
    create_example_forward,
    create_strategy_loader,
    has_softmax_loss,
    use_strategy_forward,
)
from .base.dynamic_heads import find_untrained_rows, remap_cosine_heads
from .base.sampling import Collate, create_sample_loader
from .base.strategy_hooks import ExperienceLoop
from .base.task_plugin import DEFAULT_UPDATE_INTERVAL, TaskPlugin
from .base.underfitting_check import compute_normalized_score
from .base.weight_integrity import WeightIntegrityCheck, get_swapped_parameter_names, reject_weight_rewriting_plugins
from .strategy import Strategy


class GPMPlugin(TaskPlugin):
    """Projects weight updates onto the orthogonal complement of the input subspaces of earlier experiences.

    At threshold 1 the model's outputs on the captured samples are invariant under later training. Below 1, no
    applied update has a component in the stored subspace. Parameters that cannot be projected are frozen from
    the second experience.

    Args:
        threshold: The fraction of each layer's uncentered input variance to protect, in (0, 1]: one number, a list
            in forward-pass order of the layers, or a mapping from name patterns.
        rule: Instead of `threshold`: `Scaled`, `Ridge`, `Kronecker` or a user-defined rule.
        samples: The number of samples to capture per experience, or None for all. They include every class.
        free: Shell-style patterns for parameters or modules to leave unconstrained.
        capture_frozen: Also capture frozen layers, so that they can be unfrozen later.
        update_every: In a stream without task boundaries, the memory is updated after this many samples.

    Attributes:
        memory: The `ProjectionMemory`.
        figures: The last task's logged metrics, as in `figures["fc1"]["rank"]`.
    """

    stored_type = "GPMPlugin"
    stored_fields = {
        "memory": "memory",
        "samples": "samples",
        "_model": "_model",
        "_unprotected_skill": "_baseline_score",
        "_paused": "_suspended_state",
        "_paused_at": "_suspended_fingerprints",
    }
    not_stored: ClassVar[tuple[str, ...]] = (
        "_constraint_set",
        "_known_parameter_names",
        "_integrity_check",
        "_frozen_statistics",
        "_previewed",
        "_unscored_dataset",
    )
    _constraint_set: ConstraintSet | None = None
    _integrity_check: WeightIntegrityCheck | None = None
    _frozen_statistics: FrozenStatistics | None = None
    _previewed = False
    _penalty_scale = 1.0  # multiplies the strength of a quadratic penalty during the current task
    _known_parameter_names: frozenset[str] = frozenset()
    _unscored_dataset: Any = None  # the last task's dataset, until the underfitting check has run
    _baseline_score: float | None = None
    # The constraint state of a task to resume and, if it was interrupted, the weight fingerprints at that point.
    _suspended_state: dict[str, Any] | None = None
    _suspended_fingerprints: dict[str, list[Any]] | None = None

    def __init__(
        self,
        threshold: Thresholds | None = None,
        *,
        rule: Rule | None = None,
        samples: int | None = 2000,
        free: Patterns = (),
        capture_frozen: bool = False,
        update_every: int = DEFAULT_UPDATE_INTERVAL,
    ) -> None:
        super().__init__()
        require_exactly_one(threshold=threshold, rule=rule)
        if threshold is not None:
            rule = Hard(threshold)
        assert rule is not None
        self.memory = ProjectionMemory(rule, free=free, capture_frozen=capture_frozen)
        self.samples = None if samples is None else validate_integer("samples", samples)
        self.update_every = validate_integer("update_every", update_every)
        self._model: nn.Module | None = None

    def protect(
        self, model: nn.Module, dataset: Any, *, batch_size: int = 64, collate_fn: Collate | None = None
    ) -> None:
        """Updates the memory with the activations of `model` on `dataset`, without training. Attach gates first.

        Args:
            model: The model that will be trained.
            dataset: Yields x, (x, y) or (x, y, task label), or is a mapping of tensors of equal length.
            batch_size: The number of samples per forward pass.
            collate_fn: Collates samples into a batch, as in `DataLoader`.

        Raises:
            ValueError: The dataset is empty, values are not finite, or the memory belongs to another model.
        """
        loader = create_sample_loader(
            dataset,
            validate_integer("batch_size", batch_size),
            DistributedGroup(model),
            self.samples,
            self.memory.experiences,
            collate_fn=collate_fn,
        )
        self.memory.update(
            model,
            loader,
            forward=create_default_forward(model),
            unused_rows=find_untrained_rows(model),
        )
        self._model, self._integrity_check, self._suspended_state = model, None, None

    def accept(self, model: nn.Module) -> None:
        """Accepts the current weights of `model` as the protected ones, regardless of how they were modified.

        Args:
            model: The same network, with weights that you have edited.

        Raises:
            ValueError: Its shapes do not match the memory.
        """
        self.memory.accept(model)
        self._start_integrity_check(model)

    def reset(self) -> None:
        """Clears the memory, for use with a new model."""
        self.memory.reset()
        self._close_constraint_set()
        self._model = self._integrity_check = self._frozen_statistics = None
        self._online_task_dataset = self._suspended_state = None
        self._pending_chunks, self._baseline_score = (), None

    def state_dict(self) -> dict[str, Any]:
        """Returns the memory, as tensors and plain values. Settings such as `threshold` are not included."""
        self._require_task_boundary()
        return self.memory.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the memory. It is validated against the model again before training.

        Args:
            state: From `state_dict`.

        Raises:
            ValueError: The state is corrupt, is from another rule or a newer release, or does not match
                the model. Nothing is changed.
        """
        self._require_task_boundary()
        self.memory.load_state_dict(state, self._model)
        self._integrity_check = self._frozen_statistics = self._suspended_state = None

    def get_stored_attributes(self) -> dict[str, Any]:
        attributes = super().get_stored_attributes()
        if self._constraint_set is not None and self.is_task_in_progress:
            attributes |= {"_paused": self._constraint_set.state_dict(), "_paused_at": None}
        return attributes

    def _accept_weights_except(self, model: nn.Module, names: Set[str]) -> None:
        """Recomputes the model fingerprint from the protected weights, excluding `names`."""
        self.memory.fingerprint.accept_weights(model, dict.fromkeys(self.memory.coverage.shapes.keys() - names))

    def _start_integrity_check(self, model: nn.Module) -> None:
        """Snapshots the protected tensors. Until the next constraint set is created, only the user may modify them."""
        needs_check = self.memory.experiences and self._constraint_set is None
        self._integrity_check = WeightIntegrityCheck(self.memory, model) if needs_check else None
        self._frozen_statistics = (
            self.memory.create_protection_plan(model).create_frozen_statistics() if needs_check else None
        )

    def _verify_integrity(self, model: nn.Module) -> None:
        integrity_check, statistics = self._integrity_check, self._frozen_statistics
        self._integrity_check = self._frozen_statistics = None
        if statistics is not None:
            statistics.restore_values()  # other plugins run forward passes in train mode
        if integrity_check is not None:
            integrity_check.verify_weights(model)

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        super().before_training(strategy, *args, **kwargs)
        reject_weight_rewriting_plugins(strategy)
        if self._model is strategy.model:  # also after loading a checkpoint
            self.memory.fingerprint.track_parameters(strategy.model)
        if not self.is_task_in_progress:
            self._close_constraint_set()
            self._start_integrity_check(strategy.model)

    def start_task(self, strategy: Strategy) -> None:
        model = strategy.model
        remapped_names = remap_cosine_heads(self.memory, model)
        if self._integrity_check is not None:
            self._integrity_check.exclude_parameters(remapped_names | get_swapped_parameter_names(strategy))
        self._verify_integrity(model)
        self._close_constraint_set()
        if (not self._previewed or self._model is not model) and (batch := create_example_batch(strategy)) is not None:
            with use_strategy_forward(strategy) as forward:
                initialize_lazy_model(model, lambda: forward(batch))
                self.memory.preview_coverage(model, batch, forward)
            self._previewed = True

    def start_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        model = strategy.model
        if self._constraint_set is None or self._constraint_set.model is not model:
            self._close_constraint_set()
            constraint_set = self.memory.start_experience(model, strategy.optimizer, self._penalty_scale)
            if self._suspended_state is not None and self._is_unchanged_since_suspension(model):
                constraint_set.load_state_dict(self._suspended_state)
            self._constraint_set, self._model, self._known_parameter_names = constraint_set, model, frozenset()
        loop.step.add_constraint_set(self._constraint_set)

    def before_training_epoch(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Constrains added parameters. This hook runs after every plugin that may add some."""
        names = get_named_parameters(strategy.model).keys()
        if self._constraint_set is not None and names != self._known_parameter_names:
            self._constraint_set.constrain_added_parameters(lambda: (create_example_forward(strategy) or tuple)())
            self._known_parameter_names = frozenset(names)

    def _is_unchanged_since_suspension(self, model: nn.Module) -> bool:
        """Returns False if the user edited the weights after an interrupt. They then become the reference weights."""
        saved = {
            name: WeightFingerprint(*fingerprint) for name, fingerprint in (self._suspended_fingerprints or {}).items()
        }
        return all(
            similarity.is_equal for similarity in compare_fingerprints(saved, get_named_parameters(model)).values()
        )

    def _close_constraint_set(self) -> None:
        if self._constraint_set is not None:
            self._constraint_set.release_resources()
            self._constraint_set = None

    def handle_interruption(self, strategy: Strategy) -> None:
        if (constraint_set := self._constraint_set) is not None:
            constraint_set.release_resources()
            self._suspended_state = constraint_set.state_dict()
            unswapped_parameters = {
                name: parameter
                for name, parameter in get_named_parameters(constraint_set.model).items()
                if name not in get_swapped_parameter_names(strategy)
            }
            self._suspended_fingerprints = {
                name: list(fingerprint) for name, fingerprint in compute_fingerprints(unswapped_parameters).items()
            }
            self._accept_weights_except(constraint_set.model, get_swapped_parameter_names(strategy))
            self._constraint_set = None
        if self._frozen_statistics is not None:
            self._frozen_statistics.restore_values()
        self._integrity_check = self._frozen_statistics = self._unscored_dataset = None

    def end_task(self, strategy: Strategy, dataset: Any) -> None:
        model = strategy.model
        if self._loop is None or not self._loop.in_progress:
            self._reproject_incomplete_task(strategy)
        self.figures = {}
        if self._constraint_set is not None:
            self.publish_metrics(strategy, "GPM", self._constraint_set.report())
            self.memory.fingerprint.accept_weights(self._constraint_set.model, self.memory.coverage.shapes)
        if len(dataset):
            self._update_memory(strategy, dataset)
            self._unscored_dataset = dataset
        self._close_constraint_set()
        self._suspended_state = self._suspended_fingerprints = None
        self._start_integrity_check(model)
        self.publish_metrics(strategy, "GPM", self.memory.summary())

    def _reproject_incomplete_task(self, strategy: Strategy) -> None:
        """Applies the exact reprojection that an online task missed because its last chunks were skipped."""
        if (
            self._constraint_set is None
            and self._suspended_state is not None
            and self._is_unchanged_since_suspension(strategy.model)
        ):
            self._constraint_set = self.memory.start_experience(strategy.model, strategy.optimizer, self._penalty_scale)
            self._constraint_set.load_state_dict(self._suspended_state)
        if self._constraint_set is not None:
            self._constraint_set.refresh_bindings()
            self._constraint_set.enforce_invariants()

    def _select_capture_batch_size(self, strategy: Strategy, dataset: Any) -> int:
        return strategy.train_mb_size

    def _update_memory(self, strategy: Strategy, dataset: Any) -> None:
        model, batch_size = strategy.model, self._select_capture_batch_size(strategy, dataset)
        loader = create_strategy_loader(strategy, dataset, self.samples, self.memory.experiences, batch_size=batch_size)
        with use_strategy_forward(strategy) as forward:
            self.memory.update(
                model,
                loader,
                forward=forward,
                unused_rows=find_untrained_rows(model),
                outputs_are_logits=lambda: self._has_softmax_outputs(
                    strategy, next(iter(loader), None) or create_example_batch(strategy)
                ),
            )

    def _has_softmax_outputs(self, strategy: Strategy, batch: Any) -> bool:
        return has_softmax_loss(strategy, batch)

    def finalize_experience(self, strategy: Strategy) -> None:
        if self._constraint_set is None:
            self._verify_integrity(strategy.model)
            self._start_integrity_check(strategy.model)

    def handle_inference_ready(self, strategy: Strategy) -> None:
        if self._integrity_check is not None and (names := get_swapped_parameter_names(strategy)):
            self._integrity_check.exclude_parameters(names)
            self._accept_weights_except(strategy.model, names)
        dataset, self._unscored_dataset = self._unscored_dataset, None
        if dataset is not None:
            self._check_underfitting(strategy, dataset)

    def _check_underfitting(self, strategy: Strategy, dataset: Any) -> None:
        """Warns if the constraints caused the model to underfit `dataset`, the task that it has just trained on."""
        retained_ratios = {
            layer: metrics["kept_share"] for layer, metrics in self.figures.items() if "kept_share" in metrics
        }
        if self.memory.experiences == 1:
            self._baseline_score = compute_normalized_score(strategy, dataset)
        elif overconstrained_layers := format_overconstrained_layers(retained_ratios):
            warn_if_underfitted(
                compute_normalized_score(strategy, dataset), self._baseline_score, overconstrained_layers
            )

    def after_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._verify_integrity(strategy.model)
