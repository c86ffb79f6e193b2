import pytest
import torch

from avalanche_sparsegpm.study.run.schedules import CosineDecay, LinearDecay, Plateau

from ...helpers import (
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    flatten_weights,
    make_random_tasks,
    train_on_tasks,
)


@pytest.mark.parametrize(
    ("schedule", "expected"), [(LinearDecay, [0.4, 0.3, 0.2, 0.1]), (CosineDecay, [0.4, 0.34142, 0.2, 0.05858])]
)
def test_decay_restarts_for_each_task(schedule, expected):
    learning_rates = []
    recorder = HookPlugin(
        before_update=lambda strategy: learning_rates.append(strategy.optimizer.param_groups[0]["lr"])
    )
    train_on_tasks(build_mlp(), [schedule(0.4), recorder], make_random_tasks(task_count=2), train_epochs=2)
    assert learning_rates == pytest.approx(expected * 2, abs=1e-5)


def test_plateau_halves_rate_stops_and_restores_best_weights():
    ((x, y),) = make_random_tasks(task_count=1)
    experience, mislabeled = build_benchmark([(x, y), (x, (y + 1) % 3)]).train_stream
    model, plateau, epoch_weights = build_mlp(), Plateau(0.5), []
    plateau.datasets = [mislabeled.dataset]  # the validation loss is lowest after the first epoch
    recorder = HookPlugin(after_training_epoch=lambda _: epoch_weights.append(flatten_weights(model)))
    build_strategy(model, [recorder, plateau], train_epochs=200).train(experience)
    assert len(epoch_weights) == 1 + 6 * 10
    assert torch.equal(flatten_weights(model), epoch_weights[0])
