"""Collective operations for a DistributedDataParallel model. A single process is a group with `world_size` 1."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .torch_internals import map_tensors

T = TypeVar("T")


class DistributedGroup:
    """The processes that train a model together."""

    def __init__(self, model: nn.Module) -> None:
        wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        self.group = None if wrapper is None else wrapper.process_group
        self.world_size = 1 if self.group is None else dist.get_world_size(self.group)
        self.rank = 0 if self.group is None else dist.get_rank(self.group)
        self._device = torch.device("cpu") if wrapper is None else next(wrapper.parameters()).device

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites `tensors` with those of rank 0."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, group=self.group, group_src=0)

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast_object(self, value: T) -> T:
        """Returns the `value` of rank 0. Its tensors on the model's device type are not pickled, but broadcast."""
        if self.world_size == 1:
            return value
        tensors: list[Tensor] = []

        def replace_with_meta(tensor: Tensor) -> Tensor:
            if tensor.device.type != self._device.type or tensor.requires_grad:
                return tensor
            tensors.append(tensor.to(self._device).contiguous())
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        def receive_tensor(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            received = next(sent_tensors) if self.rank == 0 else torch.empty_like(tensor, device=self._device)
            self.broadcast_tensors([received])
            return received

        objects: list[Any] = [map_tensors(replace_with_meta, value) if self.rank == 0 else None]
        dist.broadcast_object_list(objects, group=self.group, group_src=0)
        sent_tensors = iter(tensors)
        return map_tensors(receive_tensor, objects[0])
