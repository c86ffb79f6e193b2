import pytest
import torch

from avalanche_sparsegpm.core.linalg.top_k import compute_positive_top_k_mask, compute_top_k_mask, find_top_k_cutoff
from tests.core.gates.helpers import keep_top_k


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("k", [1, 7, 19, 20])
def test_mask_matches_topk_including_ties(dtype, k):
    normal = torch.randn(6, 5, 20).to(dtype)
    for scores in (
        normal,
        normal.relu(),
        -normal.abs(),
        normal.round(),
        torch.ones_like(normal),
        normal.mT.contiguous().mT,
    ):
        mask = compute_top_k_mask(scores, k)
        assert mask.sum(-1).max() <= k
        positive_mask = compute_top_k_mask(scores, k, positive=True)
        assert torch.equal((positive_mask * scores).sort().values, keep_top_k(scores.relu(), k).sort().values)
        assert torch.equal(positive_mask * scores > 0, positive_mask.bool())
        assert torch.equal((mask * scores).sort().values, keep_top_k(scores, k).sort().values)


@pytest.mark.parametrize("shape", [(1, 20), (7, 20), (0, 20), (70, 1000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [1, 12, 20])
def test_numpy_mask_matches_topk_including_ties(shape, dtype, k):
    normal = torch.randn(shape, dtype=dtype)
    tie_in_the_last_row = torch.cat([normal[:-1], torch.ones_like(normal[-1:])])
    for scores in (normal, normal.relu(), normal * (normal > 1), normal.round(), tie_in_the_last_row):
        mask = torch.from_numpy(compute_positive_top_k_mask(scores.numpy(), k))
        assert torch.equal((mask * scores).sort().values, keep_top_k(scores.relu(), k).sort().values)
        assert torch.equal(mask * scores > 0, mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [5, 100, 2500])
def test_zeros_are_never_selected_from_mostly_zero_scores(dtype, k):
    scores = torch.randn(3, 3000, dtype=dtype, generator=torch.Generator().manual_seed(0))
    scores *= scores > 2  # about 70 positive entries per row, and negative zeros
    expected = keep_top_k(scores, k) > 0
    assert torch.equal(compute_top_k_mask(scores, k, positive=True).bool(), expected)
    assert torch.equal(torch.from_numpy(compute_positive_top_k_mask(scores.numpy(), k)), expected)
    assert torch.equal(scores[0] > find_top_k_cutoff(scores[0].abs(), k), expected[0])
