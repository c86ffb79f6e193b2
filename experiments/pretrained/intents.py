"""MiniLM learns the 150 intents of CLINC150 one domain at a time, with one head and no task labels.

python -m experiments.pretrained.intents --data-root CLINC150

Each domain is trained for one epoch. Methods that fine-tune get the same list of learning rates for the encoder,
and the one with the highest validation accuracy is selected.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

import avalanche_sparsegpm as sg

from .trials import Metrics, TrialCache, add_common_options

MODEL, MAX_TOKEN_COUNT = "sentence-transformers/all-MiniLM-L6-v2", 16
LEARNING_RATES, HEAD_LEARNING_RATE = (1e-4,), 3e-3
JOINT = "Joint training on all domains"
# Each method's plugin factory, and whether its encoder is trainable.
METHODS: dict[str, tuple[Callable[[], list[Any]], bool]] = {
    "Frozen encoder with ClosedFormHeadPlugin()": (lambda: [sg.ClosedFormHeadPlugin()], False),
    "The same with discriminant=True": (lambda: [sg.ClosedFormHeadPlugin(discriminant=True)], False),
    JOINT: (list, True),
    "RetentionPlugin()": (lambda: [sg.RetentionPlugin()], True),
}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = AutoModel.from_pretrained(MODEL, add_pooling_layer=False), nn.Linear(384, 150)
        self.encoder.embeddings.requires_grad_(False)

    def forward(self, ids: Tensor) -> Tensor:
        token_mask = ids != 0
        tokens = self.encoder(input_ids=ids, attention_mask=token_mask).last_hidden_state
        return self.head((tokens * token_mask[..., None]).sum(1) / token_mask.sum(1, keepdim=True))


def load_splits(directory: Path) -> dict[str, Any]:
    data, domains = (json.loads((directory / name).read_bytes()) for name in ("data_full.json", "domains.json"))
    intents = [intent for domain in domains.values() for intent in domain]
    tokenizer, splits = AutoTokenizer.from_pretrained(MODEL), {}
    for split in ("train", "val", "test"):
        texts, labels = [text for text, _ in data[split]], [intents.index(intent) for _, intent in data[split]]
        ids = tokenizer(
            texts, padding="max_length", truncation=True, max_length=MAX_TOKEN_COUNT, return_tensors="pt"
        ).input_ids
        splits[split] = TensorDataset(ids, torch.tensor(labels))
        splits[split].targets = labels
    return splits


@torch.no_grad()
def compute_accuracy(model: nn.Module, dataset: TensorDataset, device: str) -> float:
    ids, labels = dataset.tensors
    predicted = torch.cat([model.eval()(batch.to(device)).argmax(1).cpu() for batch in ids.split(250)])
    return 100 * float((predicted == labels).float().mean())


def train_and_evaluate(method: str, splits: dict[str, Any], device: str, learning_rate: float) -> Metrics:
    torch.manual_seed(0)
    model, (make_plugins, fine_tunes) = Classifier(), METHODS[method]
    if not fine_tunes:
        model.encoder.requires_grad_(False)
    groups = [
        {"params": model.encoder.parameters(), "lr": learning_rate},
        {"params": model.head.parameters(), "lr": HEAD_LEARNING_RATE},
    ]
    options = {"train_mb_size": 32, "device": device, "evaluator": None}
    strategy = Naive(model=model, optimizer=torch.optim.Adam(groups), plugins=make_plugins(), **options)
    experience_count = 1 if method == JOINT else 10
    strategy.train(
        nc_benchmark(splits["train"], splits["val"], experience_count, task_labels=False, shuffle=False).train_stream
    )
    return {split: compute_accuracy(model, splits[split], device) for split in ("val", "test")}


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=Path, help="A directory with data_full.json and domains.json.")
@add_common_options
def main(data_root: Path, device: str, out: Path) -> None:
    splits, trials, rows = load_splits(data_root), TrialCache(out / "pretrained-intents.json"), []
    for method, (_, fine_tunes) in METHODS.items():
        learning_rates = LEARNING_RATES if fine_tunes else (0.0,)
        learning_rate, metrics = trials.select_learning_rate(
            method, learning_rates, partial(train_and_evaluate, method, splits, device), lambda metrics: metrics["val"]
        )
        rows.append(
            {
                "Method": method,
                "Encoder's learning rate": f"{learning_rate:g}",
                "Accuracy (%)": f"{metrics['test']:.1f}",
            }
        )
    trials.write_table(rows)


if __name__ == "__main__":
    main()
