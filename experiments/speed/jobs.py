"""End-to-end jobs, including data loading and memory updates."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import avalanche_sparsegpm
from avalanche_sparsegpm import GPMPlugin
from avalanche_sparsegpm.benchmarks import MLP, AlexNet

from .harness import Harness, Row, Timer, build_experiences, compute_next_token_loss, make_adam, make_token_tasks
from .networks import load_distilgpt2, load_minilm, load_resnet18
from .tables import Measurement

_GPM_PROTOCOL = Path(__file__).parent.parent / "studies" / "check-gpm.yaml"


def _make_reference_timer(
    harness: Harness, width: int, batch_size: int, step_count: int, project: bool = True
) -> Timer:
    """Returns a timer of seconds per step, from `step_count` steps. The full reference loop is too slow to run."""
    model = harness.build_seeded_model(lambda: MLP([784, width, width, 10], bias=False))
    (experience,) = harness.load_mnist_experiences(1, harness.scale_count(step_count) * batch_size)
    timer = harness.make_reference_timer(model, experience, batch_size, project=project)
    timer()  # a warm-up
    return timer


def time_command_line(seed_count: int, harness: Harness) -> Measurement:
    """Times the protocol of GPM's authors, with one epoch instead of five."""
    task_count, step_count = harness.scale_count(10), 5400
    options = ["--epochs", 1, "--experiences", task_count, "--seeds", seed_count, "--data-root", harness.mnist]
    time_first, time_later = (_make_reference_timer(harness, 100, 10, 2000, project) for project in (False, True))
    return Measurement(
        *harness.measure_jobs(
            partial(harness.time_study, _GPM_PROTOCOL, *options),
            lambda: seed_count * step_count * (time_first() + (task_count - 1) * time_later()),
        )
    )


def time_experience(batch_size: int, harness: Harness) -> Measurement:
    sample_count = harness.scale_count(60_000)
    time_reference_step = _make_reference_timer(harness, 640, batch_size, 200)

    def time_second_experience() -> float:
        model = harness.build_seeded_model(lambda: MLP([784, 640, 640, 10], bias=False))
        strategy = harness.build_strategy(model, [GPMPlugin(threshold=0.95)], batch_size)
        strategy.train(harness.load_mnist_experiences(1, sample_count // 10)[0])
        return harness.measure_seconds(partial(strategy.train, harness.load_mnist_experiences(2, sample_count)[1]))

    return Measurement(
        *harness.measure_jobs(time_second_experience, lambda: sample_count / batch_size * time_reference_step())
    )


def _measure_megabytes(state: Any) -> float:
    file = io.BytesIO()
    torch.save(state, file)
    return file.tell() / 1e6


def time_memory_update(image_count: int, harness: Harness) -> Measurement:
    (experience,) = harness.load_dog_experiences(1, max(2, harness.scale_count(image_count)), 64)
    gpm = GPMPlugin(threshold=0.95)

    def time_update() -> float:
        gpm.reset()
        model = harness.build_seeded_model(load_resnet18)
        return harness.measure_seconds(partial(gpm.protect, model, experience.dataset))

    def time_epoch() -> float:
        strategy = harness.build_strategy(harness.build_seeded_model(load_resnet18), [], 32)
        return harness.measure_seconds(partial(strategy.train, experience))

    timings = harness.measure_jobs(time_update, time_epoch)
    return Measurement(*timings, {"Stored (MB)": _measure_megabytes(gpm.state_dict())})


def _time_retention(
    harness: Harness, make_model: Callable[[], nn.Module], experiences: list[Any], **options: Any
) -> Measurement:
    def time_run(is_protected: bool) -> float:
        plugins = [avalanche_sparsegpm.RetentionPlugin()] if is_protected else []
        strategy = harness.build_strategy(harness.build_seeded_model(make_model), plugins, **options)
        return harness.measure_seconds(partial(strategy.train, experiences))

    return Measurement(*harness.measure_jobs(partial(time_run, True), partial(time_run, False)))


def time_retention_mlp(harness: Harness) -> Measurement:
    experiences = harness.load_mnist_experiences(3, harness.scale_count(60_000))
    return _time_retention(harness, lambda: MLP([784, 512, 512, 10]), experiences, batch_size=64)


def time_retention_alexnet(harness: Harness) -> Measurement:
    experiences = harness.load_dog_experiences(2, harness.scale_count(640), 32)
    options = {"batch_size": 64, "train_epochs": harness.scale_count(10)}
    return _time_retention(harness, lambda: AlexNet(5), experiences, **options)


def time_retention_minilm(harness: Harness) -> Measurement:
    experiences = build_experiences([(x, x[:, 0] % 10) for x in make_token_tasks(harness.scale_count(500), 16)])
    options = {"batch_size": 32, "optimizer": make_adam, "train_epochs": harness.scale_count(3)}
    return _time_retention(harness, load_minilm, experiences, **options)


def time_retention_distilgpt2(harness: Harness) -> Measurement:
    tasks = make_token_tasks(max(2, harness.scale_count(48)), 33)
    experiences = build_experiences([(x[:, :-1], x[:, 1:]) for x in tasks])
    options = {"batch_size": 8, "optimizer": make_adam, "train_epochs": harness.scale_count(3)}
    return _time_retention(harness, load_distilgpt2, experiences, criterion=compute_next_token_loss, **options)


ROWS: dict[str, Row] = {
    "jobs/Ten tasks from the command line, 784-100-100-10, batch 10": partial(time_command_line, 1),
    "jobs/The same with four seeds": partial(time_command_line, 4),
    **{f"jobs/One experience, 784-640-640-10, batch {n}": partial(time_experience, n) for n in (16, 48)},
    **{f"updates/{image_count:,}": partial(time_memory_update, image_count) for image_count in (256, 2000)},
    "runs/Retention, 784-512-512-10: 3 tasks of 60,000 digits, 1 epoch": time_retention_mlp,
    "runs/Retention, AlexNet: 2 tasks of 640 photos at 32 pixels, 10 epochs": time_retention_alexnet,
    "runs/Retention, MiniLM: 2 tasks of 500 texts of 16 tokens, 3 epochs": time_retention_minilm,
    "runs/Retention, distilgpt2: 2 tasks of 48 texts of 32 tokens, 3 epochs": time_retention_distilgpt2,
}
