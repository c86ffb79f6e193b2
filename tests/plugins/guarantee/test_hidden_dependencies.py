"""Each tensor that old outputs depend on is projected or frozen, even if tracing finds no layer that uses it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from avalanche.models.batch_renorm import BatchRenorm2D
from torch import nn
from torch.nn.utils import parametrizations, prune

from avalanche_sparsegpm import GPMPlugin
from tests.helpers import build_strategy, make_random_tasks, measure_drift_and_loss_ratios


def _compute_tanh_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x @ weight)


class NumpyMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy())

    @staticmethod
    def backward(ctx, output_gradient):
        x, weight = ctx.saved_tensors
        return output_gradient @ weight.T, x.T @ output_gradient


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.randn(32, 32) / 4), function

    def forward(self, x):
        return self.function(x, self.weight)


class MeanCentering(nn.Module):
    """Subtracts a running mean, stored under a nonstandard name as `storage` specifies."""

    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        if storage == "parameter":
            self.center = nn.Parameter(torch.zeros(32), requires_grad=False)
        elif storage in ("buffer", "unsaved buffer"):
            self.register_buffer("center", torch.zeros(32), persistent=storage == "buffer")
        else:
            self.center = torch.zeros(32) if storage == "attribute" else 0.0

    def forward(self, x):
        if self.training and self.storage == "number":
            self.center = 0.5 * self.center + float(x.detach().max())
        elif self.training:
            self.center.data = 0.5 * (self.center + x.detach().mean(0))
        return x - self.center


HIDDEN_MODULES = {
    "scripted function": lambda: FunctionModule(torch.jit.script(_compute_tanh_product)),
    "scripted module": lambda: torch.jit.script(nn.Linear(32, 32)),
    "traced module": lambda: torch.jit.trace(nn.Linear(32, 32), torch.ones(1, 32)),
    "vmap": lambda: FunctionModule(lambda x, weight: torch.vmap(lambda row: F.linear(row, weight))(x)),
    "vmap over weights": lambda: FunctionModule(lambda x, weight: torch.vmap(lambda row: x @ row, out_dims=1)(weight)),
    "custom function": lambda: FunctionModule(NumpyMatmul.apply),
    "einsum": lambda: FunctionModule(lambda x, weight: torch.einsum("bi,oi->bo", x, weight)),
    "distance": lambda: FunctionModule(lambda x, weight: torch.cdist(x, weight) - 2),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(32, 32)),
    "pruned": lambda: prune.random_unstructured(nn.Linear(32, 32), "weight", 0.5),
    "batch renorm": lambda: nn.Sequential(nn.Unflatten(1, (8, 2, 2)), BatchRenorm2D(8), nn.Flatten()),
    "instance norm": lambda: nn.Sequential(
        nn.Unflatten(1, (8, 4)), nn.InstanceNorm1d(8, track_running_stats=True), nn.Flatten()
    ),
    **{
        storage: partial(MeanCentering, storage)
        for storage in ("parameter", "buffer", "unsaved buffer", "attribute", "number")
    },
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("module_name", HIDDEN_MODULES)
def test_old_outputs_are_preserved_with_untraceable_dependencies(module_name):
    model = nn.Sequential(nn.Linear(24, 32), HIDDEN_MODULES[module_name](), nn.Tanh(), nn.Linear(32, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01)
    drift, loss_ratios = measure_drift_and_loss_ratios(
        build_strategy(model, [GPMPlugin(threshold=1)], optimizer), make_random_tasks()
    )
    assert drift < 1e-4
    assert max(loss_ratios) < 1
