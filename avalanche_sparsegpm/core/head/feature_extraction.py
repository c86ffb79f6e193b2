"""The inputs of a head on some data: with the current weights, and with those from before training."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..distributed import DistributedGroup
from ..layers import append_ones_column
from ..linalg.covariance import require_finite
from ..objective import convert_to_labels
from ..precision import convert_to_float64
from ..tracing.forward_pass import Forward, enter_inspection_mode
from ..tracing.model_inspection import unwrap_model
from ..weight_snapshot import align_snapshot, call_with_weights

LabelGetter = Callable[[Any], Any]


class Features(NamedTuple):
    """A row for each sample, in float64, with a 1 appended if the head has a bias.

    Attributes:
        previous: The rows under the weights from before training, or None if those have not changed.
        weights: How many samples each row represents.
        is_labelled: False if `labels` are the head's own predictions.
    """

    current: Tensor
    previous: Tensor | None
    labels: Tensor
    weights: Tensor
    is_labelled: bool = True

    def select_rows(self, rows: Tensor) -> "Features":
        previous = None if self.previous is None else self.previous[rows]
        return Features(self.current[rows], previous, self.labels[rows], self.weights[rows], self.is_labelled)

    def gather_rows(self, group: DistributedGroup) -> "Features":
        """Concatenates the rows of all ranks."""
        if group.world_size == 1:
            return self
        previous = self.current if self.previous is None else self.previous
        tensors = [tensor.cpu() for tensor in (self.current, previous, self.labels, self.weights)]
        current, previous, labels, weights = (
            torch.cat(parts).to(self.current.device) for parts in zip(*group.all_gather_object(tensors), strict=True)
        )
        is_labelled = all(group.all_gather_object(self.is_labelled))
        return Features(current, None if self.previous is None else previous, labels, weights, is_labelled)


def get_batch_labels(batch: Any) -> Any:
    """Returns the labels of a loader's batch, or None if it has none."""
    if isinstance(batch, Mapping):
        return next((batch[key] for key in ("labels", "label") if key in batch), None)
    return batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def extract_features(
    model: nn.Module,
    head: nn.Linear,
    batches: Iterable[Any],
    forward: Forward,
    get_labels: LabelGetter,
    snapshot: Mapping[str, Tensor],
) -> Features:
    """Where a batch has no labels, the head's predictions replace them. Values are not checked to be finite.

    Args:
        snapshot: The weights from before training.
    """
    root, head_ids = unwrap_model(model), set(map(id, head.parameters()))
    tensors = dict(chain(root.named_parameters(), root.named_buffers()))
    changed = {
        name: saved
        for name, saved in align_snapshot(root, snapshot).items()
        if id(tensors[name]) not in head_ids and not torch.equal(saved, tensors[name])
    }
    recorded: list[Tensor] = []

    def record_inputs(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        recorded.append((args[0] if args else kwargs["input"]).to(head.weight.dtype, copy=True))

    empty = head.weight.new_zeros(0, head.in_features)
    current, previous, labels, is_labelled = [empty], [empty], [empty.new_zeros(0, dtype=torch.long)], True
    with enter_inspection_mode(root), head.register_forward_pre_hook(record_inputs, with_kwargs=True):
        for batch in batches:
            forward(batch)
            targets = get_labels(batch)
            is_labelled &= targets is not None
            if changed:
                call_with_weights(root, changed, partial(forward, batch))
            if len(recorded) != 1 + bool(changed):
                raise ValueError("The model does not call its head exactly once per batch, so it cannot be solved.")
            current.append(recorded[0])
            previous += recorded[1:]
            labels.append(_validate_labels(head(recorded[0]).argmax(1) if targets is None else targets, head, recorded))
            recorded.clear()

    def concatenate_rows(parts: list[Tensor]) -> Tensor:
        rows = convert_to_float64(torch.cat(parts))
        return rows if head.bias is None else append_ones_column(rows)

    rows = concatenate_rows(current)
    previous_rows = concatenate_rows(previous) if changed else None
    return Features(rows, previous_rows, torch.cat(labels).to(rows.device), rows.new_ones(len(rows)), is_labelled)


def require_finite_features(features: Features) -> None:
    for rows in (features.current, features.previous):
        if rows is not None:
            require_finite(rows, "The inputs of the head")


def _validate_labels(targets: Any, head: nn.Linear, features: list[Tensor]) -> Tensor:
    labels = convert_to_labels(targets, head.out_features)
    if labels is None or len(labels) != len(features[0]):
        raise ValueError("The closed-form head needs one class per sample: an integer, or a one-hot or soft label.")
    return labels.to(head.weight.device)
