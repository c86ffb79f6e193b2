"""A bound on the step size, which keeps SGD stable under the curvature that distillation adds.

The first-order decrease of a step is the learning rate times the squared gradient norm. On a quadratic loss, a decrease
of twice the loss reaches the minimum along the gradient (the Polyak step size), and one above four times it diverges.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

_POLYAK_RATIO = 2.0
_OVERSHOOT_RATIO = 32.0  # well above 4, because minibatch noise adds to the gradient's norm in stable training too


@torch.no_grad()
def limit_step_size(optimizer: Optimizer, loss: Tensor, has_overshot: bool) -> bool:
    """From the first step that would overshoot, scales the gradients down to the Polyak step size.

    Returns:
        The new value of `has_overshot`.
    """
    groups = [
        (group["lr"], gradients)
        for group in optimizer.param_groups
        if (gradients := [p.grad for p in group["params"] if p.grad is not None and not p.grad.is_sparse])
    ]
    decrease = sum(rate * torch.stack(torch._foreach_norm(grads)).float().square().sum() for rate, grads in groups)
    if not decrease > (_POLYAK_RATIO if has_overshot else _OVERSHOOT_RATIO) * loss > 0:
        return has_overshot
    for _, gradients in groups:
        torch._foreach_mul_(gradients, float(_POLYAK_RATIO * loss / decrease))
    return True
