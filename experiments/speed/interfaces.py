"""`Retention` through the interfaces other than a strategy's plugin list."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any

import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import Trainer, TrainingArguments

from avalanche_sparsegpm import ClosedFormHead, Distillation, ProjectionMemory, Retention
from avalanche_sparsegpm.benchmarks import MLP
from avalanche_sparsegpm.huggingface import ProjectionCallback

from .harness import Harness, Row, load_tensors, make_sgd, make_token_tasks
from .networks import load_distilgpt2
from .tables import Measurement

_CAPTURED_BATCHES = 32


def time_plain_loop(harness: Harness) -> Measurement:
    tasks = [
        list(zip(*(part.to(harness.device).split(64) for part in load_tensors(experience)), strict=True))
        for experience in harness.load_mnist_experiences(3, harness.scale_count(60_000))
    ]

    def train_unprotected(model: nn.Module, optimizer: Any) -> None:
        for x, y in chain(*tasks):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    def train_protected(model: nn.Module, optimizer: Any) -> None:
        distillation, memory, head = Distillation(), ProjectionMemory(Retention()), ClosedFormHead(discriminant=True)
        for batches in tasks:
            sample = batches[:_CAPTURED_BATCHES]
            head.begin(model)
            distillation.begin(model, sample, F.cross_entropy)
            with memory.protecting(model, optimizer, strength=distillation.compute_penalty_scale(model)):
                for x, y in batches:
                    optimizer.zero_grad()
                    outputs, distillation_loss = distillation.compute_outputs_and_loss(model, (x, y))
                    (F.cross_entropy(outputs, y) + distillation_loss).backward()
                    optimizer.step()
            memory.update(model, [x for x, _ in sample], outputs_are_logits=True)
            head.update(model, sample, distillation=distillation)
            distillation.update(model, sample)

    def time_loop(train: Callable[[nn.Module, Any], None]) -> float:
        model = harness.build_seeded_model(lambda: MLP([784, 256, 256, 10]))
        return harness.measure_seconds(partial(train, model, make_sgd(model.parameters())))

    return Measurement(
        *harness.measure_jobs(*(partial(time_loop, train) for train in (train_protected, train_unprotected)))
    )


def time_command_line(harness: Harness) -> Measurement:
    time_method = partial(harness.time_study, "split-mnist", "--data-root", harness.mnist, "--methods")
    return Measurement(*harness.measure_jobs(partial(time_method, "retain"), partial(time_method, "naive")))


@cache
def _compute_memory_state(harness: Harness) -> dict[str, Any]:
    memory = ProjectionMemory(Retention())
    memory.update(
        harness.build_seeded_model(load_distilgpt2).model, make_token_tasks(16, 64)[0].to(harness.device).split(8)
    )
    return memory.state_dict()


def time_trainer(lora: bool, harness: Harness) -> Measurement:
    """Excludes the memory update, which runs once per model."""
    data = [{"input_ids": ids, "labels": ids} for ids in make_token_tasks(4 * harness.scale_count(16), 64)[1]]

    def time_training(is_protected: bool) -> float:
        memory = ProjectionMemory(Retention())
        memory.load_state_dict(_compute_memory_state(harness))
        callbacks = [ProjectionCallback(memory)] if is_protected else []
        model = harness.build_seeded_model(load_distilgpt2).model
        if lora:
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True))
        with tempfile.TemporaryDirectory() as output_directory:
            common_options = {
                "report_to": [],
                "save_strategy": "no",
                "disable_tqdm": True,
                "use_cpu": harness.device == "cpu",
            }
            arguments = TrainingArguments(
                output_directory, num_train_epochs=1, per_device_train_batch_size=4, **common_options
            )
            return harness.measure_seconds(Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train)

    return Measurement(*harness.measure_jobs(partial(time_training, True), partial(time_training, False)))


ROWS: dict[str, Row] = {
    "interfaces/A plain loop, 784-256-256-10: 3 tasks of 60,000 digits, 1 epoch": time_plain_loop,
    "interfaces/The command line: split-mnist": time_command_line,
    "interfaces/A Trainer, distilgpt2: 16 steps of 256 tokens": partial(time_trainer, False),
    "interfaces/The same with LoRA": partial(time_trainer, True),
}
