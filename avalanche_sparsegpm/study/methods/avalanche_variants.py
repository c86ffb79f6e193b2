"""Subclasses of Avalanche's baselines, with performance, reproducibility and correctness fixes."""

from typing import Any

import numpy as np
import quadprog
import torch
from avalanche import training
from avalanche.benchmarks.utils import DataAttribute, make_avalanche_dataset
from avalanche.models import DynamicModule
from avalanche.training.plugins import AGEMPlugin, GEMPlugin, SynapticIntelligencePlugin
from avalanche.training.utils import cycle
from torch import Tensor
from torch.utils.data import DataLoader

from ...plugins.strategy import Strategy


class GEM(GEMPlugin):
    """Avalanche's GEM, solving the same quadratic program without copying every gradient to numpy."""

    def update_memory(self, dataset: Any, t: int, batch_size: int) -> None:
        super().update_memory(dataset, t, batch_size)
        self.memory_y[t] = self.memory_y[t].to(self.memory_x[t].device)  # avoids a device transfer in every step

    def solve_quadprog(self, g: Tensor) -> Tensor:
        memories, gradient = self.G.double(), g.double()
        tasks = len(memories)
        products = torch.cat([memories @ memories.T, (memories @ gradient)[None]]).cpu().numpy()
        if not np.isfinite(products).all():
            raise FloatingPointError("GEM's gradients are not finite.")
        gram = (products[:-1] + products[:-1].T) / 2 + 1e-3 * np.eye(tasks)
        weights = quadprog.solve_qp(gram, -products[-1], np.eye(tasks), np.full(tasks, float(self.memory_strength)))[0]
        return (torch.from_numpy(weights).to(gradient) @ memories + gradient).float()


class AGEM(AGEMPlugin):
    """Avalanche's A-GEM, sampling its memory with torch's RNG: a Dask worker also consumes Python's RNG."""

    def update_memory(self, dataset: Any, **kwargs: Any) -> None:
        indices = torch.randperm(len(dataset))[: self.patterns_per_experience]
        super().update_memory(dataset.subset(indices.tolist()), **kwargs)


def _detach_from_weights(table: dict[str, Any]) -> None:
    for entry in table.values():
        entry.data = entry.data.clone()


class SI(SynapticIntelligencePlugin):
    """Avalanche's SI, with fixes that make its penalty take effect.

    On the CPU, Avalanche's weight snapshots alias the weights, so every measured update is zero. It also clips
    importances at 0.001, unlike Zenke et al. (2017), and allows negative importances, which repel the weights.
    """

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        _detach_from_weights(self.ewc_data[0])

    def before_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_iteration(strategy, **kwargs)
        _detach_from_weights(self.syn_data["old_theta"])

    def after_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        for parameter in strategy.model.parameters():
            if parameter.requires_grad and parameter.grad is None:  # e.g. the head of another task
                parameter.grad = torch.zeros_like(parameter)
        super().after_training_iteration(strategy, **kwargs)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        self.update_ewc_data(
            strategy.model, self.ewc_data, self.syn_data, np.inf, self.excluded_parameters, 1, self.eps
        )
        for importance in self.ewc_data[1].values():
            importance.data = importance.data.clamp(min=0)


def _start_replay(strategy: "DER | ERACE") -> None:
    """Creates the replay loader, with a batch size of min(`train_mb_size`, buffer size)."""
    buffer = strategy.storage_policy.buffer
    if strategy.clock.train_exp_counter > 0 and len(buffer):
        strategy.batch_size_mem = min(strategy.train_mb_size, len(buffer))
        strategy.replay_loader = cycle(DataLoader(buffer, strategy.batch_size_mem, shuffle=True, drop_last=True))


class DER(training.DER):
    """Avalanche's DER++, fixed to replay also while the buffer is smaller than one batch."""

    def make_train_dataloader(self, **kwargs: Any) -> None:
        if any(isinstance(module, DynamicModule) for module in self.model.modules()):
            raise ValueError("DER++ stores logits, so it needs a model with one head of a fixed size.")
        super().make_train_dataloader(**kwargs)
        _start_replay(self)

    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        # Copy the logits, or the buffers keep references to those of every rejected sample.
        for group in self.storage_policy.buffer_groups.values():
            logits = DataAttribute(list(group.buffer.logits), "logits", use_in_getitem=True)
            group.buffer = make_avalanche_dataset(group.buffer, data_attributes=[logits])


class ERACE(training.ER_ACE):
    """Avalanche's ER-ACE, with a replay batch size that follows `train_mb_size` instead of being 10."""

    def make_train_dataloader(self, **kwargs: Any) -> None:
        super().make_train_dataloader(**kwargs)
        _start_replay(self)
