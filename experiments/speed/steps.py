"""Single training steps, timed over whole epochs of a stock strategy."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, IHTPlugin, Kronecker, KWinnersPlugin
from avalanche_sparsegpm.benchmarks import MLP, AlexNet

from .harness import (
    Harness,
    MakeOptimizer,
    Row,
    Timer,
    build_experiences,
    compute_next_token_loss,
    make_adam,
    make_sgd,
    make_token_tasks,
)
from .networks import build_gpt2, build_vit_base, load_resnet18
from .tables import Measurement

PluginFactory = Callable[[], list[Any]]


class Setup(NamedTuple):
    """A network and its training settings. Without `image_size` or `token_count`, the data are Permuted MNIST."""

    make_model: Callable[[], nn.Module]
    batch_size: int = 64
    step_count: int = 60
    round_count: int = 7
    image_size: int | None = None
    token_count: int | None = None
    optimizer: MakeOptimizer = make_sgd

    def load_experiences(self, harness: Harness) -> list[Any]:
        sample_count = harness.scale_count(self.step_count) * self.batch_size
        if self.token_count:
            return build_experiences(
                [(x[:, :-1], x[:, 1:]) for x in make_token_tasks(sample_count, self.token_count + 1)]
            )
        return (
            harness.load_dog_experiences(2, sample_count, self.image_size)
            if self.image_size
            else harness.load_mnist_experiences(2, sample_count)
        )


class EpochTimer(SupervisedPlugin):
    """Times data loading, every plugin and the optimizer, excluding the work between experiences."""

    def __init__(self, harness: Harness) -> None:
        super().__init__()
        self.harness, self.seconds_per_step = harness, 0.0

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.start_time = self.harness.read_clock()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds_per_step = (self.harness.read_clock() - self.start_time) / strategy.clock.train_epoch_iterations


def make_strategy_timer(harness: Harness, setup: Setup, plugins: list[Any]) -> Timer:
    """Returns a timer that retrains the second experience and reports seconds per step."""
    epoch_timer, (first, second) = EpochTimer(harness), setup.load_experiences(harness)
    options = {"criterion": compute_next_token_loss} if setup.token_count else {}
    strategy = harness.build_strategy(
        harness.build_seeded_model(setup.make_model),
        [*plugins, epoch_timer],
        setup.batch_size,
        setup.optimizer,
        **options,
    )
    strategy.train(first)
    for plugin in plugins:
        if isinstance(plugin, GPMPlugin):
            plugin.memory.update = lambda *_, **__: None  # keeps the memory constant across rounds

    def time_step() -> float:
        strategy.train(second)
        return epoch_timer.seconds_per_step

    return time_step


def make_gpm_plugins() -> list[Any]:
    return [GPMPlugin(threshold=0.97)]


def compare_with_reference(setup: Setup, harness: Harness) -> Measurement:
    model, experience = harness.build_seeded_model(setup.make_model), setup.load_experiences(harness)[1]
    reference = harness.make_reference_timer(model, experience, setup.batch_size, setup.optimizer)
    return Measurement(
        *harness.measure_interleaved(
            make_strategy_timer(harness, setup, make_gpm_plugins()), reference, round_count=setup.round_count
        )
    )


def compare_with_plain_step(setup: Setup, harness: Harness) -> Measurement:
    timers = [make_strategy_timer(harness, setup, plugins) for plugins in (make_gpm_plugins(), [])]
    return Measurement(*harness.measure_interleaved(*timers, round_count=setup.round_count))


_MLP = Setup(lambda: MLP([784, 512, 512, 10], bias=False), step_count=48, round_count=15)
_MLP_PLUGINS: dict[str, PluginFactory] = {
    "k-winners and dropout": lambda: [KWinnersPlugin(k=32), HeterogeneousDropoutPlugin(alpha=0.75)],
    "Hard thresholding": lambda: [IHTPlugin(sparsity=0.5)],
    "Kronecker": lambda: [GPMPlugin(rule=Kronecker(10))],
    "GPM": make_gpm_plugins,
    "plain": list,
}


@cache
def _measure_mlp_steps(harness: Harness) -> dict[str, list[float]]:
    """All rows of this network at batch 64 share their rounds, so that one set-up has one time in every table."""
    timers = {name: make_strategy_timer(harness, _MLP, make()) for name, make in _MLP_PLUGINS.items()}
    model, experience = harness.build_seeded_model(_MLP.make_model), _MLP.load_experiences(harness)[1]
    timers["reference"] = harness.make_reference_timer(model, experience, _MLP.batch_size)
    return dict(zip(timers, harness.measure_interleaved(*timers.values(), round_count=_MLP.round_count), strict=True))


def compare_mlp_steps(name: str, baseline: str, harness: Harness) -> Measurement:
    return Measurement(_measure_mlp_steps(harness)[name], _measure_mlp_steps(harness)[baseline])


_REFERENCE_SETUPS = {
    "784-100-100-10, batch 10": Setup(lambda: MLP([784, 100, 100, 10], bias=False), batch_size=10, step_count=150),
    "784-512-512-10, batch 10": _MLP._replace(batch_size=10, step_count=60, round_count=5),
    "784-512-512-10, batch 256": _MLP._replace(batch_size=256, step_count=15, round_count=5),
    "784-512-512-10, batch 64, Adam": _MLP._replace(optimizer=make_adam, step_count=20, round_count=5),
    "AlexNet, batch 64": Setup(lambda: AlexNet(5), step_count=4, round_count=3, image_size=32),
}
_RESNET = Setup(load_resnet18, step_count=4, round_count=5, image_size=64)
ROWS: dict[str, Row] = {
    "reference/784-512-512-10, batch 64": partial(compare_mlp_steps, "GPM", "reference"),
    **{f"reference/{name}": partial(compare_with_reference, setup) for name, setup in _REFERENCE_SETUPS.items()},
    **{
        f"steps/{name}, 784-512-512-10": partial(compare_mlp_steps, name, "plain")
        for name in _MLP_PLUGINS
        if name != "plain"
    },
    "steps/GPM, ResNet-18 at 64 pixels": partial(compare_with_plain_step, _RESNET),
}
_GPU_SETUPS = {
    "ResNet-18 at 224 pixels": Setup(load_resnet18, step_count=10, image_size=224),
    "ViT-B at 224 pixels": Setup(build_vit_base, step_count=10, image_size=224, optimizer=make_adam),
    "GPT-2, 8 texts of 1,024 tokens": Setup(build_gpt2, 8, step_count=10, token_count=1024, optimizer=make_adam),
}
GPU_ROWS: dict[str, Row] = {
    f"steps/GPM, {name}": partial(compare_with_plain_step, setup) for name, setup in _GPU_SETUPS.items()
}
