import pytest
import torch
from avalanche.logging import TensorboardLogger
from avalanche.training.plugins import EvaluationPlugin
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, IHTPlugin, Kronecker, KWinnersPlugin, MACMetric
from avalanche_sparsegpm.core.constraints.fast_path import FastPath

from ..helpers import build_benchmark, build_mlp, make_random_tasks, train_on_tasks


def test_logs_each_metric_to_tensorboard_once_per_experience(tmp_path):
    logger, tasks = TensorboardLogger(tmp_path), make_random_tasks()
    plugins = [
        GPMPlugin(threshold=1),
        KWinnersPlugin(k=4),
        HeterogeneousDropoutPlugin(alpha=1),
        IHTPlugin(sparsity=0.1),
    ]
    strategy = train_on_tasks(build_mlp(), plugins, tasks, evaluator=EvaluationPlugin(MACMetric(), loggers=[logger]))
    strategy.eval(build_benchmark(tasks).test_stream[0])
    logger.writer.flush()
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()

    def read_scalars(tag):
        return [event.value for event in events.Scalars(tag)]

    assert read_scalars("GPM/rank/0") == [6, 12, 18]
    assert read_scalars("GPM/free_share/0") == pytest.approx([19 / 25, 13 / 25, 7 / 25])
    assert [0 < share < 1 for share in read_scalars("GPM/kept_share/0")] == [True, True]
    assert [leak < 1e-5 for leak in read_scalars("GPM/leak/0")] == [True, True]
    assert [0 < divergence < 0.7 for divergence in read_scalars("Gates/jensen_shannon/1")] == [True, True]
    assert [event.histogram_value.sum for event in events.Histograms("Gates/winner_counts/1")] == [4 * 6 * 4] * 3
    assert len(events.Histograms("Gates/keep_probabilities/3")) == 3
    assert min(read_scalars("IHT/sparsity/2")) >= 0.1
    for tag in ("zero_rows", "zero_columns", "free_directions"):
        assert len(read_scalars(f"IHT/{tag}/2")) == 3
    assert 0 < read_scalars("MACs_Exp/eval_phase/test_stream/Exp000")[0] <= 24 * 32 + 4 * 32 + 4 * 3


def test_kept_share_matches_between_fast_and_standard_paths(monkeypatch):
    def measure_kept_share():
        strategy = train_on_tasks(build_mlp(), [GPMPlugin(threshold=0.9)], make_random_tasks(task_count=2))
        return strategy.evaluator.get_last_metrics()["GPM/kept_share/0"]

    fast_path_share = measure_kept_share()
    monkeypatch.setattr(FastPath, "wrap_constraint", lambda constraint, *_: constraint)
    assert measure_kept_share() == pytest.approx(fast_path_share, rel=1e-4)


def test_logs_kronecker_metrics():
    model = build_mlp()
    strategy = train_on_tasks(
        model, [GPMPlugin(rule=Kronecker(10))], make_random_tasks(), torch.optim.Adam(model.parameters())
    )
    metrics = strategy.evaluator.get_last_metrics()
    assert metrics["GPM/mean_importance/0"] > 0
    assert 0 < metrics["GPM/kept_share/4"] < 1
