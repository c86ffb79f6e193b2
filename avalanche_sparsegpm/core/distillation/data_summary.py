"""What distillation reads from an experience: its class counts, its inputs, and how well a mixture models them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..distributed import DistributedGroup
from ..linalg.covariance import require_finite
from ..objective import IGNORED_LABEL, Objective, convert_to_labels
from ..tracing.batches import count_samples
from ..tracing.forward_pass import Forward
from .loss import get_outputs
from .mixture import MAX_INPUT_SIZE, GaussianMixture, Samples
from .reference_batches import get_batch_fields, split_into_batches

_REALISM_SAMPLE_COUNT = 256


class DataSummary(NamedTuple):
    """Totals over all ranks. `samples` is None unless the inputs can be modelled by a mixture."""

    sample_count: float
    class_counts: Tensor
    samples: Samples | None
    weights: Tensor


def summarize_batches(
    batches: Iterable[Any],
    group: DistributedGroup,
    class_count: int,
    weights: Tensor | None = None,
    *,
    keep_inputs: bool = True,
) -> DataSummary:
    """`class_count` is 0 if the labels are not classes. Labels beyond it are ignored."""
    parts: list[tuple[Tensor | None, Tensor]] = []
    for batch in batches:
        fields, unknown = get_batch_fields(batch), torch.full((count_samples(batch),), IGNORED_LABEL)
        if fields is None:
            parts.append((None, unknown))
            continue
        labels = convert_to_labels(fields[1], class_count) if class_count and len(fields) > 1 else None
        labels = unknown if labels is None else labels.cpu().clamp(min=IGNORED_LABEL)
        is_modelled = keep_inputs and fields[0].is_floating_point() and fields[0][0].numel() <= MAX_INPUT_SIZE
        inputs = fields[0].detach().float().cpu() if is_modelled else None
        parts.append((inputs, labels.masked_fill(labels >= class_count, IGNORED_LABEL)))
    weights = torch.ones(sum(len(part[1]) for part in parts)) if weights is None else weights.float()
    weights = torch.cat(group.all_gather_object(weights))
    parts = [part for rank_parts in group.all_gather_object(parts) for part in rank_parts]
    if not parts:
        return DataSummary(0.0, torch.zeros(class_count), None, weights)
    labels = torch.cat([part[1] for part in parts])
    class_counts = torch.zeros(class_count).index_add_(0, labels[labels >= 0], weights[labels >= 0])
    input_batches, samples = [part[0] for part in parts if part[0] is not None], None
    if len(input_batches) == len(parts) and len({inputs.shape[1:] for inputs in input_batches}) == 1:
        samples = Samples(torch.cat(input_batches), torch.zeros_like(labels), labels)
        if not samples.inputs.isfinite().all():  # missing values, which the model imputes
            samples = None
    require_finite(weights, "The values of sample_weights")
    return DataSummary(float(weights.sum()), class_counts, samples, weights)


class MixtureErrors(NamedTuple):
    """Sums over the model's outputs on real inputs and on their counterparts under the mixture. Stored as a tensor.

    Attributes:
        excess_error: The part of `squared_error` that an exact mixture would not have.
    """

    squared_error: float
    variance: float
    excess_error: float


def may_hold_indices(model: nn.Module, inputs: Tensor) -> bool:
    """Whether the model may cast part of its floating-point inputs to indices, which a Gaussian sample would exceed."""
    has_embedding = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    return has_embedding and bool((inputs == inputs.round()).all(0).any())


def measure_realism(
    model: nn.Module,
    mixture: GaussianMixture,
    samples: Samples,
    template: list[Tensor],
    forward: Forward,
    objective: Objective,
) -> Tensor | None:
    """Compares the model's outputs on real inputs with those on their counterparts under the mixture.

    Returns:
        The fields of `MixtureErrors`, or None if the model does not accept the mixture's samples.
    """
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(samples.inputs), generator=generator)[:_REALISM_SAMPLE_COUNT]
    real = Samples(*(field[rows] for field in samples))

    def compute_predictions(inputs: Tensor) -> Tensor:
        batch_size = -(-len(inputs) // max(1, len(inputs) // len(template[0])))
        batches = split_into_batches(template, real._replace(inputs=inputs), batch_size)
        outputs = [get_outputs(forward(batch)) for batch in batches]
        if objective.link and outputs[0][0].dim() == 2:
            return torch.cat([objective.compute_probabilities(tensors[0].float()) for tensors in outputs])
        return torch.cat([torch.cat([t.reshape(len(t), -1).float() for t in tensors], dim=1) for tensors in outputs])

    try:
        inputs = [real.inputs, *(mixture.resample_inputs(real, generator) for _ in range(2))]
        predictions = torch.stack([compute_predictions(part) for part in inputs])
    except Exception:  # the model is user code, which may validate its inputs
        return None
    if predictions.shape[1] != len(rows) or not predictions.isfinite().all():
        return None
    expected, first, second = predictions
    error, variance = (predictions[1:] - expected).square().sum() / 2, (expected - expected.mean(0)).square().sum()
    # Two counterparts of one input differ too, most of all in a barely trained deep network.
    excess_error = (error - (first - second).square().sum()).clamp(min=0)
    return torch.stack([error, variance, excess_error]).cpu()
