"""Counts the nonzero activations of each gated unit, on the training data of one experience only."""

import math
from collections.abc import Callable
from typing import Any

from avalanche.benchmarks.utils.data_loader import ReplayDataLoader
from torch import Tensor, nn

from ...core.distributed import DistributedGroup
from ...core.gates.base import all_reduce_counts, count_activations
from ...core.gates.gate_set import GateSet
from ...core.tracing.model_inspection import is_compiled, unwrap_model
from ..strategy import Strategy
from .data_passes import create_strategy_loader, use_strategy_forward


class ActivationCounter:
    """Counts inline, as the paper does, in the one forward pass per iteration that receives the minibatch.

    If a minibatch may contain other samples (replay), or cannot be identified as the model's input, the counts
    come from a separate pass over the experience after training.
    """

    def __init__(self, strategy: Strategy, dataset: Any) -> None:
        self._strategy, self._dataset = strategy, dataset
        self._root = unwrap_model(strategy.model)
        gate_set = GateSet(strategy.model)
        self._gates, self._counts = gate_set.get_named_gates(), gate_set.create_zero_counts()
        self._inline_counts_valid = not is_compiled(strategy.model) and len(strategy.adapted_dataset) == len(dataset)
        self._row_count = 0
        self._expected_input: Any = None

    def run_training_forward(self, forward: Callable[[], Any]) -> Any:
        """Runs the strategy's forward method as a training pass, and returns its result."""
        if self._root.training:
            return self._count_activations(forward)
        # RWalk, LFL and CWR* leave the model in eval mode, which must not disable heterogeneous dropout.
        try:
            for gate in self._gates.values():
                gate.dropout_override = "any pass"
            return self._count_activations(forward)
        finally:
            for gate in self._gates.values():
                gate.dropout_override = "backward pass"

    def _count_activations(self, forward: Callable[[], Any]) -> Any:
        strategy = self._strategy
        self._inline_counts_valid = self._inline_counts_valid and not isinstance(strategy.dataloader, ReplayDataLoader)
        if not self._inline_counts_valid:
            return forward()
        self._expected_input = strategy.mb_x
        try:
            with self._root.register_forward_pre_hook(self._handle_forward_start):
                return forward()
        finally:
            self._inline_counts_valid, self._expected_input = self._expected_input is None, None
            for gate in self._gates.values():
                gate.counts = None

    def _handle_forward_start(self, model: nn.Module, args: tuple[Any, ...]) -> None:
        is_minibatch = isinstance(self._expected_input, Tensor) and bool(args) and args[0] is self._expected_input
        if is_minibatch:
            self._row_count += len(self._expected_input)
            self._expected_input = None
        for name, gate in self._gates.items():
            gate.counts = self._counts[name] if is_minibatch else None

    def collect_counts(self) -> dict[str, Tensor]:
        """Returns the counts, summed over all ranks."""
        strategy, counts = self._strategy, self._counts
        for gate in self._gates.values():
            gate.dropout_override = None
        process_group, epoch_count = DistributedGroup(strategy.model), max(1, strategy.clock.train_exp_epochs)
        is_valid = self._inline_counts_valid and 0 < self._row_count <= epoch_count * math.ceil(
            len(self._dataset) / process_group.world_size
        )
        if not all(process_group.all_gather_object(is_valid)):
            model, loader = strategy.model, create_strategy_loader(strategy, self._dataset)
            with use_strategy_forward(strategy) as forward:
                counts = {
                    name: epoch_count * count for name, count in count_activations(model, loader, forward).items()
                }
        return all_reduce_counts(strategy.model, counts)
