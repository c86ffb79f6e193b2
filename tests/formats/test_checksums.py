"""Runs with user-defined parts are named after these checksums, so a changed one would repeat finished runs."""

import pytest

from avalanche_sparsegpm import (
    ClosedFormHeadPlugin,
    Combined,
    GPMPlugin,
    Hard,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinners,
    KWinnersPlugin,
    RetentionPlugin,
    Ridge,
    Scaled,
)
from avalanche_sparsegpm.checksums import compute_checksum
from tests.helpers import build_mlp

# Computed by release 0.2.0, except "retention" and "head": their algorithms changed, so their runs must be repeated.
EXPECTED_CHECKSUMS = {
    "gpm": (lambda: GPMPlugin(0.9), "6485bc23996561322dd1bcb525ed455f"),
    "rules": (
        lambda: [Scaled(0.9, 1), Ridge(1), Combined(Hard(0.5), Kronecker(3))],
        "80cc45f35464c41ec3ed1593caf76be2",
    ),
    "k-winners": (lambda: KWinnersPlugin(k=2), "5d3068e9d659b93b1e57aed09af5e8f8"),
    "dropout": (lambda: HeterogeneousDropoutPlugin(alpha=1), "3d4706574528b3c41d68241f082d0037"),
    "iht": (lambda: IHTPlugin(sparsity=0.5), "fa93f3a156134fba60fec588f58b4f71"),
    "retention": (RetentionPlugin, "df6a063fadcacff36f22212c2144432a"),
    "head": (ClosedFormHeadPlugin, "36ed2ec60e8bc2730cfa0f9a0e97d9d3"),
    "gates": (
        lambda: KWinners(k=2).attach(build_mlp(2, 4)[:3])[1]._sparsegpm_gates,
        "c9fc3b716b4e04b3fc68995ae1238245",
    ),
}


@pytest.mark.parametrize("name", EXPECTED_CHECKSUMS)
def test_checksum_of_built_in_object_is_stable(name):
    create_object, expected = EXPECTED_CHECKSUMS[name]
    assert compute_checksum(create_object()) == expected
