"""The built-in benchmarks, each with its model and default settings."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_BUILTIN_PACKAGE = "avalanche_sparsegpm.benchmarks"
CLASSIC_PACKAGE = "avalanche.benchmarks.classic"


class BenchmarkPreset(NamedTuple):
    """A benchmark with its model and default settings.

    Attributes:
        own_dropout: The part `rd` enables the model's standard dropout, as in the paper's Table 2.
        sized_model: The model takes the study's `image_size` as an argument.
        experiences: The experience count, for a benchmark function that has no default.
        part_settings: Overrides of `settings` by method part, from the protocol of that part's authors.
        images: Defaults for the fields of `Images`.
    """

    benchmark: str
    model: str | None
    model_options: dict[str, Any]
    settings: dict[str, Any]
    methods: tuple[str, ...] = ("gpm", "gpm+k", "gpm+k+hd")
    validation: float = 0.0
    own_dropout: bool = False
    benchmark_options: Mapping[str, Any] = {}
    sized_model: bool = False
    experiences: int | None = None
    part_settings: Mapping[str, Mapping[str, Any]] = {}
    images: Mapping[str, Any] = {}

    def resolve_settings(self, parts: Iterable[str]) -> dict[str, Any]:
        settings = dict(self.settings)
        for part in parts:
            settings |= self.part_settings.get(part, {})
        return settings


_SPLIT_MNIST = {"epochs": 2, "er_memory": 500}
_ALEXNET = {"lr": 0.02, "alpha": 0.25, "ridge_strength": 10.0, "kron_strength": 10.0, "er_memory": 200}

PRESETS = {
    "swiss-roll": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:swiss_roll",
        f"{_BUILTIN_PACKAGE}:MLP",
        {"sizes": [2, 512, 512, 2]},
        {"epochs": 10, "lr": 0.1, "threshold": 0.99, "k": 64, "fraction": None, "er_memory": 500}
        | {"gem_patterns": 10, "agem_patterns": 10},
        methods=("naive", "gpm", "gpm+k", "retain"),
    ),
    "permuted-mnist": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:permuted_mnist",
        f"{_BUILTIN_PACKAGE}:MLP",
        {"sizes": [784, 512, 512, 10], "bias": False},
        {"k": 32, "fraction": None},
    ),
    "rotated-mnist": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:rotated_mnist",
        f"{_BUILTIN_PACKAGE}:MLP",
        {"sizes": [784, 256, 256, 10]},
        {},
        benchmark_options={"train_size": 15_000},
    ),
    "split-mnist": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:split_mnist", f"{_BUILTIN_PACKAGE}:MLP", {"sizes": [784, 256, 256, 10]}, _SPLIT_MNIST
    ),
    "pairs-mnist": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:split_mnist",
        f"{_BUILTIN_PACKAGE}:MLP",
        {"sizes": [784, 256, 256, 2]},
        _SPLIT_MNIST,
        benchmark_options={"n_classes": 2},
    ),
    "cifar100-shift": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:cifar100_shift",
        f"{_BUILTIN_PACKAGE}:AlexNet",
        {"n_classes": 20},
        _ALEXNET | {"epochs": 10},
        own_dropout=True,
        sized_model=True,
    ),
    "split-cifar100": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:split_cifar100",
        f"{_BUILTIN_PACKAGE}:MultiHeadAlexNet",
        {"n_tasks": 10, "n_classes": 10},
        _ALEXNET | {"lr": 0.01, "epochs": 200, "schedule": "plateau", "threshold": 0.97, "threshold_growth": 0.003},
        methods=("gpm",),
        validation=0.05,
        sized_model=True,
        # With only 125 samples, the dense layers keep unprotected dimensions for later tasks.
        part_settings={"gpm": {"samples": 125}, "sgp": {"samples": 125, "lr": 0.05}},
    ),
    "cifar100-classes": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:cifar100_classes",
        f"{_BUILTIN_PACKAGE}:ResNet18",
        {"n_classes": 100},
        {"first_epochs": 200, "first_lr": 0.1, "first_weight_decay": 5e-4}
        | {"epochs": 100, "lr": 0.05, "weight_decay": 2e-4}
        | {"batch_size": 128, "momentum": 0.9, "schedule": "cosine", "gradient_clip_norm": 5.0, "er_memory": 2000},
        methods=("naive", "frozen", "retain"),
        images={"augmentation": ["crop", "flip", "autoaugment"]},
    ),
    "superdog40": BenchmarkPreset(
        f"{_BUILTIN_PACKAGE}:superdog40",
        f"{_BUILTIN_PACKAGE}:AlexNet",
        {"n_classes": 5, "image_size": 64},
        _ALEXNET | {"epochs": 30, "ridge_strength": 3.0, "gem_patterns": 25, "agem_patterns": 25},
        own_dropout=True,
        sized_model=True,
    ),
}


def _create_mlp_preset(name: str, experiences: int) -> BenchmarkPreset:
    return BenchmarkPreset(
        f"{CLASSIC_PACKAGE}:{name}",
        f"{_BUILTIN_PACKAGE}:MLP",
        {"sizes": [784, 256, 256, 10]},
        {},
        experiences=experiences,
    )


def _create_alexnet_preset(name: str, experiences: int, n_classes: int) -> BenchmarkPreset:
    settings = _ALEXNET | {"epochs": 10}
    preset = BenchmarkPreset(
        f"{CLASSIC_PACKAGE}:{name}", f"{_BUILTIN_PACKAGE}:AlexNet", {"n_classes": n_classes}, settings
    )
    return preset._replace(own_dropout=True, sized_model=True, experiences=experiences)


# Avalanche's classic benchmarks keep their Avalanche names. Those with larger images need a user-defined model.
PRESETS |= {
    "SplitMNIST": _create_mlp_preset("SplitMNIST", 5),
    "SplitFMNIST": _create_mlp_preset("SplitFMNIST", 5),
    "PermutedMNIST": _create_mlp_preset("PermutedMNIST", 10),
    "RotatedMNIST": _create_mlp_preset("RotatedMNIST", 10),
    "SplitCIFAR10": _create_alexnet_preset("SplitCIFAR10", 5, n_classes=10),
    "SplitCIFAR100": _create_alexnet_preset("SplitCIFAR100", 10, n_classes=100),
    "SplitCIFAR110": _create_alexnet_preset("SplitCIFAR110", 11, n_classes=110),
}
_OTHER_CLASSICS = (
    *("SplitTinyImageNet", "SplitImageNet", "SplitCUB200", "SplitInaturalist", "SplitOmniglot"),
    *("CORe50", "OpenLORIS", "CLStream51", "CLEAR", "EndlessCLSim"),
)
PRESETS |= {name: BenchmarkPreset(f"{CLASSIC_PACKAGE}:{name}", None, {}, {}) for name in _OTHER_CLASSICS}
_NOT_EXPORTED = {"SplitAlphabetOmniglot": "comniglot", "CTrL": "ctrl"}
PRESETS |= {
    name: BenchmarkPreset(f"{CLASSIC_PACKAGE}.{module}:{name}", None, {}, {}) for name, module in _NOT_EXPORTED.items()
}


def get_preset(benchmark: str) -> BenchmarkPreset:
    """A user-defined benchmark gets a preset without a model or settings."""
    return PRESETS.get(benchmark) or BenchmarkPreset(benchmark, None, {}, {})
