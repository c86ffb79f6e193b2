"""With each class that Avalanche exports, each plugin keeps its invariant or raises before the first step."""

import pytest

from . import support_table
from .avalanche_classes import list_exported_classes


@pytest.mark.slow
@pytest.mark.parametrize("name", list_exported_classes())
def test_verdicts_match_support_table(name):
    assert support_table.compute_verdicts(name) == support_table.read_published_verdicts().get(name), (
        "run python -m tests.plugins.compatibility.support_table"
    )


def test_support_table_lists_exactly_the_exported_classes():
    assert sorted(support_table.read_published_verdicts()) == sorted(list_exported_classes())
