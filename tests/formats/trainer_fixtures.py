"""A stored `Trainer` checkpoint with its projection.pt."""

import shutil
from contextlib import chdir
from tempfile import TemporaryDirectory

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from avalanche_sparsegpm import Combined, Hard, Kronecker, ProjectionMemory
from avalanche_sparsegpm.huggingface import ProjectionCallback
from tests.helpers import build_mlp, flatten_weights, make_random_tasks

from .fixture_files import get_fixture_path, write_fixture

OLD_TASK, NEW_TASK = make_random_tasks((6,), task_count=2)
CHECKPOINT_NAME = "checkpoint-5"


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = build_mlp(6, 8)

    def forward(self, x, labels=None):
        logits = self.body(x)
        return logits if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}


def build_trainer(output_directory):
    """Every batch is the whole data set, so the sampler's order does not affect the weights."""
    arguments = TrainingArguments(
        str(output_directory),
        max_steps=9,
        save_steps=5,
        learning_rate=0.01,
        per_device_train_batch_size=len(NEW_TASK[0]),
        optim="adamw_torch",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    memory = ProjectionMemory(Combined(Hard(0.5), Kronecker(3)))
    dataset = [{"x": x, "labels": y} for x, y in zip(*NEW_TASK, strict=True)]
    return Trainer(Classifier(), arguments, train_dataset=dataset, callbacks=[ProjectionCallback(memory)]), memory


def write_fixtures():
    if (target := get_fixture_path("trainer").with_suffix("")).exists():
        return
    with TemporaryDirectory() as directory, chdir(directory):
        trainer, memory = build_trainer("output")
        torch.manual_seed(0)
        memory.update(trainer.model, [OLD_TASK[0]], outputs_are_logits=True)
        trainer.train()
        unused_files = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
        shutil.copytree(f"output/{CHECKPOINT_NAME}", target / CHECKPOINT_NAME, ignore=unused_files)
    write_fixture("trainer-expected", flatten_weights(trainer.model))
