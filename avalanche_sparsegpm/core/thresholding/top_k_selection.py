"""Top-k selection of weights, rows or columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg.top_k import compute_top_k_mask, find_top_k_cutoff, is_numpy_compatible
from ..precision import get_working_dtype


class ParameterGroup(NamedTuple):
    """Parameters whose entries are pruned together along `axis`, or individually if `axis` is None.

    Attributes:
        axis: An axis of the weight. A bias lies along the output axis.
        is_output_axis: Whether `axis` is the output axis.
        keeps_row_maximum: The largest entry of each row is never pruned.
    """

    names: list[str]
    tensors: list[Tensor]
    axis: int | None
    is_output_axis: bool = False
    keeps_row_maximum: bool = False

    @property
    def element_count(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    @property
    def unit_count(self) -> int:
        return self.element_count if self.axis is None else self.reshape_by_unit(self.tensors[0]).shape[0]

    def reshape_by_unit(self, tensor: Tensor) -> Tensor:
        if self.axis is None:
            return tensor.reshape(-1, 1)
        if tensor.dim() == 1:  # a bias is part of each row, or one more column
            return tensor.reshape(-1, 1) if self.is_output_axis else tensor.reshape(1, -1)
        return tensor.movedim(self.axis, 0).reshape(tensor.shape[self.axis], -1)

    def compute_scores(self, out: Tensor) -> None:
        """Writes each unit's magnitude or squared norm to `out`."""
        tensors = [tensor.detach() for tensor in self.tensors]
        if self.axis is None and out.dtype == tensors[0].dtype:
            torch.abs(tensors[0], out=out.view(tensors[0].shape))
        else:
            torch.sum(torch.stack([self.reshape_by_unit(t).to(out).square().sum(1) for t in tensors]), 0, out=out)
        if self.keeps_row_maximum:
            row_scores = out.view(len(tensors[0]), -1)
            row_scores.scatter_(1, row_scores.argmax(1, keepdim=True), torch.finfo(out.dtype).max)

    def apply_mask(self, mask: Tensor) -> None:
        for tensor in self.tensors:
            broadcast_shape = [-1 if axis == self.axis or tensor.dim() == 1 else 1 for axis in range(tensor.dim())]
            tensor.detach().mul_(mask.view(tensor.shape if self.axis is None else broadcast_shape))


class TopKSelector:
    """Keeps the highest-scoring units of `groups` within `budget`. Locked units are reserved from it, and kept."""

    def __init__(self, groups: Sequence[ParameterGroup], budget: int, locked_masks: Mapping[str, Tensor]) -> None:
        self._groups = groups
        template = groups[0].tensors[0]
        self._unit_counts = [group.unit_count for group in groups]
        self._scores = template.new_empty(sum(self._unit_counts), dtype=get_working_dtype(template))
        self._score_views = self._scores.split(self._unit_counts)
        costs = [group.element_count // group.unit_count for group in groups]
        self._costs = torch.tensor(costs).repeat_interleave(torch.tensor(self._unit_counts)).to(template.device)
        is_locked = torch.cat([_find_locked_units(group, locked_masks) for group in groups])
        self.reserved_count = int(self._costs[is_locked].sum())
        self.budget = max(budget, self.reserved_count)
        # Exclude locked units from top-k selection. Infinite scores would make them all tie.
        self._candidate_mask = is_locked.logical_not().to(self._scores) if self.reserved_count else None
        self._locked_mask = is_locked.to(self._scores) if self.reserved_count else None
        self._uniform_cost = costs[0] if len(set(costs)) == 1 else None
        self._ranks_magnitudes = (
            not self.reserved_count
            and 0 < self.budget < len(self._scores)
            and all(group.axis is None and not group.keeps_row_maximum for group in groups)
            and all(tensor.dtype == self._scores.dtype for tensor in self.list_parameters())
        )

    def list_parameters(self) -> list[Tensor]:
        return [tensor for group in self._groups for tensor in group.tensors]

    def _compute_scores(self) -> None:
        for group, view in zip(self._groups, self._score_views, strict=True):
            group.compute_scores(view)

    def _try_threshold_by_cutoff(self) -> bool:
        """Prunes by magnitude without a mask, which halves the passes over memory. Returns False at a tie."""
        self._compute_scores()
        cutoff = find_top_k_cutoff(self._scores, self.budget)
        if cutoff is not None:
            for tensor in map(Tensor.detach, self.list_parameters()):
                torch.ops.aten.hardshrink.out(tensor, cutoff, out=tensor)
        return cutoff is not None

    def apply_threshold(self) -> None:
        if self._ranks_magnitudes and is_numpy_compatible(self._scores) and self._try_threshold_by_cutoff():
            return
        self._compute_scores()
        if self._candidate_mask is not None:
            self._scores.mul_(self._candidate_mask)
        remaining_budget = self.budget - self.reserved_count
        if self._uniform_cost is not None:
            mask = compute_top_k_mask(self._scores, remaining_budget // self._uniform_cost, positive=True)
        else:
            order = self._scores.argsort(descending=True, stable=True)
            is_within_budget = self._costs[order].cumsum(0) <= remaining_budget
            mask = torch.zeros_like(self._scores).scatter_(0, order, is_within_budget.to(self._scores))
        if self._locked_mask is not None:
            torch.maximum(mask, self._locked_mask, out=mask)
        for group, group_mask in zip(self._groups, mask.split(self._unit_counts), strict=True):
            group.apply_mask(group_mask)


def _find_locked_units(group: ParameterGroup, locked_masks: Mapping[str, Tensor]) -> Tensor:
    is_locked = torch.zeros(group.unit_count, dtype=torch.bool, device=group.tensors[0].device)
    for name in group.names:
        if name in locked_masks:
            is_locked |= group.reshape_by_unit(locked_masks[name]).any(1)
    return is_locked
