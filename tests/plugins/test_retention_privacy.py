"""RetentionPlugin's state must not reveal a sample, or grow with the stream."""

import pytest
import torch
from torch import nn

from avalanche_sparsegpm import RetentionPlugin
from avalanche_sparsegpm.core.tracing.forward_pass import iterate_tensors
from tests.scenarios import TASKS, make_classifier, train_model

WIDTH = 64


def measure_best_reconstruction(plugin, sample):
    """The highest cosine between `sample` and a stored row or column, with or without the mixture's origin."""
    mixture, vectors = plugin.distillation.mixture, [torch.ones(1, WIDTH)]
    for tensor in iterate_tensors(plugin.state_dict()):
        for matrix in (torch.atleast_2d(tensor), torch.atleast_2d(tensor).mT):
            if matrix.shape[-1] in (WIDTH, WIDTH + 1):
                vectors.append(matrix.flatten(0, -2)[:, :WIDTH].float())
    vectors += [] if mixture is None else [mixture.origin + mixture.means]
    return float(torch.cosine_similarity(torch.cat(vectors), sample, dim=1).abs().max())


def test_only_sample_of_a_class_is_not_reconstructed():
    x, y, plugin = torch.randn(300, WIDTH), torch.arange(300) % 2, RetentionPlugin()
    y[0] = 2
    train_model([plugin], nn.Linear(WIDTH, 3), [(x, y)])
    assert measure_best_reconstruction(plugin, x[0]) < 0.6


def test_small_experiences_are_added_only_together():
    x, y, plugin = torch.randn(6, WIDTH), torch.zeros(6, dtype=torch.long), RetentionPlugin()
    model = train_model([plugin], nn.Linear(WIDTH, 3), [(x[:1], y[:1])])
    assert measure_best_reconstruction(plugin, x[0]) < 0.6
    assert plugin.memory.experiences == 0
    train_model([plugin], model, [(x[1:3], y[1:3]), (x[3:], y[3:])])
    assert plugin.memory.experiences == 1
    assert plugin.head.statistics.class_counts.tolist() == [6, 0, 0]


def test_protect_rejects_too_few_samples():
    with pytest.raises(ValueError, match="dataset has 4 samples"):
        RetentionPlugin().protect(make_classifier(), TASKS[0][0][:4])
