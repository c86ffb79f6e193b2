"""Compares the recorded subspace dimensions and activation overlap with direct computations."""

import pytest
import torch
from scipy.spatial.distance import jensenshannon

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.run import training
from avalanche_sparsegpm.study.run.factories import build_model, build_streams
from avalanche_sparsegpm.study.run.recorder import get_recorder


def compute_hidden_activations(strategy, experience):
    """Returns the inputs of the last layer, after the gate."""
    model, activations = strategy.model.eval(), []
    with torch.no_grad(), model.fc2.register_forward_pre_hook(lambda _, inputs: activations.extend(inputs)):
        model(torch.stack([sample[0] for sample in experience.dataset]))
    return activations[0].double()


def test_subspace_dimensions_and_overlap_match_direct_computation(mnist_root):
    options = {"sizes": [784, 20, 10], "bias": False}
    overrides = {"methods": "k", "k": 5, "experiences": 2, "model_options": options, "data_root": mnist_root}
    study = load_study("permuted-mnist", overrides)
    run = study.create_run(study.rows[0], 0)
    streams, strategy = build_streams(run, "cpu"), training.create_strategy(run, build_model(run), "cpu")
    record, activation_counts = get_recorder(strategy).record, []
    for task in (0, 1):
        training.run_stage(strategy, run, streams, slice(task, task + 1))
        activation_counts.append((compute_hidden_activations(strategy, streams.scored[task]) > 0).sum(0))
        if task == 0:
            inputs = compute_hidden_activations(strategy, streams.train[0])

    eigenvalues = torch.linalg.svdvals(inputs).square()
    captured = eigenvalues.cumsum(0) / eigenvalues.sum()
    dimensions = {str(threshold): int((captured < threshold).sum()) + 1 for threshold in (0.9, 0.95, 0.99)}
    assert list(record.subspaces) == ["fc2"]
    assert record.subspaces["fc2"].captured_variance == pytest.approx(captured.tolist(), abs=1e-4)
    assert record.subspaces["fc2"].dimension == dimensions | {"1.0": int(torch.linalg.matrix_rank(inputs))}
    assert record.overlap == pytest.approx(
        {"relu1": jensenshannon(*(n.numpy() for n in activation_counts)) ** 2}, abs=1e-5
    )
    assert record.overlap["relu1"] > 0.01
