import pytest
import torch

from avalanche_sparsegpm.core.distillation.mixture import Samples, extend_mixture
from tests.helpers import compute_relative_error


def fit_mixture(inputs, labels, mixture=None, task=0):
    return extend_mixture(mixture, Samples(inputs, torch.full_like(labels, task), labels), torch.ones(len(labels)))


def draw_samples(mixture, count=20_000):
    return mixture.draw_samples(1, count, torch.Generator().manual_seed(0))


def test_samples_match_class_frequencies_means_and_covariances():
    labels = (torch.arange(4000) % 4 == 0).long()
    inputs = 1000 + torch.randn(4000, 6) @ torch.randn(6, 6) + 5 * labels[:, None]
    samples = draw_samples(fit_mixture(inputs.view(-1, 2, 3), labels))
    assert samples.inputs.shape[1:] == (2, 3)
    assert float(samples.labels.float().mean()) == pytest.approx(0.25, abs=0.01)
    for label in (0, 1):
        actual, expected = samples.inputs[samples.labels == label].flatten(1), inputs[labels == label]
        torch.testing.assert_close(actual.mean(0), expected.mean(0), atol=0.15, rtol=0)
        assert compute_relative_error(actual.T.cov(), expected.T.cov()) < 0.1


def test_size_is_bounded_and_merging_preserves_counts_and_means():
    mixture, sizes, sums = None, [], torch.zeros(40)
    for _ in range(30):
        inputs = torch.randn(320, 40) + torch.randn(40)
        mixture, sums = fit_mixture(inputs, torch.arange(320) % 10, mixture), sums + inputs.sum(0)
        sizes.append(sum(tensor.numel() for tensor in mixture))
    assert sizes[-1] == sizes[-5]
    assert mixture.counts.sum() == 9600
    mean = mixture.origin + mixture.counts @ mixture.means.float() / 9600
    torch.testing.assert_close(mean, sums / 9600, atol=0.02, rtol=0)


def test_samples_of_one_block_share_a_task():
    labels = torch.zeros(20, dtype=torch.long)
    mixture = fit_mixture(torch.randn(20, 3), labels, fit_mixture(torch.randn(20, 3), labels), task=1)
    tasks = mixture.draw_samples(50, 4, torch.Generator().manual_seed(0)).tasks.view(50, 4)
    assert (tasks == tasks[:, :1]).all()
    assert tasks.unique().tolist() == [0, 1]


@pytest.mark.parametrize(("rare_count", "expected_labels"), [(4, [0]), (5, [-1, 0])])
def test_rare_labels_are_pooled_or_dropped(rare_count, expected_labels):
    labels = torch.cat([torch.zeros(20, dtype=torch.long), 1 + torch.arange(rare_count)])
    assert fit_mixture(torch.randn(len(labels), 8), labels).labels.tolist() == expected_labels


def test_no_stored_vector_reconstructs_a_sample_even_an_outlier():
    inputs = torch.randn(40, 300)
    inputs[0] *= 3
    mixture = fit_mixture(inputs, torch.zeros(40, dtype=torch.long))
    vectors = torch.cat([mixture.factors.float(), mixture.origin + mixture.means])
    assert torch.cosine_similarity(vectors[:, None], inputs, dim=2).abs().max() < 0.75
