"""Scores a strategy's model on its training data, for the warning in `core.underfitting`."""

from typing import Any

import torch
from torch import Tensor

from ...core.distributed import DistributedGroup
from ...core.tracing.forward_pass import enter_inspection_mode
from ...core.underfitting import SCORE_SAMPLE_COUNT, compute_mean_errors, is_regression_target, normalize_error
from ..strategy import Strategy
from .data_passes import create_strategy_loader, use_strategy_forward


def compute_normalized_score(strategy: Strategy, dataset: Any) -> float | None:
    """Returns 1 - error / chance error: 0 at chance level, 1 for an exact fit, None if it is undefined."""
    outputs, labels = [], []
    with enter_inspection_mode(strategy.model):
        process_group, loader = (
            DistributedGroup(strategy.model),
            create_strategy_loader(strategy, dataset, SCORE_SAMPLE_COUNT, balanced=False),
        )
        with use_strategy_forward(strategy) as forward:
            for batch in loader:
                output = forward(batch)
                label = strategy.mb_y if isinstance(batch, list | tuple) and len(batch) > 1 else None
                if not isinstance(output, Tensor) or not isinstance(label, Tensor):
                    break
                if output.dim() == 2 and output.shape[1] > 1 and label.dim() == 1 and not label.is_floating_point():
                    output = output.argmax(1)
                elif not is_regression_target(output, label):
                    break
                outputs.append(output.reshape(len(label), -1).cpu())
                labels.append(label.reshape(len(label), -1).cpu())
    errors = process_group.all_gather_object(compute_mean_errors(outputs, labels))
    return normalize_error(torch.stack(errors).sum(0))
