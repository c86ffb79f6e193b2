"""The distillation loss of one training step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed import DistributedGroup
from ..objective import Objective
from ..precision import get_working_dtype
from ..torch_internals import map_tensors
from ..tracing.forward_pass import Forward, enter_inspection_mode, get_prediction_tensors
from ..tracing.model_inspection import unwrap_model
from ..weight_snapshot import align_snapshot, call_with_weights
from .mixture import GaussianMixture
from .reference_batches import create_batch, split_into_batches

_TEMPERATURE = 2.0  # as in Learning without Forgetting (Li and Hoiem, 2016)
_POOL_SIZE = 2048  # samples that are drawn, and passed through the teacher, at once
TEACHER_BATCH_MULTIPLE = 8  # without gradients, a batch this many times larger needs no more memory


@dataclass
class DistillationPlan:
    """What is distilled during one experience.

    Attributes:
        realism: As in `Distillation`, from 0 to 1.
        reference_weight: Of the loss on the old data, relative to the user's loss.
        absent_classes: A mask of the classes that this experience does not train, if batch distillation applies.
    """

    teacher_weights: Mapping[str, Tensor]
    objective: Objective
    realism: float
    reference_weight: float
    batch_weight: float
    absent_classes: Tensor | None
    batch_size: int
    sample_count: int
    seed: int


class DistillationLoss:
    """Extends each minibatch by samples of `mixture`, and compares the outputs with those of the teacher.

    One forward pass serves both, so batch normalization sees both. A fraction 1 − realism of the steps also distills
    the logits of absent classes on the minibatch itself.
    """

    def __init__(self, model: nn.Module, plan: DistillationPlan, mixture: GaussianMixture | None) -> None:
        self.model, self.plan, self._mixture = model, plan, mixture
        self._root, self._rank = unwrap_model(model), DistributedGroup(model).rank
        self._block_size = max(2, plan.batch_size // 2)
        self._steps_per_pool = math.ceil(min(_POOL_SIZE, plan.sample_count) / self._block_size)
        self._pool_index: int | None = None
        self._pool: list[tuple[list[Tensor], Tensor, list[Tensor]]] = []

    def _run_teacher(self, forward: Forward, batches: list[list[Tensor]]) -> list[list[Tensor]]:
        with enter_inspection_mode(self._root):
            weights = align_snapshot(self._root, self.plan.teacher_weights)
            return call_with_weights(self._root, weights, lambda: [get_outputs(forward(batch)) for batch in batches])

    def _fill_pool(self, mixture: GaussianMixture, template: list[Tensor], forward: Forward, index: int) -> None:
        generator = torch.Generator().manual_seed(hash((self.plan.seed, self._rank, index)) % 2**63)
        samples = mixture.draw_samples(self._steps_per_pool, self._block_size, generator)
        batches = list(split_into_batches(template, samples, 2 * TEACHER_BATCH_MULTIPLE * self._block_size))
        self._pool, self._pool_index = [], index
        label_batches = samples.labels.split(len(batches[0][0]))
        for fields, labels, outputs in zip(batches, label_batches, self._run_teacher(forward, batches), strict=True):
            is_finite = torch.stack([tensor.reshape(len(tensor), -1).isfinite().all(1) for tensor in outputs]).all(0)
            if not is_finite.all():  # a sample lies outside the model's domain, so a valid one replaces it
                rows = torch.where(is_finite, torch.arange(len(labels)).to(is_finite.device), is_finite.int().argmax())
                fields, labels, outputs = map_tensors(partial(_select_rows, rows), (fields, labels, outputs))
            targets = self._create_targets(outputs, labels)
            for start in range(0, len(labels), self._block_size):
                block = slice(start, start + self._block_size)
                self._pool.append(map_tensors(partial(_select_rows, block), (fields, labels, targets)))

    def _create_targets(self, outputs: list[Tensor], labels: Tensor) -> list[Tensor]:
        """For a classifier, returns weighted probabilities: the teacher's and the labels'. Otherwise `outputs`."""
        objective = self.plan.objective
        if objective.link is None:
            return outputs
        logits = outputs[0].to(get_working_dtype(outputs[0]))
        probabilities = objective.compute_probabilities(logits / _TEMPERATURE)
        labels = labels.to(logits.device)
        is_labelled = (labels >= 0) & (labels < logits.shape[1])
        classes = torch.where(is_labelled, labels, logits.argmax(1))
        row_weights = objective.get_class_weights(logits)[classes]
        row_weights /= row_weights.mean().clamp(min=1e-30)
        label_weights = row_weights * is_labelled * self.plan.realism
        teacher_weights = (row_weights - label_weights) * _TEMPERATURE**2
        one_hot = F.one_hot(classes, logits.shape[1]).to(logits)
        return [probabilities, teacher_weights, one_hot, label_weights, *outputs[1:]]

    def _compare_outputs(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        objective = self.plan.objective
        if objective.link is None:
            return _sum_squared_errors(outputs, targets, objective.output_scales)
        probabilities, teacher_weights, one_hot, label_weights, *other_targets = targets
        logits = outputs[0][:, : probabilities.shape[1]].to(probabilities)
        loss = objective.compute_cross_entropy(logits / _TEMPERATURE, probabilities) @ teacher_weights
        loss = (loss + objective.compute_cross_entropy(logits, one_hot) @ label_weights) / len(logits)
        if other_targets:
            loss = loss + _sum_squared_errors(outputs[1:], other_targets, [1.0] * len(other_targets))
        return objective.scale * loss

    def compute_outputs_and_loss(
        self, fields: list[Tensor], step: int, forward: Forward, teacher_forward: Forward
    ) -> tuple[Any, Tensor | float]:
        """Returns the model's outputs on the minibatch `fields`, and the term to add to the user's loss."""
        plan, row_count = self.plan, len(fields[0])
        distills_batch = int((step + 1) * (1 - plan.realism)) > int(step * (1 - plan.realism))
        loss: Tensor | float = 0.0
        mixture = self._mixture
        if mixture is not None and fields[0].shape[1:] == mixture.origin.shape:
            pool_index, block_index = divmod(step, self._steps_per_pool)
            if pool_index != self._pool_index:
                self._fill_pool(mixture, fields, teacher_forward, pool_index)
            reference_fields, _, targets = self._pool[block_index]
            reference = create_batch(fields, reference_fields[0])
            outputs = forward([torch.cat(parts) for parts in zip(fields, reference, strict=True)])
            reference_outputs = [tensor[row_count:] for tensor in get_outputs(outputs)]
            loss = plan.reference_weight * self._compare_outputs(reference_outputs, targets)
        else:
            outputs, reference = forward(fields), []
        if distills_batch and plan.absent_classes is not None:
            return self._distill_absent_classes(outputs, fields, plan.absent_classes, teacher_forward, loss)
        return map_tensors(partial(_select_rows, slice(row_count)), outputs) if reference else outputs, loss

    def _distill_absent_classes(
        self, outputs: Any, fields: list[Tensor], is_absent: Tensor, teacher_forward: Forward, loss: Tensor | float
    ) -> tuple[Any, Tensor]:
        """Distills the logits of absent classes on the minibatch, and masks them in the gradient of the user's loss."""
        objective, row_count, logits = self.plan.objective, len(fields[0]), get_outputs(outputs)[0]
        is_absent = F.pad(is_absent, (0, logits.shape[1] - len(is_absent)), value=True).to(logits.device)
        columns = is_absent.nonzero().flatten()
        student, teacher = (
            tensor[:row_count, columns].to(get_working_dtype(tensor)) / _TEMPERATURE
            for tensor in (logits, self._run_teacher(teacher_forward, [fields])[0][0])
        )
        divergence = objective.compute_cross_entropy(student, objective.compute_probabilities(teacher)).mean()
        loss = loss + self.plan.batch_weight * objective.scale * _TEMPERATURE**2 * divergence

        def select_minibatch(tensor: Tensor) -> Tensor:
            rows = tensor[:row_count] if tensor is logits else _select_rows(slice(row_count), tensor)
            if tensor is logits and rows.requires_grad:
                rows.register_hook(partial(_mask_gradient, rows.detach(), is_absent, objective.link))
            return rows

        return map_tensors(select_minibatch, outputs), loss


def get_outputs(outputs: Any) -> list[Tensor]:
    return [tensor for tensor in get_prediction_tensors(outputs) if tensor.is_floating_point()]


def _select_rows(rows: Tensor | slice, tensor: Tensor) -> Tensor:
    return tensor[rows.to(tensor.device) if isinstance(rows, Tensor) else rows]


def _sum_squared_errors(outputs: list[Tensor], targets: list[Tensor], scales: Any) -> Tensor:
    terms = zip(outputs, targets, scales, strict=True)
    return torch.stack([scale * F.mse_loss(output.float(), target.float()) for output, target, scale in terms]).sum()


def _mask_gradient(logits: Tensor, is_absent: Tensor, link: str | None, gradient: Tensor) -> Tensor:
    """Returns the gradient that the loss would have without the absent classes.

    Under a softmax, their share of the gradient moves to the other classes in proportion to the probabilities. A row
    whose label is an absent class, such as a replayed sample, has its minimum there and is not changed.
    """
    masked = gradient.masked_fill(is_absent, 0)
    if link == "softmax":
        masked += (gradient - masked).sum(1, keepdim=True) * logits.masked_fill(is_absent, -torch.inf).softmax(1)
    return torch.where(is_absent[gradient.argmin(1), None], gradient, masked)
