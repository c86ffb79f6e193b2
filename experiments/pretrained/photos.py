"""A pretrained ResNet-18 learns five dog breeds, and should retain its predictions on twenty others.

python -m experiments.pretrained.photos --data-root DOGS

The old task is ImageNet classification of the first four SuperDog-40 tasks' breeds. The new task maps the fifth task's
breeds to five of the network's non-dog outputs, so it requires weight updates. Each method gets the same list of
learning rates, and selects the one with the highest accuracy on a held-out eighth of the new images.
"""

import copy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import timm
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.training import Naive
from torch import Tensor, nn

import avalanche_sparsegpm as sg

from .trials import Metrics, TrialCache, add_common_options

LEARNING_RATES = (1e-3,)
# Each method's plugin factory, and the number of old images that it protects. The old images are unlabelled.
METHODS: dict[str, tuple[Callable[[], Any], int]] = {
    "No protection": (lambda: None, 0),
    "GPMPlugin(threshold=1)": (lambda: sg.GPMPlugin(threshold=1), 100),
    "RetentionPlugin()": (lambda: sg.RetentionPlugin(), 1000),
}


def load_samples(dataset: Any) -> tuple[Tensor, Tensor]:
    x, y, _ = dataset.collate_fn([dataset[index] for index in range(len(dataset))])
    return x, y


@torch.no_grad()
def predict_classes(model: nn.Module, images: Tensor) -> Tensor:
    device = next(model.parameters()).device
    return torch.cat([model.eval()(batch.to(device)).argmax(1) for batch in images.split(64)]).cpu()


class Experiment:
    def __init__(self, data_root: Path, device: str) -> None:
        benchmark = sg.benchmarks.superdog40(5, root=data_root, image_size=96)
        old_images, held_out_images = (
            torch.cat([load_samples(e.dataset)[0] for e in s[:4]])
            for s in (benchmark.train_stream, benchmark.test_stream)
        )
        self.old_images = old_images[torch.randperm(len(old_images), generator=torch.Generator().manual_seed(0))]
        self.device, self.model = device, timm.create_model("resnet18.a1_in1k", pretrained=True).to(device)
        new_dataset = benchmark.train_stream[4].dataset
        self.train_experience = benchmark_from_datasets(
            train=[new_dataset.subset([index for index in range(len(new_dataset)) if index % 8])]
        ).train_stream[0]
        self.evaluation_sets = {
            "new validation": load_samples(new_dataset.subset(list(range(0, len(new_dataset), 8)))),
            "new test": load_samples(benchmark.test_stream[4].dataset),
            "old unseen": (held_out_images, predict_classes(self.model, held_out_images)),
        }
        self.get_protected_model = cache(self._build_protected_model)

    def _build_protected_model(self, method: str) -> tuple[nn.Module, list[Any]]:
        make_plugin, image_count = METHODS[method]
        model, plugin = copy.deepcopy(self.model), make_plugin()
        if plugin is not None:
            plugin.protect(model, self.old_images[:image_count])
            plugin.samples = 8  # no task follows, so the last memory update needs few samples
        return model, [] if plugin is None else [plugin]

    def train_and_evaluate(self, method: str, learning_rate: float) -> Metrics:
        model, plugins = copy.deepcopy(self.get_protected_model(method))
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(model.parameters(), learning_rate)
        options = {"train_mb_size": 32, "train_epochs": 4, "device": self.device, "evaluator": None}
        Naive(model=model, optimizer=optimizer, plugins=plugins, **options).train(self.train_experience)
        return {
            name: 100 * float((predict_classes(model, x) == y).float().mean())
            for name, (x, y) in self.evaluation_sets.items()
        }


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=Path)
@add_common_options
def main(data_root: Path, device: str, out: Path) -> None:
    experiment, trials, rows = Experiment(data_root, device), TrialCache(out / "pretrained-photos.json"), []
    for method in METHODS:
        learning_rate, metrics = trials.select_learning_rate(
            method,
            LEARNING_RATES,
            partial(experiment.train_and_evaluate, method),
            lambda metrics: metrics["new validation"],
        )
        rows.append(
            {
                "Protection": method,
                "Learning rate": f"{learning_rate:g}",
                "Accuracy on the new job (%)": f"{metrics['new test']:.1f}",
                "Same top class on unseen old photos (%)": f"{metrics['old unseen']:.1f}",
            }
        )
    trials.write_table(rows)


if __name__ == "__main__":
    main()
