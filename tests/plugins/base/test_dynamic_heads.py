import pytest
from avalanche.models import IncrementalClassifier, MultiHeadClassifier

from avalanche_sparsegpm.plugins.base.dynamic_heads import find_untrained_rows


@pytest.mark.parametrize("head_class", [IncrementalClassifier, MultiHeadClassifier])
@pytest.mark.parametrize("masking", [True, False])
def test_finds_dynamic_head_and_marks_only_masked_rows_untrained(head_class, masking):
    (rows,) = find_untrained_rows(head_class(4, 3, masking=masking)).values()
    assert rows.tolist() == [masking] * 3
