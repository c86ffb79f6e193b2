"""Linear probing, which initializes the rows of new classes."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LBFGS_ITERATION_COUNT = 30
_RIDGES = (0.01, 0.03, 0.1, 0.3, 1.0, 10.0, 1000.0)
_MAX_NORM_RATIO = 4.0  # rows much longer than those that the optimizer has trained with would make it diverge
_BIAS_UNIT = 10.0  # scales the bias coordinate, so that L-BFGS takes larger bias steps
_MAX_INITIAL_FRACTION = 0.05


def has_unconverged_statistics(model: nn.Module) -> bool:
    """Whether the initial value is still a noticeable fraction of a running mean or variance.

    A count of 0 batches is not judged, because some pretrained weights are published without the count.
    """
    return any(
        (1 - module.momentum) ** int(module.num_batches_tracked) > _MAX_INITIAL_FRACTION
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.num_batches_tracked and module.momentum
    )


def fit_new_rows(
    head: Tensor, new_classes: Tensor, known_classes: Tensor, rows: Tensor, labels: Tensor, feature_count: int
) -> Tensor:
    """Returns `head`, of shape (classes, width), with the rows of `new_classes` fitted to the features `rows`.

    Otherwise the first steps of training would distort the features (Kumar et al., 2022).
    """
    rows = rows.to(head)
    logits, standardization = rows @ head.T, _compute_standardization(rows, feature_count)
    standardized = rows @ standardization
    max_norm = _MAX_NORM_RATIO * head[known_classes, :feature_count].norm(dim=1).min()
    change = head.new_zeros(head.shape[1], len(new_classes), requires_grad=True)

    def compute_loss(ridge: float) -> Tensor:
        loss = F.cross_entropy(logits.index_add(1, new_classes, standardized @ change), labels)
        loss = loss + ridge * change[:feature_count].square().sum()
        (change.grad,) = torch.autograd.grad(loss, change)
        return loss.detach()

    for ridge in _RIDGES:
        optimizer = torch.optim.LBFGS([change], max_iter=_LBFGS_ITERATION_COUNT, line_search_fn="strong_wolfe")
        optimizer.step(partial(compute_loss, ridge))
        row_changes = (standardization @ change.detach()).T
        if row_changes[:, :feature_count].norm(dim=1).mean() <= max_norm:
            break
    return head.index_add(0, new_classes, row_changes)


def _compute_standardization(rows: Tensor, feature_count: int) -> Tensor:
    """Returns a matrix that scales the features to a mean square of 1, and centers them if the head has a bias."""
    has_bias, features = rows.shape[1] > feature_count, rows[:, :feature_count]
    center = features.mean(0) * has_bias
    unit = (features - center).square().mean().sqrt()
    unit = unit.maximum(0.01 * features.square().mean().sqrt()) if features.any() else unit + 1
    matrix = torch.eye(rows.shape[1]).to(rows) / unit
    if has_bias:
        matrix[-1] = F.pad(-center / unit, (0, 1), value=_BIAS_UNIT)
    return matrix
