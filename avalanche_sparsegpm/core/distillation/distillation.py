"""Distillation on reference inputs, for any torch training loop."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from ...argument_validation import validate_integer, validate_number
from ...formats.pickle_support import Stored
from ...formats.state_utils import copy_to_cpu, report_corrupt_state
from ...formats.versions import create_header, read_versioned_state
from ..distributed import DistributedGroup
from ..graph_capture import reject_graph_capture
from ..hyperparameters import Hyperparameters
from ..linalg.validation import require_condition
from ..objective import Criterion, Objective, measure_objective
from ..precision import use_full_precision
from ..tracing.forward_pass import (
    Forward,
    call_model,
    create_default_forward,
    enter_inspection_mode,
    extract_model_inputs,
    is_multi_task,
    iterate_tensors,
)
from ..tracing.model_inspection import get_model_device, unwrap_model
from ..weight_snapshot import snapshot_weights
from .data_summary import DataSummary, MixtureErrors, may_hold_indices, measure_realism, summarize_batches
from .loss import TEACHER_BATCH_MULTIPLE, DistillationLoss, DistillationPlan, get_outputs
from .mixture import GaussianMixture, extend_mixture
from .reference_batches import get_batch_fields, split_into_batches
from .step_limit import limit_step_size

_FORMAT = "distillation"
_STATE_KEYS = ("experiences", "sample_count", "class_counts", "errors", "mixture")
_ABSENT_CLASS_RATIO = 0.1  # a class is absent if its frequency is below this fraction of its old frequency


class ReferenceSamples(NamedTuple):
    """Samples of the mixture as minibatches, with their labels."""

    batches: list[list[Tensor]]
    labels: Tensor
    mismatch_scale: float


class Distillation(Stored):
    """Keeps a model's outputs on reference inputs close to those that it had before the current task.

    The reference inputs are samples of a Gaussian mixture of the old inputs, and the current minibatch. Call `begin`
    before each task, `compute_outputs_and_loss` in place of the model in each step, and `update` after the task.

    The state reveals the mean, variances and leading principal components of clusters of at least five inputs, and
    the class counts. This is not differential privacy.

    Args:
        strength: Below 1, multiplies the loss. 0 is plain training. Higher values act as 1.

    Attributes:
        experiences: The number of tasks that have been added.
        mixture: The Gaussian mixture, or None if the inputs are not floating-point tensors of one shape.

    Raises:
        ValueError: `strength` is negative or not finite.
    """

    stored_fields = {"strength": "strength", "task": "_task", "steps": "_step_count"}
    not_stored = ("experiences", "mixture", "_sample_count", "_class_counts", "_errors", "_loss")
    hyperparameters = Hyperparameters()
    _loss: DistillationLoss | None = None

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = validate_number("strength", strength, "[0, inf)")
        self.reset()

    def reset(self) -> None:
        """Clears the state, for use with a new model."""
        self.experiences, self._sample_count = 0, 0.0
        self.mixture: GaussianMixture | None = None
        self._class_counts, self._errors = torch.zeros(0), torch.zeros(3)
        self.end()

    def end(self) -> None:
        """Releases the teacher without adding the task."""
        self._task: dict[str, Any] | None = None
        self._loss, self._step_count = None, 0

    @property
    def in_progress(self) -> bool:
        return self._task is not None

    @property
    def objective(self) -> Objective:
        return Objective() if self._task is None else Objective(*self._task["objective"])

    @property
    def realism(self) -> float:
        """How well the mixture explains the inputs' variance and reproduces the model's outputs, from 0 to 1."""
        return self._score_mixture(excess_error_only=False)

    def _score_mixture(self, *, excess_error_only: bool) -> float:
        if self.mixture is None:
            return 0.0
        errors = MixtureErrors(*self._errors.tolist())
        error, variance = errors.excess_error if excess_error_only else errors.squared_error, errors.variance
        represented_fraction = min(1.0, float(self.mixture.counts.sum()) / self._sample_count)
        error *= self.hyperparameters.output_error_weight
        output_ratio = max(0.0, 1 - error / variance) if variance else float(not error)
        return represented_fraction * self.mixture.compute_explained_variance_ratio() * output_ratio

    def begin(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        criterion: Criterion | Objective,
        *,
        sample_count: int | None = None,
        forward: Forward | None = None,
        has_penalty: bool = False,
    ) -> None:
        """Takes the current weights as the teacher, and measures the loss.

        Args:
            model: The model that will be trained.
            batches: A list or loader of (x, y) or (x, y, task labels) from the new task. A few hundred samples suffice.
            criterion: The training loss, as a function of the outputs and y.
            sample_count: The size of the task, if `batches` are only part of it.
            forward: Runs the unwrapped model on a batch, if it takes more than x and the task labels.
            has_penalty: The loop also applies the `Retention` rule. A multi-head model, and a task whose reference
                inputs represent none of the old data, are then left to that penalty.

        Raises:
            ValueError: `batches` is empty, or the model has several heads and `has_penalty` is false.
        """
        root, group = unwrap_model(model), DistributedGroup(model)
        if is_multi_task(root) and not has_penalty:
            raise ValueError(
                "Distillation does not protect a multi-head model, whose training it would destabilize. "
                "Use ProjectionMemory(Retention()), and pass has_penalty=True."
            )
        with enter_inspection_mode(root):
            batches = list(batches)
            if not batches:
                raise ValueError("batches has no samples. Pass a non-empty list or loader.")
            outputs = (forward or create_default_forward(root))(batches[0])
            targets = [batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None for batch in batches]
            if not isinstance(criterion, Objective):
                first_targets = targets[0].to(get_model_device(root)) if isinstance(targets[0], Tensor) else targets[0]
                criterion = measure_objective(criterion, outputs, first_targets, targets[1:])
        objective, fields = group.broadcast_object(criterion), get_batch_fields(batches[0])
        class_count = get_outputs(outputs)[0].shape[1] if objective.link else 0
        summary = summarize_batches(batches, group, class_count, keep_inputs=False)
        tensors = list(iterate_tensors(outputs))
        is_supported = fields is not None and {tensor.shape[:1] for tensor in tensors} == {fields[0].shape[:1]}
        is_supported = is_supported and not is_multi_task(root)
        self.end()
        task = {
            "objective": tuple(objective),
            "is_supported": all(group.all_gather_object(is_supported and bool(get_outputs(outputs)))),
            "fits_mixture": fields is not None and self._fits_mixture(fields[0]),
            "class_counts": summary.class_counts,
            "batch_size": group.broadcast_object(len(fields[0]) if fields else 0),
            "sample_count": max(1, round(sample_count or summary.sample_count)),
        }
        if has_penalty and task["fits_mixture"] and self._compute_uncovered_fraction(task) == 1:
            task["is_supported"] = False  # beside the full penalty, the loss would only slow learning
        needs_teacher = task["is_supported"] and self.experiences and self.strength
        self._task = task | {"teacher": snapshot_weights(root) if needs_teacher else {}}

    def _compute_uncovered_fraction(self, task: Mapping[str, Any]) -> float:
        """Returns the fraction of the old data that neither the mixture nor the logits of absent classes represent."""
        is_absent, counts = self._find_absent_classes(task), self._class_counts
        absent_count = 0.0 if is_absent is None else float(counts[: len(is_absent)][is_absent[: len(counts)]].sum())
        # With the whole error, a network that is sensitive because it is untrained would be prevented from learning.
        coverage = self._score_mixture(excess_error_only=True) if task["fits_mixture"] else 0.0
        return (1 - coverage) * (1 - absent_count / self._sample_count)

    def add_batches(self, model: nn.Module, batches: Iterable[Any]) -> None:
        """Counts the classes in a further chunk of an online task."""
        if self._task is not None:
            group, counts = DistributedGroup(model), self._task["class_counts"]
            with enter_inspection_mode(model):
                summary = summarize_batches(batches, group, len(counts), keep_inputs=False)
            self._task["class_counts"] = _add_counts(counts, summary.class_counts)
            if self._loss is not None:
                self._loss.plan.absent_classes = self._find_absent_classes(self._task)

    def _fits_mixture(self, inputs: Tensor) -> bool:
        return self.mixture is not None and inputs.is_floating_point() and inputs.shape[1:] == self.mixture.origin.shape

    def _find_absent_classes(self, task: Mapping[str, Any]) -> Tensor | None:
        counts = task["class_counts"].cpu()
        if not counts.any():
            return None
        if self._class_counts.sum() < self._sample_count / 2:
            return None  # mostly unlabelled data, as from `protect`, need not belong to the absent classes
        old_counts = F.pad(self._class_counts, (0, len(counts) - len(self._class_counts)))
        is_absent = counts / counts.sum() <= _ABSENT_CLASS_RATIO * old_counts / self._sample_count
        return is_absent if is_absent.any() else None

    @property
    def is_active(self) -> bool:
        """Whether steps of the current task have a distillation loss."""
        return self._task is not None and bool(self._task["is_supported"] and self.experiences and self.strength)

    def _get_loss(self, model: nn.Module) -> DistillationLoss:
        task, constants, strength = self._task, self.hyperparameters, min(1.0, self.strength)
        assert task is not None
        if self._loss is None or self._loss.model is not model:
            plan = DistillationPlan(
                task["teacher"],
                self.objective,
                self.realism if task["fits_mixture"] else 0.0,
                strength * min(constants.distillation_weight, self._sample_count / task["sample_count"]),
                strength * constants.distillation_weight,
                self._find_absent_classes(task),
                task["batch_size"],
                task["sample_count"],
                self.experiences,
            )
            self._loss = DistillationLoss(model, plan, self.mixture if task["fits_mixture"] else None)
        return self._loss

    def compute_penalty_scale(self, model: nn.Module, experience_count: int | None = None) -> float:
        """After `begin`, returns the `strength` to give `ProjectionMemory.protecting` for the `Retention` rule.

        It is the scale of the user's loss, times the squared fraction of the old data that distillation does not cover.
        The penalty keeps its full weight without a mixture, because the minibatch alone does not hold the old features.

        Args:
            model: The model that will be trained.
            experience_count: The number of tasks in the memory, if it has more than this object.

        Returns:
            A positive number.
        """
        if not self.is_active or self.mixture is None:
            return self.objective.scale
        assert self._task is not None
        uncovered = self._compute_uncovered_fraction(self._task)
        known_fraction = self.experiences / max(self.experiences, experience_count or 0)
        scale = 1 - known_fraction + known_fraction * uncovered**2
        return self.objective.scale * max(self.hyperparameters.min_penalty_scale, scale)

    def compute_outputs_and_loss(
        self, model: nn.Module, batch: Any, *, forward: Forward | None = None
    ) -> tuple[Any, Tensor | float]:
        """Runs the model on a training minibatch, together with reference inputs.

        Args:
            model: The model, in train mode.
            batch: (x, y) or (x, y, task labels).
            forward: Runs the model on such a batch, if it takes more than x and the task labels.

        Returns:
            The model's outputs on x, and a term to add to the loss.

        Raises:
            RuntimeError: `begin` has not been called, or a CUDA graph is being captured.
        """
        if self._task is None:
            raise RuntimeError("Call begin(model, batches, criterion) before the first step of each task.")
        root, fields = unwrap_model(model), get_batch_fields(batch)
        student_forward = forward or (lambda fields: call_model(model, extract_model_inputs(root, fields)))
        if not self.is_active or fields is None:
            return student_forward(batch), 0.0
        reject_graph_capture("The distillation loss")
        self._step_count += 1
        teacher_forward = forward or create_default_forward(root)
        loss = self._get_loss(model)
        return loss.compute_outputs_and_loss(fields, self._step_count - 1, student_forward, teacher_forward)

    def limit_step(self, model: nn.Module, optimizer: Optimizer, loss: Tensor) -> None:
        """Between the backward pass and the step, scales down gradients with which SGD would diverge.

        Once a step would overshoot, the rest of the task takes at most the Polyak step size. Other optimizers are
        not changed.

        Args:
            model: The model, in train mode.
            optimizer: Its gradients must not be scaled by a `GradScaler`.
            loss: The sum of the user's loss and the distillation loss.
        """
        if self._task is not None and self.is_active and isinstance(optimizer, SGD):
            group = DistributedGroup(model)
            loss = group.all_reduce_sum(loss.detach().float().mean().abs()) / group.world_size
            self._task["has_overshot"] = limit_step_size(optimizer, loss, self._task.get("has_overshot", False))

    def draw_reference_samples(self, template: Any, sample_count: int) -> ReferenceSamples | None:
        """Returns batches in the format of `template`, for a model with one head, or None without a mixture."""
        fields = get_batch_fields(template)
        if self.mixture is None or fields is None or not self._fits_mixture(fields[0]):
            return None
        samples = self.mixture.draw_samples(1, sample_count, torch.Generator().manual_seed(self.experiences))
        batch_count = max(1, sample_count // (TEACHER_BATCH_MULTIPLE * len(fields[0])))
        batches = split_into_batches(fields, samples, -(-sample_count // batch_count))
        return ReferenceSamples(list(batches), samples.labels, self.hyperparameters.mismatch_scale)

    def update(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        forward: Forward | None = None,
        sample_weights: Tensor | None = None,
    ) -> None:
        """Adds a task to the mixture, and ends it. On any error the state is unchanged.

        Args:
            model: The model, as trained on the task.
            batches: A list or loader, as for `begin`. Without a call to `begin`, only x is read.
            forward: As for `begin`.
            sample_weights: How many samples of the task each sample in `batches` represents. By default 1.

        Raises:
            ValueError: `batches` is empty, or the inputs are not finite.
        """
        root, group = unwrap_model(model), DistributedGroup(model)
        class_count = 0 if self._task is None else len(self._task["class_counts"])
        with enter_inspection_mode(root), use_full_precision("cpu"):
            summary = summarize_batches(batches, group, class_count, sample_weights)
            if not summary.sample_count:
                raise ValueError("batches has no samples. Pass a non-empty list or loader.")
            template = next(islice(batches, 1), None)
            result = self._fit_mixture(root, summary, template, forward) if group.rank == 0 else (None, self._errors)
        self.mixture, self._errors = group.broadcast_object(result)
        self._class_counts = _add_counts(self._class_counts, summary.class_counts)
        self.experiences, self._sample_count = self.experiences + 1, self._sample_count + summary.sample_count
        self.end()

    def _fit_mixture(
        self, model: nn.Module, summary: DataSummary, template: Any, forward: Forward | None
    ) -> tuple[GaussianMixture | None, Tensor]:
        samples, fields = summary.samples, get_batch_fields(template)
        if samples is None or fields is None or is_multi_task(model) or may_hold_indices(model, samples.inputs):
            return self.mixture, self._errors
        if self.mixture is not None and not self._fits_mixture(samples.inputs):
            return self.mixture, self._errors
        mixture = extend_mixture(self.mixture, samples, summary.weights)
        if mixture is None:
            return None, self._errors
        errors = measure_realism(
            model, mixture, samples, fields, forward or create_default_forward(model), self.objective
        )
        # Merging lowers the fidelity of old components, so the latest measurement has the highest weight.
        return (self.mixture, self._errors) if errors is None else (mixture, self._errors / 2 + errors)

    def _build_state(self) -> dict[str, Any]:
        mixture = None if self.mixture is None else self.mixture.state_dict()
        values = (self.experiences, self._sample_count, self._class_counts, self._errors, mixture)
        return create_header(_FORMAT) | dict(zip(_STATE_KEYS, values, strict=True))

    def _assign_state(self, state: Mapping[str, Any]) -> None:
        self.experiences = validate_integer("experiences", state["experiences"], 0)
        self._sample_count = validate_number("sample_count", state["sample_count"], "[0, inf)")
        self._class_counts, self._errors = state["class_counts"].cpu(), state["errors"].cpu()
        self.mixture = None if state["mixture"] is None else GaussianMixture.from_state_dict(state["mixture"])
        require_condition(bool(self.experiences) == bool(self._sample_count), "'sample_count' is inconsistent")
        is_valid = self._errors.shape == (3,) and bool((torch.cat([self._class_counts, self._errors]) >= 0).all())
        require_condition(is_valid, "'class_counts' or 'errors' are invalid")

    def state_dict(self) -> dict[str, Any]:
        """Returns the mixture and the class counts, as tensors on the CPU and plain values."""
        return copy_to_cpu(self._build_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the state.

        Args:
            state: From `state_dict`.

        Raises:
            ValueError: The state is corrupt or is from a newer release. Nothing is changed.
        """
        state, loaded = read_versioned_state(state, _FORMAT, _STATE_KEYS), Distillation(self.strength)
        with report_corrupt_state(_FORMAT):
            loaded._assign_state(copy_to_cpu(state))
        vars(self).update(vars(loaded))

    def get_stored_attributes(self) -> dict[str, Any]:
        return super().get_stored_attributes() | {"state": self._build_state()}

    def restore_attributes(self, attributes: dict[str, Any]) -> None:
        self._assign_state(read_versioned_state(attributes.pop("state"), _FORMAT))
        super().restore_attributes(attributes)


def _add_counts(first: Tensor, second: Tensor) -> Tensor:
    return nn.utils.rnn.pad_sequence([first.cpu(), second]).sum(1)
