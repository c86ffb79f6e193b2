"""Projecting layer inputs (the fast path) gives the same weights as projecting each update."""

from functools import partial

import pytest
import torch
from avalanche.training import plugins as stock
from torch import nn

from avalanche_sparsegpm import GPMPlugin, Hard, Ridge, Scaled
from avalanche_sparsegpm.core.constraints.convolution_fast_path import ConvolutionFastPath
from avalanche_sparsegpm.core.constraints.fast_path import FastPath
from avalanche_sparsegpm.core.linalg import matmul
from tests.helpers import (
    STOCK_PLUGINS,
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_relative_error,
    flatten_weights,
    make_clipping_plugin,
    make_random_tasks,
    train_on_tasks,
)

RULES = {"hard": lambda: Hard(0.8), "scaled": lambda: Scaled(0.9, 2), "ridge": lambda: Ridge(0.5)}
SGD = {
    "plain": {},
    "momentum": {"momentum": 0.8, "dampening": 0.1},
    "nesterov_decay": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.05},
}


@pytest.fixture
def fast_steps(monkeypatch):
    steps, original = [], FastPath._take_projected_step
    monkeypatch.setattr(FastPath, "_take_projected_step", lambda *a: (steps.append(1), original(*a)))
    return steps


def compute_final_weights(rule, sgd, extras=lambda model, optimizer: [], make_model=build_mlp, shape=(24,), **options):
    model = make_model().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, **SGD[sgd])
    strategy = build_strategy(model, [GPMPlugin(rule=RULES[rule]()), *extras(model, optimizer)], optimizer, **options)
    for index, experience in enumerate(
        build_benchmark(make_random_tasks(shape, sample_count=12, dtype=torch.float64)).train_stream
    ):
        stock.agem.random.seed(index)
        strategy.train(experience)
    return flatten_weights(model)


def measure_fast_path_error(monkeypatch, *arguments, **options):
    actual = compute_final_weights(*arguments, **options)
    monkeypatch.setattr(FastPath, "wrap_constraint", lambda constraint, *_: constraint)
    return compute_relative_error(actual, compute_final_weights(*arguments, **options))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("sgd", SGD)
@pytest.mark.parametrize("rule", RULES)
def test_fast_path_matches_step_projection(rule, sgd, bias, monkeypatch, fast_steps):
    assert measure_fast_path_error(monkeypatch, rule, sgd, make_model=lambda: build_mlp(bias=bias)) < 1e-10
    assert fast_steps or (rule != "hard" and sgd == "nesterov_decay")  # soft rules with weight decay have no fast path


@pytest.mark.parametrize("threshold", [0.1, 0.6, 0.99])
def test_convolution_kernel_gives_same_trained_weights(threshold, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN_IS_FASTER", True)

    def train_with_limit(min_mac_count):
        monkeypatch.setattr(matmul, "_MIN_MAC_COUNT", min_mac_count)
        model = build_mlp()
        train_on_tasks(model, [GPMPlugin(threshold=threshold)], make_random_tasks(sample_count=32), train_mb_size=16)
        return flatten_weights(model)

    assert compute_relative_error(train_with_limit(0), train_with_limit(float("inf"))) < 1e-5


@pytest.mark.parametrize("shape", [(8, 20), (9, 20), (70, 20), (2, 5, 20), (3, 30, 20)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_convolution_kernel_output_is_contiguous_and_matches_linear(shape, with_bias, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(matmul, "_MIN_MAC_COUNT", 0)
    rows = torch.randn(*shape[:-1], 40)[..., ::2]
    matrix, bias = torch.randn(33, 20), torch.randn(33) if with_bias else None
    product = matmul.apply_linear(rows, matrix, bias)
    torch.testing.assert_close(product, nn.functional.linear(rows, matrix, bias))
    assert product.is_contiguous()  # models call .view on it
    assert not product._is_view()  # otherwise autograd rejects an in-place activation
    flat = product.view(-1, 33)
    torch.testing.assert_close(matmul.multiply_rows(flat, matrix), flat @ matrix, atol=1e-4, rtol=1e-4)


def _register_clamp_hooks(model, optimizer):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return []


def _register_clipping_step_hook(model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01))
    return []


def _make_scheduler_plugins(model, optimizer):
    return [stock.LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7))]


EXTRAS = {name: lambda *_, make_plugins=make_plugins: make_plugins() for name, make_plugins in STOCK_PLUGINS.items()}
EXTRAS |= {
    "clipping": lambda *_: [make_clipping_plugin()],
    "hooks": _register_clamp_hooks,
    "step_hook": _register_clipping_step_hook,
}
EXTRAS |= {"scheduler": _make_scheduler_plugins}
del EXTRAS["si"], EXTRAS["gem"]  # they require float32 and are tested separately


@pytest.mark.parametrize("extra", EXTRAS)
def test_fast_path_is_disabled_when_callbacks_read_gradients(extra, monkeypatch, fast_steps):
    assert measure_fast_path_error(monkeypatch, "hard", "momentum", EXTRAS[extra]) < 1e-10
    assert bool(fast_steps) == (extra in ("none", "replay", "lwf", "scheduler"))


@pytest.mark.parametrize("companion", ["gem", "si"])
def test_gem_and_si_disable_fast_path(companion, fast_steps):
    strategy = build_strategy(build_mlp(), [GPMPlugin(threshold=0.8), *STOCK_PLUGINS[companion]()])
    strategy.train(build_benchmark(make_random_tasks()).train_stream)
    assert not fast_steps


def make_intermittent_penalty_options(build_model, layer_index):
    models = []

    def make_model():
        models.append(build_model())
        return models[-1]

    def compute_loss(logits, labels):
        penalty = 0.01 * models[-1][layer_index].weight.square().sum() if labels[0] == 0 else 0
        return nn.functional.cross_entropy(logits, labels) + penalty

    return {"make_model": make_model, "criterion": compute_loss}


@pytest.mark.parametrize("rule", RULES)
def test_fast_path_handles_intermittent_weight_penalty(rule, monkeypatch, fast_steps):
    options = make_intermittent_penalty_options(build_mlp, 0)
    assert measure_fast_path_error(monkeypatch, rule, "momentum", **options) < 1e-10
    assert fast_steps


def test_fast_path_handles_shared_layers_token_inputs_and_in_place_activations(monkeypatch, fast_steps):
    def make_model():
        torch.manual_seed(0)
        shared = nn.Linear(24, 24)
        return nn.Sequential(shared, nn.ReLU(True), shared, nn.ReLU(True), nn.Flatten(), nn.Linear(48, 3))

    assert measure_fast_path_error(monkeypatch, "hard", "plain", make_model=make_model, shape=(2, 24)) < 1e-10
    assert fast_steps


def test_plugin_reading_gradients_after_step_sees_unprojected_gradients(monkeypatch, fast_steps):
    gradients = []

    def extras(model, optimizer):
        return [HookPlugin(after_training_iteration=lambda _: gradients.append(model[0].weight.grad.clone()))]

    assert measure_fast_path_error(monkeypatch, "hard", "plain", extras) < 1e-10
    assert not fast_steps
    assert compute_relative_error(*torch.stack(gradients).chunk(2)) < 1e-10


def build_convolutional_network(**options):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),  # has more patches than channels
        nn.ReLU(True),
        nn.Conv2d(4, 40, **{"kernel_size": 3, "stride": 2} | options),
        nn.ReLU(True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(40, 3),
    )


@pytest.fixture
def fast_convolutions(monkeypatch):
    modules, original = [], ConvolutionFastPath._run_fast_forward

    def run_and_compare(path, images):
        outputs = original(path, images)
        modules.append(path._module)
        torch.testing.assert_close(outputs, path._run_standard_forward(images), check_stride=True)
        return outputs

    monkeypatch.setattr(ConvolutionFastPath, "_run_fast_forward", run_and_compare)
    return modules


@pytest.mark.parametrize("sgd", SGD)
@pytest.mark.parametrize("rule", ["hard", "ridge"])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False, "kernel_size": (3, 2), "stride": (2, 3), "dilation": (2, 1), "padding": (1, 0)}]
)
def test_convolution_fast_path_matches_step_projection(options, rule, sgd, monkeypatch, fast_convolutions):
    make_model = partial(build_convolutional_network, **options)
    assert measure_fast_path_error(monkeypatch, rule, sgd, make_model=make_model, shape=(2, 6, 5)) < 1e-10
    expected_channels = set() if (rule, sgd) == ("ridge", "nesterov_decay") else {40}
    assert {module.out_channels for module in fast_convolutions} == expected_channels


@pytest.mark.parametrize(
    "make_model",
    [
        partial(build_convolutional_network, groups=2),
        partial(build_convolutional_network, padding=1, padding_mode="reflect"),
        partial(build_convolutional_network, padding="valid"),
        lambda: build_convolutional_network().to(memory_format=torch.channels_last),
    ],
)
def test_other_convolutions_take_standard_path(make_model, monkeypatch, fast_convolutions):
    assert measure_fast_path_error(monkeypatch, "hard", "momentum", make_model=make_model, shape=(2, 6, 5)) < 1e-10
    assert not fast_convolutions


def test_convolution_fast_path_handles_weight_penalty(monkeypatch, fast_convolutions):
    options = make_intermittent_penalty_options(build_convolutional_network, 2) | {"shape": (2, 6, 5)}
    assert measure_fast_path_error(monkeypatch, "ridge", "momentum", **options) < 1e-10
    assert fast_convolutions
