"""Detects a task that protection has kept the model from learning."""

import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .tracing.forward_pass import get_prediction_tensors, is_inspecting
from .tracing.model_inspection import unwrap_model
from .transient_hook import TransientHook
from .user_warnings import ProjectionNotice, format_names

SCORE_SAMPLE_COUNT = 256
_LOW_RETAINED_UPDATE_RATIO = 0.8  # a layer that retains at least this fraction of its updates is not reported
_DEFAULT_BASELINE_SCORE = 0.4  # used if no unconstrained task has been scored
_MIN_BASELINE_SCORE = 0.2  # below this, the model underfitted the unconstrained task too
_UNDERFITTING_SCORE_RATIO = 0.25  # warn below this fraction of the baseline score
_MIN_OBSERVATION_COUNT, _MAX_OBSERVATION_COUNT = 32, 128  # in training passes
_MIN_LABEL_COUNT = 32  # the number of samples from which a label's recall is judged
_MIN_LOSS_DECREASE = 0.02  # relative to the initial loss, like the next value
_MAX_UNDETECTED_LOSS_DECREASE = 0.1
_CONVERGED_LOSS = 0.1  # in nats per token
_MIN_CROSS_ENTROPY_FRACTION = 0.95  # of the rows whose gradient is not zero


def is_regression_target(outputs: Tensor, labels: Tensor) -> bool:
    """Labels in [0, 1] may be binary targets for logits, so their distance to the outputs is no error measure."""
    return (
        outputs.numel() == labels.numel()
        and labels.is_floating_point()
        and not bool(((labels >= 0) & (labels <= 1)).all())
    )


def compute_mean_errors(predictions: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
    """Returns the mean error over matching (prediction, label) pairs, and over all pairs (the chance error).

    Args:
        predictions: Per batch, class indices of shape (n, 1) or real values of shape (n, d).
        labels: Of the same shapes. Both errors are zero if there are none, or d varies.
    """
    if len({rows.shape[1] for rows in predictions}) != 1:
        return torch.zeros(2, dtype=torch.float64)
    predicted, expected = torch.cat(list(predictions)), torch.cat(list(labels))
    if predicted.is_floating_point():
        predicted, expected = predicted.double(), expected.double()
        paired_error = (predicted - expected).square().sum(1).mean()
        variance = predicted.var(0, correction=0) + expected.var(0, correction=0)
        return torch.stack([paired_error, (variance + (predicted.mean(0) - expected.mean(0)).square()).sum()])
    classes, indices = torch.cat([predicted, expected]).flatten().unique(return_inverse=True)
    frequencies = [half.bincount(minlength=len(classes)).double() / len(half) for half in indices.chunk(2)]
    return torch.stack([(predicted != expected).double().mean(), 1 - frequencies[0] @ frequencies[1]])


def normalize_error(errors: Tensor) -> float | None:
    """Returns 1 - error / chance error: 0 at chance level, 1 for an exact fit, None if it is undefined."""
    paired_error, chance_error = errors.tolist()
    return 1 - paired_error / chance_error if chance_error > 0 else None


def format_overconstrained_layers(retained_ratios: Mapping[str, float]) -> list[str]:
    """Formats the layers with a low retained-update ratio for the warning, in ascending order of ratio."""
    overconstrained_layers = sorted(
        (ratio, layer) for layer, ratio in retained_ratios.items() if ratio < _LOW_RETAINED_UPDATE_RATIO
    )
    return [f"'{layer}' ({ratio:.0%})" for ratio, layer in overconstrained_layers]


def _format_layer_cause(overconstrained_layers: Sequence[str]) -> str:
    return (
        f"These layers have a low retained-update ratio: {format_names(overconstrained_layers)}. "
        "Lower threshold= or strength=, list the layers in free=, or use RetentionPlugin() for new classes."
    )


def _describe_low_score(score: float | None, baseline_score: float | None) -> str | None:
    expected = _DEFAULT_BASELINE_SCORE if baseline_score is None else baseline_score
    if score is not None and expected >= _MIN_BASELINE_SCORE and score < _UNDERFITTING_SCORE_RATIO * expected:
        return "its score on the training data is near chance level"
    return None


def _describe_low_recall(predictions: Tensor, labels: Tensor) -> str | None:
    """Names the frequent labels whose recall is far below the median recall."""
    classes, indices, counts = labels.unique(return_inverse=True, return_counts=True)
    hit_counts = indices.bincount((predictions == labels).double())
    recalls = {
        label: hit_count / count
        for label, hit_count, count in zip(classes.tolist(), hit_counts.tolist(), counts.tolist(), strict=True)
        if count >= _MIN_LABEL_COUNT
    }
    if not recalls or (median := statistics.median_high(recalls.values())) < _DEFAULT_BASELINE_SCORE:
        return None
    low_recalls = [
        f"{recall:.0%} for label {label}"
        for label, recall in recalls.items()
        if recall < _UNDERFITTING_SCORE_RATIO * median
    ]
    return f"its recall on the training data is {format_names(low_recalls)}" if low_recalls else None


def _describe_constant_loss(initial_losses: Tensor, final_losses: Tensor) -> str | None:
    initial, final = float(initial_losses.mean()), float(final_losses.mean())
    standard_error = math.sqrt(sum(float(losses.var()) / len(losses) for losses in (initial_losses, final_losses)))
    if (
        initial > _CONVERGED_LOSS
        and initial - final < _MIN_LOSS_DECREASE * initial
        and initial - final + 2 * standard_error < _MAX_UNDETECTED_LOSS_DECREASE * initial
    ):
        return f"its training loss was {initial:.3g} in the first quarter of training and {final:.3g} in the last"
    return None


def _emit_warning(symptom: str | None, cause: str) -> None:
    if symptom is not None:
        message = f"The model has not learned the last experience: {symptom}. {cause}"
        warnings.warn(message, ProjectionNotice, stacklevel=3)


def warn_if_underfitted(score: float | None, baseline_score: float | None, overconstrained_layers: list[str]) -> None:
    """Warns if `score` is far below `baseline_score`, the score of a task that was trained without constraints."""
    _emit_warning(_describe_low_score(score, baseline_score), _format_layer_cause(overconstrained_layers))


class _Observation(NamedTuple):
    """One training pass: a language model's loss, or predictions and labels as `compute_mean_errors` takes them."""

    loss: float = math.nan
    predictions: Tensor | None = None
    labels: Tensor | None = None


class UnderfittingMonitor:
    """Judges a task by its training passes, for a loop whose data are not available. It runs no pass of its own.

    The labels are the model's `labels` argument or, without one, are inferred from the gradient of a cross-entropy
    loss. The monitor observes at most 128 evenly spaced passes, so its cost per step decreases as training goes on.

    Args:
        model: The model to observe.
        is_resumed: Training began before this monitor, so the first losses that it observes are not the initial ones.
    """

    def __init__(self, model: nn.Module, *, is_resumed: bool = False) -> None:
        self._model, self._is_resumed = unwrap_model(model), is_resumed
        # Most tokens are never the most likely one, so accuracy and recall do not apply to a language model.
        self._is_language_model = getattr(self._model, "get_output_embeddings", lambda: None)() is not None
        self._receives_labels = False
        self._observations: dict[int, _Observation] = {}  # by pass index
        self._pass_count, self._interval = 0, 1

    def register_hook(self) -> RemovableHandle:
        """Starts observing the model. The handle is also a context manager."""
        return self._model.register_forward_hook(TransientHook(self._observe_pass), with_kwargs=True)

    @torch.compiler.disable
    def _observe_pass(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        if is_inspecting() or not torch.is_grad_enabled():
            return
        labels = kwargs.get("labels")
        if isinstance(labels, Tensor):
            self._receives_labels = True
        elif self._receives_labels:  # an auxiliary pass, such as one for distillation
            return
        index, self._pass_count = self._pass_count, self._pass_count + 1
        if index == self._interval * _MAX_OBSERVATION_COUNT:
            self._interval *= 2
            self._observations = {key: value for key, value in self._observations.items() if key % self._interval == 0}
        if index % self._interval:
            return
        outputs = next(iter(get_prediction_tensors(output)), None)
        if isinstance(labels, Tensor):
            if not self._is_language_model:
                if outputs is not None and (observation := _compare_with_labels(outputs.detach(), labels)):
                    self._observations[index] = observation
            elif isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
                self._observations[index] = _Observation(float(output["loss"].detach().mean()))
        elif outputs is not None and outputs.requires_grad and outputs.dim() > 1 and not outputs.is_nested:
            outputs.register_hook(partial(self._observe_gradient, index, _select_rows(outputs.detach()).float()))

    @torch.compiler.disable
    def _observe_gradient(self, index: int, logits: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or gradient.is_sparse:
            return
        if observation := _infer_labels(logits, _select_rows(gradient.detach()).float()):
            self._observations[index] = observation

    def _describe_symptom(self) -> str | None:
        if len(self._observations) < _MIN_OBSERVATION_COUNT:
            return None
        quarter = self._pass_count / 4
        initial = [observation for index, observation in self._observations.items() if index < quarter]
        final = [observation for index, observation in self._observations.items() if index >= 3 * quarter]
        if 8 * len(final) < len(self._observations):  # the final passes had another kind of loss
            return None
        if self._is_language_model:
            if self._is_resumed or len(initial) < 2:
                return None
            initial_losses, final_losses = (torch.tensor([item.loss for item in part]) for part in (initial, final))
            return _describe_constant_loss(initial_losses, final_losses)
        predictions = [item.predictions for item in final if item.predictions is not None]
        labels = [item.labels for item in final if item.labels is not None]
        score = normalize_error(compute_mean_errors(predictions, labels))
        symptom = _describe_low_score(score, None)
        if symptom is None and score is not None and not labels[0].is_floating_point():
            return _describe_low_recall(torch.cat(predictions).flatten(), torch.cat(labels).flatten())
        return symptom

    def warn_if_underfitted(self, cause: str) -> None:
        """Warns if the task was not learned. `cause` says how protection restricted training, and the remedy."""
        _emit_warning(self._describe_symptom(), cause)

    def warn_if_overconstrained(self, layer_metrics: Mapping[str, Mapping[str, float]]) -> None:
        """Warns if the task was not learned and a layer in `ConstraintSet.report` has a low retained-update ratio."""
        ratios = {layer: metrics["kept_share"] for layer, metrics in layer_metrics.items() if "kept_share" in metrics}
        if overconstrained_layers := format_overconstrained_layers(ratios):
            self.warn_if_underfitted(_format_layer_cause(overconstrained_layers))


def _select_row_indices(row_count: int) -> Tensor:
    """Returns the same pseudo-random subset for each `row_count`. A fixed stride could select only padding."""
    return torch.randperm(row_count, generator=torch.Generator().manual_seed(0), device="cpu")[:SCORE_SAMPLE_COUNT]


def _select_rows(tensor: Tensor) -> Tensor:
    """Returns a copy of at most `SCORE_SAMPLE_COUNT` vectors along the last axis."""
    return tensor[torch.unravel_index(_select_row_indices(math.prod(tensor.shape[:-1])), tensor.shape[:-1])]


def _compare_with_labels(outputs: Tensor, labels: Tensor) -> _Observation | None:
    if not labels.dim() or not labels.numel():
        return None
    if is_regression_target(outputs, labels):
        predictions, labels = (_select_rows(values.detach().reshape(len(labels), -1)) for values in (outputs, labels))
        return _Observation(predictions=predictions.float().cpu(), labels=labels.float().cpu())
    if labels.is_floating_point() or outputs.shape[:-1] != labels.shape or outputs.shape[-1] < 2:
        return None
    predictions, labels = outputs.argmax(-1).cpu(), labels.cpu()
    pairs = _select_rows(torch.stack([predictions, labels.long()], -1)[labels >= 0])  # negative labels are ignored
    return _Observation(predictions=pairs[:, :1], labels=pairs[:, 1:]) if len(pairs) else None


def _infer_labels(logits: Tensor, gradient: Tensor) -> _Observation | None:
    """Solves gradient = scale * (softmax(logits) - one_hot(label)) for each row. Returns None for any other loss."""
    is_used = gradient.ne(0).any(1)  # the gradient of an ignored label is zero
    logits, gradient = logits[is_used], gradient[is_used]
    if not len(logits) or logits.shape[1] < 2:
        return None
    predictions = logits.argmax(1, keepdim=True)
    # If the label's probability rounds to 1, no entry is negative.
    labels = torch.where(gradient.amin(1, keepdim=True) < 0, gradient.argmin(1, keepdim=True), predictions)
    residuals = logits.softmax(1).scatter_add(1, labels, -torch.ones_like(logits[:, :1]))
    residual_norms = residuals.norm(dim=1)
    is_saturated = residual_norms < 1e-2  # rounding dominates the direction of these rows
    scales = (gradient.norm(dim=1) / residual_norms).masked_fill(is_saturated, 0)
    # Class weights make the scale depend on the label. Under label smoothing it also varies within a label.
    has_label_scale = scales >= 0.9 * (scales * (labels == labels.T)).amax(1)
    is_parallel = torch.cosine_similarity(gradient, residuals, dim=1, eps=1e-30) > 0.99
    if (is_saturated | (is_parallel & has_label_scale)).float().mean() < _MIN_CROSS_ENTROPY_FRACTION:
        return None
    loss = -logits.log_softmax(1).gather(1, labels).mean()
    return _Observation(float(loss), predictions.cpu(), labels.cpu())
