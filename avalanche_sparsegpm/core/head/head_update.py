"""One update of the closed-form head: from a task's data to new statistics and a solved head."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..distillation.distillation import Distillation
from ..distributed import DistributedGroup
from ..hyperparameters import MIN_SAMPLE_COUNT
from ..objective import Objective
from ..tracing.forward_pass import Forward, enter_inspection_mode
from .feature_extraction import Features, LabelGetter, extract_features, get_batch_labels, require_finite_features
from .stacking import HeadProblem, fit_head
from .sufficient_statistics import SufficientStatistics, transport_statistics

_MIN_REFERENCE_COUNT, _REFERENCES_PER_CLASS, _REFERENCES_PER_FEATURE = 256, 4, 2


class HeadData(NamedTuple):
    """A task's data.

    Attributes:
        objective: The training loss, if it is known. It has accepted labels beyond the head, so those are ignored.
        sample_weights: How many samples of the task each of this rank's samples represents.
    """

    batches: Iterable[Any]
    forward: Forward | None = None
    get_labels: LabelGetter = get_batch_labels
    objective: Objective | None = None
    distillation: Distillation | None = None
    sample_weights: Tensor | None = None


class ReferenceFeatures(NamedTuple):
    features: Features | None = None
    mismatch_scale: float = 1.0


class HeadUpdate(NamedTuple):
    """`rows` is the solved head, on the CPU. `omitted_classes` had too few samples."""

    layer: str
    statistics: SufficientStatistics
    rows: Tensor
    metrics: dict[str, float]
    is_pretrained: bool
    omitted_classes: list[int]


def collect_head_data(
    model: nn.Module,
    head: nn.Linear,
    data: HeadData,
    snapshot: Mapping[str, Tensor],
    statistics: SufficientStatistics | None,
) -> tuple[Features, ReferenceFeatures]:
    """Returns the features of the samples that the loss counts, from all ranks, and those of the mixture."""
    assert data.forward is not None
    features = extract_features(model, head, data.batches, data.forward, data.get_labels, snapshot)
    if data.sample_weights is not None:
        features = features._replace(weights=data.sample_weights.to(features.weights))
    features = features.gather_rows(DistributedGroup(model))
    if data.objective is None and (features.labels >= head.out_features).any():
        label = int(features.labels.max())
        raise ValueError(f"Label {label} is out of range for a head with out_features={head.out_features}.")
    features = features.select_rows((features.labels >= 0) & (features.labels < head.out_features))
    class_weights = (data.objective or Objective()).get_class_weights(features.weights.new_empty(head.out_features))
    features = features.select_rows(class_weights[features.labels] > 0)
    if not len(features.labels) and data.objective is None:
        raise ValueError("There are no samples to solve the head on. Pass a non-empty list or loader.")
    require_finite_features(features)
    if statistics is None or data.distillation is None:
        return features, ReferenceFeatures()
    statistics = statistics.expand_classes(head.out_features, features.current.device)
    # A pilot sample shows whether the mixture gets enough weight to be worth the full sample.
    pilot_count = max(_MIN_REFERENCE_COUNT, _REFERENCES_PER_CLASS * int(statistics.class_counts.count_nonzero()))
    reference = extract_reference_features(model, head, data, snapshot, pilot_count)
    fraction = min(1.0, 2 * _compute_reference_weight(statistics, reference))
    sample_count = round(fraction * max(_REFERENCES_PER_FEATURE * head.in_features, len(features.labels)))
    if sample_count > pilot_count:
        reference = extract_reference_features(model, head, data, snapshot, sample_count)
    return features, reference


def extract_reference_features(
    model: nn.Module, head: nn.Linear, data: HeadData, snapshot: Mapping[str, Tensor], sample_count: int
) -> ReferenceFeatures:
    assert data.forward is not None
    if data.distillation is None:
        return ReferenceFeatures()
    with enter_inspection_mode(model):  # a loader draws random numbers
        template = next(islice(data.batches, 1), None)
    samples = data.distillation.draw_reference_samples(template, sample_count)
    if samples is None:
        return ReferenceFeatures()
    reference = extract_features(model, head, samples.batches, data.forward, lambda batch: None, snapshot)
    reference = reference._replace(labels=samples.labels.to(reference.labels.device))
    return ReferenceFeatures(reference.select_rows(reference.current.isfinite().all(1)), samples.mismatch_scale)


def _exclude_rare_classes(features: Features, old_counts: Tensor) -> tuple[Features, list[int]]:
    """A class without statistics needs `MIN_SAMPLE_COUNT` rows. Rare predicted classes are pooled under one label."""

    def find_rare_rows() -> Tensor:
        counts = torch.bincount(features.labels, minlength=len(old_counts))
        return ((counts < MIN_SAMPLE_COUNT) & (old_counts == 0))[features.labels]

    if not features.is_labelled and (is_rare := find_rare_rows()).any():
        pooled_label = features.labels[is_rare].mode().values
        features = features._replace(labels=torch.where(is_rare, pooled_label, features.labels))
    is_rare = find_rare_rows()
    return features.select_rows(~is_rare), features.labels[is_rare].unique().tolist() * features.is_labelled


def _compute_reference_weight(statistics: SufficientStatistics, reference: ReferenceFeatures) -> float:
    """Returns how far the mixture's samples can represent the old data, from 0 to 1.

    It compares their class means with the real ones, under the weights from before training. If those differ, as for
    natural images in a convolutional network, training moves the features of the samples unlike those of real data.
    """
    features, old_count = reference.features, statistics.class_counts.sum()
    if features is None or len(features.labels) < 2 or not old_count:
        return 0.0
    rows, labels = features.current if features.previous is None else features.previous, features.labels
    real_sums, real_counts = statistics.class_sums.T, statistics.class_counts
    if (labels >= 0).sum() < len(labels) / 2:  # mostly unlabelled samples are compared as one class
        labels, real_sums, real_counts = torch.zeros_like(labels), real_sums.sum(0, keepdim=True), old_count[None]
    is_compared = (labels >= 0) & (real_counts > 0)[labels]
    rows, labels = rows[is_compared], labels[is_compared]
    residuals, counts = rows - real_sums[labels] / real_counts[labels, None], torch.bincount(labels)
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, labels, residuals)
    # The mean product of two different residuals of one class estimates the squared error of its mean without bias.
    squares = rows.new_zeros(len(counts)).index_add_(0, labels, residuals.square().sum(1))
    error = ((sums.square().sum(1) - squares) / (counts - 1).clamp(min=1)).sum() / counts[counts > 1].sum()
    variance = statistics.gram.trace() / old_count - (statistics.class_sums.sum(1) / old_count).square().sum()
    mismatch = (error / variance / reference.mismatch_scale).nan_to_num(1e9).clamp(min=0)
    return float(real_counts[labels.unique()].sum() / old_count / (1 + mismatch.square()))


def compute_head_update(
    layer: str,
    head: nn.Linear,
    statistics: SufficientStatistics,
    features: Features,
    reference: ReferenceFeatures,
    objective: Objective,
    *,
    trained: Tensor,
    kept: Tensor,
    discriminant: bool,
    is_pretrained: bool,
) -> HeadUpdate:
    """`trained` and `kept` are heads of shape (classes, width), as in `HeadProblem`."""
    statistics = statistics.expand_classes(head.out_features, features.current.device)
    reference_weight = _compute_reference_weight(statistics, reference)
    old = transport_statistics(statistics, features, reference.features, reference_weight, head.in_features)
    new, omitted_classes = _exclude_rare_classes(features, old.class_counts)
    statistics = old.add_statistics(SufficientStatistics.from_features(new, head.out_features))
    # Gaussian features alone do not show how often the trained head assigns old samples to the new classes.
    can_score_trained_head = reference.features is not None or not old.class_counts.any()
    problem = HeadProblem(
        *(
            old,
            new,
            reference.features,
            reference_weight,
            trained.T.to(new.current),
            kept.T.to(new.current),
            objective,
            head.in_features,
        ),
        epsilon=torch.finfo(head.weight.dtype).eps,
        discriminant=discriminant,
        uses_trained_head=(features.previous is not None and can_score_trained_head) or is_pretrained,
        is_pretrained=is_pretrained,
    )
    columns, metrics = fit_head(problem, statistics)
    rows = columns.T.to("cpu", trained.dtype).contiguous()
    metrics |= {"reference_weight": reference_weight}
    return HeadUpdate(layer, statistics, rows, metrics, is_pretrained, omitted_classes)
