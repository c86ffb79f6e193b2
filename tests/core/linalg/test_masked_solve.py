import torch

from avalanche_sparsegpm.core.linalg.masked_solve import ProtectedSubspace, project_on_support


def test_projection_on_support_matches_pseudo_inverse():
    basis = torch.linalg.qr(torch.randn(30, 8).double())[0]
    delta, support = torch.randn(40, 30).double(), torch.rand(40, 30) < torch.linspace(0, 1, 40)[:, None]
    projected = project_on_support(delta, ProtectedSubspace(basis), support)
    for row, proposed_row, row_support in zip(projected, delta, support, strict=True):
        restricted = basis * row_support[:, None]
        expected = (proposed_row - restricted @ torch.linalg.pinv(restricted) @ proposed_row) * row_support
        assert torch.allclose(row, expected, atol=1e-4)
        assert not row[~row_support].any()
