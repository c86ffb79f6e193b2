import pytest
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.data_attribute import TaskLabels
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData

from avalanche_sparsegpm.plugins.avalanche_internals import read_attribute_values

LABELS = DataAttribute(list(range(100, 140)), "targets")
CONSTANT = DataAttribute(FlatData([ConstantSequence(7, 5)]), "targets")


@pytest.mark.parametrize(
    "values",
    [
        LABELS,
        CONSTANT,
        TaskLabels([2, 1, 2]),
        TaskLabels(ConstantSequence(3, 4)),
        LABELS.subset([]),
        LABELS.subset([39, 3]),
        LABELS.subset(range(5, 35)).subset(list(range(29, -1, -2))),
        LABELS.subset([4, 4, 9] * 5).concat(CONSTANT).concat(LABELS).subset(list(range(59, 0, -3))),
        LABELS.subset([]).concat(CONSTANT),
        DataAttribute([[1], [2]], "targets"),
    ],
    ids=lambda values: str(len(values)),
)
def test_attribute_values_match_iteration(values):
    assert read_attribute_values(values).tolist() == list(values)
