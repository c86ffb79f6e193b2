"""Models that cover every supported parameter usage, each with tasks whose inputs do not span its layers."""

import torch
import torch.nn.functional as F
from avalanche.models import SimpleMLP
from torch import nn

from .helpers import build_mlp, make_random_tasks


class Tokens(nn.Module):
    """A transformer over an embedding table, with learned positions."""

    def __init__(self, **options):
        super().__init__()
        self.embedding, self.position = nn.Embedding(60, 64), nn.Parameter(torch.randn(2, 64) / 10)
        layer = nn.TransformerEncoderLayer(64, 4, 96, dropout=0.0, batch_first=True, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(64, 3)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens) + self.position).mean(1))


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(48, 2, kdim=40, vdim=44, add_bias_kv=True)
        self.head = nn.Linear(48, 3)

    def forward(self, x):
        x = x.transpose(0, 1)
        return self.head(self.attention(x, x[..., :40], x[..., :44])[0].mean(0))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.decoder = nn.Embedding(60, 48), nn.Linear(48, 48), nn.Linear(48, 60)
        self.decoder.weight = self.embedding.weight

    def forward(self, tokens):
        return self.decoder(self.mix(self.embedding(tokens).mean(1)).tanh())


class Functional(nn.Module):
    """One weight used twice with different biases, one through F.linear, and one that cannot be projected."""

    def __init__(self):
        super().__init__()
        self.shared, self.head, self.raw = (nn.Parameter(torch.randn(n, 64) / 8) for n in (64, 3, 64))
        self.first, self.second = nn.Parameter(torch.zeros(64)), nn.Parameter(torch.zeros(64))
        self.both_ways = nn.Linear(64, 64)

    def forward(self, x):
        x = F.relu(F.linear(x, self.shared, self.first))
        x = F.gelu(F.linear(input=x @ self.raw.T, weight=self.shared, bias=self.second))
        return F.linear(self.both_ways(x) + x @ self.both_ways.weight, self.head)


class Recurrent(nn.Module):
    def __init__(self, rnn_class=nn.LSTM, inputs=8, **options):
        super().__init__()
        self.lstm = rnn_class(inputs, 32, batch_first=True, **options)
        self.head = nn.Linear(64 if self.lstm.bidirectional else 32, 3)

    def forward(self, x):
        return self.head(4 * self.lstm(x)[0][:, -1])


class InputsFirst(nn.Module):
    """`addmm`, as in GPT-2, and `x @ W`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(24, 32) / 5), nn.Parameter(torch.randn(32, 3) / 5)
        self.bias = nn.Parameter(torch.zeros(32))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.first).relu() @ self.second


def build_conv_model(convolution, feature_count, *middle_layers):
    return nn.Sequential(convolution, *middle_layers, nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(feature_count, 3))


def _build_partly_frozen_mlp():
    model = build_mlp()
    model[0].bias.requires_grad_(False)
    model[2].weight.requires_grad_(False)
    return model


def _make_token_tasks():
    return [(torch.arange(12).view(6, 2) + 12 * task, torch.arange(6) % 3) for task in range(3)]


def _make_task_factory(*shape):
    return lambda: make_random_tasks(shape)


ZOO = {
    "mlp": (build_mlp, make_random_tasks),
    "simple_mlp": (lambda: SimpleMLP(3, 24, 48, drop_rate=0.1), make_random_tasks),
    "partly_frozen": (_build_partly_frozen_mlp, make_random_tasks),
    "rank3": (
        lambda: nn.Sequential(nn.Linear(48, 16), nn.GELU(), nn.Flatten(), nn.Linear(32, 3)),
        _make_task_factory(2, 48),
    ),
    "norms": (
        lambda: nn.Sequential(nn.Linear(24, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.LayerNorm(32), nn.Linear(32, 3)),
        make_random_tasks,
    ),
    "weight_norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(24, 32)), nn.PReLU(), nn.Linear(32, 3)),
        make_random_tasks,
    ),
    "conv1d": (
        lambda: build_conv_model(nn.Conv1d(24, 16, 3, padding=1, padding_mode="circular"), 48),
        _make_task_factory(24, 3),
    ),
    "conv2d": (
        lambda: build_conv_model(nn.Conv2d(24, 8, 3, 2, 1, groups=2, padding_mode="reflect"), 32, nn.BatchNorm2d(8)),
        _make_task_factory(24, 4, 4),
    ),
    "conv3d": (lambda: build_conv_model(nn.Conv3d(8, 16, 2, dilation=2), 32), _make_task_factory(8, 3, 3, 4)),
    "transformer": (Tokens, _make_token_tasks),
    "cross_attention": (CrossAttention, _make_task_factory(2, 48)),
    "tied": (Tied, _make_token_tasks),
    "functional": (Functional, _make_task_factory(64)),
    "recurrent": (Recurrent, _make_task_factory(3, 8)),
    "gru": (lambda: Recurrent(nn.GRU, 48, bidirectional=True), _make_task_factory(2, 48)),
    "inputs_first": (InputsFirst, make_random_tasks),
    "transposed": (lambda: build_conv_model(nn.ConvTranspose2d(96, 4, 2, 2), 64), _make_task_factory(96, 2, 2)),
}

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05),
    "nesterov_decay": lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, 0.003),
    "adamw": lambda p: torch.optim.AdamW(p, 0.003, weight_decay=0.1),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.001, momentum=0.5),
    "groups": lambda p: torch.optim.SGD([{"params": p[::2], "lr": 0.05}, {"params": p[1::2]}], 0.01, momentum=0.5),
}
