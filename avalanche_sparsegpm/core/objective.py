"""The user's loss, identified from its gradients: the link function, the scale and the class weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .torch_internals import map_tensors
from .tracing.forward_pass import get_prediction_tensors

Criterion = Callable[[Any, Any], Tensor]
IGNORED_LABEL = -1
MAX_CLASS_COUNT = 8192
_MIN_COSINE = 0.5  # between the gradients of the loss and of the closest standard loss
_ROW_SUM_TOLERANCE = 0.02
_MIN_RELATIVE_RESIDUAL = 0.01


class Objective(NamedTuple):
    """What distillation and the closed-form head must know about a loss.

    Attributes:
        link: "softmax" or "sigmoid" if the loss trains one row of logits per sample on one class. Otherwise None.
        scale: The loss over the mean cross-entropy or, without a link, over the mean squared error.
        class_weights: With a mean of 1, or None if they are equal. An ignored class has weight 0.
        output_scales: Without a link, the coefficient of each output tensor's mean squared error.
    """

    link: str | None = "softmax"
    scale: float = 1.0
    class_weights: Tensor | None = None
    output_scales: tuple[float, ...] = ()

    def get_class_weights(self, like: Tensor) -> Tensor:
        """Returns a weight for each entry of the last axis of `like`, with its dtype and device."""
        if self.class_weights is None:
            return like.new_ones(like.shape[-1])
        return F.pad(self.class_weights.to(like), (0, like.shape[-1] - len(self.class_weights)), value=1.0)

    def compute_cross_entropy(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Returns the loss of each row, at scale 1."""
        if self.link == "sigmoid":
            return F.binary_cross_entropy_with_logits(logits, probabilities, reduction="none").sum(1)
        return F.cross_entropy(logits, probabilities, reduction="none")

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.link == "sigmoid" else logits.softmax(1)


def convert_to_labels(targets: Any, class_count: int) -> Tensor | None:
    """Returns a class index for each sample, or None if `targets` are not indices, one-hot or soft labels."""
    if not isinstance(targets, Tensor) or not targets.dim():
        return None
    if targets.numel() == len(targets):
        labels = targets.flatten().long()
        return labels if bool((labels == targets.flatten()).all()) else None
    if targets.dim() != 2 or targets.shape[1] != class_count:
        return None
    row_sums = targets.float().sum(1)
    is_valid = (targets >= 0).all(1) & (((row_sums - 1).abs() < _ROW_SUM_TOLERANCE) | (row_sums == 0))
    return targets.float().argmax(1).masked_fill(row_sums == 0, IGNORED_LABEL) if is_valid.all() else None


def measure_objective(criterion: Criterion, outputs: Any, targets: Any, other_targets: Sequence[Any] = ()) -> Objective:
    """Identifies `criterion` from one minibatch. `other_targets` only rule out multi-label classification."""
    predictions = get_prediction_tensors(outputs)
    if predictions and predictions[0].dim() == 2 and (class_count := predictions[0].shape[1]) > 1:
        labels = [convert_to_labels(batch, class_count) for batch in (targets, *other_targets)]
        if labels[0] is not None and all(batch is not None for batch in labels):
            objective = _measure_classification(_LogitGradient(criterion, outputs), predictions[0], targets, labels[0])
            if objective is not None:
                return objective
    return _measure_regression(criterion, outputs, targets)


class _LogitGradient:
    """Evaluates the gradient of a criterion at other values of the first prediction tensor."""

    def __init__(self, criterion: Criterion, outputs: Any) -> None:
        self._criterion, self._outputs = criterion, outputs
        self._logits = get_prediction_tensors(outputs)[0]
        self._is_normalized = bool(self._logits.logsumexp(1).abs().max() < 1e-3)  # the model ends in a log-softmax

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor | None:
        logits = logits.to(self._logits.device).detach().requires_grad_()
        try:
            with torch.enable_grad():
                value = (logits.log_softmax(1) if self._is_normalized else logits).to(self._logits)
                outputs = map_tensors(lambda tensor: value if tensor is self._logits else tensor, self._outputs)
                (gradient,) = torch.autograd.grad(self._criterion(outputs, targets), logits)
        except Exception:  # the criterion is user code, which may reject these values or this batch size
            return None
        return gradient.cpu() if gradient.isfinite().all() else None


def _measure_classification(
    compute_gradient: _LogitGradient, outputs: Tensor, targets: Tensor, labels: Tensor
) -> Objective | None:
    class_count, labels = outputs.shape[1], labels.cpu()
    is_in_range = (labels >= 0) & (labels < class_count)
    if bool(((outputs >= 0) & (outputs <= 1)).all()) and bool((outputs.sum(1) - 1).abs().max() < 1e-3):
        return None  # the outputs are probabilities
    logits = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    gradient = compute_gradient(logits, targets)
    if gradient is None or not (rows := is_in_range & gradient.any(1)).any():
        return None
    gradient, logits, labels = gradient[rows], logits[rows], labels[rows]
    one_hot = F.one_hot(labels, class_count)
    residuals = {"softmax": logits.softmax(1) - one_hot, "sigmoid": logits.sigmoid() - one_hot, None: logits - one_hot}
    cosines = {link: float(F.cosine_similarity(gradient, rows, eps=1e-30).mean()) for link, rows in residuals.items()}
    link = max(cosines, key=cosines.__getitem__)
    if link is None or cosines[link] < _MIN_COSINE:
        return None
    objective = Objective(link, 1.0, _measure_class_weights(compute_gradient, targets, class_count))
    row_weights = objective.get_class_weights(logits)[labels, None].clamp(min=1e-30)
    return objective._replace(scale=float(gradient.norm() / (residuals[link] * row_weights / row_weights.sum()).norm()))


def _measure_class_weights(compute_gradient: _LogitGradient, targets: Tensor, class_count: int) -> Tensor | None:
    """At zero logits, with one sample of each class, the gradients differ only by the class weights."""
    if class_count > MAX_CLASS_COUNT:
        return None
    is_index = targets.numel() == len(targets)
    encoded = torch.arange(class_count).view(-1, *targets.shape[1:]) if is_index else torch.eye(class_count)
    gradient = compute_gradient(torch.zeros(class_count, class_count), encoded.to(targets))
    if gradient is None or not (weights := gradient.diagonal().abs()).any():
        return None
    return None if torch.allclose(weights, weights.mean(), rtol=1e-2, atol=0) else weights / weights.mean()


def _measure_regression(criterion: Criterion, outputs: Any, targets: Any) -> Objective:
    """For a loss c·mean(r²), the coefficient c equals numel·‖gradient‖² / (4·loss). Other losses get that secant."""
    outputs = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), outputs)
    predictions = [tensor for tensor in get_prediction_tensors(outputs) if tensor.is_floating_point()]
    try:
        with torch.enable_grad():
            loss = criterion(outputs, targets)
            gradients = torch.autograd.grad(loss, predictions, materialize_grads=True)
    except Exception:  # the criterion needs more than one forward pass gives, as a contrastive loss does
        return Objective(None, output_scales=(1.0,) * len(predictions))
    squared_norms = torch.stack([gradient.float().square().sum() for gradient in gradients])
    output_norm = torch.stack([tensor.detach().float().norm() for tensor in predictions]).norm()
    # A loss that can be negative may be near 0 far from its minimum.
    loss = loss.detach().abs().maximum(_MIN_RELATIVE_RESIDUAL * output_norm * squared_norms.sum().sqrt() / 2)
    scales = [
        float(tensor.numel() * norm / (4 * loss)) for tensor, norm in zip(predictions, squared_norms, strict=True)
    ]
    if not 0 < sum(scales) < torch.inf:
        return Objective(None, output_scales=(1.0,) * len(predictions))
    # An output that this experience does not train may have been trained by an earlier one.
    return Objective(None, sum(scales), None, tuple(scale or max(scales) for scale in scales))
