import torch
from torch import nn

from avalanche_sparsegpm import HeterogeneousDropout


def record_inputs(module):
    recorded_inputs = []
    module.register_forward_pre_hook(lambda _, args: recorded_inputs.append(args[0].detach().clone()))
    return recorded_inputs


def keep_top_k(values, k, dim=-1):
    return torch.zeros_like(values).scatter(dim, values.topk(k, dim).indices, 1) * values


class TwoLayers(nn.Module):
    def __init__(self, style, activation):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 16), nn.Linear(16, 12), nn.Linear(12, 3)
        self.style, self.activation = style, activation

    def forward(self, x):
        for layer in (self.first, self.second):
            x = layer(x)
            result = self.activation(x)
            x = x if self.style == "discarded" else result
        return self.head(x).sigmoid()


def make_dropout(counts, alpha, **options):
    dropout = HeterogeneousDropout(alpha=alpha, **options)
    dropout.load_state_dict(dropout.state_dict() | {"counts": {"1": counts}})
    return dropout


def build_identity_model(width):
    model = nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU(), nn.Linear(width, width, bias=False))
    for layer in model[::2]:
        nn.init.eye_(layer.weight)
    return model
