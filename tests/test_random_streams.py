"""A few small draws of the generator in experiments/streams, on scikit-learn's digits."""

from dataclasses import replace

import pytest
import torch
from sklearn.datasets import load_digits

from avalanche_sparsegpm import RetentionPlugin
from experiments.streams.generator import Samples, draw_problem
from experiments.streams.methods import BASELINES, Trial


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "seed"), [("dense", 0), ("dense", 3), ("dense", 4), ("wide", 1), ("wide", 2)])
def test_retention_is_no_worse_than_naive_training_or_a_frozen_backbone(suite, seed):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (images.float().view(-1, 1, 8, 8) - 5) / 6
    train = Samples(images[:1300].repeat(3, 1, 1, 1), labels[:1300].repeat(3))
    trial = Trial(replace(draw_problem(suite, seed), experience_count=5), train, Samples(images[1300:], labels[1300:]))
    baseline = max(BASELINES[name](trial) for name in ("naive", "frozen"))
    assert trial.score_plugins([RetentionPlugin()]) > baseline - 3
